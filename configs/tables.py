"""Tables as people and spreadsheets save them, read into rows that remember their line."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice

from npucc.configs.pasted import ERROR_CELL, tidy
from npucc.errors import Error
from npucc.files import PathLike, read_text

MAX_FILE_BYTES = 2**26
MAX_LINES = 2_000_000

_DELIMITERS = (",", ";", "\t", "|")
_LINES_SNIFFED, _LINES_AT_ONCE = 200, 8192
_COMMENT = re.compile(rf"\s*(?!{ERROR_CELL})#")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' _])\d{3}(\1\d{3})*", re.ASCII)
_DECIMAL_COMMA = re.compile(r"\d+,\d+|[1-9]\d{0,2}(\.\d{3})+,\d+", re.ASCII)
_GROUPED_DECIMAL = re.compile(r"[1-9]\d{0,2}([,' ])\d{3}(\1\d{3})*\.\d+", re.ASCII)
_RULE = re.compile(r":?[-=]{3,}:?")


@dataclass(frozen=True, slots=True)
class TableRow:
    """A line that holds something. Its cells are stripped, and the last one is not empty."""

    place: str  # such as "net.csv, line 3"
    cells: tuple[str, ...]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def has_numbers(self) -> bool:
        return any(_NUMBER.fullmatch(cell) or _GROUPED.fullmatch(cell) for cell in self.cells)

    def decimal(self, column: int) -> str:
        """Give the cell with `0,5` as `0.5` and `1,200.5` as `1200.5`. `1,200` is ambiguous."""
        text = self.cell(column)
        if grouped := _GROUPED_DECIMAL.fullmatch(text):
            return text.replace(grouped[1], "")
        if _DECIMAL_COMMA.fullmatch(text) and not _GROUPED.fullmatch(text):
            return text.replace(".", "").replace(",", ".")
        return text

    def whole_number(self, column: int, what: str, least: int, most: int) -> int:
        """Read `1024`, `1,024`, `1024.0` and `1.024e3`, but not `1.024`, which may mean either."""
        text = self.cell(column)
        grouped = _GROUPED.fullmatch(text)
        if grouped and grouped[1] != ".":
            plain = text.replace(grouped[1], "")
        else:
            plain = "" if grouped else text.replace(",", ".")
        if (
            _NUMBER.fullmatch(plain)
            and least <= (number := Decimal(plain)) <= most
            and not number % 1
        ):
            return int(number)
        found = f"is '{text[:40]}'" if text else "is missing"
        raise Error(f"{self.place}: {what} {found}. Give a whole number from {least} to {most:,}.")


@dataclass(frozen=True)
class Table:
    header: TableRow | None
    rows: tuple[TableRow, ...]  # those below the header, but for repeats of it
    end: str  # the place of the last line that holds something

    @property
    def names(self) -> list[str]:
        """The headings in lower case, without blanks and punctuation."""
        return [bare(cell) for cell in self.header.cells] if self.header else []


def bare(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def read_table(path: PathLike, *, least_columns: int = 1, blanks_part: bool = True) -> Table:
    """Read a table with any usual encoding and delimiter; blank and `#` lines are left out.

    Its data start at the first row of `least_columns` cells that holds a number. The header is
    the widest row above that, if it is as wide; the other rows there are titles. Without
    `blanks_part`, blanks never part cells.
    """
    rows = _rows(read_text(path, limit_bytes=MAX_FILE_BYTES), str(path), blanks_part)
    is_data = (row.has_numbers and len(row.cells) >= least_columns for row in rows)
    start = next((position for position, found in enumerate(is_data) if found), len(rows))
    above = [n for n in range(start) if len(rows[n].cells) >= least_columns]
    end = rows[-1].place if rows else f"{path}, line 1"
    if not above:
        return Table(None, tuple(rows[start:]), end)
    position = max(above, key=lambda n: (sum(map(bool, rows[n].cells)), -n))
    header = rows[position]
    return Table(
        header, tuple(row for row in rows[position + 1 :] if row.cells != header.cells), end
    )


def stream_rows(lines: Iterable[str], source: str) -> Iterator[TableRow]:
    """Yield the rows of a table of any length, whose cells may hold blanks."""
    lines, first_line = iter(lines), 1
    while batch := list(islice(lines, _LINES_AT_ONCE)):
        yield from _rows("\n".join(batch), source, False, first_line)
        first_line += len(batch)


def _rows(text: str, source: str, blanks_part: bool, first_line: int = 1) -> list[TableRow]:
    if text.count("\n") > MAX_LINES:
        raise Error(f"{source} has more than {MAX_LINES:,} lines. Is it the right file?")
    lines = unicodedata.normalize("NFKC", tidy(text)).split("\n")
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0].strip(" "), re.IGNORECASE):
        lines[0] = ""  # Excel's hint
    lines = ["" if _COMMENT.match(line) else line for line in lines]
    delimiter = declared[1] if declared else _delimiter(lines, blanks_part)
    if delimiter in "| ":
        lines = [line.strip().strip("|") for line in lines]
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], first_line
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and (not cells[-1] or _COMMENT.match(cells[-1])):
                cells.pop()
            if not all(map(_RULE.fullmatch, cells)):
                rows.append(TableRow(f"{source}, line {line}", tuple(cells)))
            line = reader.line_num + first_line
    except csv.Error as error:
        raise Error(f"{source}, line {line}: {error}. Is a quote left open?") from error
    margin = min((next(n for n, cell in enumerate(row.cells) if cell) for row in rows), default=0)
    return [TableRow(row.place, row.cells[margin:]) for row in rows]


def _delimiter(lines: Sequence[str], blanks_part: bool) -> str:
    """Choose the delimiter of the most lines, or blanks if none is in half of the lines."""
    unquoted = [re.sub(r'"[^"]*"', "x", line).strip() for line in lines[:_LINES_SNIFFED]]
    filled = [line for line in unquoted if line]

    def use(delimiter: str) -> tuple[int, int]:
        counts = [line.count(delimiter) for line in filled]
        return sum(map(bool, counts)), sum(counts)

    best = max(_DELIMITERS, key=use)
    return " " if blanks_part and use(best)[0] < use(" ")[0] / 2 else best
