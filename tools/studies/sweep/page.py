"""The page of a design sweep."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from operator import itemgetter
from typing import Any

from npucc.quantities import duration, joules, percent
from npucc.tools.reports.pages.parts import Card, Cell, Page, Table, cell, settings_of
from npucc.tools.reports.pages.run import BOUND_TONES
from npucc.tools.reports.plots import TONES, Axis, Marker, Plot, Series
from npucc.tools.studies.sweep.grid import magnitude

Data = Mapping[str, Any]
_TIME = "seconds_per_inference"
area_text = "{:,.1f} mm²".format


def sweep_page(report: Data) -> Page:
    rows, keys = report["rows"], list(report["vary"])
    timed = [row for row in rows if row["status"] == "ok"]
    done = f"{len(rows):,}" + ("" if report["complete"] else f" of {report['points']:,}")
    cards = [Card("Points", done, f"{len(rows) - len(timed):,} infeasible")]
    for model in report["models"]:
        if own := [row for row in timed if row["model"] == model]:
            fast, lean = (min(own, key=itemgetter(k)) for k in (_TIME, "joules_per_inference"))
            energy = joules(lean["joules_per_inference"])
            cards.append(Card(f"Fastest {model}", duration(fast[_TIME]), settings_text(fast, keys)))
            cards.append(Card(f"Leanest {model}", energy, settings_text(lean, keys)))
    parts: list[Plot | Table] = [
        _pareto(report, timed, "area_mm2", Axis("Area, mm² (first-order)"), "area"),
        _pareto(report, timed, "joules_per_inference", Axis("Energy", joules), "energy"),
        points_table(rows, keys),
    ]
    title = f"{', '.join(report['models'])}: a sweep of {', '.join(keys)}"
    settings = settings_of(report, ("vary", "sample", "seed", "recompile", "options", "config"))
    return Page(title, cards, parts, settings=settings)


def pareto_front(points: Iterable[Marker]) -> list[Marker]:
    """Return those that no other beats or equals in both x and y, where less is better."""
    front: list[Marker] = []
    for point in sorted(points):
        if not front or point.y < front[-1].y:
            front.append(point)
    return front


def settings_text(row: Data, keys: Sequence[str]) -> str:
    return ", ".join(f"{key} {row[key]}" for key in keys)


def _pareto(report: Data, rows: Sequence[Data], cost: str, axis: Axis, noun: str) -> Plot:
    series, rows = [], [row for row in rows if row[_TIME]]
    for model, tone in zip(report["models"], cycle(TONES)):
        points = [
            Marker(
                row[cost],
                row[_TIME],
                f"{settings_text(row, report['vary'])}: {duration(row[_TIME])}",
            )
            for row in rows
            if row["model"] == model
        ]
        series += [Series("", tone, points, "faint")]
        series += [Series(model, tone, pareto_front(points), "line")]
    times = [row[_TIME] for row in rows] or [1]
    y_axis = Axis("Time per inference", duration, 10 if max(times) > 20 * min(times) else None)
    note = "The line joins the Pareto front. Point at a dot for its settings."
    return Plot(f"Time against {noun}", axis, y_axis, series, note)


def setting_cell(text: object) -> Cell:
    """Make a cell for a varied value, so that a quantity sorts by its size."""
    size = magnitude(text)
    return Cell(str(text)) if size is None else Cell(str(text), size)


def points_table(rows: Sequence[Data], keys: Sequence[str]) -> Table:
    cells = [
        (
            Cell(row["model"]),
            *(setting_cell(row[key]) for key in keys),
            cell(row["seconds"], duration),
            cell(row["mac_utilization"], percent),
            cell(row["dram_gb_per_s"], "{:,.1f}".format),
            cell(row["total_joules"], joules),
            cell(row["area_mm2"], area_text),
            Cell(row["limit"], tone=BOUND_TONES[row["limit"]])
            if row["status"] == "ok"
            else Cell(row["status"], detail=row["reason"]),
        )
        for row in rows
    ]
    headings = ("Model", *keys, "Time", "Of peak", "GB/s", "Energy", "Area", "Limit")
    return Table("Points", headings, cells)
