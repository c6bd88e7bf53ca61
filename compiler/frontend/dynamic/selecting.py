"""Operators whose results have a size that depends on the data."""

from collections.abc import Sequence
from math import nan
from typing import Any

from npucc.compiler.frontend.builder import Builder, Position, Shifted, Unsupported
from npucc.compiler.frontend.dynamic.calls import Call, Dynamic, always, rule
from npucc.compiler.frontend.dynamic.sizes import Symbolic, dynamic_axes
from npucc.compiler.frontend.ops.indexing import Picks, at_least_1d
from npucc.compiler.frontend.ops.registry import aten, axis_of
from npucc.compiler.frontend.ops.scan import scan
from npucc.compiler.frontend.ops.sorting import first_in_order
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View, row_major_strides


@rule(aten._local_scalar_dense.default)
def item(call: Call, x: Dynamic) -> Any:
    b, dtype = call.builder, x.view.dtype
    scalar = b.pointwise(
        lambda n: n, b.reshape(x.view, ()), dtype=dtype if dtype.is_float else DType.I64
    )
    number = call.sizes.bind(call.example, scalar)
    if isinstance(number, Symbolic) and not number.expression.is_Symbol:  # a truth is `n == 1`
        (symbol,) = number.expression.free_symbols
        call.sizes.bind_symbol(symbol, scalar)
    return number


def _places(call: Call, mask: View, size: Any, spare: int = 0) -> tuple[View, View]:
    """List the flat places of a mask's true elements, and say that their count is `size`.

    Also gives the count up to each element. The list has `spare` more entries, of the mask's size.
    """
    b = call.builder
    flat = b.reshape(mask, (mask.size,))
    flags = b.pointwise(lambda x: x.ne(0), flat, dtype=DType.I32)
    so_far = scan(b, Combiner.ADD, flags, 0)
    count = b.copy(so_far.select(0, mask.size - 1)) if mask.size else b.full((), 0, DType.I32)
    number = call.sizes.bind(size, count, mask.size)
    room = (
        max(call.sizes.capacity(number.expression), 2) if isinstance(number, Symbolic) else number
    )
    room += spare
    # The elements that are left out, and those beyond the capacity, go to one more entry.
    targets = b.pointwise(
        lambda flag, count: select(flag.eq(0) | (count > room), room, count - 1),
        *(flags, so_far),
        dtype=DType.I32,
    )
    table = b.full((room + 1,), mask.size if spare else 0, DType.I32)
    numbers = b.pointwise(lambda place: place, Position(0), dtype=DType.I32, shape=flat.shape)
    places = Picks.slices(b, table, 0, targets).write(b, table, numbers, None)
    call.bound([])
    return places.slice(0, 0, room), so_far


