"""Products of int8 tensors with int32 sums, for which PyTorch has no portable operators.

Float64 holds those sums exactly.
"""

from typing import Any

import torch
from torch import Tensor

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.registry import LOWERINGS, ResultType, lowers, own_operator
from npucc.ir.view import View

aten = torch.ops.aten


def _wrapped(sums: Tensor) -> Tensor:
    return sums.to(torch.int64).to(torch.int32)


@own_operator("(Tensor lhs, Tensor rhs) -> Tensor")
def int8_matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _wrapped(lhs.double() @ rhs.double())


@own_operator(
    "(Tensor x, Tensor weight, int[] stride, int[] padding, int[] dilation, bool transposed, "
    "int[] output_padding, int groups) -> Tensor"
)
def int8_convolution(x: Tensor, weight: Tensor, *window: Any) -> Tensor:
    return _wrapped(aten.convolution.default(x.double(), weight.double(), None, *window))


@lowers(int8_matmul)
def _int8_matmul(b: Builder, result: ResultType, lhs: View, rhs: View) -> View:
    return LOWERINGS[aten.matmul.default](b, result, lhs, rhs)


@lowers(int8_convolution)
def _int8_convolution(b: Builder, result: ResultType, x: View, weight: View, *window: Any) -> View:
    return LOWERINGS[aten.convolution.default](b, result, x, weight, None, *window)
