"""Softmax and the norms. Their statistics stay in fp32 whatever the tensor's type."""

from collections.abc import Sequence
from math import prod

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.reduction import mean_of
from npucc.compiler.frontend.ops.registry import Result, aten, axes_of, lowers
from npucc.compiler.frontend.scalars import Scalar, apply
from npucc.ir.scalar import Combiner
from npucc.ir.view import View


def _affine(x: Scalar, scale: Scalar | None, shift: Scalar | None) -> Scalar:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


@lowers(aten._softmax.default)
def softmax(b: Builder, result: Result, x: View, dim: int, half_to_float: bool) -> View:
    axes, inner = axes_of(dim, x.rank), result.dtype.compute
    peak = b.reduce(Combiner.MAX, lambda x: x, x, axes=axes, dtype=inner)
    powers = b.pointwise(lambda x, peak: apply("exp", x - peak), x, peak, dtype=inner)
    total = b.reduce(Combiner.ADD, lambda power: power, powers, axes=axes, dtype=inner)
    share = b.pointwise(lambda total: 1 / total, total, dtype=inner)
    return b.pointwise(lambda power, share: power * share, powers, share, dtype=result.dtype)


@lowers(aten._log_softmax.default)
def log_softmax(b: Builder, result: Result, x: View, dim: int, half_to_float: bool) -> View:
    axes, inner = axes_of(dim, x.rank), result.dtype.compute
    peak = b.reduce(Combiner.MAX, lambda x: x, x, axes=axes, dtype=inner)
    total = b.reduce(
        Combiner.ADD, lambda x, m: apply("exp", x - m), x, peak, axes=axes, dtype=inner
    )
    log = b.pointwise(lambda total: apply("log", total), total, dtype=inner)
    return b.pointwise(lambda x, peak, log: x - peak - log, x, peak, log, dtype=result.dtype)


def moments(b: Builder, x: View, axes: Sequence[int], eps: float) -> tuple[View, View]:
    """The mean and 1 / standard deviation along `axes`. Two passes keep the variance exact."""
    inner, count = x.dtype.compute, max(prod(x.shape[axis] for axis in axes), 1)
    mean = mean_of(b, x, axes, inner)
    squares = b.reduce(
        Combiner.ADD, lambda x, m: (x - m) * (x - m), x, mean, axes=axes, dtype=inner
    )
    return mean, b.pointwise(
        lambda total: apply("rsqrt", total / count + eps), squares, dtype=inner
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
    result: Result,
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
    result: Result,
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
    channels = [b.reshape(each, (each.size, *[1] * (x.rank - 2))) for each in (scale, shift)]
    unused = b.full((0,), 0, inner)
    return b.pointwise(_affine, x, *channels, dtype=result.dtype), unused, unused
