"""A report, and the declaration of its kind: all that is done with one is said there."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from html import escape
from typing import Any, Self

from rich.console import Group, RenderableType

from npucc.tools.reports.diff.rows import Pair, Row, number_rows, shared_settings
from npucc.tools.reports.diff.tables import tables
from npucc.tools.reports.fitted import fitted_notes
from npucc.tools.reports.pages.parts import Page
from npucc.tools.reports.sheets import csv_text, flat
from npucc.tools.reports.terminal import literal, plain_text
from npucc.version import VERSION

FORMAT_VERSION = 1

Data = Mapping[str, Any]  # a report as its JSON has it


@dataclass(frozen=True)
class ReportKind:
    """How reports of one kind are shown, saved and compared. Each function reads the data alone."""

    name: str
    summary: Callable[[Data], RenderableType] = str  # for a terminal
    csv_rows: Callable[[Data], Iterable[Data]] = lambda data: [data]
    page: Callable[[Data], Page] | None = None
    passed: Callable[[Data], bool] = lambda _: True  # the exit status is 1 if not
    diff_rows: Callable[[Data], Iterable[Row]] = number_rows
    diff_settings: Callable[[Data], Data] = shared_settings  # nested ones show where they differ
    diff_layout: Callable[[Sequence[Pair]], str] = tables
    # Recognises the files of other tools, which have this kind's layout and do not name it.
    is_unnamed: Callable[[Data], bool] = lambda _: False

    @property
    def header(self) -> dict[str, Any]:
        """The fields with which the data of a report begins."""
        versions = {"format_version": FORMAT_VERSION, "kind": self.name, "npucc_version": VERSION}
        return versions | {"warnings": []}


class Report:
    """What a simulation found. `to_dict()` has it all; `print(report)` shows the main figures."""

    def __init__(self, data: Data, kind: ReportKind) -> None:
        self._data, self._kind = dict(data), kind

    @property
    def cycles(self) -> int:
        return self._data["cycles"]

    @property
    def seconds(self) -> float:
        return self._data["seconds"]

    @property
    def passed(self) -> bool:
        """Whether no check or target failed."""
        return self._kind.passed(self._data)

    @property
    def warnings(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        return list(self._data.get("warnings", ())) if self._is_ours else []

    @property
    def _is_ours(self) -> bool:
        """Whether the data has a header, which a layout that another tool defined has not."""
        return self._data.get("kind") == self._kind.name

    def with_warnings(self, earlier: Iterable[str]) -> Self:
        """Add the warnings that were given while it was made."""
        warnings = {"warnings": list(dict.fromkeys([*earlier, *self.warnings]))}
        return type(self)(self._data | warnings, self._kind) if self._is_ours else self

    def to_dict(self) -> dict[str, Any]:
        """Give the JSON report as plain data."""
        return deepcopy(self._data)

    def to_json(self) -> str:
        return json_text(self._data)

    def to_rows(self) -> list[dict[str, Any]]:
        """Give the main table as flat records, as `pandas.DataFrame` takes them."""
        return [dict(flat(deepcopy(row))) for row in self._kind.csv_rows(self._data)]

    def to_csv(self) -> str:
        """Give the main table. That of a run has a row for each layer."""
        return csv_text(self._kind.csv_rows(self._data))

    def to_html(self) -> str:
        """Give one page that needs no other file and no network."""
        from npucc.tools.reports.pages.rendering import render  # jinja2 is slow to import

        assert self._kind.page
        version = self._data.get("npucc_version", VERSION)
        page = self._kind.page(self._data)
        page = replace(page, sentences=[*page.sentences, *self._fitted_notes])
        return render(page, self.warnings, version)

    def _repr_html_(self) -> str:
        """Show the page in a notebook. The frame keeps its styles and script to itself."""
        return (
            f'<iframe sandbox="allow-scripts allow-downloads" srcdoc="{escape(self.to_html())}" '
            'title="npucc report" style="width:100%;height:720px;border:0"></iframe>'
        )

    def summary(self) -> RenderableType:
        """Give the main figures, for a terminal."""
        summary, notes = self._kind.summary(self._data), list(map(literal, self._fitted_notes))
        if notes and isinstance(summary, str):
            return "\n".join([summary, "", *(note.plain for note in notes)])
        return Group(summary, "", *notes) if notes else summary

    @property
    def _fitted_notes(self) -> list[str]:
        return list(fitted_notes(self._data)) if self._is_ours else []

    def __str__(self) -> str:
        warnings = (literal(f"Warning: {each}").plain for each in self.warnings)
        return "\n".join([plain_text(self.summary()), *warnings])

    __repr__ = __str__


def json_text(data: Data) -> str:
    return json.dumps(data, indent=2, allow_nan=False) + "\n"
