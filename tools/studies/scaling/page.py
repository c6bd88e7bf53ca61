"""The page of a data-parallel scaling study, in the schema of PyTorch's DDP benchmark."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, NamedTuple

from npucc.quantities import count, duration, percent
from npucc.tools.reports.pages.parts import Bar, Bars, Card, Cell, Page, Table, cell, settings_of
from npucc.tools.reports.plots import TONES, Axis, Plot, Point, Series
from npucc.tools.studies.scaling.iterations import percentiles
from npucc.tools.studies.scaling.text import limiting_link, variation_words

Data = Mapping[str, Any]

_COSTS = {
    "waiting for the links": "orange",
    "starting collectives": "purple",
    "sharing the DRAM": "blue",
    "slower ranks": "teal",
}


class _Row(NamedTuple):
    ranks: int
    seconds: float  # the median iteration
    samples_per_s: float  # of all ranks
    efficiency: float
    p95_seconds: float
    result: Data  # PyTorch's own have only `ranks` and `measurements`


def ddp_page(report: Data) -> Page:
    cards, cells, rates, bars = [], [], [], []
    efficiencies: list[Series] = []
    is_ours = "variation" in report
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
                cell(row.p95_seconds, duration),
                cell(row.samples_per_s, count),
                cell(row.efficiency, percent),
                *(_link_cells(row.result) if is_ours else ()),
            )
            for row in rows
        ]
        bars += [_loss(model, row, single) for row in parallel if is_ours]
    ranks = Axis("Ranks", log_base=2)
    headings = ["Model", "Batch per rank", "Ranks", "p50", "p95", "Samples/s", "Efficiency"]
    headings += ["Communication", "Exposed", "Limiting link"] * is_ours
    parts: list[Plot | Table | Bars] = [
        Plot(
            "Throughput", ranks, Axis("Samples per second", count, 2), rates, "Dashes are linear."
        ),
        Plot("Scaling efficiency", ranks, Axis("Of linear", "{:.0%}".format), efficiencies),
        Table("Iterations", headings, cells, "Efficiency is against the run without DDP."),
    ]
    if bars:
        note = "How much longer an iteration is than without DDP."
        parts.append(Bars("What scaling costs", _COSTS, bars, note))
    settings = settings_of(
        report, [k for k in report if k not in ("benchmark_results", "host", "warnings")]
    )
    if not is_ours:
        return Page("Data-parallel scaling", cards, parts, settings=settings)
    title = f"Data-parallel scaling of {report['config']['name']} on {report['topology']['name']}"
    return Page(title, cards, parts, [f"{variation_words(report)}."], settings)


def _link_cells(result: Data) -> tuple[Cell, ...]:
    times = (
        cell(result[f"{name}_seconds"] if result["limiting_link"] else None, duration)
        for name in ("communication", "exposed")
    )
    return (*times, Cell(limiting_link(result)))


def _loss(model: str, row: _Row, single: _Row) -> Bar:
    lost, result = row.seconds - single.seconds, row.result
    simulated = result["simulated_seconds"] - single.result["simulated_seconds"]
    held = result["exposed_seconds"], result["issue_seconds"]
    seconds = (*held, simulated - sum(held), lost - simulated)
    shares = {
        name: max(round(s / single.seconds, 9), 0) for name, s in zip(_COSTS, seconds, strict=True)
    }
    return Bar(f"{model}, {result['label']}", shares, f"{lost / single.seconds:+.1%}")


def _rows(benchmark: Data) -> list[_Row]:
    """The first is the run without DDP."""
    rows: list[_Row] = []
    for result in benchmark["result"]:
        ranks, (p50, p95) = (
            len(result["ranks"]),
            percentiles(result["measurements"], (50, 95)).values(),
        )
        rate, efficiency = (
            ranks * benchmark["batch_size"] / p50,
            rows[0].seconds / p50 if rows else 1,
        )
        rows.append(_Row(ranks, p50, rate, efficiency, p95, result))
    return rows
