"""Pieces of IR as terms. Records are spelled from their fields, so a new field needs no code."""

import math
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from types import GenericAlias
from typing import Any, get_args, get_origin

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access
from npucc.ir.scalar import to_literal
from npucc.ir.schedule import Schedule
from npucc.ir.space import Space
from npucc.ir.text.records import (
    NAMED_NUMBERS,
    OWN_RESULT,
    POSITIONAL,
    float_of,
    is_record,
    keyword,
    record_fields,
    without_none,
)
from npucc.ir.text.syntax import Atom, Element, Group, Name, Term
from npucc.ir.view import Value, View


def shaped_type(kind: str, shape: Sequence[int], dtype: DType, space: Space = Space.DRAM) -> str:
    place = "" if space is Space.DRAM else f', "{space.value}"'
    return f"{kind}<{''.join(f'{size}x' for size in shape)}{dtype.value}{place}>"


def definition(value: Value, kind: str = "tensor") -> Name:
    return Name(f"%{value.name}", shaped_type(kind, value.shape, value.dtype, value.space))


def literal_term(literal: int, dtype: DType) -> Term:
    if dtype is DType.BOOL and literal in (0, 1):
        return Atom.of("true" if literal else "false")
    if not dtype.is_float:
        return Atom.of(literal)
    number = float_of(literal)
    if math.isfinite(number):
        return Atom(number)
    if math.isinf(number):
        return Atom(Affine.of("inf") * (1 if number > 0 else -1))
    is_usual_nan = literal == to_literal(math.nan, dtype)
    return Atom.of("nan") if is_usual_nan else Group("(", [], {"bits": Atom.of(literal)})


class Writer:
    """Turns records into terms.

    `sigil` begins the variables of sums. `own` is the value that is spelled `out`.
    """

    def __init__(self, sigil: str = "", own: Value | None = None, bare: bool = False) -> None:
        self._sigil, self._own = sigil, own
        self._bare = bare  # whether strings are loop names, which take no quotes

    def record(self, record: Any, skip: Collection[str] = (), opening: str = "") -> Group:
        """Return the positional fields, then every other one that differs from its default."""
        kind: Any = type(record)
        group, positional = Group(opening), POSITIONAL.get(kind, ())
        writer = Writer(bare=True) if isinstance(record, Schedule) else self
        fields = record_fields(kind)
        for name in positional:
            group.items.append(writer.term(getattr(record, name), fields[name].hint))
        for name, field in fields.items():
            if name not in (*skip, *positional) and getattr(record, name) != field.default:
                group.named[name] = writer.term(getattr(record, name), field.hint)
        return group

    def term(self, value: Any, hint: Any = None) -> Term:
        hint = without_none(hint)
        match value:
            case None | bool():
                return Atom.of(str(value).lower())
            case Enum():
                return Atom.of(keyword(value))
            case str() if self._bare:
                return Atom.of(value)
            case str() | float():
                return Atom(value)
            case int():
                return Atom.of(value)
            case Affine(constant, terms):
                return Atom(Affine(constant, tuple((self._sigil + n, c) for n, c in terms)))
            case Value():
                return Atom.of(OWN_RESULT if value == self._own else f"%{value.name}")
            case View():
                return self._element(value, None)
            case Access():
                return self._access(value)
            case isa.Operand():
                return self._operand(value)
            case tuple() if hint == NAMED_NUMBERS:
                return Group("(", [], {name: Atom.of(number) for name, number in value})
            case Mapping():
                pair_hint = GenericAlias(tuple, get_args(hint))
                return Group("[", [self.term(pair, pair_hint) for pair in value.items()])
            case tuple() | list():
                hints = get_args(hint) if get_origin(hint) else (None, ...)
                hints = hints[:1] * len(value) if hints[-1] is ... else hints
                return Group("[", list(map(self.term, value, hints)))
        assert is_record(type(value)), f"{type(value).__name__} has no text form"
        return self.record(value, opening="(")

    def _access(self, access: Access) -> Term:
        subscript = self.record(access, ("view", "coords", "fill"), "[")
        subscript.items = [self.term(coord) for coord in access.coords]
        if access.fill:
            subscript.named["fill"] = literal_term(access.fill, access.view.dtype)
        return self._element(access.view, subscript)

    def _element(self, view: View, subscript: Group | None) -> Term:
        head, parameters = self.term(view.value), None
        assert isinstance(head, Atom)
        if view != View.of(view.value):
            axes = _permutation(view)
            parameters = (
                Group("<", list(map(Atom.of, axes))) if axes else self.record(view, ("value",), "<")
            )
        return Element(head, parameters, subscript) if parameters or subscript else head

    def _operand(self, operand: isa.Operand) -> Element:
        parameters = Group("<", [self.term(operand.dtype)])
        if operand.address != Affine():
            parameters.named["offset"] = self.term(operand.address)
        strides = Group("[", list(map(Atom.of, operand.strides)))
        return Element(Atom.of(f"%{operand.buffer}"), parameters, strides)


def _permutation(view: View) -> list[int] | None:
    """Return the axes for which the view is its whole value permuted, if there are any."""
    whole = View.of(view.value)
    unused = dict(enumerate(zip(whole.shape, whole.strides, strict=True)))
    axes = []
    for wanted in zip(view.shape, view.strides, strict=False):
        if (axis := next((axis for axis in unused if unused[axis] == wanted), None)) is None:
            return None
        axes.append(axis)
        del unused[axis]
    return axes if not unused and whole.permute(axes) == view else None
