"""A sweep's rows: the report that holds them, and reading them back to resume."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType

from npucc.configs.physical import why_unbuildable
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.quantities import duration, joules, percent
from npucc.tools.reports.diff.rows import Figure, Row
from npucc.tools.reports.report import Data, Report, ReportKind
from npucc.tools.reports.terminal import literal, table
from npucc.tools.studies.serving.page import milliseconds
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
SERVING_FIGURES = {
    "completed": int,
    "failed": int,
    "preemptions": int,
    **dict.fromkeys(("request_throughput", "request_goodput", "output_throughput"), float),
    **{f"{of}_{name}_ms": float for name in ("ttft", "tpot", "e2el") for of in ("mean", "p99")},
}
_REUSED = (
    "Points of one architecture share a binary, whose schedules were chosen for the base values of "
    "the other keys. Rows may differ from `npucc run`; to rank chips, leave out --reuse-binaries."
)
_SERVING_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "request_goodput": ("Goodput", "{:,.2f}/s".format),
    "mean_ttft_ms": ("TTFT", milliseconds),
    "mean_tpot_ms": ("TPOT", milliseconds),
}
_ROWS_SHOWN, _REASONS_SHOWN = 20, 3

Outcome = Mapping[str, Any] | Error  # a point's figures, or why it has none


def _summary(report: Data) -> RenderableType:
    rows, keys = report["rows"], list(report["vary"])
    timed = [row for row in rows if row["status"] == "ok"]
    served = _SERVING_COLUMNS if report.get("serving") else {}
    timed.sort(key=lambda row: row["seconds_per_inference"])
    lines = [
        (
            row["model"],
            *(row[key] for key in keys),
            duration(row["seconds_per_inference"]),
            joules(row["joules_per_inference"]),
            percent(row["mac_utilization"]),
            f"{row['area_mm2']:,.1f}",
            *(
                form(row[name]) if row[name] is not None else "-"
                for name, (_, form) in served.items()
            ),
            row["limit"],
        )
        for model in report["models"]
        for row in [row for row in timed if row["model"] == model][:_ROWS_SHOWN]
    ]
    headings = ("Model", *keys, "Time", "Energy", "Of peak", "mm²")
    headings += (*(heading for heading, _ in served.values()), "Limit")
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
    return Report(SWEEP.header | sweep_fields(sweep, points, done, host), SWEEP)


def sweep_fields(
    sweep: Sweep, points: Sequence[Point], done: Mapping[str, Outcome], host: Mapping[str, int]
) -> dict[str, Any]:
    rows = [row_of(point, done[point.id]) for point in points if point.id in done]
    first = next(point.chip for point in points if isinstance(point.chip, Config))
    return {
        "warnings": [_REUSED] * sweep.reuses_binaries + _unbuildable(points, done),
        "models": list(sweep.models),
        "vary": sweep.grid.vary,
        "linked": sweep.grid.linked,
        "sample": sweep.sample,
        "seed": sweep.options.seed,
        "recompile": not sweep.reuses_binaries,
        "exact": sweep.simulation.exact,
        "options": sweep.options.to_dict() | {"weights": False},
        "config": first.to_dict(),
        "serving": sweep.serving and sweep.serving.to_dict(),
        "points": len(points),
        "complete": len(rows) == len(points),
        "rows": rows,
        "host": dict(host),
    }


def _unbuildable(points: Sequence[Point], done: Mapping[str, Outcome]) -> list[str]:
    found = [
        f"{', '.join(f'{key} {value}' for key, value in point.values.items())}: {reasons}"
        for point in points
        if isinstance(point.chip, Config) and isinstance(figures := done.get(point.id), Mapping)
        if (reasons := why_unbuildable(point.chip, figures["average_watts"] * (not point.serving)))
    ]
    return [
        f"{len(found)} of the rows have a chip that could hardly be built, such as {first}."
        for first in found[:1]
    ]


def row_of(point: Point, outcome: Outcome) -> dict[str, Any]:
    figures = FIGURES | SERVING_FIGURES if point.serving else FIGURES
    if isinstance(outcome, Error):
        reason = " ".join(str(outcome).split())
        result = {"status": "infeasible", **dict.fromkeys(figures), "reason": reason}
    else:
        result = {"status": "ok", **{name: outcome.get(name) for name in figures}, "reason": None}
    return {"model": point.model, **point.values, **result, "id": point.id}


def diff_rows(report: Data) -> Iterator[Row]:
    for row in report["rows"]:
        name = ", ".join([row["model"], *(f"{key} {row[key]}" for key in sorted(report["vary"]))])
        figures = {
            "time": Figure(row["seconds"], duration, True),
            "energy": Figure(row["total_joules"], joules),
        }
        yield Row("Point", name, figures)


SWEEP = ReportKind(
    "sweep", _summary, lambda report: report["rows"], sweep_page, diff_rows=diff_rows
)
