"""The page of a data-parallel scaling study, in the schema of PyTorch's DDP benchmark."""

from collections.abc import Callable, Mapping
from itertools import cycle
from typing import Any, NamedTuple

from npucc.quantities import count, duration, percent
from npucc.tools.reports.pages.parts import Bar, Bars, Card, Cell, Page, Table, cell, settings_of
from npucc.tools.reports.plots import TONES, Axis, Marker, Plot, Series
from npucc.tools.studies.scaling.iterations import decimals_for, percentiles
from npucc.tools.studies.scaling.losses import CAUSES, lost_efficiency
from npucc.tools.studies.scaling.text import limiting_link, points, variation_words

Data = Mapping[str, Any]

_TONES = dict(zip(CAUSES.values(), ("purple", "orange", "blue", "teal"), strict=True))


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
        ideal = [Marker(row.ranks, row.ranks * single.samples_per_s) for row in (single, last)]
        rates.append(Series("", tone, ideal, "guide"))
        for series, field, form in (
            (rates, "samples_per_s", count),
            (efficiencies, "efficiency", percent),
        ):
            values = [(row.ranks, getattr(row, field)) for row in parallel]
            points = [Marker(x, y, f"{model}, {x} rank(s): {form(y)}") for x, y in values]
            series.append(Series(model, tone, points, "line"))
        cells += [
            (
                Cell(model),
                cell(benchmark["batch_size"]),
                Cell("no DDP", 0) if row is single else cell(row.ranks),
                cell(row.seconds, _times(rows)),
                cell(row.p95_seconds, _times(rows)),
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
        note = "Points of efficiency lost, by cause. Starting collectives is topology.issue_time."
        parts.append(Bars("What scaling costs", _TONES, bars, note))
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
    lost = lost_efficiency(row.result, single.result)
    shares = {CAUSES[cause]: max(share, 0) for cause, share in lost.items()}
    return Bar(f"{model}, {row.result['label']}", shares, f"{points(1 - row.efficiency)} points")


def _times(rows: list[_Row]) -> Callable[[float], str]:
    """Give a format for iterations, in milliseconds, with digits that tell the rows apart."""
    decimals = max(decimals_for(row.seconds for row in rows) - 3, 1)
    return lambda seconds: f"{seconds * 1e3:,.{decimals}f} ms"


def _rows(benchmark: Data) -> list[_Row]:
    """Summarise a model's results, of which the first is the run without DDP."""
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
