"""Writing scalar bodies as ordinary Python expressions."""

from __future__ import annotations

from collections.abc import Callable

from npucc.ir.dtypes import DType
from npucc.ir.scalar import Body, Step, result_type, to_literal

Number = bool | int | float


class Trace:
    """The steps of one body. A step that is asked for twice is done once."""

    def __init__(self) -> None:
        self._positions: dict[Step, int] = {}

    def step(self, operation: str, dtype: DType, *arguments: Scalar, literal: int = 0) -> Scalar:
        step = Step(operation, dtype, tuple(argument.position for argument in arguments), literal)
        return Scalar(self, self._positions.setdefault(step, len(self._positions)), dtype.compute)

    def lift(self, value: Scalar | Number, dtype: DType) -> Scalar:
        """Return `value` in the type that the vector unit works on `dtype` in."""
        dtype = dtype.compute
        if not isinstance(value, Scalar):
            return self.step("constant", dtype, literal=to_literal(value, dtype))
        return value if value.dtype is dtype else self.step("cast", dtype, value)

    def body(self, result: Scalar) -> Body:
        return Body(tuple(self._positions), (result.position,))


def _binary(name: str, swapped: bool = False) -> Callable[[Scalar, Scalar | Number], Scalar]:
    def method(self: Scalar, other: Scalar | Number) -> Scalar:
        return apply(name, other, self) if swapped else apply(name, self, other)

    return method


class Scalar:
    """One element. Where types differ, ints give way to floats and narrow types to wide ones."""

    def __init__(self, trace: Trace, position: int, dtype: DType) -> None:
        self.trace, self.position, self.dtype = trace, position, dtype

    def to(self, dtype: DType) -> Scalar:
        """Convert, without rounding to a half float: that happens when the result is stored."""
        return self.trace.lift(self, dtype)

    def rounded_to(self, dtype: DType) -> Scalar:
        return self.to(dtype) if dtype is dtype.compute else self.trace.step("cast", dtype, self)

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __floordiv__, __mod__ = _binary("floordiv"), _binary("mod")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an element has no truth value while a body is traced; use select()")


def apply(name: str, *arguments: Scalar | Number) -> Scalar:
    """Apply the scalar operation `name`, to arguments of which at least one is a Scalar."""
    trace = next(argument.trace for argument in arguments if isinstance(argument, Scalar))
    dtype = _common_type(arguments)
    return trace.step(name, result_type(name, dtype), *(trace.lift(a, dtype) for a in arguments))


def select(condition: Scalar, then: Scalar | Number, otherwise: Scalar | Number) -> Scalar:
    trace, dtype = condition.trace, _common_type((then, otherwise))
    choices = (trace.lift(choice, dtype) for choice in (then, otherwise))
    return trace.step("select", dtype, condition.to(DType.BOOL), *choices)


def _common_type(arguments: tuple[Scalar | Number, ...]) -> DType:
    def rank(argument: Scalar | Number) -> tuple[bool, bool, bool, int]:
        dtype = _type_of(argument)
        return (
            dtype.is_float,
            dtype is not DType.BOOL,
            isinstance(argument, Scalar),
            dtype.size_bytes,
        )

    return _type_of(max(arguments, key=rank))


def _type_of(argument: Scalar | Number) -> DType:
    if isinstance(argument, Scalar):
        return argument.dtype
    return {bool: DType.BOOL, int: DType.I64}.get(type(argument), DType.F32)
