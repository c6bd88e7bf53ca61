"""Tensors made from nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from npucc.compiler.frontend.builder import Builder, Position
from npucc.compiler.frontend.ops.registry import ResultType, aten, lowers
from npucc.compiler.frontend.scalars import Number, Scalar
from npucc.ir.view import View


@lowers(aten.full.default, aten.full_like.default)
def full(b: Builder, result: ResultType, _: object, number: Number) -> View:
    return b.full((), number, result.dtype).expand(result.shape)


@lowers(aten.scalar_tensor.default)
def scalar_tensor(b: Builder, result: ResultType, number: Number) -> View:
    return b.full((), number, result.dtype)


@lowers(aten.arange.start_step)
def arange(b: Builder, result: ResultType, start: Number, end: Number, step: Number) -> View:
    def element(place: Scalar) -> Scalar:
        place = place.to(result.dtype) if result.dtype.is_float else place
        return place if (start, step) == (0, 1) else place * step + start

    return b.pointwise(element, Position(0), dtype=result.dtype, shape=result.shape)


@lowers(
    aten.empty.memory_format,
    aten.empty_permuted.default,
    aten.empty_strided.default,
    aten.new_empty_strided.default,
)
def empty(b: Builder, result: ResultType, *layout: object) -> View:
    return b.full((), 0, result.dtype).expand(result.shape)


def triangle_indices(find: Callable[..., tuple[np.ndarray, ...]], operator: Any) -> None:
    @lowers(operator)
    def lowering(b: Builder, result: ResultType, rows: int, columns: int, offset: int) -> View:
        places = np.array(find(rows, offset, columns), result.dtype.numpy)
        return b.constant(result.shape, result.dtype, lambda: places)


triangle_indices(np.tril_indices, aten.tril_indices.default)
triangle_indices(np.triu_indices, aten.triu_indices.default)
