"""The scalar programs that generic ops and VECTOR instructions apply to every element.

One table gives each operation's meaning and cost; `evaluate` is their only implementation.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from npucc.ir import minifloats
from npucc.ir.dtypes import DType

CostKind = Literal["free", "simple", "multiply", "divide", "transcendental"]

_LEAST_MIXED_ELEMENTS = 2048


@dataclass(frozen=True)
class Operation:
    arity: int
    cost: CostKind  # a key of the config's `vector.costs`
    function: Callable[..., Any] | None = None


def _special(name: str) -> Callable[..., Any]:
    def call(*arguments: np.ndarray) -> np.ndarray:
        import scipy.special  # slow to import, and few programs need it

        return getattr(scipy.special, name)(*arguments)

    return call


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # numpy refuses negative powers of integers. They round to 0, but for those of 1 and -1.
    is_negative = exponent < 0
    powers = np.power(base, np.where(is_negative, exponent & 1, exponent))
    return np.where(is_negative & (np.abs(base) != 1), 0, powers)


def _select(mask: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Do `numpy.where`. That branches on every element, so large fp32 blocks are mixed by bits."""
    if mask.size < _LEAST_MIXED_ELEMENTS or not chosen.dtype == other.dtype == np.float32:
        return np.where(mask, chosen, other)
    ones = np.negative(mask, dtype=np.int32)
    bits = other.view(np.int32)
    mixed = (chosen.view(np.int32) ^ bits) & ones
    mixed ^= bits
    return mixed.view(np.float32)


def _nearest(row: tuple[int, int, int], x: np.ndarray) -> np.ndarray:
    return minifloats.nearest(x, *row)


# Binaries store these names.
OPERATIONS: dict[str, Operation] = {
    "input": Operation(0, "free"),  # an element of the operand that the literal numbers
    "constant": Operation(0, "free"),
    "index": Operation(0, "simple"),  # the function of the loops that the literal numbers
    "cast": Operation(1, "simple"),
    "add": Operation(2, "simple", np.add),
    "sub": Operation(2, "simple", np.subtract),
    "mul": Operation(2, "multiply", np.multiply),
    "div": Operation(2, "divide", np.true_divide),
    "floordiv": Operation(2, "divide", np.floor_divide),
    "mod": Operation(2, "divide", np.remainder),  # takes the divisor's sign
    "fmod": Operation(2, "divide", np.fmod),  # takes the dividend's sign
    "pow": Operation(2, "transcendental", _power),
    "max": Operation(2, "simple", np.maximum),
    "min": Operation(2, "simple", np.minimum),
    "neg": Operation(1, "simple", np.negative),
    "abs": Operation(1, "simple", np.abs),
    "floor": Operation(1, "simple", np.floor),
    "ceil": Operation(1, "simple", np.ceil),
    "round": Operation(1, "simple", np.rint),  # halves go to even
    "trunc": Operation(1, "simple", np.trunc),
    "eq": Operation(2, "simple", np.equal),
    "ne": Operation(2, "simple", np.not_equal),
    "lt": Operation(2, "simple", np.less),
    "le": Operation(2, "simple", np.less_equal),
    "and": Operation(2, "simple", np.bitwise_and),
    "or": Operation(2, "simple", np.bitwise_or),
    "xor": Operation(2, "simple", np.bitwise_xor),
    "not": Operation(1, "simple", np.invert),
    "shl": Operation(2, "simple", np.left_shift),
    "shr": Operation(2, "simple", np.right_shift),  # keeps the sign
    "copysign": Operation(2, "simple", np.copysign),
    "select": Operation(3, "simple", _select),
    "sqrt": Operation(1, "transcendental", np.sqrt),
    "rsqrt": Operation(1, "transcendental", lambda x: 1 / np.sqrt(x)),
    "exp": Operation(1, "transcendental", np.exp),
    "log": Operation(1, "transcendental", np.log),
    "sin": Operation(1, "transcendental", np.sin),
    "cos": Operation(1, "transcendental", np.cos),
    "tanh": Operation(1, "transcendental", np.tanh),
    "erf": Operation(1, "transcendental", _special("erf")),
    "erfc": Operation(1, "transcendental", _special("erfc")),
    "erfinv": Operation(1, "transcendental", _special("erfinv")),
    "lgamma": Operation(1, "transcendental", _special("gammaln")),
    "digamma": Operation(1, "transcendental", _special("digamma")),
    **{
        name: Operation(1, "transcendental", _special(name))
        for name in "j0 j1 y0 y1 i0e i1e k0e k1e erfcx ndtri".split()  # noqa: SIM905
    },
    **{
        name: Operation(2, "transcendental", _special(name))
        for name in ("zeta", "gammainc", "gammaincc")
    },
    "exp2": Operation(1, "transcendental", np.exp2),
    "expm1": Operation(1, "transcendental", np.expm1),
    "log2": Operation(1, "transcendental", np.log2),
    "log1p": Operation(1, "transcendental", np.log1p),
    "tan": Operation(1, "transcendental", np.tan),
    "asin": Operation(1, "transcendental", np.arcsin),
    "acos": Operation(1, "transcendental", np.arccos),
    "atan": Operation(1, "transcendental", np.arctan),
    "atan2": Operation(2, "transcendental", np.arctan2),
    "sinh": Operation(1, "transcendental", np.sinh),
    "cosh": Operation(1, "transcendental", np.cosh),
    "asinh": Operation(1, "transcendental", np.arcsinh),
    "acosh": Operation(1, "transcendental", np.arccosh),
    "atanh": Operation(1, "transcendental", np.arctanh),
    **{
        f"round_{name}": Operation(1, "simple", partial(_nearest, row))
        for name, row in {"e4m3": (3, -6, 448), "e5m2": (2, -14, 57344), "e2m1": (1, 0, 6)}.items()
    },
    "binade": Operation(1, "simple", minifloats.binade),
    "e2m1_code": Operation(1, "simple", minifloats.e2m1_code),
    "e2m1_value": Operation(1, "simple", minifloats.e2m1_value),
}
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})


