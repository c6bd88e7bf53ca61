"""The tree between text and IR. Every op has one shape, so the grammar knows none of them.

Names keep their sigil here: `%x` is a value, and a bare `h` is a loop or a keyword.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from npucc.ir.affine import Affine
from npucc.ir.graph import Location

INDEX_TYPE = "index"


class Misread(Exception):
    """An error for text that cannot be made into IR, at a character offset."""

    def __init__(self, offset: int, cause: str, width: int | None = None) -> None:
        super().__init__(cause)
        self.offset, self.cause, self.width = offset, cause, width


class Symbol(str):
    """The name of a function, written `@name`."""


@dataclass(slots=True)
class Atom:
    """An integer, a name or a sum of them; a float; a string; or a symbol."""

    value: Affine | float | str
    offset: int = 0

    @staticmethod
    def of(name_or_number: str | int) -> Atom:
        return Atom(Affine.of(name_or_number))

    @property
    def name(self) -> str:
        """The name that this is, or "" if it is anything else."""
        match self.value:
            case Affine(0, ((name, 1),)):
                return name
        return ""


@dataclass(slots=True)
class Group:
    """A list like `a, b, key = c`, in the brackets that `opening` begins, if it has any."""

    opening: str = ""
    items: list[Term] = field(default_factory=list)
    named: dict[str, Term] = field(default_factory=dict)
    offset: int = 0
    key_offsets: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class Element:
    """A term like `head<parameters>[subscript]`, with at least one of the two."""

    head: Atom
    parameters: Group | None
    subscript: Group | None
    offset: int = 0


@dataclass(slots=True)
class Product:
    """A contraction's statement, written `result += lhs * rhs`."""

    result: Term
    lhs: Term
    rhs: Term
    offset: int = 0


Term = Atom | Group | Element | Product


@dataclass(slots=True)
class Name:
    """A value where it is defined, or listed as an operand. `type` is "" if none is written."""

    text: str
    type: str = ""
    offset: int = 0
    type_offset: int = 0


@dataclass(slots=True)
class Op:
    """An op as it is written: `results = npu.name arguments : types { body } loc(...)`."""

    name: str
    arguments: Group = field(default_factory=Group)
    results: list[Name] = field(default_factory=list)
    body: list[Op] | None = None
    parameters: list[Name] = field(default_factory=list)  # of the body
    location: Location | None = None
    comment: str = ""  # printed above it
    subject: object = None  # the piece of IR that it spells
    offset: int = 0
    operands: list[Name] = field(default_factory=list)  # as the generic form lists them


def atoms(term: Term) -> Iterator[Atom]:
    """Yield every atom in `term`, from left to right."""
    pending: list[Term | None] = [term]
    while pending:
        match pending.pop():
            case Atom() as atom:
                yield atom
            case Group(_, items, named):
                pending += reversed([*items, *named.values()])
            case Element(head, parameters, subscript):
                pending += (subscript, parameters, head)
            case Product(result, lhs, rhs):
                pending += (rhs, lhs, result)


def values_used(op: Op) -> list[str]:
    """List the `%names` in an op's arguments, once each."""
    sums = (atom.value for atom in atoms(op.arguments) if isinstance(atom.value, Affine))
    return list({name: None for each in sums for name in each.variables if name[0] == "%"})


def rename(term: Term, names: dict[str, str]) -> None:
    for atom in atoms(term):
        if isinstance(old := atom.value, Affine):
            atom.value = Affine(old.constant, tuple((names.get(n, n), c) for n, c in old.terms))
