"""Resizing and adaptive pooling. Along each axis in turn, an output is a mix of a few inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, gcd
from typing import Any

import numpy as np

from npucc.compiler.frontend.builder import Builder, Unsupported, at, axis_loops, order_like
from npucc.compiler.frontend.ops.indexing import Picks
from npucc.compiler.frontend.ops.pointwise import is_nan
from npucc.compiler.frontend.ops.reduction import mean_of
from npucc.compiler.frontend.ops.registry import ResultType, aten, lowers
from npucc.compiler.frontend.scalars import Scalar, select
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View

Ints = Sequence[int]
# For each output, a row of input positions and a row of their weights.
Taps = tuple[np.ndarray, np.ndarray]
# Gives the taps from the input's length, the output's, the scale factor and align_corners.
Filter = Callable[[int, int, float | None, bool], Taps]


def _table(b: Builder, values: np.ndarray, dtype: DType) -> View:
    return b.constant(values.shape, dtype, partial(values.astype, dtype.numpy))


def _gathered(b: Builder, x: View, axis: int, positions: np.ndarray) -> View:
    """Return `x` with `axis` replaced by the axes of `positions`."""
    picks = Picks.advanced(x, [*[None] * axis, _table(b, positions, DType.I32)])
    added = positions.ndim - 1
    order = [old + added * (old > axis) for old in order_like(x)]
    after = order.index(axis) + 1
    order[after:after] = range(axis + 1, axis + 1 + added)
    return replace(picks, wraps=False).read(b, x, order)


def resample(b: Builder, x: View, axis: int, taps: Taps) -> View:
    """Take weighted sums along `axis`: by a sliding window if the taps are even, else gathered."""
    positions, weights = taps
    length, (count, width) = x.shape[axis], positions.shape
    periods = gcd(length, count)
    offsets = positions - (np.arange(count) // (count // periods) * (length // periods))[:, None]
    first, band = int(offsets.min()), int(offsets.max() - offsets.min()) + 1
    dtype = x.dtype.compute

    def weighted(element: Scalar, weight: Scalar) -> Scalar:
        return select(weight.eq(0), 0.0, element * weight)  # an infinity must not spread

    if band > 2 * width + 1:
        table = b.reshape(_table(b, weights, dtype), (count, width, *[1] * (x.rank - axis - 1)))
        near = _gathered(b, x, axis, positions)
        return b.reduce(Combiner.ADD, weighted, near, table, axes=[axis + 1], dtype=dtype).select(
            axis + 1, 0
        )
    banded = np.zeros((count, band))
    np.add.at(banded, (np.arange(count)[:, None], offsets - first), weights)
    loops = axis_loops(x.shape)
    period, source, target = f"i{axis}", [*map(Affine.of, loops)], [*map(Affine.of, loops)]
    source[axis] = source[axis] * (length // periods) + Affine.of("tap") + first
    target[axis] = target[axis] * (count // periods) + Affine.of("phase")
    output = b.new((*x.shape[:axis], count, *x.shape[axis + 1 :]), dtype, order_like(x))
    return b.generic(
        loops | {period: periods, "phase": count // periods, "tap": band},
        weighted,
        [at(x, source), at(_table(b, banded, dtype), [target[axis], "tap"])],
        at(output, target),
        Combiner.ADD,
    )


def _spacing(length: int, count: int, factor: float | None, aligns_corners: bool) -> float:
    """Return the distance in the input between neighbouring outputs."""
    if aligns_corners:
        return (length - 1) / (count - 1) if count > 1 else 0.0
    return 1 / factor if factor else length / count


def _centres(length: int, count: int, factor: float | None, aligns_corners: bool) -> np.ndarray:
    half = 0.0 if aligns_corners else 0.5
    spacing = _spacing(length, count, factor, aligns_corners)
    return ((np.arange(count) + half) * spacing - half)[:, None]


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(distance), 0)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Evaluate Keys' cubic convolution kernel."""
    d = np.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return np.where(d < 1, near, np.where(d < 2, far, 0))


def _linear_taps(length: int, count: int, factor: float | None, aligns_corners: bool) -> Taps:
    centres = _centres(length, count, None if length == count else factor, aligns_corners)
    positions = np.floor(centres).astype(int) + np.arange(2)
    return positions.clip(0, length - 1), _triangle(positions - centres)


