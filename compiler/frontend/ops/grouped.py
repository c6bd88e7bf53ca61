"""A grouped matrix product that PyTorch can trace in any type. `dynamic.grouped` lowers it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

_NAME = "npucc::grouped_mm"
torch.library.define(_NAME, "(Tensor lhs, Tensor rhs, Tensor ends) -> Tensor")
grouped_mm = torch.ops.npucc.grouped_mm.default


@torch.library.register_fake(_NAME)
def _zeros(lhs: Tensor, rhs: Tensor, ends: Tensor) -> Tensor:
    groups = ends.shape if lhs.dim() == rhs.dim() else ()
    return lhs.new_zeros(*groups, lhs.shape[-2], rhs.shape[-1])


def _products(lhs: Tensor, rhs: Tensor, ends: Tensor) -> Tensor:
    result = _zeros(lhs, rhs, ends)
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if rhs.dim() == 3:
            result[start:end] = lhs[start:end] @ rhs[group]
        elif lhs.dim() == 3:
            result[:, start:end] = lhs[group] @ rhs[:, start:end]
        else:
            result[group] = lhs[:, start:end] @ rhs[start:end]
    return result


def _gradients(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    lhs, rhs, ends = context.saved_tensors
    if rhs.dim() == 3 and rhs.stride(1) == 1:  # laid out as the weight is
        of_rhs = grouped_mm(gradient.mT, lhs, ends).mT
    else:
        of_rhs = grouped_mm(lhs.mT, gradient, ends)
    return grouped_mm(gradient, rhs.mT, ends), of_rhs, None


torch.library.impl(_NAME, "cpu", _products)
torch.library.register_autograd(
    _NAME, _gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def as_grouped_mm(
    lhs: Tensor, rhs: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """Do what `torch._grouped_mm` does."""
    if bias is not None:
        raise RuntimeError("a grouped product takes no bias")
    result = lhs @ rhs if offs is None else grouped_mm(lhs, rhs, offs)
    return result.to(out_dtype or lhs.dtype)


@contextmanager
def traceable_grouped_mm() -> Iterator[None]:
    """Stand in for `torch._grouped_mm`, which only gives shapes for aligned bf16."""
    with patch.object(torch, "_grouped_mm", as_grouped_mm):
        yield
