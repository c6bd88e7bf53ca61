"""The expressions of derived metrics: arithmetic on `{name}`s, which can run no code."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

MAX_LENGTH = 500

Values = Mapping[str, float]

_NAME = re.compile(r"\{([^{}]*)\}")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "float": float,
    "int": int,
    "max": max,
    "min": min,
    "round": lambda number, digits=0: round(number, int(digits)),
}
_ALLOWED = f"use numbers, {{names}}, + - * / // % **, brackets and {', '.join(_FUNCTIONS)}"


class Expression:
    """Raises ValueError for anything but arithmetic."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is over {MAX_LENGTH} characters long")
        self.names = tuple(dict.fromkeys(_NAME.findall(text)))
        self._placeholders = {f"_{number}_": name for number, name in enumerate(self.names)}
        source = _NAME.sub(lambda name: f" _{self.names.index(name[1])}_ ", text)
        try:
            self._function = self._compile(ast.parse(" ".join(source.split()), mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError(_ALLOWED) from None

    def value(self, values: Values) -> float:
        """Evaluate the expression.

        Raises ArithmeticError, TypeError or ValueError as Python's arithmetic would.
        """
        return self._function(values)

    def _compile(self, node: ast.expr) -> Callable[[Values], float]:
        match node:
            case ast.Constant(value=int() | float() as number):
                return lambda _: float(number)
            case ast.Name(id=placeholder) if placeholder in self._placeholders:
                return operator.itemgetter(self._placeholders[placeholder])
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [left, right]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [operand]
            case ast.Call(ast.Name(id=name), operands, []) if name in _FUNCTIONS:
                function = _FUNCTIONS[name]
            case _:
                raise ValueError(_ALLOWED)
        parts = [self._compile(operand) for operand in operands]
        return lambda values: float(function(*(part(values) for part in parts)))
