"""Operators that work element by element."""

from collections.abc import Callable
from functools import partial
from math import pi, sqrt
from typing import Any

import torch

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.registry import Result, aten, lowers
from npucc.compiler.frontend.scalars import Number, Scalar, apply, select
from npucc.compiler.frontend.tensors import from_torch, to_torch
from npucc.ir.dtypes import DType
from npucc.ir.view import View

Element = Scalar | Number


def elementwise(
    b: Builder, function: Callable[..., Element], operands: Any, inner: DType, dtype: DType
) -> View:
    """function(*operands), with the tensors among them converted to `inner` first."""

    def converted(*elements: Any) -> Element:
        return function(*(e.to(inner) if isinstance(e, Scalar) else e for e in elements))

    return b.pointwise(converted, *operands, dtype=dtype)


def arithmetic(function: Callable[..., Element], *operators: Any) -> None:
    """Register operators that compute in their result's type."""

    @lowers(*operators)
    def lowering(b: Builder, result: Result, *operands: Any) -> View:
        return elementwise(b, function, operands, result.dtype, result.dtype)


def comparison(function: Callable[..., Element], operator: Any) -> None:
    @lowers(operator.Tensor, operator.Scalar)
    def lowering(b: Builder, result: Result, *operands: View | Number) -> View:
        stand_ins: list[Any] = [
            torch.empty([1] * min(each.rank, 1), dtype=to_torch(each.dtype), device="meta")
            if isinstance(each, View)
            else each
            for each in operands
        ]
        common = from_torch(torch.result_type(*stand_ins))

        # A number is rounded as the tensor was, or 0.1 would differ from itself.
        def rounded(*elements: Any) -> Element:
            trace = next(each.trace for each in elements if isinstance(each, Scalar))
            return function(*(trace.lift(each, common).rounded_to(common) for each in elements))

        return b.pointwise(rounded, *operands, dtype=DType.BOOL)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + apply("exp", -x))


def clamp(x: Scalar, lowest: Element | None, highest: Element | None) -> Scalar:
    x = x if lowest is None else apply("max", x, lowest)
    return x if highest is None else apply("min", x, highest)


def power(x: Element, exponent: Element) -> Element:
    if isinstance(x, Scalar) and not isinstance(exponent, Scalar):
        if exponent in (2, 3):
            return x * x if exponent == 2 else x * x * x
        if exponent in (0.5, -0.5):
            return apply("sqrt" if exponent > 0 else "rsqrt", x)
    return apply("pow", x, exponent)


for _name in ("neg", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "erf", "abs"):
    arithmetic(partial(apply, _name), getattr(aten, _name).default)
for _name in ("floor", "ceil", "round", "trunc"):
    arithmetic(
        lambda x, name=_name: apply(name, x) if x.dtype.is_float else x,
        getattr(aten, _name).default,
    )
for _name in ("and", "or", "xor"):
    _bitwise = getattr(aten, f"bitwise_{_name}")
    arithmetic(partial(apply, _name), _bitwise.Tensor, _bitwise.Scalar)
    arithmetic(partial(apply, _name), getattr(aten, f"logical_{_name}").default)
arithmetic(partial(apply, "not"), aten.bitwise_not.default, aten.logical_not.default)
arithmetic(partial(apply, "mul"), aten.mul.Tensor, aten.mul.Scalar)
arithmetic(partial(apply, "div"), aten.div.Tensor, aten.div.Scalar)
arithmetic(partial(apply, "max"), aten.maximum.default)
arithmetic(partial(apply, "min"), aten.minimum.default)
arithmetic(power, aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
arithmetic(clamp, aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
arithmetic(lambda x: 1 / x, aten.reciprocal.default)
arithmetic(lambda x: apply("max", x, 0), aten.relu.default)
arithmetic(lambda x, slope: select(x > 0, x, x * slope), aten.leaky_relu.default)
arithmetic(sigmoid, aten.sigmoid.default)
arithmetic(lambda x: x * sigmoid(x), aten.silu.default)

comparison(Scalar.eq, aten.eq)
comparison(Scalar.ne, aten.ne)
comparison(Scalar.__lt__, aten.lt)
comparison(Scalar.__le__, aten.le)
comparison(Scalar.__gt__, aten.gt)
comparison(Scalar.__ge__, aten.ge)


def _scaled_sum(operation: str, b: Builder, result: Result, x: Any, y: Any, alpha: Number) -> View:
    def total(x: Any, y: Any) -> Scalar:
        return apply(operation, x, y if alpha == 1 else y * alpha)

    return elementwise(b, total, (x, y), result.dtype, result.dtype)


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(
    b: Builder, result: Result, x: Any, y: Any, factor: Number = 1, *, alpha: Number = 1
) -> View:
    return _scaled_sum("add", b, result, x, y, factor * alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def sub(
    b: Builder, result: Result, x: Any, y: Any, factor: Number = 1, *, alpha: Number = 1
) -> View:
    return _scaled_sum("sub", b, result, x, y, factor * alpha)


@lowers(aten.gelu.default)
def gelu(b: Builder, result: Result, x: View, *, approximate: str) -> View:
    def activation(x: Scalar) -> Scalar:
        if approximate == "tanh":
            return 0.5 * x * (1 + apply("tanh", sqrt(2 / pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + apply("erf", x * sqrt(0.5)))

    return b.pointwise(activation, x, dtype=result.dtype)


@lowers(aten.where.self)
def where(b: Builder, result: Result, condition: View, then: View, otherwise: View) -> View:
    def choose(then: Scalar, otherwise: Scalar, condition: Scalar) -> Scalar:
        return select(condition, then.to(result.dtype), otherwise.to(result.dtype))

    return b.pointwise(choose, then, otherwise, condition, dtype=result.dtype)


@lowers(aten._to_copy.default)
def convert(b: Builder, result: Result, x: View) -> View:
    if x.dtype is result.dtype:
        return x
    return b.pointwise(lambda element: element.rounded_to(result.dtype), x, dtype=result.dtype)


@lowers(aten.copy.default)
def copy(b: Builder, result: Result, target: View, source: View, non_blocking: bool) -> View:
    return convert(b, result, source).expand(result.shape)
