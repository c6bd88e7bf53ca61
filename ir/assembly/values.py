"""Sums, enums and literals, in both directions."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from npucc.ir import isa, scalar
from npucc.ir.affine import Affine
from npucc.ir.assembly.syntax import Node, Reader, kind
from npucc.ir.dtypes import DType
from npucc.ir.text.source import Source

REGISTERS = {name: Affine.of(name) for name in map(isa.register_name, range(isa.REGISTER_COUNT))}


def spell_enum(member: Enum) -> str:
    return (member.value if isinstance(member.value, str) else member.name).lower()


def spell_literal(literal: int, dtype: DType) -> str:
    """Spell a number, or its bits if no number reads back as just these."""
    number = scalar.from_literal(literal, DType.F64).item() if dtype.is_float else literal
    is_exact = (
        scalar.to_literal(float(repr(number)) if dtype.is_float else number, dtype) == literal
    )
    return repr(number) if is_exact and _fits(number, dtype) else f"bits({literal})"


def _fits(number: int | float, dtype: DType) -> bool:
    if dtype.is_float or dtype is DType.BOOL:
        return dtype.is_float or number in (0, 1)
    return (
        isinstance(number, int) and np.iinfo(dtype.numpy).min <= number <= np.iinfo(dtype.numpy).max
    )


class ValueReader(Reader):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.symbols: dict[str, Affine] = dict(REGISTERS)

    def affine(self, node: Node) -> Affine:
        value = self._unchecked_affine(node)
        return self.in_range(node, value)

    def in_range(self, node: Node, value: Affine) -> Affine:
        if not all(-(2**63) <= n < 2**63 for n in (value.constant, *(c for _, c in value.terms))):
            raise self.error(node, "this number does not fit in 64 bits")
        return value

    def _unchecked_affine(self, node: Node) -> Affine:
        match kind(node):
            case "NAME" | "STRING":
                if (name := self.name(node)) not in self.symbols:
                    raise self.unknown(node, "register or symbol", name, list(self.symbols))
                return self.symbols[name]
            case "NUMBER" if isinstance(number := self.number(node), int):
                return Affine(number)
            case "record" if len(node.children) == 2:
                return self.affine(node.children[1])
            case "signed" | "sum":
                parts = node.children if kind(node) == "signed" else ["+", *node.children]
                return Affine.sum(
                    self._unchecked_affine(term) * (-1 if sign == "-" else 1)
                    for sign, term in zip(parts[::2], parts[1::2], strict=True)
                )
            case "product":
                return self._product(node)
        raise self.error(node, "expected a whole number, a register, or a sum of their multiples")

    def _product(self, node: Node) -> Affine:
        total = Affine(1)
        for child in node.children:
            factor = self.affine(child)
            if total.terms and factor.terms:
                raise self.error(child, "a register can be multiplied only by a constant")
            total = factor * total.constant if factor.terms else total * factor.constant
            self.in_range(child, total)
        return total

    def integer(self, node: Node, names: Mapping[str, int] | None = None) -> int:
        if names and kind(node) in ("NAME", "STRING") and self.name(node) in names:
            return names[self.name(node)]
        value = self.affine(node)
        if value.terms:
            raise self.error(node, "this must be a constant; it cannot read a register")
        return value.constant

    def register(self, node: Node) -> str:
        value = self.affine(node)
        if not value.terms or value != Affine.of(value.variables[0]):
            raise self.error(node, "expected a register")
        return value.variables[0]

    def enum(self, node: Node, choices: type[Enum]) -> Any:
        members = {spell_enum(member): member for member in choices}
        spellings = members | {dtype.label: dtype for dtype in DType if choices is DType}
        name = self.name(node)
        if name.lower() not in spellings:
            raise self.unknown(node, choices.__name__.lower(), name, list(members))
        return spellings[name.lower()]

    def literal(self, node: Node, dtype: DType) -> int:
        if kind(node) == "call" and node.children[0] == "bits":
            return self.integer(self.only_argument(node))
        number = self.number(node)
        if number is None:
            number = self.integer(node)
        if not _fits(number, dtype):
            raise self.error(node, f"{number} is not a value of type {dtype.value}")
        return scalar.to_literal(number, dtype)

    def only_argument(self, call: Node) -> Node:
        name, record = call.children
        if len(record.children) != 2:
            raise self.error(call, f"'{name}' takes one number")
        return record.children[1]