def _cubic_taps(length: int, count: int, factor: float | None, aligns_corners: bool) -> Taps:
    centres = _centres(length, count, factor, aligns_corners)
    positions = np.floor(centres).astype(int) + np.arange(-1, 3)
    return positions.clip(0, length - 1), _cubic(positions - centres, -0.75)


def _antialiased(kernel: Callable[[np.ndarray], np.ndarray], radius: int) -> Filter:
    """Compute the taps of an antialiased resize.

    When shrinking, the kernel is stretched over all the inputs that an output stands for.
    """

    def taps(length: int, count: int, factor: float | None, aligns_corners: bool) -> Taps:
        spacing = _spacing(length, count, factor, aligns_corners)
        stretch, centres = max(spacing, 1), ((np.arange(count) + 0.5) * spacing - 0.5)[:, None]
        reach = ceil(radius * stretch)
        positions = np.floor(centres).astype(int) + np.arange(1 - reach, reach + 1)
        weights = kernel((positions - centres) / stretch) * (positions >= 0) * (positions < length)
        return positions.clip(0, length - 1), weights / weights.sum(1, keepdims=True)

    return taps


def _factors(rank: int, given: Sequence[Any]) -> list[float | None]:
    """Return the scale factors, which `.vec` overloads give as one optional list."""
    is_one_list = len(given) == 1 and not isinstance(given[0], float)
    return list(given[0] or [None] * rank) if is_one_list else list(given)


