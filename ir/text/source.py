"""Text that a user wrote, and errors that point into it. The IR and the assembly share this."""

import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken
from lark.lexer import PatternStr

from npucc import files
from npucc.errors import Error, suggestion
from npucc.garbage import without_garbage_collection

MAX_SOURCE_BYTES = 64 * 2**20
MAX_BRACKET_DEPTH = 64
_MAX_DIGITS = 40
_EXCERPT_WIDTH = 100
_MAX_CHOICES_SHOWN = 8
_STRING_COMMENT_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?://|;)[^\n]*|[][(){}]')


class SourceError(Error):
    """An error that shows `name:line:column: cause` above the line, with the place marked."""

    def __init__(self, name: str, line: int, column: int, cause: str, excerpt: str) -> None:
        super().__init__(f"{name}:{line}:{column}: {cause}\n{excerpt}")
        self.line, self.column, self.cause = line, column, cause


@dataclass(frozen=True)
class Source:
    name: str
    text: str

    @staticmethod
    def read(path: files.PathLike) -> "Source":
        """Read a file, or standard input if `path` is -."""
        if path != "-":
            return Source(str(path), files.read_text(path, limit_bytes=MAX_SOURCE_BYTES))
        data = sys.stdin.buffer.read(MAX_SOURCE_BYTES + 1)
        if len(data) > MAX_SOURCE_BYTES:
            raise Error(f"Standard input is over {MAX_SOURCE_BYTES:,} bytes long.")
        return Source("<stdin>", files.decode_text(data, "Standard input"))

    def error(self, offset: int, cause: str, width: int | None = None) -> SourceError:
        """Return an error at character `offset`, marking `width` characters or the rest of the
        line.
        """
        start = self.text.rfind("\n", 0, offset) + 1
        stop = self.text.find("\n", offset)
        shown = self.text[start : stop if stop >= 0 else None].rstrip()
        line, column = self.text.count("\n", 0, offset) + 1, offset - start + 1
        excerpt = _excerpt(line, shown, column - 1, len(shown) if width is None else width)
        return SourceError(self.name, line, column, cause, excerpt)

    def error_at(self, token: Token, cause: str) -> SourceError:
        return self.error(token.start_pos or 0, cause, len(token))

    def integer(self, token: Token) -> int:
        """Read a decimal or hexadecimal number that fits in 64 bits, signed."""
        if len(token) <= _MAX_DIGITS:
            number = int(token, 16 if "x" in token.lower() else 10)
            if -(2**63) <= number < 2**63:
                return number
        raise self.error_at(token, "this number does not fit in 64 bits")

    def parse(self, parser: Lark, names: Mapping[str, str], start: str | None = None) -> Any:
        """Run an LALR parser. `names` says in words what each patterned terminal is."""
        self._check_nesting()
        try:
            with without_garbage_collection():
                return parser.parse(self.text, start=start)
        except UnexpectedCharacters as error:
            offset = error.pos_in_stream or 0
            found = self.text[offset]
            cause = "this string is not closed" if found == '"' else f"unexpected {found!r}"
            raise self.error(offset, cause, 1) from None
        except UnexpectedToken as error:
            raise self._unexpected(error, parser, names) from None

    def _unexpected(
        self, error: UnexpectedToken, parser: Lark, names: Mapping[str, str]
    ) -> SourceError:
        words = {t.name: t.pattern.value for t in parser.terminals if type(t.pattern) is PatternStr}
        expected = error.expected
        wanted = _one_of(
            {names.get(n) or (f"'{words[n]}'" if n in words else n.lower()) for n in expected}
            if expected - {"$END", "<END-OF-FILE>"}
            else {"the end of the text"}
        )
        if error.token.type == "$END":
            return self.error(len(self.text.rstrip()), f"the text ends early; expected {wanted}", 1)
        found = repr(_shortened(str(error.token)))
        hint = suggestion(str(error.token)[:40], (words[n] for n in expected if n in words))
        return self.error_at(error.token, f"expected {wanted}, not {found}{hint and '.'}{hint}")

    def _check_nesting(self) -> None:
        depth = 0
        for match in _STRING_COMMENT_OR_BRACKET.finditer(self.text):
            if match[0] in "([{":
                depth += 1
            elif match[0] in ")]}":
                depth = max(depth - 1, 0)
            if depth > MAX_BRACKET_DEPTH:
                cause = f"brackets are nested more than {MAX_BRACKET_DEPTH} deep"
                raise self.error(match.start(), cause, 1)


def _one_of(choices: Collection[str]) -> str:
    *others, last = sorted(choice.replace("$end", "the end of the text") for choice in choices)
    if len(others) >= _MAX_CHOICES_SHOWN:
        return f"{', '.join(others[:_MAX_CHOICES_SHOWN])} or another"
    return f"{', '.join(others)} or {last}" if others else last


def _shortened(text: str) -> str:
    return text if len(text) <= 30 else f"{text[:27]}..."


def _excerpt(number: int, line: str, start: int, width: int) -> str:
    """Return a line, cut down to the part around `start`, with carets below."""
    skipped = start - _EXCERPT_WIDTH // 2 if start > _EXCERPT_WIDTH - 20 else 0
    shown = "".join(c if c.isprintable() else " " for c in line[skipped:][:_EXCERPT_WIDTH])
    lead = "... " if skipped else ""
    trail = " ..." if len(line) > skipped + _EXCERPT_WIDTH else ""
    carets = "^" * max(1, min(width, len(shown) - (start - skipped)))
    indent = " " * (len(lead) + start - skipped)
    return f"{number:>5} | {lead}{shown}{trail}\n{'':>5} | {indent}{carets}"
