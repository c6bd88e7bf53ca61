"""Assembly text as a tree, and the plain values in it."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree
from lark.lark import PostLex

from npucc.errors import suggestion
from npucc.ir.text.source import Source, SourceError

Node = Any  # a Tree or a Token

_TERMINALS = {
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a string",
    "DIRECTIVE": "a directive",
    "SIGN": "a sign",
    "_NEWLINE": "the end of the line",
}
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_WORDS = {"none": None, "true": True, "false": False}
_FLOAT_WORDS = {"inf": math.inf, "nan": math.nan}
_MAX_DIGITS = 40


class _JoinLines(PostLex):
    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth, last = 0, None
        for token in stream:
            depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
            if token.type != "_NEWLINE" or not (depth > 0 or last == ","):
                yield (last := token)
        if last is not None and depth <= 0 and last != ",":
            yield Token.new_borrow_pos("_NEWLINE", "\n", last)


@cache
def _parser() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text()
    return Lark(grammar, parser="lalr", lexer="basic", postlex=_JoinLines())


def kind(node: Node) -> str:
    """Return the name of a node's rule or terminal."""
    return str(node.data) if isinstance(node, Tree) else node.type


def spell_name(name: str) -> str:
    return name if _NAME.fullmatch(name) and name not in _WORDS else json.dumps(name)


def spell_data(value: Any) -> str:
    """Spell what JSON can hold, as `Reader.data` reads it."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{spell_name(k)}={spell_data(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(spell_data, value))}]"
    if isinstance(value, str):
        return spell_name(value)
    return "none" if value is None else json.dumps(value)


class Reader:
    """Takes nodes apart, and points at the one that is wrong."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def lines(self) -> list[Node]:
        return self.source.parse(_parser(), _TERMINALS).children

    def error(self, node: Node, cause: str) -> SourceError:
        while isinstance(node, Tree):
            node = node.children[0]
        return self.source.error_at(node, cause)

    def unknown(self, node: Node, what: str, name: str, choices: Sequence[str]) -> SourceError:
        hint = suggestion(name[:40], choices)
        if not hint and 0 < len(choices) <= 16:
            hint = f" Use one of {', '.join(choices)}."
        return self.error(node, f"there is no {what} {name[:40]!r}{hint and '.'}{hint}")

    def arguments(self, node: Node, names: Sequence[str]) -> dict[str, Node]:
        """Return the values of a statement or record, given in order or by name."""
        given: dict[str, Node] = {}
        for position, argument in enumerate(node.children[1:]):
            if kind(argument) == "keyed":
                name, value = self.name(argument.children[0]), argument.children[1]
                if name not in names:
                    raise self.unknown(argument, "field", name, names)
            elif position < len(names):
                name, value = names[position], argument
            else:
                raise self.error(
                    argument, f"too many values; it takes {', '.join(names) or 'none'}"
                )
            if name in given:
                raise self.error(argument, f"'{name}' is given twice")
            given[name] = value
        return given

    def items(self, node: Node) -> list[Node]:
        if kind(node) != "list":
            raise self.error(node, "expected a list in [ ]")
        return node.children[1:]

    def name(self, node: Node) -> str:
        if kind(node) == "NAME":
            return str(node)
        if kind(node) != "STRING":
            raise self.error(node, "expected a name")
        try:
            text = json.loads(node)
            text.encode()
        except ValueError:
            raise self.error(node, "this string has a bad escape or a control character") from None
        return text

    def number(self, node: Node) -> int | float | None:
        """Return a literal number with its sign, or None if the node is something else."""
        if kind(node) == "signed":
            sign, number = node.children[0], self.number(node.children[1])
            return -number if number is not None and sign == "-" else number
        if kind(node) != "NUMBER":
            return _FLOAT_WORDS.get(node) if kind(node) == "NAME" else None
        if not node.isdigit() and "x" not in node.lower():
            return float(node)
        if len(node) > _MAX_DIGITS:
            raise self.error(node, "this number does not fit in 64 bits")
        return int(node, 10 if node.isdigit() else 16)

    def data(self, node: Node) -> Any:
        """Return a value of the kinds that JSON has. A bare name is a string."""
        match kind(node):
            case "NAME" if node in _WORDS:
                return _WORDS[node]
            case "NAME" | "STRING":
                return self.name(node)
            case "list":
                return [self.data(item) for item in self.items(node)]
            case "braces":
                return self.mapping(node.children[1:])
        if (number := self.number(node)) is None:
            raise self.error(node, "expected a number, a name, a string, [ ] or { }")
        return number

    def mapping(self, arguments: Sequence[Node]) -> dict[str, Any]:
        entries = {}
        for argument in arguments:
            if kind(argument) != "keyed":
                raise self.error(argument, "expected KEY=VALUE")
            key, value = argument.children
            if self.name(key) in entries:
                raise self.error(key, f"{self.name(key)!r} is given twice")
            entries[self.name(key)] = self.data(value)
        return entries
