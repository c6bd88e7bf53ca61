"""Operators that order elements. NaN is the greatest value, and equal values keep their order."""

from math import nan
from typing import Any

from npucc.compiler.frontend.builder import Builder, Position, Shifted
from npucc.compiler.frontend.ops.indexing import Picks, at_least_1d
from npucc.compiler.frontend.ops.pointwise import is_nan
from npucc.compiler.frontend.ops.registry import ResultType, aten, axis_of, lowers
from npucc.compiler.frontend.scalars import Scalar, select
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View

_LONGEST_COUNTED = 128  # beyond this, a sorting network takes fewer operations than all pairs
_CANDIDATES, _SHORTEST_BLOCK, _LONGEST_BLOCK = 256, 4, 32
_PLACE = DType.I32


def arg_extreme(b: Builder, combiner: Combiner, x: View, axis: int) -> tuple[View, View]:
    """Return the greatest or least element along `axis` (NaN, if any is), and where it first
    stands.
    """
    extreme = b.reduce(combiner, lambda element: element, x, axes=[axis], dtype=x.dtype)

    def place(element: Scalar, extreme: Scalar, place: Scalar) -> Scalar:
        return select(element.eq(extreme) | is_nan(element), place, x.shape[axis])

    first = b.reduce(Combiner.MIN, place, x, extreme, Position(axis), axes=[axis], dtype=DType.I64)
    return b.cast(extreme, x.dtype), first


def extreme_with_place(combiner: Combiner, with_values: Any, places_only: Any) -> None:
    @lowers(with_values)
    def both(b: Builder, result: ResultType, x: View, dim: int, keep: bool) -> list[View]:
        found = arg_extreme(b, combiner, at_least_1d(x), axis_of(dim, x.rank))
        return [b.reshape(each, result.shape) for each in found]

    @lowers(places_only)
    def places(b: Builder, result: ResultType, x: View, dim: int | None, keep: bool) -> View:
        return both(b, result, b.reshape(x, [x.size]) if dim is None else x, dim or 0, keep)[1]


extreme_with_place(Combiner.MAX, aten.max.dim, aten.argmax.default)
extreme_with_place(Combiner.MIN, aten.min.dim, aten.argmin.default)


def first_in_order(b: Builder, x: View, axis: int, count: int, descending: bool) -> list[View]:
    """Return the first `count` elements along `axis` once sorted, and where they stood."""
    x = at_least_1d(x)
    length = x.shape[axis]
    if x.size == 0 or count == 0:
        return [b.cast(x.slice(axis, 0, count), dtype) for dtype in (x.dtype, DType.I64)]
    # A round of selection costs about as much as two steps of the network, or two comparisons.
    steps, candidates = (length - 1).bit_length() ** 2, count * _block_length(count)
    if count > 1 and 2 * candidates <= length and candidates**2 <= length * min(count, steps):
        places = _by_blocks(b, x, axis, count, descending)
    elif 4 * count <= min(length, steps):
        places = _by_selection(b, x, axis, count, descending)
    else:
        method = _by_counting if length <= _LONGEST_COUNTED else _by_network
        places = b.cast(method(b, x, axis, descending).slice(axis, 0, count), DType.I64)
    return [Picks.along(x, axis, places).read(b, x), places]


def _precedes(a: Scalar, a_place: Scalar, z: Scalar, z_place: Scalar, descending: bool) -> Scalar:
    low, high = (z, a) if descending else (a, z)
    is_earlier = a_place < z_place
    in_order = select(a.eq(z), is_earlier, low < high)
    return (
        select(is_nan(high), is_earlier | low.eq(low), in_order) if a.dtype.is_float else in_order
    )


def _places(b: Builder, x: View, axis: int) -> View:
    return b.pointwise(lambda _, place: place, x, Position(axis), dtype=_PLACE)


