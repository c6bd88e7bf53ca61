"""The operators whose meaning depends on where a dynamic axis ends."""

from collections.abc import Sequence
from itertools import accumulate
from math import inf, nan, prod
from typing import Any

import sympy

from npucc.compiler.frontend.builder import Position, Unsupported
from npucc.compiler.frontend.dynamic.calls import Call, Dynamic, rule
from npucc.compiler.frontend.dynamic.sizes import Symbolic, dynamic_axes
from npucc.compiler.frontend.ops.indexing import Picks
from npucc.compiler.frontend.ops.registry import aten, axes_of, axis_of
from npucc.compiler.frontend.scalars import Scalar, select
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View, row_major_strides


@rule(aten.view.default, aten.view_copy.default, aten._unsafe_view.default)
@rule(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)
def reshape(call: Call, x: Dynamic, _: object) -> View:
    """Reshape in place if the live elements then lie alike, and else gather them."""
    b, shape, axes = call.builder, call.shape, dynamic_axes(call.example)
    if _live_runs(x.view.shape, x.axes) == _live_runs(shape, axes):
        result = b.reshape(x.view, shape)
        call.bound([x])
        return result
    # Whole rows move together.
    row = 0
    while _is_fixed_row(x.view.shape, x.axes, shape, axes, row + 1):
        row += 1
    old, new = x.view.shape[: x.view.rank - row], shape[: len(shape) - row]
    rows = b.reshape(
        x.view if x.view.is_dense(range(x.view.rank)) else b.copy(x.view), x.view.shape
    )
    call.bound([x])
    rows = b.reshape(rows, (prod(old), *shape[len(new) :]))
    sizes = [Symbolic(axes[n]) if n in axes else size for n, size in enumerate(new)]
    sizes += map(x.size, range(len(old)))

    def source(*numbers: Scalar) -> Scalar:
        places, new_sizes, old_sizes = (
            numbers[: len(new)],
            numbers[len(new) : 2 * len(new)],
            numbers[2 * len(new) :],
        )
        flat = places[0]
        found: Any = 0
        for place, size in zip(places[1:], new_sizes[1:], strict=True):
            flat = flat * size + place
        for size, stride in zip(old_sizes[:0:-1], row_major_strides(old)[:0:-1], strict=True):
            flat, found = flat // size, flat % size * stride + found
        return flat * row_major_strides(old)[0] + found

    operands = [call.sizes.scalar(each) if isinstance(each, Symbolic) else each for each in sizes]
    places = b.pointwise(
        source, *map(Position, range(len(new))), *operands, dtype=DType.I32, shape=new
    )
    return Picks(
        shape, {0: _along_leading(places, shape)}, {n + 1: len(new) + n for n in range(row)}
    ).read(b, rows)


def _along_leading(view: View, shape: Sequence[int]) -> View:
    for _ in shape[view.rank :]:
        view = view.unsqueeze(view.rank)
    return view.expand(shape)


def _live_runs(shape: Sequence[int], axes: Any) -> set[tuple[int, Any]]:
    """Give, for each dynamic axis of a row-major tensor, its period and the live start of that."""
    strides = row_major_strides(shape)
    return {(shape[n] * strides[n], sympy.expand(size * strides[n])) for n, size in axes.items()}


def _is_fixed_row(
    old: Sequence[int], old_axes: Any, new: Sequence[int], axes: Any, row: int
) -> bool:
    is_fixed = len(old) - row not in old_axes and len(new) - row not in axes
    return row < min(len(old), len(new)) and is_fixed and old[-row] == new[-row]


@rule(aten.slice.Tensor)
def slice_(call: Call, x: Dynamic, dim: int, start: Any, end: Any, step: int) -> View:
    axis, start = axis_of(dim, x.view.rank), start or 0
    count, length = call.shape[axis], x.view.shape[axis]
    if isinstance(start, int) and (start >= 0 or axis not in x.axes):
        start = range(length)[start:].start
        if start + (count - 1) * step < length:
            return x.view.slice(axis, start, count, step)
    return _taken(call, x, axis, start, count, step)


@rule(aten.select.int)
def select_(call: Call, x: Dynamic, dim: int, index: Any) -> View:
    axis = axis_of(dim, x.view.rank)
    if isinstance(index, int) and (index >= 0 or axis not in x.axes):
        return x.view.select(axis, index % x.view.shape[axis])
    return _taken(call, x, axis, index, 1, 1).select(axis, 0)


def _taken(call: Call, x: Dynamic, axis: int, start: Any, count: int, step: int) -> View:
    def place(number: Scalar, start: Scalar, size: Scalar) -> Scalar:
        from_end = start + size
        return select(start < 0, select(from_end < 0, 0, from_end), start) + number * step

    b, ends = call.builder, map(call.sizes.scalar, (start, x.size(axis)))
    places = b.pointwise(place, Position(0), *ends, dtype=DType.I64, shape=(count,))
    return Picks.slices(b, x.view, axis, places).read(b, x.view)


@rule(aten.slice_scatter.default, aten.select_scatter.default)
def replace_part(call: Call, x: Dynamic, source: Dynamic, dim: int, start: Any, *rest: Any) -> Any:
    axis, b = axis_of(dim, x.view.rank), call.builder
    if axis not in x.axes and not any(isinstance(each, Symbolic) for each in (start, *rest)):
        return None
    part = source.view if rest else source.view.unsqueeze(axis)
    step = rest[-1] if rest else 1

    def place(number: Scalar, start: Scalar, size: Scalar) -> Scalar:
        return select(start < 0, start + size, start) + number * step

    ends = map(call.sizes.scalar, (start or 0, x.size(axis)))
    places = b.pointwise(place, Position(0), *ends, dtype=DType.I64, shape=part.shape[axis:][:1])
    base = b.copy(x.view)
    call.bound([x])
    result = Picks.slices(b, base, axis, places).write(b, base, b.cast(part, base.dtype), None)
    call.bound([source])
    return result


