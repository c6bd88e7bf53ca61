"""Matrix products."""

from collections.abc import Sequence

import numpy as np

from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.frontend.ops.registry import ResultType, aten, lowers
from npucc.compiler.frontend.scalars import Number, Scalar
from npucc.ir.dtypes import DType
from npucc.ir.view import View


def product(b: Builder, lhs: View, rhs: View, order: Sequence[int] | None = None) -> View:
    """Compute lhs @ rhs over the last two axes, the others broadcast, in the accumulator type."""
    batch_shape = np.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    batch = {f"b{axis}": size for axis, size in enumerate(batch_shape)}
    (m, k), n = lhs.shape[-2:], rhs.shape[-1]

    def batched(side: View) -> list[int | str]:
        loops = list(batch)[len(batch) - side.rank + 2 :]
        return [loop if size > 1 else 0 for loop, size in zip(loops, side.shape, strict=False)]

    output = b.new((*batch_shape, m, n), lhs.dtype.accumulator, order)
    return b.contract(
        batch | {"m": m, "n": n, "k": k},
        at(lhs, [*batched(lhs), "m", "k"]),
        at(rhs, [*batched(rhs), "k", "n"]),
        at(output, [*batch, "m", "n"]),
    )


def with_bias(b: Builder, sums: View, bias: View | None, dtype: DType) -> View:
    if bias is None:
        return b.cast(sums, dtype)
    return b.pointwise(lambda total, bias: total + bias, sums, bias, dtype=dtype)


def _vectors_as_matrices(b: Builder, lhs: View, rhs: View, shape: Sequence[int]) -> View:
    lhs = lhs.unsqueeze(0) if lhs.rank == 1 else lhs
    rhs = rhs.unsqueeze(1) if rhs.rank == 1 else rhs
    return b.reshape(product(b, lhs, rhs), shape)


@lowers(
    aten.matmul.default,
    aten.mm.default,
    aten.bmm.default,
    aten.mv.default,
    aten.dot.default,
)
def matmul(b: Builder, result: ResultType, lhs: View, rhs: View) -> View:
    return b.cast(_vectors_as_matrices(b, lhs, rhs, result.shape), result.dtype)


@lowers(aten._int_mm.default)
def int_matmul(b: Builder, result: ResultType, lhs: View, rhs: View) -> View:
    """Multiply an unsigned left side as a signed one, and add 128 times the columns' sums."""
    if lhs.dtype is not DType.U8:
        return matmul(b, result, lhs, rhs)
    signed = b.pointwise(lambda x: x.to(DType.I32) - 128, lhs, dtype=DType.I8)
    sums = product(b, b.full((1, rhs.shape[0]), 1, rhs.dtype), rhs)
    return b.pointwise(lambda x, y: x + y * 128, product(b, signed, rhs), sums, dtype=result.dtype)


@lowers(aten.linear.default)
def linear(b: Builder, result: ResultType, x: View, weight: View, bias: View | None) -> View:
    transposed = weight.permute(range(weight.rank)[::-1])
    return with_bias(b, _vectors_as_matrices(b, x, transposed, result.shape), bias, result.dtype)


@lowers(aten.addmm.default)
def addmm(
    b: Builder, result: ResultType, bias: View, lhs: View, rhs: View, *, beta: Number, alpha: Number
) -> View:
    def scaled_sum(total: Scalar, bias: Scalar) -> Scalar:
        total = total if alpha == 1 else total * alpha
        return total if beta == 0 else total + (bias if beta == 1 else bias * beta)

    return b.pointwise(scaled_sum, product(b, lhs, rhs), bias, dtype=result.dtype)
