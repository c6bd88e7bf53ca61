"""The files to which a sweep's rows go as they finish, and from which it resumes."""

import csv
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from io import StringIO

from npucc import files
from npucc.errors import Error
from npucc.tools.reports.report import Report
from npucc.tools.studies.sweep.results import FIGURES, SERVING_FIGURES, Outcome


@dataclass(frozen=True)
class RowFiles:
    json: str | None
    csv: str | None
    fresh: bool  # whether the rows that they hold are ignored

    def earlier(self) -> dict[str, Outcome]:
        return {} if self.fresh else _saved_outcomes([self.json, self.csv])

    def save(self, report: Report) -> None:
        for path, form in ((self.json, report.to_json), (self.csv, report.to_csv)):
            if path and path != "-" and not files.is_stream(path):
                files.write_text(path, form())


def _saved_outcomes(paths: Iterable[str | None]) -> dict[str, Outcome]:
    """Read the outcomes of an earlier sweep, by their points' ids, from the files that exist."""
    outcomes: dict[str, Outcome] = {}
    for path in paths:
        if path and path != "-" and os.path.isfile(path):
            outcomes = _read(path) | outcomes
    return outcomes


def _read(path: str) -> dict[str, Outcome]:
    try:
        text = files.read_text(path)
        rows = json.loads(text)["rows"] if text.startswith("{") else csv.DictReader(StringIO(text))
        return {
            row["id"]: {name: kind(row[name]) for name, kind in FIGURES.items()}
            | {
                n: kind(row[n])
                for n, kind in SERVING_FIGURES.items()
                if row.get(n) not in (None, "")
            }
            if row["status"] == "ok"
            else Error(row["reason"])
            for row in rows
        }
    except (Error, ValueError, LookupError, TypeError, csv.Error):
        raise Error(
            f"{path} exists and holds no sweep that can be resumed. Name another file, or give "
            "--fresh to replace it."
        ) from None
