"""One matrix product."""

import torch
from torch import nn

from npucc.compiler.frontend.ops.int8 import int8_matmul
from npucc.tools.workloads.seeding import Blueprint, Input


class Gemm(nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return int8_matmul(a, b) if a.dtype is torch.int8 else a @ b


def gemm(m: int, k: int, n: int, is_int8: bool) -> Blueprint:
    return Blueprint(Gemm(), (Input((m, k), is_int8=is_int8), Input((k, n), is_int8=is_int8)))
