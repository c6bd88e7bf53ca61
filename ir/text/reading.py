"""Terms as pieces of IR: the inverse of `writing`, led by the types of the records' fields."""

import math
import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

import numpy as np
from pydantic import ValidationError

from npucc.errors import suggestion
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access
from npucc.ir.manifest import MAX_RANK
from npucc.ir.scalar import to_literal
from npucc.ir.space import Space
from npucc.ir.text.records import (
    NAMED_NUMBERS,
    OWN_RESULT,
    POSITIONAL,
    REQUIRED,
    is_record,
    keyword,
    record_fields,
    without_none,
)
from npucc.ir.text.syntax import Atom, Element, Group, Misread, Name, Op, Term
from npucc.ir.view import Value, View

Thing = TypeVar("Thing")

_SHAPED = re.compile(r'(?:tensor|memref)<\s*((?:[0-9]{1,18}x)*)(\w+)\s*(?:,\s*"(\w+)"\s*)?>')
_NAMED_FLOATS = {"inf": math.inf, "nan": math.nan}


class Index(str):
    """The name of an integer in a function."""


class Memory(str):
    """The name of a function's parameter or tile."""


class Scalar(int):
    """The position of a step in a body."""


_KINDS = {Value: "a tensor", Index: "an index", Memory: "a buffer", Scalar: "a scalar"}


class _Definition(NamedTuple):
    meaning: Any
    type: str


def expected(what: str, term: Term) -> Misread:
    return Misread(term.offset, f"expected {what} here", 1)


def word(term: Term) -> str:
    return term.name if isinstance(term, Atom) else ""


def shaped(name: Name) -> Value:
    """Make the value that a result's name and type describe."""
    if not name.type:
        raise Misread(name.offset, f"{name.text} needs a type, such as ': tensor<4x8xf32>'")
    match = _SHAPED.fullmatch(name.type)
    if not match or match[1].count("x") > MAX_RANK:
        cause = f"expected a type like tensor<4x8xf32>, with at most {MAX_RANK} fixed sizes"
        raise Misread(name.type_offset, cause, len(name.type))
    shape = tuple(map(int, match[1].split("x")[:-1]))
    dtype = member(DType, match[2], name.type_offset + match.start(2))
    space = member(Space, match[3], name.type_offset + match.start(3)) if match[3] else Space.DRAM
    return Value(name.text[1:], shape, dtype, space)


def member(kind: Any, text: str, offset: int) -> Any:
    members = {keyword(each): each for each in kind}
    if text not in members:
        found = f", not '{text}'" if text else ""
        raise Misread(offset, f"expected one of {', '.join(members)}{found}", len(text))
    return members[text]


def check_shape(op: Op, results: int | None, has_body: bool = False, parameters: int = 0) -> None:
    """Refuse results, or a body, that this kind of op does not have."""
    if results is not None and len(op.results) != results:
        raise Misread(op.offset, f"npu.{op.name} has {results} result{'s' * (results != 1)}")
    if has_body != (op.body is not None):
        raise Misread(op.offset, f"npu.{op.name} {'needs a' if has_body else 'has no'} {{ body }}")
    if len(op.parameters) != parameters:
        raise Misread(op.offset, f"the body of npu.{op.name} has {parameters} arguments")


def take(group: Group, what: str) -> Term:
    """Remove the next positional argument."""
    if not group.items:
        raise Misread(group.offset, f"this needs {what}")
    return group.items.pop(0)


def finish(group: Group, known: Collection[str] = ()) -> None:
    """Refuse the arguments that nothing has taken."""
    for key, term in group.named.items():
        known_here = f"; the names here are {', '.join(known)}" if known else ""
        cause = f"there is no '{key}'{known_here}.{suggestion(key, known)}".removesuffix(".")
        raise Misread(group.key_offsets.get(key, term.offset), cause, len(key))
    for term in group.items:
        raise Misread(term.offset, "this is one argument too many", 1)