def _spread_back(b: Builder, gradient: View, result: ResultType, taps: dict[int, Taps]) -> View:
    """Return the gradient of resampling these axes: each input mixes the outputs that it fed."""
    for axis, (positions, weights) in taps.items():
        length = result.shape[axis]
        outputs, _ = np.nonzero(weights)
        inputs, weights = positions[weights != 0], weights[weights != 0]
        firsts = np.minimum(np.arange(length) * len(positions) // length, len(positions) - 1)
        firsts[inputs[::-1]] = outputs[::-1]
        offsets = outputs - firsts[inputs]
        mixes = np.zeros((length, offsets.max() + 1))
        np.add.at(mixes, (inputs, offsets), weights)
        sources = np.minimum(firsts[:, None] + np.arange(mixes.shape[1]), len(positions) - 1)
        gradient = resample(b, gradient, axis, (sources, mixes))
    return b.cast(gradient, result.dtype)


def _backward(operators: Sequence[Any]) -> list[Any]:
    return [getattr(aten, f"{each.__name__}_backward").default for each in operators]


def interpolation(taps: Filter, *operators: Any) -> None:
    @lowers(*_backward(operators))
    def backward(b: Builder, result: ResultType, gradient: View, *settings: Any) -> View:
        _, _, aligns, *factors = settings
        by_axis = {
            axis: taps(result.shape[axis], gradient.shape[axis], factor, aligns)
            for axis, factor in enumerate(factors, 2)
        }
        return _spread_back(b, gradient, result, by_axis)

    @lowers(*(overload for each in operators for overload in (each.default, each.vec)))
    def lowering(
        b: Builder, result: ResultType, x: View, _: Any, aligns: bool, *factors: Any
    ) -> View:
        if not x.dtype.is_float:
            raise Unsupported("on integers")
        for axis, factor in reversed(list(enumerate(_factors(x.rank - 2, factors), 2))):
            x = resample(b, x, axis, taps(x.shape[axis], result.shape[axis], factor, aligns))
        return b.cast(x, result.dtype)


def nearest(offset: float, *operators: Any) -> None:
    def neighbours(length: int, count: int, factor: float | None) -> np.ndarray:
        # PyTorch rounds in float32, and its choice of neighbour must be ours.
        spacing = np.float32(_spacing(length, count, factor, False))
        positions = ((np.arange(count) + offset) * spacing).astype(np.float32).astype(int)
        return positions.clip(0, length - 1)

    @lowers(*_backward(operators))
    def backward(b: Builder, result: ResultType, gradient: View, *settings: Any) -> View:
        by_axis = {}
        for axis, factor in enumerate(settings[2:], 2):
            positions = neighbours(result.shape[axis], gradient.shape[axis], factor)[:, None]
            by_axis[axis] = positions, np.ones(positions.shape)
        return _spread_back(b, gradient, result, by_axis)

    @lowers(*(overload for each in operators for overload in (each.default, each.vec)))
    def lowering(b: Builder, result: ResultType, x: View, _: Any, *factors: Any) -> View:
        order = order_like(x)
        repeats = [1] * x.rank
        for axis, factor in enumerate(_factors(x.rank - 2, factors), 2):
            length, count = x.shape[axis], result.shape[axis]
            positions = neighbours(length, count, factor)
            if np.array_equal(positions, np.arange(length).repeat(count // length)):
                repeats[axis] = count // length
            else:
                x = _gathered(b, x, axis, positions)
        return x if x.shape == result.shape else _repeated(b, x, repeats, order)


def _repeated(b: Builder, x: View, repeats: Ints, order: Ints) -> View:
    loops, copies = axis_loops(x.shape), {f"copy{axis}": n for axis, n in enumerate(repeats)}
    output = b.new([size * n for size, n in zip(x.shape, repeats, strict=True)], x.dtype, order)
    coords = [Affine.of(i) * copies[c] + Affine.of(c) for i, c in zip(loops, copies, strict=True)]
    return b.generic(loops | copies, lambda element: element, [at(x, loops)], at(output, coords))


interpolation(
    _linear_taps, aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d
)
interpolation(_cubic_taps, aten.upsample_bicubic2d)
interpolation(_antialiased(_triangle, 1), aten._upsample_bilinear2d_aa)
interpolation(_antialiased(partial(_cubic, a=-0.5), 2), aten._upsample_bicubic2d_aa)
nearest(0, aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
nearest(
    0.5,
    aten._upsample_nearest_exact1d,
    aten._upsample_nearest_exact2d,
    aten._upsample_nearest_exact3d,
)


def _adaptive_taps(length: int, count: int) -> Taps:
    """Return windows that cover the axis as evenly as can be.

    A short one repeats its last position.
    """
    starts = np.arange(count)[:, None] * length // count
    stops = -(np.arange(1, count + 1)[:, None] * -length // count)
    positions = starts + np.arange((stops - starts).max())
    return np.minimum(positions, stops - 1), (positions < stops) / (stops - starts)


@lowers(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(b: Builder, result: ResultType, x: View, sizes: Ints) -> View:
    if 0 in result.shape:
        return b.full(result.shape, 0, result.dtype)
    for axis in range(x.rank - len(sizes), x.rank):
        length, count = x.shape[axis], result.shape[axis]
        if length % count:
            x = resample(b, x, axis, _adaptive_taps(length, count))
        elif length > count:
            means = mean_of(b, x.split_axis(axis, count), [axis + 1], x.dtype.compute)
            x = means.select(axis + 1, 0)
    return b.cast(x, result.dtype)


@lowers(aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d_backward.default)
def adaptive_average_pool_gradient(b: Builder, result: ResultType, gradient: View, x: View) -> View:
    sizes = enumerate(zip(x.shape, gradient.shape, strict=True))
    by_axis = {axis: _adaptive_taps(*pair) for axis, pair in sizes if pair[0] != pair[1]}
    return _spread_back(b, gradient, result, by_axis)


@lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(b: Builder, result: ResultType, x: View, sizes: Ints) -> list[View]:
    if 0 in result.shape:
        return [b.full(result.shape, 0, dtype) for dtype in (x.dtype, DType.I64)]
    first, places = x.rank - len(sizes), np.zeros((), int)
    for axis, length in enumerate(x.shape[first:], first):
        count, here = result.shape[axis], 2 * axis - first
        positions, _ = _adaptive_taps(length, count)
        x = _gathered(b, x, here, positions) if length % count else x.split_axis(here, count)
        places = places[..., None, None] * length + positions
    taps = range(first + 1, x.rank, 2)
    peaks = b.reduce(Combiner.MAX, lambda element: element, x, axes=taps, dtype=x.dtype)
    found = b.reduce(
        Combiner.MIN,
        lambda element, peak, place: select(
            element.eq(peak) | is_nan(element), place, places.max().item()
        ),
        *(x, peaks, _table(b, places, DType.I32)),
        axes=taps,
        dtype=DType.I64,
    )
    return [b.reshape(each, result.shape) for each in (b.cast(peaks, x.dtype), found)]
