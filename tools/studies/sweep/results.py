"""A sweep's rows: the report that holds them, and reading them back to resume."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import StringIO
from typing import Any

from rich.console import Group, RenderableType

from npucc import files
from npucc.configs.physical import why_unbuildable
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.quantities import duration, joules, percent
from npucc.tools.reports.diff.rows import Figure, Row
from npucc.tools.reports.report import Data, Report, ReportKind
from npucc.tools.reports.terminal import literal, table
from npucc.tools.studies.sweep.page import sweep_page
from npucc.tools.studies.sweep.plan import Point, Sweep

FIGURES = {
    "cycles": int,
    "seconds": float,
    "seconds_per_inference": float,
    "macs": int,
    "mac_utilization": float,
    "dram_bytes": int,
    "dram_gb_per_s": float,
    "total_joules": float,
    "joules_per_inference": float,
    "average_watts": float,
    "area_mm2": float,
    "limit": str,
}
_REUSED = (
    "Points of one architecture share a binary, whose schedules were chosen for the base values of "
    "the other keys. Rows may differ from `npucc run`; to rank chips, leave out --reuse-binaries."
)
_ROWS_SHOWN, _REASONS_SHOWN = 20, 3

Outcome = Mapping[str, Any] | Error  # a point's figures, or why it has none


def _summary(report: Data) -> RenderableType:
    rows, keys = report["rows"], list(report["vary"])
    timed = [row for row in rows if row["status"] == "ok"]
    timed.sort(key=lambda row: row["seconds_per_inference"])
    lines = [
        (
            row["model"],
            *(row[key] for key in keys),
            duration(row["seconds_per_inference"]),
            joules(row["joules_per_inference"]),
            percent(row["mac_utilization"]),
            f"{row['area_mm2']:,.1f}",
            row["limit"],
        )
        for model in report["models"]
        for row in [row for row in timed if row["model"] == model][:_ROWS_SHOWN]
    ]
    headings = ("Model", *keys, "Time", "Energy", "Of peak", "mm²", "Limit")
    failed = [row for row in rows if row["status"] != "ok"]
    notes = [
        f"{len(rows):,} point(s), {len(failed):,} infeasible. Time and energy are per "
        "inference; area is a first-order estimate."
    ]
    if len(lines) < len(timed):
        notes.append(f"Each model's {_ROWS_SHOWN} fastest; --csv FILE gives them all.")
    for row in failed[:_REASONS_SHOWN]:
        where = ", ".join([row["model"], *(f"{key} {row[key]}" for key in keys)])
        notes.append(f"Infeasible: {where}: {row['reason']}")
    numeric = range(1, len(headings) - 1)
    return Group(table(headings, lines, numeric), "", *map(literal, notes))


def sweep_report(
    sweep: Sweep, points: Sequence[Point], done: Mapping[str, Outcome], host: Mapping[str, int]
) -> Report:
    rows = [_row(point, done[point.id]) for point in points if point.id in done]
    first = next(point.chip for point in points if isinstance(point.chip, Config))
    return Report(
        {
            **SWEEP.header,
            "warnings": [_REUSED] * sweep.reuses_binaries + _unbuildable(points, done),
            "models": list(sweep.models),
            "vary": {key: list(values) for key, values in sweep.vary.items()},
            "sample": sweep.sample,
            "seed": sweep.options.seed,
            "recompile": not sweep.reuses_binaries,
            "exact": sweep.simulation.exact,
            "options": sweep.options.to_dict() | {"weights": False},
            "config": first.to_dict(),
            "points": len(points),
            "complete": len(rows) == len(points),
            "rows": rows,
            "host": dict(host),
        },
        SWEEP,
    )


def _unbuildable(points: Sequence[Point], done: Mapping[str, Outcome]) -> list[str]:
    found = [
        f"{', '.join(f'{key} {value}' for key, value in point.values.items())}: {reasons}"
        for point in points
        if isinstance(point.chip, Config) and isinstance(figures := done.get(point.id), Mapping)
        if (reasons := why_unbuildable(point.chip, figures["average_watts"]))
    ]
    return [
        f"{len(found)} of the rows have a chip that could hardly be built, such as {first}."
        for first in found[:1]
    ]


def _row(point: Point, outcome: Outcome) -> dict[str, Any]:
    if isinstance(outcome, Error):
        reason = " ".join(str(outcome).split())
        result = {"status": "infeasible", **dict.fromkeys(FIGURES), "reason": reason}
    else:
        result = {"status": "ok", **{name: outcome[name] for name in FIGURES}, "reason": None}
    return {"model": point.model, **point.values, **result, "id": point.id}


def saved_outcomes(paths: Iterable[str | None]) -> dict[str, Outcome]:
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
            if row["status"] == "ok"
            else Error(row["reason"])
            for row in rows
        }
    except (Error, ValueError, LookupError, TypeError, csv.Error):
        raise Error(
            f"{path} exists and holds no sweep that can be resumed. Name another file, or give "
            "--fresh to replace it."
        ) from None


def _diff_rows(report: Data) -> Iterator[Row]:
    for row in report["rows"]:
        name = ", ".join([row["model"], *(f"{key} {row[key]}" for key in sorted(report["vary"]))])
        figures = {
            "time": Figure(row["seconds"], duration, True),
            "energy": Figure(row["total_joules"], joules),
        }
        yield Row("Point", name, figures)


SWEEP = ReportKind(
    "sweep", _summary, lambda report: report["rows"], sweep_page, diff_rows=_diff_rows
)
