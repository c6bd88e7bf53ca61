"""Weights stored as 8- or 4-bit integers, with one scale for each group of inputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from npucc.compiler.frontend.ops.int8 import expand_groups
from npucc.errors import Error

MAX_GROUP = 128
BITS = {"int8": 8, "int4": 4}


class Quantized(nn.Module):
    """A weight of shape (..., inputs), rounded symmetrically to the nearest step.

    No group crosses from one of the `parts` of the inputs to the next.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, bits: int, name: str, parts: int = 1) -> None:
        super().__init__()
        self.bits, limit = bits, 2 ** (bits - 1) - 1
        size = _group_size(weight.shape[-1] // parts, bits, name)
        groups = weight.detach().unflatten(-1, (-1, size))
        if weight.is_meta:
            scales = groups.new_empty(groups.shape[:-1])
            codes = groups.new_empty(*scales.shape, groups.shape[-1] * bits // 8, dtype=torch.int8)
        else:
            scales = (groups.abs().amax(-1).float() / limit).to(weight.dtype)
            steps = (groups.float() / scales.unsqueeze(-1)).nan_to_num(0)
            codes = steps.round().clamp(-limit, limit).to(torch.int8)
            if bits == 4:
                low, high = codes.chunk(2, -1)
                codes = low & 15 | high << 4
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("scales", scales.contiguous())

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, groups, group_bytes = self.codes.shape
        return (*outer, groups * group_bytes * 8 // self.bits)

    def forward(self) -> Tensor:
        return expand_groups(self.codes, self.scales, self.bits)


class QuantizedLinear(nn.Module):
    def __init__(self, weight: Quantized, bias: Tensor | None) -> None:
        super().__init__()
        self.stored, self.bias = weight, bias

    @property
    def weight(self) -> Tensor:
        return self.stored()

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def _group_size(inputs: int, bits: int, name: str) -> int:
    per_byte = 8 // bits
    if inputs % per_byte:
        raise Error(
            f"'{name}' has {inputs} inputs, and int4 packs them in pairs. Use --weight-dtype int8."
        )
    return next(size for size in range(MAX_GROUP, 0, -per_byte) if inputs % size == 0)
