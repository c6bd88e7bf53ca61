"""The operators of int8 arithmetic, each with its meaning in PyTorch and its lowering.

PyTorch has no portable ones with int32 sums. Float64 holds those sums exactly.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.registry import LOWERINGS, ResultType, aten, lowers, own_operator
from npucc.compiler.frontend.scalars import Scalar, apply
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View

LIMIT = 127
"""Symmetric: -128 is not used."""

SMALLEST_PEAK = 2.0**-60
"""Stands in for the largest magnitude of a tensor of zeros."""

_SHIFTS = np.array([[4], [0]], np.int8)  # that bring a byte's low and high half to its top


def _wrapped(sums: Tensor) -> Tensor:
    return sums.to(torch.int64).to(torch.int32)


@own_operator("(float scale, Device device) -> Tensor")
def stored_scale(scale: float, device: torch.device) -> Tensor:
    """Return a scale that lies among the weights, so that equal layers still share one kernel."""
    return torch.full((), scale, dtype=torch.float32, device=device)


@own_operator("(Tensor x, Tensor inverse_scale) -> Tensor")
def quantize(x: Tensor, inverse_scale: Tensor) -> Tensor:
    return (x * inverse_scale).round().clamp(-LIMIT, LIMIT).to(torch.int8)


@own_operator("(Tensor weight, int[] axes) -> (Tensor, Tensor)")
def quantize_channels(weight: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """Return the integers and their scales, which have size 1 along `axes`."""
    scale = weight.abs().amax(axes, keepdim=True).clamp(min=SMALLEST_PEAK) / LIMIT
    return (weight / scale).round().to(torch.int8), scale


@own_operator("(Tensor lhs, Tensor rhs) -> Tensor")
def int8_matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _wrapped(lhs.double() @ rhs.double())


@own_operator(
    "(Tensor x, Tensor weight, int[] stride, int[] padding, int[] dilation, bool transposed, "
    "int[] output_padding, int groups) -> Tensor"
)
def int8_convolution(x: Tensor, weight: Tensor, *window: Any) -> Tensor:
    return _wrapped(aten.convolution.default(x.double(), weight.double(), None, *window))


@lowers(stored_scale)
def _stored_scale(b: Builder, result: ResultType, scale: float, device: torch.device) -> View:
    return b.constant((), DType.F32, lambda: np.asarray(scale, np.float32))


@lowers(quantize)
def _quantize(b: Builder, result: ResultType, x: View, inverse_scale: View) -> View:
    def integer(x: Scalar, inverse_scale: Scalar) -> Scalar:
        return apply("min", apply("max", apply("round", x * inverse_scale), -LIMIT), LIMIT)

    return b.pointwise(integer, x, inverse_scale, dtype=DType.I8)


@lowers(quantize_channels)
def _quantize_channels(
    b: Builder, result: ResultType, weight: View, axes: Sequence[int]
) -> tuple[View, View]:
    peak = b.reduce(Combiner.MAX, lambda w: apply("abs", w), weight, axes=axes, dtype=DType.F32)
    scale = b.pointwise(lambda p: apply("max", p, SMALLEST_PEAK) / LIMIT, peak, dtype=DType.F32)
    return b.pointwise(lambda w, s: apply("round", w / s), weight, scale, dtype=DType.I8), scale


@lowers(int8_matmul)
def _int8_matmul(b: Builder, result: ResultType, lhs: View, rhs: View) -> View:
    return LOWERINGS[aten.matmul.default](b, result, lhs, rhs)


@lowers(int8_convolution)
def _int8_convolution(b: Builder, result: ResultType, x: View, weight: View, *window: Any) -> View:
    return LOWERINGS[aten.convolution.default](b, result, x, weight, None, *window)


@own_operator("(Tensor codes, Tensor scales, int bits) -> Tensor")
def expand_groups(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Expand int8 `codes` (..., groups, bytes) and `scales` (..., groups) into weights.

    With 4 bits, the low halves of a group's bytes come first, then the high halves.
    """
    if bits == 4:
        codes = torch.cat((codes << 4, codes), -1) >> 4
    return (codes * scales.unsqueeze(-1)).flatten(-2)


@lowers(expand_groups)
def _expand_groups(b: Builder, result: ResultType, codes: View, scales: View, bits: int) -> View:
    def weight(code: Scalar, scale: Scalar, shift: Scalar | None) -> Scalar:
        if shift is not None:
            code = apply("shr", apply("shl", code, shift), 4)
        return code * scale

    codes = codes.unsqueeze(codes.rank - 1)
    shape = (*codes.shape[:-2], 8 // bits, codes.shape[-1])
    scales = b.reshape(scales, (*scales.shape, 1, 1))
    # A stored shift for each half costs the vector unit less than working it out from the index.
    shifts = b.constant((2, 1), DType.I8, lambda: _SHIFTS) if bits == 4 else None
    expanded = b.pointwise(weight, codes, scales, shifts, dtype=result.dtype, shape=shape)
    return b.reshape(expanded, result.shape)
