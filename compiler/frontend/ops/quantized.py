"""The operators of models that come quantised: PT2E's, and products of fp8 with scales."""

from typing import Any

import torch
from torch import Tensor

from npucc.compiler.frontend.ops.registry import aten, decomposes


@decomposes(aten._scaled_mm.default)
def _scaled_mm(
    lhs: Tensor,
    rhs: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    sums = (lhs.float() @ rhs.float()) * (scale_a * scale_b)
    return (sums if bias is None else sums + bias).to(out_dtype or lhs.dtype)


def _quantize(x: Tensor, scale: Any, zero: Any, least: Any, most: Any, dtype: Any) -> Tensor:
    return ((x.float() * (1.0 / scale)).round() + zero).clamp(least, most).to(dtype)


def _dequantize(codes: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: Any = None) -> Tensor:
    values = codes.to(out_dtype or torch.float32)
    is_centred = zero is None or (isinstance(zero, int) and not zero)
    return ((values if is_centred else values - zero) * scale).to(values.dtype)


def _along(axis: int, x: Tensor, *parts: Tensor | None) -> list[Tensor | None]:
    shape = [-1, *[1] * (x.dim() - 1 - axis % x.dim())]
    return [None if each is None else each.float().reshape(shape) for each in parts]


def _quantize_channels(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, *rest: Any) -> Tensor:
    return _quantize(x, *_along(axis, x, scales, zeros), *rest)


def _dequantize_channels(
    codes: Tensor, scales: Tensor, zeros: Any, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    return _dequantize(codes, *_along(axis, codes, scales, zeros), out_dtype=out_dtype)


def _dequantize_groups(codes: Tensor, scales: Tensor, zeros: Any, *settings: Any) -> Tensor:
    scales, zeros = (None if x is None else x.unsqueeze(-1) for x in (scales, zeros))  # type: ignore[assignment]
    groups = codes.unflatten(-1, (scales.shape[-2], -1))
    dtype = settings[4] if len(settings) > 4 else torch.float32
    return _dequantize(groups, scales, zeros).flatten(-2).to(dtype)


_OF_PT2E = {
    "quantize_per_tensor": _quantize,
    "dequantize_per_tensor": _dequantize,
    "quantize_per_channel": _quantize_channels,
    "dequantize_per_channel": _dequantize_channels,
    "dequantize_per_channel_group": _dequantize_groups,
}


def pt2e_decompositions() -> dict[Any, Any]:
    """Give those of PT2E's operators that are registered, as they are once a model uses any."""
    packets = ((getattr(torch.ops.quantized_decomposed, n, None), f) for n, f in _OF_PT2E.items())
    return {getattr(p, each): function for p, function in packets if p for each in p.overloads()}
