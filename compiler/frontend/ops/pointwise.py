"""Operators that work element by element."""

from collections.abc import Callable
from functools import partial
from math import inf, log10, pi, sqrt
from typing import Any

import torch

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.registry import ResultType, aten, lowers
from npucc.compiler.frontend.scalars import Number, Scalar, apply, select
from npucc.compiler.frontend.tensors import from_torch, to_torch
from npucc.ir.dtypes import DType
from npucc.ir.view import View

Element = Scalar | Number


def elementwise(
    b: Builder, function: Callable[..., Element], operands: Any, inner: DType, dtype: DType
) -> View:
    """Apply function(*operands), with the tensors among them converted to `inner` first."""

    def converted(*elements: Any) -> Element:
        return function(*(e.to(inner) if isinstance(e, Scalar) else e for e in elements))

    return b.pointwise(converted, *operands, dtype=dtype)


def arithmetic(function: Callable[..., Element], *operators: Any) -> None:
    """Register operators that compute in their result's type."""

    @lowers(*operators)
    def lowering(b: Builder, result: ResultType, *operands: Any) -> View:
        return elementwise(b, function, operands, result.dtype, result.dtype)


def comparison(function: Callable[..., Element], operator: Any) -> None:
    @lowers(operator.Tensor, operator.Scalar)
    def lowering(b: Builder, result: ResultType, *operands: View | Number) -> View:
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
        if exponent in (1, -1, -2) and x.dtype.is_float:
            return x if exponent == 1 else 1 / power(x, -exponent)
    return apply("pow", x, exponent)


def is_nan(x: Scalar) -> Scalar:
    return x.ne(x)


def log_add_exp(x: Scalar, y: Scalar) -> Scalar:
    gap = select(x.eq(y), 0.0, -apply("abs", x - y))  # equal infinities have no difference
    return apply("max", x, y) + apply("log1p", apply("exp", gap))


def hypot(x: Scalar, y: Scalar) -> Scalar:
    x, y = apply("abs", x), apply("abs", y)
    larger = apply("max", x, y)
    ratio = select(x.eq(y), 1.0, apply("min", x, y) / larger)
    return select(x.eq(inf) | y.eq(inf), inf, larger * apply("sqrt", 1 + ratio * ratio))


def ignoring_nan(name: str, x: Scalar, y: Scalar) -> Scalar:
    return select(is_nan(x), y, select(is_nan(y), x, apply(name, x, y)))


