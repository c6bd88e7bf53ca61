"""One matrix product."""

import torch
from torch import nn

from npucc.tools.models.seeding import Blueprint, Input


class Gemm(nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b


def gemm(m: int, k: int, n: int) -> Blueprint:
    return Blueprint(Gemm(), (Input((m, k)), Input((k, n))))
