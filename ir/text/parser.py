"""From text to the syntax tree."""

import re
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, v_args

from npucc.ir.affine import Affine
from npucc.ir.graph import Location
from npucc.ir.text.source import Source
from npucc.ir.text.syntax import (
    INDEX_TYPE,
    Atom,
    Element,
    Group,
    Misread,
    Name,
    Op,
    Product,
    Symbol,
    Term,
    rename,
)

_PREFIX = "npu."
_MAX_DIGITS = 40
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}
_TERMINALS = {
    **dict.fromkeys(("OP_NAME", "FOR", "FUNC", "RESULT", "_MODULE"), "an op"),
    **dict.fromkeys(("INTEGER", "REAL"), "a number"),
    **dict.fromkeys(("WORD", "KEY"), "a name"),
    **dict.fromkeys(("VALUE", "OPERAND"), "a %value"),
    "STRING": "a string",
    "SYMBOL": "a @function",
    "TYPE": "a type",
    "_LABEL": "a ^label",
    "ALIAS": "a #loc alias",
}
_MAX_ALIAS_DEPTH = 64


class _Place(NamedTuple):
    """A location as it is written: names around a file's line, or around an alias for the rest."""

    names: tuple[str, ...] = ()
    file: str = ""
    line: int = 0
    alias: Token | None = None


def parse_tree(source: Source) -> Op:
    """Parse the one op that the text holds. Raises a SourceError, or a Misread."""
    return source.parse(_parser(), _TERMINALS)


@cache
def _parser() -> Lark:
    grammar = files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", transformer=_Builder(), maybe_placeholders=True)


def _at(token: Token) -> int:
    return token.start_pos or 0


def _integer(token: Token) -> int:
    if len(token) > _MAX_DIGITS or (number := int(token, 16 if "x" in token else 10)) > 2**63:
        raise Misread(_at(token), "this number does not fit in 64 bits", len(token))
    return number


def _unquoted(token: Token) -> str:
    def unescaped(match: re.Match[bytes]) -> bytes:
        if len(match[1]) == 1 and match[1] not in _ESCAPED:
            raise Misread(_at(token), r"a string's escapes are \\, \", \n, \t and \XX", len(token))
        return _ESCAPED.get(match[1]) or bytes.fromhex(match[1].decode())

    quoted = token.removeprefix("@")[1:-1].encode(errors="replace")
    return _ESCAPE.sub(unescaped, quoted).decode(errors="replace")


def _value_name(text: str) -> str:
    """Spell MLIR's `%x#1`, one result of several, as the plain name `%x.1`. `%x#0` is `%x`."""
    name, _, number = text.partition("#")
    return f"{name}.{int(number)}" if number.strip("0") else name


def _location(place: _Place, aliases: dict[str, _Place]) -> Location:
    names = list(place.names)
    for _ in range(_MAX_ALIAS_DEPTH):
        if (alias := place.alias) is None:
            when = names.pop()[1:] if names[1:] and names[-1].startswith("@") else ""
            found = re.fullmatch(r"(.*)#([0-9]{1,9})", when)
            phase, task = (found[1], int(found[2])) if found else (when, 0)
            module, operator = "".join(names[:1]), "+".join(names[1:])
            return Location(module, operator, place.file, place.line, phase, task)
        if alias not in aliases:
            raise Misread(_at(alias), f"{alias} is not defined", len(alias))
        place = aliases[alias]
        names += place.names
    assert alias is not None
    raise Misread(_at(alias), f"{alias} is defined by itself", len(alias))


def _typed(names: list[Name] | None, types: list[Token] | None, what: str, at: int) -> list[Name]:
    names, types = names or [], types or []
    if len(names) != len(types):
        raise Misread(at, f"there are {len(names)} {what} but {len(types)} types for them")
    for name, token in zip(names, types, strict=True):
        name.type, name.type_offset = str(token), _at(token)
    return names


def _group(opening: Token, group: Group | None) -> Group:
    group = group or Group()
    group.opening, group.offset = str(opening), _at(opening)
    return group


