"""Files of measurements, ours or a user's, as rows whose cells are asked for by name."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from npucc import files
from npucc.configs.tables import TableRow, bare, stream_rows
from npucc.errors import Error

DATA = Path(__file__).with_name("data")
_MOST_ROWS = 100_000


@dataclass(frozen=True)
class Measured:
    row: TableRow
    columns: dict[str, int]

    def has(self, name: str) -> bool:
        return bare(name) in self.columns and bool(self.text(name))

    def _column(self, name: str) -> int:
        if bare(name) not in self.columns:
            raise Error(f"{self.row.place}: there is no column '{name}'. Add it to the heading.")
        return self.columns[bare(name)]

    def text(self, name: str) -> str:
        return self.row.cell(self._column(name))

    def whole(self, name: str, least: int = 1) -> int:
        return self.row.whole_number(self._column(name), name, least, 2**40)

    def number(self, name: str, may_be_zero: bool = False) -> float:
        try:
            number = float(self.row.decimal(self._column(name)))
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and number >= 0 and (number or may_be_zero)):
            raise self.error(name, "Give a number above 0, with no commas.")
        return number

    def choice(self, name: str, choices: Collection[str]) -> str:
        if self.text(name).lower() not in choices:
            raise self.error(name, f"Give one of {', '.join(choices)}.")
        return self.text(name).lower()

    def error(self, name: str, advice: str) -> Error:
        return Error(f"{self.row.place}: {name} is '{self.text(name)[:40]}'. {advice}")

    @property
    def is_fitted(self) -> bool:
        """Whether constants were chosen by it. They never were by a user's rows."""
        is_ours = self.row.place.startswith(str(DATA))
        return is_ours and self.has("fitted") and self.text("fitted") == "yes"


def read_measurements(path: files.PathLike) -> list[Measured]:
    """Read a table whose heading is the last row before the first with a number."""
    header, found = None, list[Measured]()
    for row in stream_rows(files.read_lines(path), str(path)):
        if not (found or row.has_numbers):
            header, columns = row, {bare(cell): n for n, cell in enumerate(row.cells)}
        elif header and row.cells != header.cells:
            found.append(Measured(row, columns))
        if len(found) > _MOST_ROWS:
            raise Error(f"{path} has over {_MOST_ROWS:,} rows. Is it the right file?")
    if not found:
        raise Error(f"{path} holds no measurement. Give a heading, and rows of numbers below it.")
    return found
