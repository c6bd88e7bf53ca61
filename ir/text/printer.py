"""From the syntax tree to text, in the custom form or in MLIR's generic form."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy

from npucc.ir.affine import Affine
from npucc.ir.graph import Location
from npucc.ir.text.syntax import (
    INDEX_TYPE,
    Atom,
    Element,
    Group,
    Name,
    Op,
    Product,
    Symbol,
    Term,
    rename,
    values_used,
)

_WIDTH = 100
_INDENT = "  "
_CONTINUATION = "    "
_CLOSING = {"": "", "(": ")", "[": "]", "<": ">"}
_PLAIN_SYMBOL = re.compile(r"[A-Za-z_][\w.$]*", re.ASCII)


class Printer:
    """Collects the text, and the offset in it of each op's subject."""

    def __init__(self, generic: bool = False) -> None:
        self.places: dict[int, int] = {}
        self._generic = generic
        self._lines: list[str] = []
        self._length = 0
        self._types: dict[str, str] = {}

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def op(self, op: Op, indent: str = "") -> None:
        if op.comment:
            self._line(f"{indent}// {_quoted(op.comment)[1:-1]}")
        self.places.setdefault(id(op.subject), self._length + len(indent))
        results = f"{_names(op.results)} = " if op.results else ""
        before, after = self._generic_parts(op) if self._generic else _custom_parts(op)
        before[0] = results + before[0]
        after += [_location(op.location)] if op.location else []
        if op.body is None:
            self._filled(before + after, indent)
        else:
            self._filled([*before[:-1], before[-1] + (" ({" if self._generic else " {")], indent)
            self._body(op, indent)
            self._filled(["})" if self._generic else "}", *after], indent)
        self._types.update((name.text, name.type) for name in op.results)

    def _body(self, op: Op, indent: str) -> None:
        self._types.update((name.text, name.type) for name in op.parameters)
        if self._generic and op.parameters:
            self._line(f"{indent}^bb0({', '.join(f'{p.text}: {p.type}' for p in op.parameters)}):")
        for inner in op.body or ():
            # In the custom form, a kernel's results have the names of the stages that make them.
            if self._generic or (op.name, inner.name) != ("kernel", "yield"):
                self.op(inner, indent + _INDENT)

    def _generic_parts(self, op: Op) -> tuple[list[str], list[str]]:
        operands = values_used(op)
        arguments = deepcopy(op.arguments)
        rename(arguments, {name: f"${number}" for number, name in enumerate(operands)})
        named = {"arguments": Group("[", arguments.items)} if arguments.items else {}
        entries = [f"{k} = {_attribute(term)}" for k, term in (named | arguments.named).items()]
        given = ", ".join(self._types[name] for name in operands)
        signature = f": ({given}) -> ({', '.join(name.type for name in op.results)})"
        attributes = _enclosed("{", entries, "}") if entries else []
        return [f'"npu.{op.name}"({", ".join(operands)})'], [*attributes, signature]

    def _filled(self, pieces: list[str], indent: str) -> None:
        line = indent + pieces[0]
        for piece in pieces[1:]:
            if len(line) + 1 + len(piece) > _WIDTH and len(line) > len(indent + _CONTINUATION):
                self._line(line)
                line = indent + _CONTINUATION + piece
            else:
                line += f" {piece}"
        self._line(line)

    def _line(self, line: str) -> None:
        self._lines.append(f"{line}\n")
        self._length += len(line) + 1


def _custom_parts(op: Op) -> tuple[list[str], list[str]]:
    """Return the pieces before the body, between which a line may break; and those after it."""
    items, named = op.arguments.items, op.arguments.named
    if op.name == "for":
        step = f" step {spell(named['step'])}" if named else ""
        bounds = " to ".join(map(spell, items))
        return [f"npu.for {_names(op.parameters)} = {bounds}{step}"], []
    if op.name == "func":
        return [f"npu.func {spell(items[0])}({_names(op.parameters)})"], []
    if op.name == "constant" and spell(items[0]) == _quoted(op.results[0].text[1:]):
        items = []  # the array has the value's name
    pieces = [f"npu.{op.name}", *_pieces(Group("", items, named))]
    if op.results and op.name != "kernel" and op.results[0].type != INDEX_TYPE:
        pieces.append(f": {', '.join(name.type for name in op.results)}")
    return pieces, []


def _pieces(term: Term, key: str = "") -> list[str]:
    """Return a term in one piece if it is short, and otherwise cut at its commas."""
    whole = key + spell(term)
    if isinstance(term, Product):
        return [spell(term.result), f"+= {spell(term.lhs)}", f"* {spell(term.rhs)}"]
    if not isinstance(term, Group) or (term.opening and len(whole) < _WIDTH * 3 // 4):
        return [whole]
    parts = [_pieces(each, its_key) for its_key, each in _keyed(term)]
    for part in parts[:-1]:
        part[-1] += ","
    pieces = [piece for part in parts for piece in part]
    if pieces:
        pieces[0] = key + term.opening + pieces[0]
        pieces[-1] += _CLOSING[term.opening]
    return pieces


def _enclosed(opening: str, parts: list[str], closing: str) -> list[str]:
    pieces = [*(f"{part}," for part in parts[:-1]), parts[-1] + closing]
    return [opening + pieces[0], *pieces[1:]]


def _keyed(group: Group) -> Iterator[tuple[str, Term]]:
    yield from (("", item) for item in group.items)
    yield from ((f"{key} = ", term) for key, term in group.named.items())


def spell(term: Term | None) -> str:
    """Spell a term on one line."""
    match term:
        case Atom(Symbol() as name):
            return f"@{name if _PLAIN_SYMBOL.fullmatch(name) else _quoted(name)}"
        case Atom(str() as text):
            return _quoted(text)
        case Atom(value):
            return str(value)
        case Group(opening):
            inside = ", ".join(key + spell(each) for key, each in _keyed(term))
            return opening + inside + _CLOSING[opening]
        case Element(head, parameters, subscript):
            return spell(head) + spell(parameters) + spell(subscript)
        case Product(result, lhs, rhs):
            return f"{spell(result)} += {spell(lhs)} * {spell(rhs)}"
    return ""


def _attribute(term: Term) -> str:
    """Return one of MLIR's own attributes if there is one, and else an opaque one of ours."""
    match term:
        case Atom(str() | Affine(_, ())):
            return spell(term)
        case Group("[", items, named) if not named:
            return f"[{', '.join(map(_attribute, items))}]"
    return f"#npu.term<{spell(term)}>"


def _location(location: Location) -> str:
    text = f"{_quoted(location.file)}:{location.line}:0" if location.file or location.line else ""
    when = location.phase + f"#{location.task}" * bool(location.task)
    for name in [
        *filter(None, (when and f"@{when}", location.operator)),
        location.module,
    ]:
        text = f"{_quoted(name)}({text})" if text else _quoted(name)
    return f"loc({text})"


def _names(names: Iterable[Name]) -> str:
    return ", ".join(name.text for name in names)


def _quoted(text: str) -> str:
    def escaped(character: str) -> str:
        if character.isprintable():
            return f"\\{character}" if character in '"\\' else character
        return "".join(f"\\{byte:02X}" for byte in character.encode(errors="replace"))

    return f'"{"".join(map(escaped, text))}"'
