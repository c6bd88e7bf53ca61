"""Softmax and the norms. Their statistics stay in fp32 whatever the tensor's type."""

from collections.abc import Sequence
from typing import Any

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.convolution import per_channel
from npucc.compiler.frontend.ops.reduction import spread_of
from npucc.compiler.frontend.ops.registry import ResultType, aten, axes_of, lowers
from npucc.compiler.frontend.scalars import Scalar, apply
from npucc.ir.scalar import Combiner
from npucc.ir.view import View


def _affine(x: Scalar, scale: Scalar | None, shift: Scalar | None) -> Scalar:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


@lowers(aten._softmax.default)
def softmax(b: Builder, result: ResultType, x: View, dim: int, half_to_float: bool) -> View:
    axes, inner = axes_of(dim, x.rank), result.dtype.compute
    peak = b.reduce(Combiner.MAX, lambda x: x, x, axes=axes, dtype=inner)
    powers = b.pointwise(lambda x, peak: apply("exp", x - peak), x, peak, dtype=inner)
    total = b.reduce(Combiner.ADD, lambda power: power, powers, axes=axes, dtype=inner)
    share = b.pointwise(lambda total: 1 / total, total, dtype=inner)
    return b.pointwise(lambda power, share: power * share, powers, share, dtype=result.dtype)


@lowers(aten._log_softmax.default)
def log_softmax(b: Builder, result: ResultType, x: View, dim: int, half_to_float: bool) -> View:
    axes, inner = axes_of(dim, x.rank), result.dtype.compute
    peak = b.reduce(Combiner.MAX, lambda x: x, x, axes=axes, dtype=inner)
    total = b.reduce(
        Combiner.ADD, lambda x, m: apply("exp", x - m), x, peak, axes=axes, dtype=inner
    )
    log = b.pointwise(lambda total: apply("log", total), total, dtype=inner)
    return b.pointwise(lambda x, peak, log: x - peak - log, x, peak, log, dtype=result.dtype)


def moments(b: Builder, x: View, axes: Sequence[int], eps: float) -> tuple[View, View]:
    """Return the mean and 1 / standard deviation along `axes`."""
    mean, squares, count = spread_of(b, x, axes)
    return mean, _inverse_std(b, squares, count, eps)


def _inverse_std(b: Builder, squares: View, count: int, eps: float) -> View:
    return b.pointwise(
        lambda total: apply("rsqrt", total / max(count, 1) + eps), squares, dtype=squares.dtype
    )


def normalized(
    b: Builder, x: View, mean: View, inverse_std: View, weight: View | None, bias: View | None
) -> View:
    def normalize(x: Scalar, mean: Scalar, inverse_std: Scalar, *affine: Scalar | None) -> Scalar:
        return _affine((x - mean) * inverse_std, *affine)

    return b.pointwise(normalize, x, mean, inverse_std, weight, bias, dtype=x.dtype)


@lowers(aten.native_layer_norm.default)
def layer_norm(
    b: Builder,
    result: ResultType,
    x: View,
    shape: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: float,
) -> tuple[View, View, View]:
    mean, inverse_std = moments(b, x, range(x.rank - len(shape), x.rank), eps)
    return normalized(b, x, mean, inverse_std, weight, bias), mean, inverse_std


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    b: Builder,
    result: ResultType,
    x: View,
    weight: View | None,
    bias: View | None,
    mean: View,
    variance: View,
    momentum: float,
    eps: float,
) -> tuple[View, View, View]:
    inner = x.dtype.compute
    scale = b.pointwise(
        lambda v, w: _affine(apply("rsqrt", v + eps), w, None), variance, weight, dtype=inner
    )
    shift = b.pointwise(lambda m, s, bias: _affine(-m, s, bias), mean, scale, bias, dtype=inner)
    channels = [per_channel(b, each, x.rank) for each in (scale, shift)]
    unused = b.full((0,), 0, inner)
    return b.pointwise(_affine, x, *channels, dtype=result.dtype), unused, unused


@lowers(aten._native_batch_norm_legit_functional.default)
def batch_norm_with_update(
    b: Builder,
    result: ResultType,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View,
    running_variance: View,
    is_training: bool,
    momentum: float,
    eps: float,
) -> tuple[View, ...]:
    running = (running_mean, running_variance)
    if not is_training:
        return *batch_norm(b, result, x, weight, bias, *running, momentum, eps), *running
    mean, inverse_std, squares = _batch_statistics(b, x, eps)

    def moved(old: View, new: View, scale: float) -> View:
        return b.pointwise(
            lambda old, new: old * (1 - momentum) + new * (momentum * scale),
            old,
            new,
            dtype=old.dtype,
        )

    freedom = max(x.size // max(x.shape[1], 1) - 1, 1)
    running = (moved(running_mean, mean, 1), moved(running_variance, squares, 1 / freedom))
    # Last, so that no small op stands between it and the activation that it can fuse with.
    return _by_channel(b, x, mean, inverse_std, weight, bias), mean, inverse_std, *running


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    b: Builder,
    result: ResultType,
    x: View,
    weight: View | None,
    bias: View | None,
    *settings: float,
) -> tuple[View, ...]:
    mean, inverse_std, _ = _batch_statistics(b, x, eps=settings[-1])
    return _by_channel(b, x, mean, inverse_std, weight, bias), mean, inverse_std


def _batch_statistics(b: Builder, x: View, eps: float) -> list[View]:
    """Return each channel's mean, 1 / deviation and sum of squares."""
    mean, squares, count = spread_of(b, x, [0, *range(2, x.rank)])
    inverse_std = _inverse_std(b, squares, count, eps)
    return [b.reshape(each, x.shape[1:2]) for each in (mean, inverse_std, squares)]


def _by_channel(b: Builder, x: View, *statistics_and_affine: View | None) -> View:
    operands: list[Any] = [per_channel(b, each, x.rank) for each in statistics_and_affine]
    return normalized(b, x, *operands)


@lowers(aten.native_group_norm.default)
def group_norm(
    b: Builder, result: ResultType, x: View, weight: View | None, bias: View | None, *settings: Any
) -> tuple[View, ...]:
    batch, channels, _, groups, eps = settings
    grouped = x.split_axis(1, groups)
    mean, inverse_std = moments(b, grouped, range(2, grouped.rank), eps)
    shape = (groups, channels // groups, *[1] * (x.rank - 2))
    weight, bias = (each and b.reshape(each, shape) for each in (weight, bias))
    y = b.reshape(normalized(b, grouped, mean, inverse_std, weight, bias), x.shape)
    return y, b.reshape(mean, (batch, groups)), b.reshape(inverse_std, (batch, groups))