class Reader:
    """Holds the names in scope, and where in the text each piece of IR came from."""

    def __init__(self, text: str) -> None:
        self.places: dict[int, int] = {}
        self.variables_are_values = False  # as at the tile level; in a graph they are loops
        self._text = text
        self._scope: ChainMap[str, _Definition] = ChainMap()
        self._placed: list[object] = []  # keeps their ids from being used again

    @contextmanager
    def scope(self, isolated: bool = False) -> Iterator[None]:
        outer = self._scope
        self._scope = ChainMap() if isolated else outer.new_child()
        yield
        self._scope = outer

    @property
    def is_nested(self) -> bool:
        return len(self._scope.maps) > 1

    def define(self, name: Name, meaning: object) -> None:
        if name.text in self._scope:
            raise Misread(name.offset, f"{name.text} is defined twice", len(name.text))
        self._scope[name.text] = _Definition(meaning, name.type)

    def place(self, subject: Thing, op: Op) -> Thing:
        self.places[id(subject)] = op.offset
        self._placed.append(subject)
        return subject

    def dispatch(self, op: Op, readers: Mapping[str, Callable[[Op], Thing]]) -> Thing:
        """Read `op` with the reader of its name."""
        for operand in op.operands:
            if (known := self._scope.get(operand.text)) and known.type not in ("", operand.type):
                cause = f"{operand.text} is a {known.type}"
                raise Misread(operand.type_offset, cause, len(operand.type))
        if op.name not in readers:
            hint = suggestion(f"npu.{op.name}", (f"npu.{name}" for name in readers))
            raise Misread(op.offset, f"npu.{op.name} is not an op that can stand here.{hint}")
        return readers[op.name](op)

    def use(self, term: Term, kind: type[Thing], name: str = "") -> Thing:
        """Look up what a name stands for: the name that `term` is, or `name` within it."""
        name = name or word(term)
        if not name.startswith("%") and name not in self._scope:
            raise expected(f"the %name of {_KINDS[kind]}", term)
        definition = self._scope.get(name)
        if definition and isinstance(definition.meaning, kind):
            return definition.meaning
        offset = max(self._text.find(name, term.offset, term.offset + 1000), term.offset)
        if definition:
            raise Misread(offset, f"{name} is not {_KINDS[kind]}", len(name))
        hint = suggestion(name, self._scope)
        raise Misread(offset, f"{name} is not defined here{hint and '.'}{hint}", len(name))

    @contextmanager
    def defining(self, value: Value) -> Iterator[None]:
        """Let `out` stand for `value` within the block."""
        with self.scope():
            self.define(Name(OWN_RESULT), value)
            yield

    def record(self, kind: Callable[..., Thing], group: Group, /, **given: Any) -> Thing:
        """Build a record from the `given` fields and the rest of `group`."""
        fields = record_fields(kind)
        known = [name for name in fields if name not in given]
        for name in POSITIONAL.get(kind, ()):  # type: ignore[call-overload]
            known.remove(name)
            given[name] = self.read(take(group, f"its {name}"), fields[name].hint)
        for name in known:
            if name in group.named:
                given[name] = self.read(group.named.pop(name), fields[name].hint)
        finish(group, known)
        for name in known:
            if given.setdefault(name, fields[name].default) is REQUIRED:
                raise Misread(group.offset, f"this needs '{name} = ...'")
        try:
            return kind(**given)
        except ValidationError as error:
            first = error.errors()[0]
            raise Misread(group.offset, f"{first['loc'][0]}: {first['msg'].lower()}") from error

    def option(self, group: Group, key: str, hint: Any, default: Any = None) -> Any:
        """Remove and read one named argument."""
        return self.read(group.named.pop(key), hint) if key in group.named else default

    def read(self, term: Term, hint: Any) -> Any:
        if (kind := without_none(hint)) is not hint and word(term) == "none":
            return None
        if kind is Value:
            return self.use(term, Value)
        if special := _SPECIAL.get(kind):
            return special(self, term)
        if isinstance(kind, type) and issubclass(kind, Enum):
            return member(kind, word(term), term.offset)
        if is_record(kind):
            return self.record(kind, _bracketed(term, "("))
        group = _bracketed(term, "[")
        finish(Group(named=group.named, key_offsets=group.key_offsets))
        if get_origin(kind) is not tuple:
            return dict(self.read(pair, tuple[get_args(kind)]) for pair in group.items)  # type: ignore[misc]
        hints = get_args(kind)
        hints = hints[:1] * len(group.items) if hints[-1] is ... else hints
        if len(hints) != len(group.items):
            raise expected(f"a list of {len(hints)}", term)
        return tuple(map(self.read, group.items, hints))

    def literal(self, term: Term, dtype: DType) -> int:
        """Read a number of type `dtype` into the form of `scalar.to_literal`."""
        if dtype is DType.BOOL:
            return int(self._boolean(term))
        if dtype.is_float and isinstance(term, Group) and list(term.named) == ["bits"]:
            return self._integer(term.named["bits"])
        if dtype.is_float:
            return to_literal(self._real(term), dtype)
        number, limits = self._integer(term), np.iinfo(dtype.numpy)
        if not limits.min <= number <= limits.max:
            raise Misread(term.offset, f"{number} does not fit in {dtype.value}", len(str(number)))
        return number

    def _integer(self, term: Term) -> int:
        match term:
            case Atom(Affine(number, ())) if -(2**63) <= number < 2**63:
                return number
        raise expected("a whole number of 64 bits", term)

    def _real(self, term: Term) -> float:
        match term:
            case Atom(float() as number) | Atom(Affine(number, ())):
                return float(number)
            case Atom(Affine(0, ((name, 1 | -1 as sign),))) if name in _NAMED_FLOATS:
                return math.copysign(_NAMED_FLOATS[name], sign)
        raise expected("a number", term)

    def _boolean(self, term: Term) -> bool:
        if word(term) not in ("true", "false"):
            raise expected("true or false", term)
        return word(term) == "true"

    def _string(self, term: Term) -> str:
        if isinstance(term, Atom) and isinstance(term.value, str):
            return str(term.value)
        if not word(term).isidentifier():
            raise expected("a name or a string", term)
        return word(term)

    def _affine(self, term: Term) -> Affine:
        if not isinstance(term, Atom) or not isinstance(total := term.value, Affine):
            raise expected("a sum of whole numbers and names", term)
        if self.variables_are_values:
            named = (Affine.of(str(self.use(term, Index, name))) * c for name, c in total.terms)
            return Affine.sum([total.constant, *named])
        if not all(name.isidentifier() for name in total.variables):
            raise expected("loops, whose names have no %,", term)
        return total

    def _named_numbers(self, term: Term) -> tuple[tuple[str, int], ...]:
        if not isinstance(term, Group) or term.opening != "(" or term.items:
            raise expected("loops with their sizes, like (m = 8, n = 4),", term)
        return tuple((name, self._integer(number)) for name, number in term.named.items())

    def _view(self, term: Term) -> View:
        if isinstance(term, Element) and term.subscript:
            raise Misread(term.subscript.offset, "a whole view takes no coordinates", 1)
        return self._view_of(term)

    def _view_of(self, term: Term) -> View:
        value = self.use(term.head if isinstance(term, Element) else term, Value)
        if not isinstance(term, Element) or not (parameters := term.parameters):
            return View.of(value)
        if parameters.named:
            return self.record(View, parameters, value=value)
        axes = [self._integer(axis) for axis in parameters.items]
        if sorted(axes) != list(range(len(value.shape))):
            raise expected(f"an order of the {len(value.shape)} axes of %{value.name}", parameters)
        return View.of(value).permute(axes)

    def _access(self, term: Term) -> Access:
        if not isinstance(term, Element) or not (subscript := term.subscript):
            raise expected("a tensor with coordinates, like %x[i, j],", term)
        view, coords = self._view_of(term), tuple(map(self._affine, subscript.items))
        subscript.items.clear()
        fill = self.fill(subscript, view.dtype)
        return self.record(Access, subscript, view=view, coords=coords, fill=fill)

    def fill(self, group: Group, dtype: DType) -> int:
        return self.literal(group.named.pop("fill"), dtype) if "fill" in group.named else 0

    def _operand(self, term: Term) -> isa.Operand:
        if not isinstance(term, Element) or not term.parameters or not term.subscript:
            raise expected("a buffer with a type and strides, like %tile<f32>[8, 1],", term)
        buffer, parameters = self.use(term.head, Memory), term.parameters
        dtype = self.read(take(parameters, "an element type"), DType)
        offset = self.option(parameters, "offset", Affine, Affine())
        finish(parameters, ["offset"])
        return isa.Operand(str(buffer), offset, dtype, self.read(term.subscript, tuple[int, ...]))


def _bracketed(term: Term, opening: str) -> Group:
    if not isinstance(term, Group) or term.opening != opening:
        raise expected("a list in [ ]" if opening == "[" else "a record in ( )", term)
    return term


_SPECIAL: dict[Any, Callable[[Reader, Term], Any]] = {
    int: Reader._integer,
    float: Reader._real,
    bool: Reader._boolean,
    str: Reader._string,
    Affine: Reader._affine,
    NAMED_NUMBERS: Reader._named_numbers,
    View: Reader._view,
    Access: Reader._access,
    isa.Operand: Reader._operand,
}
