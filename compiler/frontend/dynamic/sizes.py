"""PyTorch's symbolic sizes, as capacities, as bounds and as scalars on the chip."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from npucc.compiler.frontend.builder import Builder, Unsupported, at
from npucc.compiler.frontend.scalars import Scalar, apply
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import ENTRY, SIZES, Bound
from npucc.ir.isa import MAX_ARGUMENT
from npucc.ir.manifest import Argument, Draw
from npucc.ir.view import View

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_WIDE_RANGE = 64  # a size that varies more is also scheduled for its short end

# Of the capacity. Sizes that are not powers of two make a schedule pay for its ragged last tiles.
_SHARES, _WIDE_SHARES = (0.25, 0.4, 1), (1 / 128, 0.1, 1)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "And": operator.and_,
    "Or": operator.or_,
    "Max": partial(apply, "max"),
    "Min": partial(apply, "min"),
    "Equality": partial(apply, "eq"),
    "Unequality": partial(apply, "ne"),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), partial(apply, "pow")),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), partial(apply, "floordiv")),
    **dict.fromkeys(("Mod", "PythonMod"), partial(apply, "mod")),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda x, y: apply("div", x.to(DType.F32), y)),
}
_UNARY: dict[str, Callable[[Scalar], Scalar]] = {
    "Not": operator.invert,
    "ToFloat": lambda x: x.to(DType.F32),
    "OpaqueUnaryFn_sqrt": lambda x: apply("sqrt", x.to(DType.F32)),
    "TruncToInt": lambda x: x.to(DType.I64),
    "FloorToInt": lambda x: apply("floor", x).to(DType.I64),
    "CeilToInt": lambda x: apply("ceil", x).to(DType.I64),
}


@dataclass(frozen=True)
class Symbolic:
    """A number that is known only when the program runs."""

    expression: sympy.Basic


def number_of(example: Any) -> Any:
    """Give a `Symbolic` for one of PyTorch's symbolic numbers, unless it is a constant."""
    if not isinstance(example, SYMBOLIC):
        return example
    expression = example.node.expr
    return Symbolic(expression) if expression.free_symbols else example.node.pytype(expression)


def dynamic_axes(example: Any) -> dict[int, sympy.Basic]:
    """Give the size of each axis of a tensor that is not fixed."""
    if not isinstance(example, torch.Tensor) or not example._has_symbolic_sizes_strides:
        return {}
    sizes = enumerate(map(number_of, example.shape))
    return {axis: size.expression for axis, size in sizes if isinstance(size, Symbolic)}