@v_args(inline=True)
class _Builder(Transformer):
    """Builds the tree as the parser reduces, with one method for each rule and no recursion."""

    def start(self, before: dict[str, _Place], root: Op, after: dict[str, _Place]) -> Op:
        """Settle the ops' locations, which may name aliases that stand at the end of the text."""
        aliases, pending = before | after, [root]
        while pending:
            op = pending.pop()
            pending += op.body or ()
            if isinstance(place := op.location, _Place):
                op.location = _location(place, aliases)
        return root

    def outermost(self, op: Op, _: _Place | None = None) -> Op:
        return op

    def aliases(self, *children: Any) -> dict[str, _Place]:
        return dict(zip(children[::2], children[1::2], strict=True))

    def custom(
        self,
        results: list[Name] | None,
        name: Token,
        arguments: Group | None,
        types: list[Token] | None,
        body: list[Op] | None,
        location: Any,
    ) -> Op:
        offset = results[0].offset if results else _at(name)
        results = _typed(results, types, "results", offset) if types else results or []
        arguments = arguments or Group()
        arguments.offset = offset
        return Op(name.removeprefix(_PREFIX), arguments, results, body, [], location, offset=offset)

    def loop(
        self, name: Token, counter: Token, start: Atom, stop: Atom, step: Atom | None, body: list
    ) -> Op:
        arguments = Group("", [start, stop], {"step": step} if step else {}, _at(name))
        parameters = [Name(str(counter), INDEX_TYPE, _at(counter))]
        if ":" in counter:
            raise Misread(_at(counter), "a loop has one counter", len(counter))
        return Op("for", arguments, [], body, parameters, offset=_at(name))

    def function(self, name: Token, symbol: Token, parameters: list | None, body: list) -> Op:
        arguments = Group("", [self.symbol(symbol)], {}, _at(name))
        return Op("func", arguments, [], body, parameters or [], offset=_at(name))

    def generic(
        self,
        results: list[Name] | None,
        name: Token,
        operands: list[Name] | None,
        region: tuple[list[Name], list[Op]] | None,
        attributes: Group | None,
        operand_types: list[Token],
        result_types: list[Token],
        location: Any,
    ) -> Op:
        offset = results[0].offset if results else _at(name)
        parameters, body = region or ([], None)
        if name == '"builtin.module"' and body and len(body) == 1:
            return body[0]
        if not name.startswith(f'"{_PREFIX}'):
            raise Misread(_at(name), f"{name} is not an op of the npu dialect", len(name))
        arguments = attributes or Group()
        arguments.offset = offset
        if positional := arguments.named.pop("arguments", None):
            arguments.items = positional.items if isinstance(positional, Group) else [positional]
        operands = _typed(operands, operand_types, "operands", offset)
        rename(arguments, {f"${number}": each.text for number, each in enumerate(operands)})
        results = _typed(results, result_types, "results", offset)
        op = Op(_unquoted(name).removeprefix(_PREFIX), arguments, results, body, parameters)
        op.location, op.offset, op.operands = location, offset, operands
        return op

    def results(self, *tokens: Token) -> list[Name]:
        return [
            Name(_value_name(f"{name}#{number}"), "", _at(token))
            for token in tokens
            for name, _, count in [token.partition(":")]
            for number in range(int(count or 1))
        ]

    def values(self, *tokens: Token) -> list[Name]:
        return [Name(_value_name(token), "", _at(token)) for token in tokens]

    def types(self, *children: Any) -> list[Any]:
        return list(children)

    body = types

    def items(self, *children: Term | tuple[Token, Term] | None) -> Group:
        group = Group()
        for child in children:
            if isinstance(child, tuple):
                key, term = child
                if key in group.named:
                    raise Misread(_at(key), f"'{key}' is given twice", len(key))
                group.named[str(key)], group.key_offsets[str(key)] = term, _at(key)
            elif child:
                group.items.append(child)
        return group

    attributes = items

    def named(self, key: Token, term: Term | tuple) -> tuple[Token, Term]:
        return key, term if isinstance(term, Term) else self.items(term)

    entry = named

    def product(self, result: Term, lhs: Term, rhs: Term) -> Product:
        return Product(result, lhs, rhs, result.offset)

    def bracketed(self, opening: Token, group: Group | None) -> Group:
        return _group(opening, group)

    def array(self, opening: Token, *children: Term | None) -> Group:
        return _group(opening, self.items(*children))

    def element(self, name: Token, *groups: Group | None) -> Element:
        by_bracket = {group.opening: group for group in groups if group}
        head = Atom(Affine.of(_value_name(name)), _at(name))
        return Element(head, by_bracket.get("<"), by_bracket.get("["), head.offset)

    def sum(self, *children: Any) -> Atom:
        signs, addends = children[::2], children[1::2]
        offset = _at(signs[0]) if signs[0] else addends[0].offset
        parts = [a.value * -1 if s == "-" else a.value for s, a in zip(signs, addends, strict=True)]
        return Atom(parts[0] if len(parts) == 1 else Affine.sum(parts), offset)

    def addend(self, *tokens: Token) -> Atom:
        factor = next((_integer(token) for token in tokens if token.type == "INTEGER"), 1)
        name = next((_value_name(token) for token in tokens if token.type != "INTEGER"), 1)
        return Atom(Affine.of(name) * factor, _at(tokens[0]))

    def integer(self, minus: Token | None, digits: Token, _: Token | None) -> Atom:
        return self.sum(minus, self.addend(digits))

    def real(self, minus: Token | None, digits: Token) -> Atom:
        return Atom(-float(digits) if minus else float(digits), _at(minus or digits))

    def string(self, token: Token) -> Atom:
        return Atom(_unquoted(token), _at(token))

    def symbol(self, token: Token) -> Atom:
        return Atom(Symbol(_unquoted(token) if '"' in token else token[1:]), _at(token))

    def location(self, place: _Place) -> _Place:
        return place

    def named_place(self, name: Token, inner: _Place | None) -> _Place:
        inner = inner or _Place()
        return inner._replace(names=(_unquoted(name), *inner.names))

    def file_place(self, file: Token, line: Token, _: Token) -> _Place:
        return _Place((), _unquoted(file), _integer(line))

    def unknown_place(self) -> _Place:
        return _Place()

    def aliased_place(self, alias: Token) -> _Place:
        return _Place(alias=alias)

    def region(self, parameters: list[Name] | None, *ops: Op) -> tuple[list[Name], list[Op]]:
        return parameters or [], list(ops)

    def label(self, *parameters: Name | None) -> list[Name]:
        return [parameter for parameter in parameters if parameter]

    def argument(self, value: Token, type: Token, _: _Place | None) -> Name:
        return Name(_value_name(value), str(type), _at(value), _at(type))

    def type_list(self, types: list[Token] | None) -> list[Token]:
        return types or []

    def result_types(self, types: list[Token] | Token) -> list[Token]:
        return [types] if isinstance(types, Token) else types
