"""Reductions along axes."""

from collections.abc import Sequence
from math import nan, prod
from typing import Any

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.registry import ResultType, aten, axes_of, lowers
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View

Dims = int | Sequence[int] | None


def reduction(combiner: Combiner, *operators: Any) -> None:
    @lowers(*operators)
    def lowering(
        b: Builder, result: ResultType, x: View, dims: Dims = None, keep: bool = False
    ) -> View:
        merged = b.reduce(combiner, lambda e: e, x, axes=axes_of(dims, x.rank), dtype=result.dtype)
        return b.reshape(b.cast(merged, result.dtype), result.shape)


reduction(Combiner.ADD, aten.sum.default, aten.sum.dim_IntList)
reduction(Combiner.MUL, aten.prod.default, aten.prod.dim_int)
reduction(Combiner.MAX, aten.amax.default, aten.max.default)
reduction(Combiner.MIN, aten.amin.default, aten.min.default)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(b: Builder, result: ResultType, x: View, dims: Dims = None, keep: bool = False) -> View:
    axes = [] if dims == [] else axes_of(dims, x.rank)
    found = b.reduce(Combiner.MAX, lambda element: element, x, axes=axes, dtype=DType.BOOL)
    return b.reshape(b.cast(found, result.dtype), result.shape)


def mean_of(b: Builder, x: View, axes: Sequence[int], dtype: DType) -> View:
    """Return the mean along `axes`, which stay with size 1."""
    count = prod(x.shape[axis] for axis in axes)
    total = b.reduce(Combiner.ADD, lambda element: element, x, axes=axes, dtype=dtype)
    return b.pointwise(lambda total: total / count if count else nan, total, dtype=dtype)


@lowers(aten.mean.default, aten.mean.dim)
def mean(b: Builder, result: ResultType, x: View, dims: Dims = None, keep: bool = False) -> View:
    return b.reshape(mean_of(b, x, axes_of(dims, x.rank), result.dtype), result.shape)


def spread_of(b: Builder, x: View, axes: Sequence[int]) -> tuple[View, View, int]:
    """Return the mean, the sum of squared distances from it, and the count.

    Two passes keep it exact.
    """
    inner = x.dtype.compute
    mean = mean_of(b, x, axes, inner)
    squares = b.reduce(
        Combiner.ADD, lambda x, m: (x - m) * (x - m), x, mean, axes=axes, dtype=inner
    )
    return mean, squares, prod(x.shape[axis] for axis in axes)


@lowers(aten.var_mean.correction)
def variance_and_mean(
    b: Builder, result: ResultType, x: View, dims: Dims, *, correction: float | None, keepdim: bool
) -> list[View]:
    mean, squares, count = spread_of(b, x, axes_of(dims, x.rank))
    freedom = max(count - (1 if correction is None else correction), 0)
    variance = b.pointwise(lambda total: total / freedom, squares, dtype=result.dtype)
    return [b.reshape(each, result.shape) for each in (variance, b.cast(mean, result.dtype))]


@lowers(aten.var.correction)
def variance(
    b: Builder, result: ResultType, x: View, dims: Dims, *, correction: float | None, keepdim: bool
) -> View:
    return variance_and_mean(b, result, x, dims, correction=correction, keepdim=keepdim)[0]
