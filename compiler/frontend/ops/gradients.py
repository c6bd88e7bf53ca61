"""The backward operators that PyTorch cannot decompose, or decomposes into many passes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from npucc.compiler.frontend.builder import Builder, Region, Unsupported, at, axis_loops, order_like
from npucc.compiler.frontend.ops.composite import bags_of
from npucc.compiler.frontend.ops.convolution import (
    Phase,
    convolution,
    grouped,
    per_channel,
    stride_phases,
    transposed_convolution,
    window_loops,
)
from npucc.compiler.frontend.ops.pooling import window_average
from npucc.compiler.frontend.ops.registry import ResultType, aten, decomposes, lowers, per_axis
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.ir.affine import Affine
from npucc.ir.scalar import Combiner
from npucc.ir.view import View, row_major_strides

Ints = Sequence[int]
_MEAN = 1  # as ATen numbers the reductions of a loss


@lowers(aten.convolution_backward.default)
def convolution_gradients(
    b: Builder, _: ResultType | None, gradient: View, x: View, weight: View, *settings: Any
) -> list[View | None]:
    _, *geometry, is_transposed, _, groups, wanted = settings
    like_x, of_x, of_weight, of_bias = ResultType(x.shape, x.dtype), None, None, None
    if wanted[0] and is_transposed:
        of_x = convolution(b, like_x, gradient, weight, None, *geometry, False, [0], groups)  # type: ignore[call-arg]
    elif wanted[0]:
        of_x = transposed_convolution(b, like_x, gradient, weight, None, *geometry, groups)  # type: ignore[call-arg]
    if wanted[1]:
        small, large = (x, gradient) if is_transposed else (gradient, x)
        of_weight = _weight_gradient(b, small, large, weight, groups, *geometry)
    if wanted[2]:
        of_bias = _as_parameter(b, _channel_sums(b, lambda g: g, gradient), weight)
    return [of_x, of_weight, of_bias]


def _weight_gradient(
    b: Builder, small: View, large: View, weight: View, groups: int, *geometry: Ints
) -> View:
    """Sum the convolution's own loops over places. `small` has one element for each window."""
    batch, channels, *sizes = small.shape
    places, taps, coords = window_loops(sizes, weight.shape[2:], *geometry)
    inputs, outputs = weight.shape[1], channels // groups
    result = b.new(weight.shape, weight.dtype.accumulator, order_like(weight))
    sums = b.contract(
        {"g": groups} | taps | {"c": inputs, "o": outputs, "n": batch} | places,
        at(small, ["n", grouped("o", outputs), *places]),
        at(large, ["n", grouped("c", inputs), *coords]),
        at(result, [grouped("o", outputs), "c", *taps]),
    )
    return b.cast(sums, weight.dtype)


def _channel_sums(b: Builder, function: Callable[..., Scalar], first: View, *rest: View) -> View:
    axes = [0, *range(2, first.rank)]
    return b.reduce(Combiner.ADD, function, first, *rest, axes=axes, dtype=first.dtype)


def _as_parameter(b: Builder, sums: View, like: View) -> View:
    return b.reshape(b.cast(sums, like.dtype), (sums.size,))


