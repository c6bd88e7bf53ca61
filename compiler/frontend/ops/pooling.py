"""Pooling: reductions over windows that slide."""

from collections.abc import Sequence
from math import prod
from typing import Any

from npucc.compiler.frontend.builder import Builder, Position, at, axis_loops, order_like
from npucc.compiler.frontend.ops.convolution import window_loops
from npucc.compiler.frontend.ops.pointwise import is_nan
from npucc.compiler.frontend.ops.registry import ResultType, aten, lowers, per_axis
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View, row_major_strides

Ints = Sequence[int]


def _pool(b: Builder, combiner: Combiner, x: View, shape: Ints, rank: int, *geometry: Ints) -> View:
    """Merge windows over the last `rank` axes, given their size, stride, padding and dilation."""
    places, taps, coords = window_loops(shape[-rank:], *geometry)
    leading = axis_loops(shape[:-rank])
    source = at(x, [*leading, *coords], combiner.identity(x.dtype))
    output = at(b.new(shape, x.dtype.compute, order_like(x)), [*leading, *places])
    return b.generic(leading | places | taps, lambda element: element, [source], output, combiner)


def max_pool(rank: int, plain: Any, with_indices: Any) -> None:
    @lowers(plain)
    def peaks(
        b: Builder, result: ResultType, x: View, size: Ints, stride: Ints, *rest: Any
    ) -> View:
        found = _pool(b, Combiner.MAX, x, result.shape, rank, size, stride or size, *rest[:2])
        return b.cast(found, result.dtype)

    @lowers(with_indices)
    def both(
        b: Builder, result: ResultType, x: View, size: Ints, stride: Ints, *rest: Any
    ) -> list[View]:
        found = peaks(b, result, x, size, stride, *rest)
        return [found, _peak_places(b, x, found, rank, size, stride or size, *rest[:2])]


def _peak_places(b: Builder, x: View, peaks: View, rank: int, *geometry: Ints) -> View:
    """Return where in its plane each window's first greatest element stands."""
    places, taps, coords = window_loops(peaks.shape[-rank:], *geometry)
    leading, plane = axis_loops(peaks.shape[:-rank]), x.shape[-rank:]
    loops = leading | places | taps
    flat = Affine.sum(c * s for c, s in zip(coords, row_major_strides(plane), strict=True))
    # Padding ties with a peak of -inf. After the plane it loses anyway, but not before it.
    early = [coord for coord in coords if coord.constant < 0]

    def place(element: Scalar, peak: Scalar, flat: Scalar, *early: Scalar) -> Scalar:
        is_peak = element.eq(peak) | is_nan(element)
        for coord in early:
            is_peak &= coord >= 0
        return select(is_peak, flat, prod(plane))

    source = at(x, [*leading, *coords], Combiner.MAX.identity(x.dtype))
    output = at(b.new(peaks.shape, DType.I64, order_like(peaks)), [*leading, *places])
    operands: list[Any] = [source, at(peaks, [*leading, *places]), flat, *early]
    return b.generic(loops, place, operands, output, Combiner.MIN)


def average_pool(rank: int, operator: Any) -> None:
    @lowers(operator)
    def lowering(b: Builder, result: ResultType, x: View, *settings: Any) -> View:
        size, stride, padding, *_ = settings
        totals = _pool(b, Combiner.ADD, x, result.shape, rank, size, stride or size, padding, [1])
        return window_average(b, totals, x.shape, result.dtype, rank, *settings)


def window_average(
    b: Builder, totals: View, input_shape: Ints, dtype: DType, rank: int, *settings: Any
) -> View:
    """Divide each element by the size of its window, for average pooling with these settings."""
    size, stride, padding, _, counts_padding, divisor = settings
    sizes, steps, pads = (per_axis(each, rank) for each in (size, stride or size, padding))

    def window_size(axis: int, place: Scalar) -> Scalar | int:
        margin = pads[axis] if counts_padding else 0
        lowest, limit = -margin, input_shape[axis] + margin
        last_stop = (totals.shape[axis] - 1) * steps[axis] - pads[axis] + sizes[axis]
        if lowest <= -pads[axis] and last_stop <= limit:
            return sizes[axis]
        start = place * steps[axis] - pads[axis]
        return apply("min", start + sizes[axis], limit) - apply("max", start, lowest)

    def average(total: Scalar, *places: Scalar) -> Scalar:
        count: Any = divisor or prod(window_size(*each) for each in enumerate(places, -rank))
        return total / count if total.dtype.is_float else apply("trunc", total / (count * 1.0))

    return b.pointwise(average, totals, *map(Position, range(-rank, 0)), dtype=dtype)


max_pool(2, aten.max_pool2d.default, aten.max_pool2d_with_indices.default)
max_pool(3, aten.max_pool3d.default, aten.max_pool3d_with_indices.default)
average_pool(2, aten.avg_pool2d.default)
average_pool(3, aten.avg_pool3d.default)
