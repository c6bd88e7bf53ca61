"""Pooling: reductions over windows that slide."""

from collections.abc import Sequence
from math import prod
from typing import Any

from npucc.compiler.frontend.builder import Builder, Position, at, axis_loops, order_like
from npucc.compiler.frontend.ops.contraction import window_loops
from npucc.compiler.frontend.ops.reduction import mean_of
from npucc.compiler.frontend.ops.registry import Result, aten, lowers, per_axis
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.ir.scalar import Combiner
from npucc.ir.view import View

Ints = Sequence[int]


def _pool(b: Builder, combiner: Combiner, x: View, shape: Ints, rank: int, *geometry: Ints) -> View:
    """Merge windows over the last `rank` axes, given their size, stride, padding and dilation."""
    places, taps, coords = window_loops(shape[-rank:], *geometry)
    leading = axis_loops(shape[:-rank])
    source = at(x, [*leading, *coords], combiner.identity(x.dtype))
    output = at(b.new(shape, x.dtype.compute, order_like(x)), [*leading, *places])
    return b.generic(leading | places | taps, lambda element: element, [source], output, combiner)


def max_pool(rank: int, operator: Any) -> None:
    @lowers(operator)
    def lowering(b: Builder, result: Result, x: View, size: Ints, stride: Ints, *rest: Any) -> View:
        padding, dilation, _ = rest
        peaks = _pool(
            b, Combiner.MAX, x, result.shape, rank, size, stride or size, padding, dilation
        )
        return b.cast(peaks, result.dtype)


def average_pool(rank: int, operator: Any) -> None:
    @lowers(operator)
    def lowering(
        b: Builder, result: Result, x: View, size: Ints, stride: Ints, padding: Ints, *rest: Any
    ) -> View:
        _, counts_padding, divisor = rest
        sizes, steps, pads = (per_axis(each, rank) for each in (size, stride or size, padding))
        totals = _pool(b, Combiner.ADD, x, result.shape, rank, sizes, steps, pads, [1])

        def window_size(axis: int, place: Scalar) -> Scalar | int:
            margin = pads[axis] if counts_padding else 0
            lowest, limit = -margin, x.shape[axis] + margin
            last_stop = (result.shape[axis] - 1) * steps[axis] - pads[axis] + sizes[axis]
            if lowest <= -pads[axis] and last_stop <= limit:
                return sizes[axis]
            start = place * steps[axis] - pads[axis]
            return apply("min", start + sizes[axis], limit) - apply("max", start, lowest)

        def average(total: Scalar, *places: Scalar) -> Scalar:
            count: Any = divisor or prod(window_size(*each) for each in enumerate(places, -rank))
            return total / count if total.dtype.is_float else apply("trunc", total / (count * 1.0))

        return b.pointwise(average, totals, *map(Position, range(-rank, 0)), dtype=result.dtype)


max_pool(2, aten.max_pool2d.default)
max_pool(3, aten.max_pool3d.default)
average_pool(2, aten.avg_pool2d.default)
average_pool(3, aten.avg_pool3d.default)


@lowers(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(b: Builder, result: Result, x: View, sizes: Ints) -> View:
    for axis in range(x.rank - len(sizes), x.rank):
        length, count = x.shape[axis], result.shape[axis]
        if length % count == 0 and length > count:
            x = mean_of(b, x.split_axis(axis, count), [axis + 1], x.dtype.compute).select(
                axis + 1, 0
            )
        elif length != count:
            x = _uneven_means(b, x, axis, count)
    return b.cast(x, result.dtype)


def _uneven_means(b: Builder, x: View, axis: int, count: int) -> View:
    """Means over windows whose edges are not evenly spaced: each one masks the whole axis."""
    length = x.shape[axis]

    def share(element: Scalar, window: Scalar, place: Scalar) -> Scalar:
        start, stop = window * length // count, ((window + 1) * length + count - 1) // count
        return select((start <= place) & (place < stop), element / (stop - start), 0.0)

    spread = x.unsqueeze(axis).expand((*x.shape[:axis], count, *x.shape[axis:]))
    operands = (spread, Position(axis), Position(axis + 1))
    return b.reduce(Combiner.ADD, share, *operands, axes=[axis + 1], dtype=x.dtype).select(
        axis + 1, 0
    )