def _coordinates(b: Builder, places: View, shape: Sequence[int]) -> list[View]:
    return [
        b.pointwise(lambda place, n=size, by=stride: place // by % n, places, dtype=DType.I64)
        for size, stride in zip(shape, row_major_strides(shape), strict=True)
    ]


def _whole(call: Call, x: Dynamic) -> View:
    return call.filled(x, list(x.axes), 0).view


@rule(aten.nonzero.default, when=always)
def nonzero(call: Call, x: Dynamic) -> View:
    b = call.builder
    places, _ = _places(call, _whole(call, x), call.example.shape[0])
    if not x.view.rank or not x.view.size:
        return b.full(call.shape, 0, DType.I64)
    return b.joined(
        [each.unsqueeze(1) for each in _coordinates(b, places, x.view.shape)], 1, DType.I64
    )


@rule(aten.masked_select.default, when=always)
def masked_select(call: Call, x: Dynamic, mask: Dynamic) -> View:
    b = call.builder
    both = b.pointwise(lambda element, _: element, x.view, mask.view, dtype=x.view.dtype)
    size = call.example.shape[0]
    if both.size > x.view.size:  # PyTorch's own limit leaves broadcasting out
        call.sizes.forget_limit(size)
    places, _ = _places(call, _whole(call, mask).expand(both.shape), size)
    if not both.size:
        return b.full(call.shape, 0, both.dtype)
    flat = b.reshape(both, (both.size,))
    return Picks.slices(b, flat, 0, places).read(b, flat)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
@rule(aten.index_put.default, aten._unsafe_index_put.default)
def index(call: Call, x: Dynamic, indices: Sequence[Dynamic | None], *written: Any) -> None:
    """Turn a mask into the places that it chooses, and count negative indices from the live end."""
    b, masks = call.builder, [i for i in indices if i and i.view.dtype in (DType.BOOL, DType.U8)]
    chosen = call.node.args[2].meta["val"] if written else call.example  # type: ignore[union-attr]
    given = {size for each in (x, *filter(None, indices)) for size in each.axes.values()}
    counts = [n for n, size in dynamic_axes(chosen).items() if size not in given]
    if masks and written and not counts:
        return  # every chosen place gets the same values
    if masks and (len(masks) > 1 or not counts):
        raise Unsupported("with a mask beside other masks or indices")
    replaced: list[Dynamic | None] = []
    for each in indices:
        if each in masks:
            assert each is not None
            size = chosen.shape[counts[0]]
            places, _ = _places(call, _whole(call, each), size)
            axes = {0: size.node.expr}
            coordinates = _coordinates(b, places, each.view.shape)
            call.bound([Dynamic(places, axes)])
            replaced += [Dynamic(view, axes) for view in coordinates]
        elif each and len(replaced) in x.axes and b.known_integers(each.view) is None:
            size = call.sizes.scalar(x.size(len(replaced)))

            def from_end(
                index: Scalar, size: Scalar, most: int = x.view.shape[len(replaced)]
            ) -> Scalar:
                is_outside = (index >= size) | (index + size < 0)
                return select(is_outside, most, select(index < 0, index + size, index))

            view = b.pointwise(from_end, each.view, size, dtype=DType.I64)
            call.bound([each])
            replaced.append(Dynamic(view, each.axes))
        else:
            replaced.append(each)
    call.args[1] = replaced
    picked = [axis for axis, each in enumerate(replaced) if each]
    if not written:
        call.args[0] = x.without(picked)


@rule(aten._unique2.default, aten.unique_consecutive.default)
def unique(call: Call, x: Dynamic, *options: Any) -> list[View]:
    """Give the distinct elements, each element's place among them, and how often each comes."""
    b, sorts = call.builder, call.operator is aten._unique2.default
    if not sorts and options[2] is not None and x.view.rank > 1:
        raise Unsupported("along an axis")
    if x.axes and x.view.rank > 1:
        raise Unsupported("of a tensor with several axes, of which one is dynamic")
    dtype, total = x.view.dtype, call.sizes.scalar(x.size(0) if x.axes else x.view.size)
    last = nan if dtype.is_float else Combiner.MIN.identity(dtype)
    flat = b.reshape(call.filled(x, list(x.axes), last).view, (x.view.size,))
    ordered, sources = first_in_order(b, flat, 0, flat.size, False) if sorts else (flat, flat)
    is_first = b.pointwise(
        lambda own, before, place, total: (own.ne(before) | place.eq(0)) & (place < total),
        *(ordered, Shifted(ordered, 0, -1), Position(0), total),
        dtype=DType.BOOL,
    )
    size = call.example[0].shape[0]
    starts, so_far = _places(call, is_first, size, spare=1)
    room = starts.size - 1
    inverse = b.pointwise(lambda count: count - 1, so_far, dtype=DType.I64)
    if sorts and flat.size:
        zeros = b.full(flat.shape, 0, DType.I64)
        inverse = Picks.slices(b, zeros, 0, sources).write(b, zeros, inverse, None)
    call.bound([])
    counts = b.pointwise(
        lambda end, start, total: apply("min", end.to(DType.I64), total) - start,
        *(starts.slice(0, 1, room), starts.slice(0, 0, room), total),
        dtype=DType.I64,
    )
    values = b.full((room,), 0, dtype)
    if flat.size:
        values = Picks.slices(b, ordered, 0, starts.slice(0, 0, room)).read(b, ordered)
    results = values, b.reshape(inverse, x.view.shape), counts
    wanted = (True, *(options[1:] if sorts else options[:2]))
    return [
        each if is_on else b.full((0,), 0, DType.I64)
        for each, is_on in zip(results, wanted, strict=True)
    ]


@rule(aten.bincount.default)
def bincount(call: Call, x: Dynamic, weights: Dynamic | None, least: Any) -> View:
    b = call.builder
    most = b.reduce(Combiner.MAX, lambda n: n, at_least_1d(x.view), axes=[0], dtype=DType.I64)
    count = b.pointwise(lambda n: apply("max", n + 1, least), b.reshape(most, ()), dtype=DType.I64)
    call.bound([x])
    call.sizes.bind(call.example.shape[0], count)
    zeros = b.full(call.shape, 0, call.dtype)
    call.bound([], zeros)
    picks = Picks.slices(b, zeros, 0, x.view)
    terms = weights.view if weights else picks.spread(b, 1, call.dtype)
    result = picks.write(b, zeros, terms, Combiner.ADD)
    call.bound([x, *filter(None, [weights])])
    return result


@rule(aten.index_select.default, aten.gather.default)
def gather(call: Call, x: Dynamic, dim: int, indices: Dynamic) -> None:
    call.args[0] = x.without([axis_of(dim, x.view.rank)])