@lowers(aten.native_batch_norm_backward.default)
def batch_norm_gradients(
    b: Builder, _: ResultType | None, gradient: View, x: View, weight: View | None, *rest: Any
) -> list[View | None]:
    """Compute the sums that are also the parameters' gradients, and then the input's gradient."""
    running_mean, running_variance, mean, inverse_std, is_training, eps, wanted = rest
    if not is_training:
        mean, inner = running_mean, x.dtype.compute
        inverse_std = b.pointwise(lambda v: apply("rsqrt", v + eps), running_variance, dtype=inner)
    mean, inverse_std, scale = (per_channel(b, v, x.rank) for v in (mean, inverse_std, weight))
    assert mean is not None
    count, inner = max(x.size // max(x.shape[1], 1), 1), x.dtype.compute
    of_bias = _channel_sums(b, lambda g: g, gradient)
    products = _channel_sums(b, lambda g, x, mean: g * (x - mean), gradient, x, mean)
    of_weight = b.pointwise(lambda p, r: p * r, products, inverse_std, dtype=inner)
    gain = b.pointwise(lambda r, w: r if w is None else r * w, inverse_std, scale, dtype=inner)
    if is_training:
        slope = b.pointwise(lambda w, r: w * r * (1 / count), of_weight, inverse_std, dtype=inner)
        shift = b.pointwise(lambda total: total * (1 / count), of_bias, dtype=inner)
        of_x = b.pointwise(
            lambda x, g, mean, slope, shift, gain: (g - shift - (x - mean) * slope) * gain,
            *(x, gradient, mean, slope, shift, gain),
            dtype=x.dtype,
        )
    else:
        of_x = b.pointwise(lambda g, gain: g * gain, gradient, gain, dtype=x.dtype)
    found = [of_x, *(_as_parameter(b, each, weight or x) for each in (of_weight, of_bias))]
    return [view if is_wanted else None for view, is_wanted in zip(found, wanted, strict=True)]


def _from_windows(
    b: Builder, gradient: View, x: View, peaks: View | None, rank: int, *geometry: Ints
) -> View:
    """Return, for each element of `x`, the sum over the windows that cover it, or that peak at it.

    It gathers, one phase of the stride at a time, so no address depends on the data.
    """
    leading, plane, order = axis_loops(x.shape[:-rank]), x.shape[-rank:], order_like(x)
    axes = map(stride_phases, range(-rank, 0), plane, *(per_axis(g, rank) for g in geometry))

    def part(phases: Sequence[Phase]) -> Region:
        shape = (*x.shape[:-rank], *(len(phase.outputs) for phase in phases))
        loops = {loop: extent for phase in phases for loop, extent in phase.loops.items()}
        window: list[Affine | str] = [*leading, *(phase.source for phase in phases)]
        coords = (phase.output * phase.outputs.step + phase.outputs.start for phase in phases)
        flat = Affine.sum(c * s for c, s in zip(coords, row_major_strides(plane), strict=True))
        output = at(b.new(shape, x.dtype.compute, order), [*leading, *(p.output for p in phases)])
        sums = b.generic(
            leading | loops,
            lambda g, *places: select(places[0].eq(places[1]), g, 0.0) if places else g,
            [at(gradient, window), *((at(peaks, window), flat) if peaks else ())],
            output,
            Combiner.ADD,
        )
        positions = {axis: phase.outputs for axis, phase in enumerate(phases, x.rank - rank)}
        return positions, b.cast(sums, x.dtype)

    every_phase = list(product(*axes))
    if len(every_phase) == 1:
        return part(every_phase[0])[1]
    return b.assembled(x.shape, x.dtype, order, map(part, every_phase))


def pooling_gradients(rank: int, of_maximum: Any, of_average: Any) -> None:
    @lowers(of_maximum)
    def maximum(b: Builder, _: ResultType, gradient: View, x: View, *settings: Any) -> View:
        size, stride, padding, dilation, _, peaks = settings
        return _from_windows(b, gradient, x, peaks, rank, size, stride or size, padding, dilation)

    @lowers(of_average)
    def average(b: Builder, _: ResultType, gradient: View, x: View, *settings: Any) -> View:
        size, stride, padding = settings[:3]
        shares = window_average(b, gradient, x.shape, x.dtype.compute, rank, *settings)
        return _from_windows(b, shares, x, None, rank, size, stride or size, padding, [1])


pooling_gradients(
    2, aten.max_pool2d_with_indices_backward.default, aten.avg_pool2d_backward.default
)
pooling_gradients(
    3, aten.max_pool3d_with_indices_backward.default, aten.avg_pool3d_backward.default
)


def _scattered_to_peaks(rank: int, gradient: Tensor, x: Tensor, peaks: Tensor) -> Tensor:
    flat = torch.zeros_like(x).flatten(-rank)
    return flat.scatter_add(-1, peaks.flatten(-rank), gradient.flatten(-rank)).reshape(x.shape)


decomposes(aten.adaptive_max_pool2d_backward.default)(partial(_scattered_to_peaks, 2))
decomposes(aten.adaptive_max_pool3d_backward.default)(partial(_scattered_to_peaks, 3))


@decomposes(
    aten.replication_pad1d_backward.default,
    aten.replication_pad2d_backward.default,
    aten.replication_pad3d_backward.default,
)
def replication_pad_gradient(gradient: Tensor, x: Tensor, padding: Ints) -> Tensor:
    for axis, before in zip(range(-1, -4, -1), padding[::2], strict=False):
        shape = list(gradient.shape)
        places = torch.arange(shape[axis], device=x.device) - before
        shape[axis] = x.shape[axis]
        places = places.clamp(0, shape[axis] - 1)
        gradient = gradient.new_zeros(shape).index_add(axis, places, gradient)
    return gradient


@decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def likelihood_gradient(gradient: Tensor, x: Tensor, labels: Tensor, *rest: Any) -> Tensor:
    """Compare each class with the label, where PyTorch scatters into a dense tensor of zeros."""
    weights, reduction, ignored, total_weight = rest
    axis = min(x.dim() - 1, 1)
    labels = labels.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    gradient = gradient.reshape(labels.shape) if gradient.dim() else gradient
    gradient = gradient / total_weight if reduction == _MEAN else gradient
    is_counted = labels != ignored
    if weights is not None:
        gradient = gradient * weights[torch.where(is_counted, labels, 0)]
    classes = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.dim() - axis - 1))
    return torch.where(classes == labels, torch.where(is_counted, -gradient, 0), 0).to(x.dtype)


@decomposes(aten._embedding_bag_backward.default)
def embedding_bag_gradient(gradient: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    """Give each id's row the gradient of its bag."""
    _, sizes, _, rows, scales_gradients, mode, is_sparse, weights, *padding_id = rest
    if mode == 2 or scales_gradients or is_sparse:
        raise Unsupported("with mode='max', scale_grad_by_freq or sparse")
    if mode == 1:
        gradient = gradient / sizes.clamp(min=1)[:, None]
    with_spare_bag = torch.nn.functional.pad(gradient, (0, 0, 0, 1))
    shares = with_spare_bag.index_select(0, bags_of(ids, offsets))
    shares = shares if weights is None else shares * weights[:, None]
    if padding_id and padding_id[0] >= 0:
        shares = torch.where(ids[:, None] == padding_id[0], 0.0, shares)
    return gradient.new_zeros(rows, gradient.shape[1]).index_add(0, ids, shares)