@rule(aten.cat.default)
def cat(call: Call, parts: Sequence[Dynamic], dim: int) -> View | None:
    """Scatter the parts along a dynamic axis, since where each starts is known only then."""
    b, axis = call.builder, axis_of(dim, len(call.shape))
    if not any(axis in part.axes for part in parts):
        return None
    parts = [part for part in parts if part.view.size]
    lengths = (part.axes.get(axis, part.view.shape[axis]) for part in parts)
    whole = b.full(call.shape, 0, call.dtype)
    call.bound([], whole)
    for part, start in zip(parts, accumulate(lengths, initial=0), strict=False):
        first = call.sizes.scalar(start if isinstance(start, int) else Symbolic(start))
        places = b.pointwise(
            lambda n, first: n + first,
            Position(0),
            first,
            dtype=DType.I64,
            shape=part.view.shape[axis:][:1],
        )
        stored = b.copy(b.cast(part.view, call.dtype)) if 0 in part.view.strides else part.view
        whole = Picks.slices(b, whole, axis, places).write(b, whole, stored, None)
        call.bound([Dynamic(stored, part.axes)])
    return whole


@rule(aten.expand.default, aten.repeat.default)
def expand(call: Call, x: Dynamic, counts: Sequence[Any]) -> View | None:
    if call.operator is aten.expand.default:
        return x.view.expand(call.shape)
    sizes = [1] * (len(counts) - x.view.rank) + [*map(x.size, range(x.view.rank))]
    if all(1 in (size, count) for size, count in zip(sizes, counts, strict=True)):
        return x.view.expand(call.shape)
    return None


@rule(aten.arange.start_step)
def arange(call: Call, start: Any, end: Any, step: Any) -> View:
    ends = (
        call.sizes.scalar(each) if isinstance(each, Symbolic) else each for each in (start, step)
    )

    def element(place: Scalar, start: Any, step: Any) -> Scalar:
        place = place.to(call.dtype) if call.dtype.is_float else place
        return place if (start, step) == (0, 1) else place * step + start

    return call.builder.pointwise(element, Position(0), *ends, dtype=call.dtype, shape=call.shape)


@rule(aten.full.default, aten.full_like.default, aten.scalar_tensor.default)
def full(call: Call, *arguments: Any) -> View:
    return call.sizes.scalar(arguments[-1], call.dtype).expand(call.shape)


@rule(aten.mean.dim, aten.mean.default)
def mean(call: Call, x: Dynamic, dims: Any = None, keeps: bool = False) -> View | None:
    axes, b = axes_of(dims, x.view.rank), call.builder
    if x.axes.keys().isdisjoint(axes):
        return None
    count = call.sizes.scalar(Symbolic(prod(x.axes.get(n, x.view.shape[n]) for n in axes)))
    stored = b.copy(x.view) if 0 in x.view.strides else x.view
    total = b.reduce(Combiner.ADD, lambda each: each, stored, axes=axes, dtype=call.dtype)
    result = b.pointwise(lambda total, count: total / count, total, count, dtype=call.dtype)
    call.bound([Dynamic(stored, x.axes)])
    return b.reshape(result, call.shape)


@rule(aten.convolution.default, aten.max_pool2d_with_indices.default, aten.avg_pool2d.default)
def window(call: Call, x: Dynamic, *rest: Any) -> None:
    """Let a window find padding where an axis ends."""
    if not (axes := [axis for axis in x.axes if axis >= 2]):
        return
    if call.operator is aten.avg_pool2d.default and (rest[3] or (any(rest[2]) and not rest[4])):
        raise Unsupported("that counts only real elements, along an axis whose size is dynamic")
    is_maximum = call.operator is aten.max_pool2d_with_indices.default
    if is_maximum and any(user.args[1] and user.users for user in call.node.users):
        raise Unsupported("with its indices, along an axis whose size is dynamic")
    call.args[0] = call.filled(x, axes, -inf if is_maximum else 0)


@rule(aten.constant_pad_nd.default)
def pad(call: Call, x: Dynamic, widths: Sequence[Any], fill: Any) -> None:
    if any(isinstance(each, Symbolic) for each in (*widths[::2], fill)):
        raise Unsupported("by an amount that is dynamic")
    afters = {x.view.rank - 1 - n: after for n, after in enumerate(widths[1::2])}
    padded = [axis for n, axis in enumerate(afters) if widths[2 * n] or widths[2 * n + 1]]
    call.args[0] = call.filled(x, padded, fill)
    call.args[1] = [
        width
        for axis, before in zip(afters, widths[::2], strict=True)
        for width in (before, call.shape[axis] - x.view.shape[axis] - before)
    ]


@rule(aten.cumsum.default, aten.cumprod.default)
def scan(call: Call, x: Dynamic, dim: int) -> None:
    call.args[0] = call.filled(x, [axis_of(dim, x.view.rank)], 0)


@rule(aten.sort.default, aten.topk.default)
def sort(call: Call, x: Dynamic, *rest: Any) -> None:
    """Fill the axis with what goes last. Equal elements keep their order."""
    dim, descending = rest[1:3] if call.operator is aten.topk.default else rest
    if call.operator is aten.topk.default and isinstance(rest[0], Symbolic):
        raise Unsupported("with a count that is dynamic")
    dtype = x.view.dtype
    last = (Combiner.MAX if descending else Combiner.MIN).identity(dtype)
    fill = nan if dtype.is_float and not descending else last
    call.args[0] = call.filled(x, [axis_of(dim, x.view.rank)], fill)