def elu(x: Scalar, alpha: Number, scale: Number, input_scale: Number) -> Scalar:
    return select(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


def sign(x: Scalar) -> Scalar:
    return x if x.dtype is DType.BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def predicate(function: Callable[[Scalar], Element], operator: Any) -> None:
    @lowers(operator)
    def lowering(b: Builder, result: ResultType, x: View) -> View:
        return b.pointwise(function, x, dtype=DType.BOOL)


_SAME_NAME = (
    "neg abs sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh erf erfc erfinv digamma"
)
for _name in _SAME_NAME.split():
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
arithmetic(partial(apply, "fmod"), aten.fmod.Tensor, aten.fmod.Scalar)
arithmetic(
    partial(apply, "mod"),
    aten.remainder.Tensor,
    aten.remainder.Scalar,
    aten.remainder.Scalar_Tensor,
)
arithmetic(partial(apply, "copysign"), aten.copysign.Tensor, aten.copysign.Scalar)
arithmetic(
    partial(apply, "shl"),
    aten.bitwise_left_shift.Tensor,
    aten.bitwise_left_shift.Tensor_Scalar,
    aten.__lshift__.Tensor,
    aten.__lshift__.Scalar,
)
arithmetic(
    partial(apply, "shr"),
    aten.bitwise_right_shift.Tensor,
    aten.bitwise_right_shift.Tensor_Scalar,
    aten.__rshift__.Tensor,
    aten.__rshift__.Scalar,
)
arithmetic(partial(ignoring_nan, "max"), aten.fmax.default)
arithmetic(partial(ignoring_nan, "min"), aten.fmin.default)
arithmetic(lambda x: apply("log2", x) * log10(2), aten.log10.default)
arithmetic(lambda x, power: x * apply("exp2", power), aten.ldexp.Tensor)
arithmetic(lambda x: select(is_nan(x), x, (x < 0).to(x.dtype) * pi), aten.angle.default)
arithmetic(lambda x: apply("lgamma", select(x.eq(-inf), inf, x)), aten.lgamma.default)
arithmetic(log_add_exp, aten.logaddexp.default)
arithmetic(hypot, aten.hypot.default)
arithmetic(elu, aten.elu.default)
arithmetic(sign, aten.sign.default)
arithmetic(sigmoid, aten.sigmoid.default)
arithmetic(lambda x: x * sigmoid(x), aten.silu.default)

predicate(is_nan, aten.isnan.default)
predicate(lambda x: x.dtype.is_float and apply("abs", x).eq(inf), aten.isinf.default)
predicate(
    lambda x: (apply("copysign", 1.0, x) if x.dtype.is_float else x) < 0, aten.signbit.default
)

comparison(Scalar.eq, aten.eq)
comparison(Scalar.ne, aten.ne)
comparison(Scalar.__lt__, aten.lt)
comparison(Scalar.__le__, aten.le)
comparison(Scalar.__gt__, aten.gt)
comparison(Scalar.__ge__, aten.ge)


def _scaled_sum(
    operation: str, b: Builder, result: ResultType, x: Any, y: Any, alpha: Number
) -> View:
    def total(x: Any, y: Any) -> Scalar:
        return apply(operation, x, y if alpha == 1 else y * alpha)

    return elementwise(b, total, (x, y), result.dtype, result.dtype)


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(
    b: Builder, result: ResultType, x: Any, y: Any, factor: Number = 1, *, alpha: Number = 1
) -> View:
    return _scaled_sum("add", b, result, x, y, factor * alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def sub(
    b: Builder, result: ResultType, x: Any, y: Any, factor: Number = 1, *, alpha: Number = 1
) -> View:
    return _scaled_sum("sub", b, result, x, y, factor * alpha)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(b: Builder, result: ResultType, x: Any, y: Any, *, rounding_mode: str | None) -> View:
    def quotient(x: Element, y: Element) -> Scalar:
        if rounding_mode == "trunc" and not result.dtype.is_float:
            return apply("floordiv", x - apply("fmod", x, y), y)
        exact = apply("floordiv" if rounding_mode == "floor" else "div", x, y)
        return apply("trunc", exact) if rounding_mode == "trunc" else exact

    return elementwise(b, quotient, (x, y), result.dtype, result.dtype)


@lowers(aten.round.decimals)
def round_to(b: Builder, result: ResultType, x: View, *, decimals: int) -> View:
    def rounded(x: Scalar) -> Scalar:
        unit = 10.0 ** abs(decimals)
        return apply("round", x * unit) / unit if decimals > 0 else apply("round", x / unit) * unit

    return b.pointwise(rounded, x, dtype=result.dtype)


@lowers(aten.gelu.default)
def gelu(b: Builder, result: ResultType, x: View, *, approximate: str) -> View:
    def activation(x: Scalar) -> Scalar:
        if approximate == "tanh":
            return 0.5 * x * (1 + apply("tanh", sqrt(2 / pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + apply("erf", x * sqrt(0.5)))

    return b.pointwise(activation, x, dtype=result.dtype)


@lowers(aten.where.self)
def where(b: Builder, result: ResultType, condition: View, then: View, otherwise: View) -> View:
    def choose(then: Scalar, otherwise: Scalar, condition: Scalar) -> Scalar:
        return select(condition, then.to(result.dtype), otherwise.to(result.dtype))

    return b.pointwise(choose, then, otherwise, condition, dtype=result.dtype)


@lowers(aten._to_copy.default)
def convert(b: Builder, result: ResultType, x: View) -> View:
    if x.dtype is result.dtype:
        return x
    # A half-precision gradient must overflow whether or not fusion keeps it from being stored.
    source = x.dtype if b.location.phase == "backward" else x.dtype.compute
    return b.pointwise(
        lambda element: element.rounded_to(source).rounded_to(result.dtype), x, dtype=result.dtype
    )


@lowers(torch.ops.prims.convert_element_type.default)
def convert_to(b: Builder, result: ResultType, x: View, dtype: torch.dtype) -> View:
    return convert(b, result, x)


@lowers(aten.copy.default)
def copy(b: Builder, result: ResultType, target: View, source: View, non_blocking: bool) -> View:
    return convert(b, result, source).expand(result.shape)
