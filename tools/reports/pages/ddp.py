"""The page of a data-parallel scaling study, in the schema of PyTorch's DDP benchmark."""

from collections.abc import Mapping
from itertools import cycle
from statistics import median
from typing import Any, NamedTuple

from npucc.tools.reports.pages.parts import Card, Cell, Page, Table, cell, settings_of
from npucc.tools.reports.plots import TONES, Axis, Plot, Point, Series
from npucc.tools.reports.quantities import count, duration, percent

Data = Mapping[str, Any]


class _Row(NamedTuple):
    ranks: int
    seconds: float  # the median iteration
    samples_per_s: float  # of all ranks
    efficiency: float


def ddp_page(report: Data) -> Page:
    cards, cells, rates, efficiencies = [], [], [], []
    for benchmark, tone in zip(report["benchmark_results"], cycle(TONES)):
        model, rows = benchmark["model"], _rows(benchmark)
        single, *parallel = rows
        last = rows[-1]
        note = f"of linear scaling at {last.ranks} rank(s)"
        cards.append(Card(model, percent(last.efficiency), note))
        ideal = [Point(row.ranks, row.ranks * single.samples_per_s) for row in (single, last)]
        rates.append(Series("", tone, ideal, "guide"))
        for series, field, form in (
            (rates, "samples_per_s", count),
            (efficiencies, "efficiency", percent),
        ):
            values = [(row.ranks, getattr(row, field)) for row in parallel]
            points = [Point(x, y, f"{model}, {x} rank(s): {form(y)}") for x, y in values]
            series.append(Series(model, tone, points, "line"))
        cells += [
            (
                Cell(model),
                cell(benchmark["batch_size"]),
                Cell("no DDP", 0) if row is single else cell(row.ranks),
                cell(row.seconds, duration),
                cell(row.samples_per_s, count),
                cell(row.efficiency, percent),
            )
            for row in rows
        ]
    ranks = Axis("Ranks", log_base=2)
    headings = ("Model", "Batch per rank", "Ranks", "Iteration", "Samples per second", "Efficiency")
    parts: list[Plot | Table] = [
        Plot(
            "Throughput", ranks, Axis("Samples per second", count, 2), rates, "Dashes are linear."
        ),
        Plot("Scaling efficiency", ranks, Axis("Of linear", "{:.0%}".format), efficiencies),
        Table("Iterations", headings, cells, "Medians; efficiency is against the run without DDP."),
    ]
    settings = settings_of(report, [key for key in report if key != "benchmark_results"])
    return Page("Data-parallel scaling", cards, parts, settings=settings)


def _rows(benchmark: Data) -> list[_Row]:
    """The first is the run without DDP."""
    times = [(len(row["ranks"]), median(row["measurements"])) for row in benchmark["result"]]
    batch, single_seconds = benchmark["batch_size"], times[0][1]
    return [_Row(n, time, n * batch / time, single_seconds / time) for n, time in times]