def _by_counting(b: Builder, x: View, axis: int, descending: bool) -> View:
    """Sort by counting, for each element, the elements that precede it."""
    ranks = b.reduce(
        Combiner.ADD,
        lambda *pair: _precedes(*pair, descending),  # type: ignore[call-arg]
        *(x.unsqueeze(axis), Position(axis + 1), x.unsqueeze(axis + 1), Position(axis)),
        axes=[axis + 1],
        dtype=_PLACE,
    ).select(axis + 1, 0)
    return Picks.along(x, axis, ranks).write(
        b, b.full(x.shape, 0, _PLACE), _places(b, x, axis), None
    )


def _padded(b: Builder, x: View, axis: int, length: int, descending: bool) -> View:
    """Lengthen `axis` with elements that sort last."""
    last = (Combiner.MAX if descending else Combiner.MIN).identity(x.dtype)
    return b.padded(x, axis, length, nan if x.dtype.is_float and not descending else last)


def _block_length(count: int) -> int:
    return min(max(_CANDIDATES // count, _SHORTEST_BLOCK), _LONGEST_BLOCK)


def _by_blocks(b: Builder, x: View, axis: int, count: int, descending: bool) -> View:
    """Find the first `count` elements, among the `count` blocks whose own first come first."""
    length = x.shape[axis]
    size = _block_length(count)
    if length <= count * size:
        return _first_places(b, x, _places(b, x, axis), axis, count, descending)
    blocks = -(-length // size)  # more than `count`
    split = _padded(b, x, axis, blocks * size, descending).split_axis(axis, blocks)
    leaders = _leaders(b, split, axis + 1, descending).select(axis + 1, 0)
    shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    chosen = _by_blocks(b, leaders, axis, count, descending).unsqueeze(axis + 1).expand(shape)
    candidates = Picks.along(split, axis, chosen).read(b, split)
    places = b.pointwise(
        lambda block, within: block * size + within,
        *(chosen, Position(axis + 1)),
        dtype=_PLACE,
        order=range(len(shape)),
    )
    flat = (*x.shape[:axis], count * size, *x.shape[axis + 1 :])
    return _first_places(
        b, b.reshape(candidates, flat), b.reshape(places, flat), axis, count, descending
    )


def _leaders(b: Builder, x: View, axis: int, descending: bool) -> View:
    """Find the element along `axis` that sorts first."""
    if descending or not x.dtype.is_float:
        combiner = Combiner.MAX if descending else Combiner.MIN
        return b.reduce(combiner, lambda element: element, x, axes=[axis], dtype=x.dtype)
    least, greatest = (
        b.reduce(
            c,
            lambda e, c=c: select(is_nan(e), c.identity(x.dtype), e),
            x,
            axes=[axis],
            dtype=x.dtype,
        )
        for c in (Combiner.MIN, Combiner.MAX)
    )
    # Only a block of nothing but NaN has its least number above its greatest.
    return b.pointwise(
        lambda low, high: select(low > high, nan, low), least, greatest, dtype=least.dtype
    )


def _first_places(
    b: Builder, x: View, places: View, axis: int, count: int, descending: bool
) -> View:
    """Rank the elements by comparing all pairs, and return the `places` of the first `count`."""
    ranks = b.reduce(
        Combiner.ADD,
        lambda *pair: _precedes(*pair, descending),  # type: ignore[call-arg]
        *(each.unsqueeze(new) for new in (axis + 1, axis) for each in (x, places)),
        axes=[axis],
        dtype=_PLACE,
    ).select(axis, 0)
    shape = (*x.shape[: axis + 1], count, *x.shape[axis + 1 :])
    return b.reduce(
        Combiner.ADD,
        lambda rank, place, wanted: select(rank.eq(wanted), place, 0),
        *(each.unsqueeze(axis + 1).expand(shape) for each in (ranks, places)),
        Position(axis + 1),
        axes=[axis],
        dtype=DType.I64,
    ).select(axis, 0)


def _by_network(b: Builder, x: View, axis: int, descending: bool) -> View:
    """Sort by Batcher's bitonic network, padded to a power of two with what sorts last."""
    levels = (x.shape[axis] - 1).bit_length()
    keys = _padded(b, x, axis, 2**levels, descending)
    places = _places(b, keys, axis)
    for level in range(1, levels + 1):
        for step in reversed(range(level)):
            keys, places = _exchange(b, keys, places, axis, 2**step, 2**level, descending)
    return places


def _exchange(
    b: Builder, keys: View, places: View, axis: int, distance: int, run: int, descending: bool
) -> tuple[View, View]:
    """Order the pairs that are `distance` apart; every other `run` of elements, backwards."""

    def around(view: View) -> list[Any]:
        return [view, Shifted(view, axis, distance), Shifted(view, axis, -distance)]

    def partner(position: Scalar, above: Scalar, below: Scalar) -> Scalar:
        return select((position & distance).eq(0), above, below)

    def stays(position: Scalar, key: Scalar, *rest: Scalar) -> Scalar:
        other_key, place, other_place = (
            partner(position, *rest[:2]),
            rest[2],
            partner(position, *rest[3:]),
        )
        wants_first = (position & distance).eq(0).eq((position & run).eq(0))
        return _precedes(key, place, other_key, other_place, descending).eq(wants_first)

    def chosen(stays: Scalar, position: Scalar, own: Scalar, *others: Scalar) -> Scalar:
        return select(stays, own, partner(position, *others))

    kept = b.pointwise(stays, Position(axis), *around(keys), *around(places), dtype=DType.BOOL)
    keys, places = (
        b.pointwise(chosen, kept, Position(axis), *around(each), dtype=each.dtype)
        for each in (keys, places)
    )
    return keys, places


def _by_selection(b: Builder, x: View, axis: int, count: int, descending: bool) -> View:
    """Find the first of the elements that are left, `count` times over."""
    combiner, length = Combiner.MAX if descending else Combiner.MIN, x.shape[axis]

    def candidate(element: Scalar, is_left: Scalar) -> Scalar:
        is_left = is_left if descending else is_left & ~is_nan(element)
        return select(is_left, element, combiner.identity(x.dtype))

    def claim(element: Scalar, is_left: Scalar, best: Scalar, place: Scalar) -> Scalar:
        """Give an element's position if it is the best.

        A NaN claims its place too, but yields to an element that equals the best.
        """
        as_nan = select(is_nan(element), place + length, 2 * length)
        return select(is_left, select(element.eq(best), place, as_nan), 2 * length)

    is_left, found = b.full((), True, DType.BOOL), []
    for _ in range(count):
        best = b.reduce(combiner, candidate, x, is_left, axes=[axis], dtype=x.dtype)
        operands = (x, is_left, best, Position(axis))
        first = b.reduce(Combiner.MIN, claim, *operands, axes=[axis], dtype=DType.I64)
        found.append(b.pointwise(lambda claim: claim % length, first, dtype=DType.I64))
        is_left = b.pointwise(
            lambda is_left, taken, place: is_left & place.ne(taken),
            *(is_left, found[-1], Position(axis)),
            dtype=DType.BOOL,
            shape=x.shape,
        )
    return b.joined(found, axis, DType.I64)


@lowers(aten.sort.default)
def sort(b: Builder, result: ResultType, x: View, dim: int, descending: bool) -> list[View]:
    axis = axis_of(dim, x.rank)
    found = first_in_order(b, x, axis, at_least_1d(x).shape[axis], descending)
    return [b.reshape(each, result.shape) for each in found]


@lowers(aten.sort.stable)
def stable_sort(
    b: Builder, result: ResultType, x: View, *, stable: bool | None, dim: int, descending: bool
) -> list[View]:
    return sort(b, result, x, dim, descending)


@lowers(aten.topk.default)
def topk(
    b: Builder, result: ResultType, x: View, count: int, dim: int, largest: bool, is_sorted: bool
) -> list[View]:
    found = first_in_order(b, x, axis_of(dim, x.rank), count if x.rank else 1, largest)
    return [b.reshape(each, result.shape) for each in found]