class Sizes:
    """Knows where each symbol's value comes from: a launch argument, or a scalar on the chip."""

    def __init__(self, builder: Builder, ranges: Mapping[Any, Any], names: Mapping[Any, str]):
        self._builder, self._ranges, self._names = builder, dict(ranges), names
        self.arguments: dict[sympy.Basic, Argument] = {}
        self._scalars: dict[sympy.Basic, View] = {}

    def declare(self, size: torch.SymInt, name: str) -> str:
        """Make the size of an input's axis a launch argument, and return that one's name."""
        symbol = size.node.expr
        if not symbol.is_Symbol:
            raise Unsupported(f"whose size {symbol} is derived from another's")
        if symbol not in self.arguments:
            if len(self.arguments) == len(SIZES):
                raise Unsupported(f"beyond the {len(SIZES)} dynamic sizes that a program may have")
            span = self._ranges.get(symbol) or size.node.shape_env.var_to_range[symbol]
            example = size.node.hint or int(span.lower)
            # Without a stated limit, the example is the capacity. Export takes a size of 1 for 2.
            most = int(span.upper) if span.upper <= MAX_ARGUMENT else example
            least = 1 if span.lower <= 2 else int(span.lower)
            self._ranges[symbol] = type(span)(least, most)
            self.arguments[symbol] = Argument(
                name=self._names.get(symbol, name), default=example, least=least, most=most
            )
        return self.arguments[symbol].name

    def bind(self, example: Any, scalar: View, most: int | None = None) -> Any:
        """Say that a scalar on the chip holds a symbolic number, which is `most` at most."""
        number = number_of(example)
        symbol = number.expression if isinstance(number, Symbolic) else None
        if symbol is not None and symbol.is_Symbol and symbol not in self.arguments:
            self.bind_symbol(symbol, scalar)
            span = example.node.shape_env.var_to_range.get(symbol)
            if span := self._ranges.get(symbol, span):
                self._ranges[symbol] = span if most is None else span & type(span)(0, most)
        return number

    def forget_limit(self, size: Any) -> None:
        if isinstance(number := number_of(size), Symbolic):
            self._ranges[number.expression] = ValueRanges(0, MAX_ARGUMENT)

    def bind_symbol(self, symbol: sympy.Basic, scalar: View) -> None:
        self._scalars[symbol] = scalar

    def capacity(self, expression: sympy.Basic) -> int:
        self._require_known(expression)
        most = bound_sympy(expression, self._ranges).upper
        if not most <= MAX_ARGUMENT:
            raise Unsupported(
                "with a size that has no limit; state one, as in torch._check(n <= 99)"
            )
        return int(most)

    def shape(self, example: torch.Tensor) -> tuple[int, ...]:
        """Give a tensor's shape at capacity. A bounded loop needs room for two iterations."""
        axes = {axis: max(self.capacity(size), 2) for axis, size in dynamic_axes(example).items()}
        return tuple(axes.get(axis) or number_of(size) for axis, size in enumerate(example.shape))

    def at_capacity(self, example: Any) -> Any:
        """Replace an example whose sizes are symbolic by one of its capacity."""
        if isinstance(example, tuple | list):
            return type(example)(map(self.at_capacity, example))
        if isinstance(example, torch.Tensor) and example._has_symbolic_sizes_strides:
            return torch.empty(self.shape(example), dtype=example.dtype, device="meta")
        return example

    def bound(self, expression: sympy.Basic) -> Bound:
        """Give the bound, still on no loop, that stands for a size."""
        self._require_known(expression)
        typical = tuple(int(expression.subs(each)) for each in self._likely_values(expression))
        may_be_empty = bool(bound_sympy(expression, self._ranges).lower < 1)
        on_chip = [each for each in expression.free_symbols if each in self._scalars]
        if len(on_chip) > 1 or (bound := self._as_bound(expression)) is None:
            bound, table = Bound("", Affine.of(ENTRY)), self.scalar(Symbolic(expression))
            self._draw(table, typical[-1])
        elif on_chip:
            table = self._scalars[on_chip[0]]
            self._draw(table, self._likely_values(on_chip[0])[-1][on_chip[0]])
        else:
            return replace(bound, typical=typical, may_be_empty=may_be_empty)
        return replace(bound, table=at(table, ()), typical=typical, may_be_empty=may_be_empty)

    def scalar(self, number: Any, dtype: DType | None = None) -> View:
        """Compute a number on the chip."""
        if not isinstance(number, Symbolic):
            return self._builder.full((), number, dtype or DType.I64)
        expression = number.expression
        self._require_known(expression)
        symbols = sorted(expression.free_symbols, key=str)
        operands = [
            at(self._scalars[each], ()) if each in self._scalars else self._variable(each)
            for each in symbols
        ]
        is_truth = expression.is_Boolean or expression.is_Relational
        own = DType.BOOL if is_truth else DType.I64 if expression.is_integer else DType.F32

        def compute(*values: Scalar) -> Scalar:
            return _evaluated(expression, dict(zip(symbols, values, strict=True)))

        result = at(self._builder.new((), dtype or own), ())
        return self._builder.generic({}, compute, operands, result)

    def following(self, draw: Draw, expression: sympy.Basic, picks: int) -> Draw:
        """Let a draw have `expression // picks` rows, as far as that is a product of arguments."""
        scale, rest = expression.as_coeff_Mul()
        symbols = sympy.Mul.make_args(rest)
        if scale.is_Integer and not scale % picks and all(x in self.arguments for x in symbols):
            names = tuple(self.arguments[each].name for each in symbols)
            return draw.model_copy(update={"rows": int(scale) // picks, "rows_times": names})
        return draw.model_copy(update={"rows": self.bound(expression).typical[-1] // picks})

    def _draw(self, table: View, value: int) -> None:
        name = table.value.name
        self._builder.draws.setdefault(name, Draw(name=name, values=(max(value, 0),)))

    def _likely_values(self, expression: sympy.Basic) -> list[dict[sympy.Basic, int]]:
        """Choose three values of each symbol, smallest first. Data fill half of their capacity."""
        likely: list[dict[sympy.Basic, int]] = [{}, {}, {}]
        for symbol in expression.free_symbols:
            most, argument = self.capacity(symbol), self.arguments.get(symbol)
            least = argument.least if argument else 1
            shares = _WIDE_SHARES if most > _WIDE_RANGE * least else _SHARES
            for values, share in zip(likely, shares if argument else [0.5] * 3, strict=True):
                values[symbol] = max(int(most * share), least)
        return likely

    def _as_bound(self, expression: sympy.Basic) -> Bound | None:
        offset, rest = expression.as_coeff_Add()
        if isinstance(rest, FloorDiv) and rest.divisor.is_Integer and rest.divisor > 0:
            inner = self._as_bound(rest.base + offset * rest.divisor)
            return inner and replace(inner, divisor=inner.divisor * int(rest.divisor))
        if size := self._affine(expression):
            return Bound("", size)
        if not expression.is_polynomial():
            return None
        scale, powers = sympy.factor_list(expression)
        factors = [self._affine(base) for base, power in powers for _ in range(power)]
        if len(factors) != 2 or not (factors[0] and factors[1] and scale.is_Integer):
            return None
        return Bound("", factors[0] * int(scale), factor=factors[1])

    def _affine(self, expression: sympy.Basic) -> Affine | None:
        terms = sympy.expand(expression).as_coefficients_dict()
        if not all(c.is_Integer and (x == 1 or x.is_Symbol) for x, c in terms.items()):
            return None
        ordered = sorted(terms.items(), key=str)
        return Affine.sum((1 if x == 1 else self._variable(x)) * int(c) for x, c in ordered)

    def _variable(self, symbol: sympy.Basic) -> Affine:
        is_argument = symbol in self.arguments
        return Affine.of(SIZES[list(self.arguments).index(symbol)] if is_argument else ENTRY)

    def _require_known(self, expression: sympy.Basic) -> None:
        if not expression.free_symbols <= self.arguments.keys() | self._scalars.keys():
            raise Unsupported("with a shape that depends on the data")


def _evaluated(expression: sympy.Basic, values: Mapping[sympy.Basic, Scalar]) -> Any:
    if expression.is_Symbol:
        return values[expression]
    trace, name = next(iter(values.values())).trace, type(expression).__name__
    if expression.is_Number:
        is_whole = expression.is_Integer
        number = int(expression) if is_whole else float(expression)
        return trace.lift(number, DType.I64 if is_whole else DType.F32)
    arguments = [_evaluated(each, values) for each in expression.args]
    if name in _UNARY:
        return _UNARY[name](*arguments)
    if name not in _FUNCTIONS:
        raise Unsupported(f"with the size {expression}")
    return reduce(_FUNCTIONS[name], arguments)
