"""What pages are made of. The template has a macro for each kind of part, and escapes all text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from npucc.tools.reports.plots import Plot
from npucc.tools.reports.sheets import flat


class Card(NamedTuple):
    label: str
    value: str
    note: str = ""


class Cell(NamedTuple):
    text: str
    number: float | None = None  # what it sorts by
    detail: str = ""
    tone: str = ""  # a colour of page.css, for a dot before it


def cell(number: float | None, form: Callable[[Any], str] = "{:,}".format) -> Cell:
    return Cell("–") if number is None else Cell(form(number), float(number))


@dataclass(frozen=True)
class Table:
    """A table that the reader can sort by any column."""

    kind: ClassVar = "table"
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    @property
    def numeric(self) -> list[bool]:
        columns = range(len(self.headings))
        return [any(row[column].number is not None for row in self.rows) for column in columns]


class Bar(NamedTuple):
    label: str
    amounts: Mapping[str, float]  # by series, end to end
    text: str


@dataclass(frozen=True)
class Bars:
    kind: ClassVar = "bars"
    title: str
    tones: Mapping[str, str]  # of each series
    bars: Sequence[Bar]
    note: str = ""

    @property
    def longest(self) -> float:
        return max((sum(bar.amounts.values()) for bar in self.bars), default=0) or 1

    @property
    def legend(self) -> list[tuple[str, str]]:
        used = {name for bar in self.bars for name, amount in bar.amounts.items() if amount}
        return [item for item in self.tones.items() if item[0] in used and len(self.tones) > 1]


def plain_bars(
    title: str,
    amounts: Mapping[str, float],
    form: Callable[[float], str],
    tone: str,
    note: str = "",
) -> Bars:
    """Make bars of one series, the largest first, without those that are 0."""
    ordered = sorted(amounts.items(), key=lambda item: -item[1])
    bars = [Bar(label, {title: amount}, form(amount)) for label, amount in ordered if amount]
    return Bars(title, {title: tone}, bars, note)


@dataclass(frozen=True)
class Timeline:
    kind: ClassVar = "timeline"
    data: Mapping[str, Any]  # a report's `timeline`
    cycles_per_second: float
    dram_peak_gb_per_s: float
    note: str = ""
    title: str = "Timeline"


@dataclass(frozen=True)
class ChipGrid:
    """A chip's sites as squares, with a line for each link that carried data."""

    kind: ClassVar = "grid"
    pitch: ClassVar = 48  # pixels from one site to the next
    data: Mapping[str, Any]  # a report's `grid`
    note: str = "Stronger is busier: a core by its busiest unit, a link by its time with data."
    title: str = "Cores and links"

    def centre(self, site: int) -> tuple[float, float]:
        row, column = divmod(site, self.data["columns"])
        return (column + 0.75) * self.pitch, (row + 0.75) * self.pitch

    def line(self, link: Mapping[str, Any]) -> str:
        """Give a link's path, to the right of the opposite one. One that wraps leaves the grid."""
        (x, y), goal = self.centre(link["from"]), self.centre(link["to"])
        dx, dy = (round((b - a) / self.pitch) for a, b in zip((x, y), goal, strict=True))
        dx, dy = (d if abs(d) < 2 else -d // abs(d) for d in (dx, dy))
        return f"M{x + 14 * dx - 4 * dy} {y + 14 * dy + 4 * dx}l{20 * dx} {20 * dy}"


@dataclass(frozen=True)
class Page:
    title: str
    cards: Sequence[Card]
    parts: Sequence[Table | Bars | Plot | Timeline | ChipGrid]
    sentences: Sequence[str] = ()
    settings: Mapping[str, str] = field(default_factory=dict)


def settings_of(report: Mapping[str, Any], keys: Iterable[str]) -> dict[str, str]:
    """Return the settings that it takes to run a report again."""
    leaves = flat({key: report[key] for key in keys if key in report})
    return {key: str(value) for key, value in leaves if value not in (None, [], "")}