class Combiner(Enum):
    """How values that land on one output element are merged. Only append."""

    ADD = "add"
    MUL = "mul"
    MAX = "max"
    MIN = "min"

    @property
    def ufunc(self) -> Any:
        return OPERATIONS[self.value].function

    def identity(self, dtype: DType) -> int | float:
        if self in (Combiner.ADD, Combiner.MUL):
            return int(self is Combiner.MUL)
        if dtype.is_float:
            lowest, highest = -np.inf, np.inf
        elif dtype is DType.BOOL:
            lowest, highest = 0, 1
        else:
            lowest, highest = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
        return lowest if self is Combiner.MAX else highest


def to_literal(value: int | float, dtype: DType) -> int:
    """Store a number as an int.

    Floats become their float64 bits, so NaN and -0.0 compare exactly.
    """
    if dtype.is_float:
        return struct.unpack("<q", struct.pack("<d", value))[0]
    return int(bool(value)) if dtype is DType.BOOL else int(value)


def from_literal(literal: int, dtype: DType) -> np.ndarray:
    number = struct.unpack("<d", struct.pack("<q", literal))[0] if dtype.is_float else literal
    with np.errstate(over="ignore"):
        return np.asarray(number).astype(dtype.numpy)


@dataclass(frozen=True, slots=True)
class Step:
    """One operation. Its arguments are the positions of earlier steps."""

    operation: str
    dtype: DType
    arguments: tuple[int, ...] = ()
    literal: int = 0


@dataclass(frozen=True, slots=True)
class Body:
    """Straight-line code. Each result is the position of a step, one for each output."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]


def ramp(start: int, slopes: Sequence[int], extents: Sequence[int]) -> np.ndarray:
    """start + sum(slope * position) over a block, of size 1 along loops with no slope."""
    values = np.full([1] * len(extents), start, np.int64)
    for axis, (slope, extent) in enumerate(zip(slopes, extents, strict=True)):
        if slope:
            trailing = [1] * (len(extents) - axis - 1)
            values = values + slope * np.arange(extent).reshape(-1, *trailing)
    return values


def evaluate(
    body: Body,
    inputs: Sequence[np.ndarray],
    indices: Sequence[np.ndarray],
    convert: Callable[[np.ndarray, np.dtype], np.ndarray] = np.asarray,
) -> list[np.ndarray]:
    """Run `body` over a block of iterations, to which inputs, indices and results broadcast.

    `convert` may be a quicker way to give an array another type.
    """
    last_use = {argument: i for i, step in enumerate(body.steps) for argument in step.arguments}
    values: dict[int, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for position, step in enumerate(body.steps):
            arguments = [values[argument] for argument in step.arguments]
            match step.operation:
                case "input":
                    value = inputs[step.literal]
                case "constant":
                    value = from_literal(step.literal, step.dtype)
                case "index":
                    value = indices[step.literal]
                case "cast":
                    value = convert(arguments[0], step.dtype.numpy)
                case name:
                    function = OPERATIONS[name].function
                    assert function is not None
                    value = function(*arguments)
            values[position] = convert(np.asarray(value), step.dtype.compute.numpy)
            for argument in step.arguments:
                if last_use[argument] == position and argument not in body.results:
                    values.pop(argument, None)
    return [values[result] for result in body.results]


def body_faults(body: Body, input_dtypes: Sequence[DType], index_count: int) -> Iterator[str]:
    """Yield what is wrong with `body`, given what it can read."""
    for position, step in enumerate(body.steps):
        name, operation = step.operation, OPERATIONS.get(step.operation)
        if operation is None:
            yield f"there is no scalar operation '{name}'"
        elif len(step.arguments) != operation.arity:
            yield f"'{name}' takes {operation.arity} arguments"
        elif not all(0 <= argument < position for argument in step.arguments):
            yield f"'{name}' uses a value that is not defined before it"
        elif name == "index" and not 0 <= step.literal < index_count:
            yield f"there is no index {step.literal}"
        elif name == "input" and not 0 <= step.literal < len(input_dtypes):
            yield f"there is no input {step.literal}"
        elif name == "input" and step.dtype != input_dtypes[step.literal]:
            yield f"input {step.literal} is not {step.dtype.value}"
        elif operation.function and not _accepts(name, step.dtype, _types(body, step)):
            given = ", ".join(dtype.value for dtype in _types(body, step))
            yield f"'{name}' cannot make {step.dtype.value} from {given}"
    if not all(0 <= result < len(body.steps) for result in body.results):
        yield "a result is not defined"


def _types(body: Body, step: Step) -> tuple[DType, ...]:
    return tuple(body.steps[argument].dtype.compute for argument in step.arguments)


@cache
def _accepts(name: str, result: DType, arguments: tuple[DType, ...]) -> bool:
    if name == "select":
        return arguments == (DType.BOOL, result.compute, result.compute)
    if len(set(arguments)) > 1 or result.compute != result_type(name, arguments[0]):
        return False
    function = OPERATIONS[name].function
    assert function is not None
    try:
        with np.errstate(all="ignore"):
            trial = function(*(np.ones(1, dtype.numpy) for dtype in arguments))
    except TypeError:
        return False
    return trial.dtype.kind == result.compute.numpy.kind


def result_type(name: str, argument: DType) -> DType:
    """Return the type that an operation gives, from that of its last argument."""
    return DType.BOOL if name in COMPARISONS else argument.compute
