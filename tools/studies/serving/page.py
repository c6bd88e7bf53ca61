"""The page of serving."""

from collections.abc import Iterator
from itertools import pairwise

from npucc.quantities import duration, joules, percent
from npucc.tools.reports.pages.parts import Card, Cell, Page, Table, cell, settings_of
from npucc.tools.reports.plots import TONES, Axis, Marker, Plot, Series
from npucc.tools.reports.report import Data
from npucc.tools.reports.terminal import run_title

METRICS = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Between tokens",
    "e2el": "End to end",
}
_THROUGHPUT_POINTS = 64


def milliseconds(number: float) -> str:
    return duration(number / 1000)


def statistics_of(report: Data) -> list[str]:
    """Name the mean, the median and the percentiles that a report has."""
    names = (key.removesuffix("_ttft_ms") for key in report if key.endswith("_ttft_ms"))
    return [name for name in names if name != "std"]


def serving_page(report: Data) -> Page:
    cache, last = report["cache"], statistics_of(report)[-1]
    cards = [
        Card(
            "Output",
            f"{report['output_throughput']:,.0f} tokens/s",
            f"in {duration(report['duration'])}",
        ),
        *(
            Card(
                METRICS[name],
                milliseconds(report[f"median_{name}_ms"]),
                f"median; {last} {milliseconds(report[f'{last}_{name}_ms'])}",
            )
            for name in ("ttft", "tpot")
        ),
        Card(
            "Cache", percent(cache["peak_use"]), f"at most; {report['preemptions']:,} preemptions"
        ),
        Card("Energy", joules(report["energy"]["joules_per_output_token"]), "per output token"),
    ]
    sentences = [f"{report['completed']:,} of {report['num_prompts']:,} requests were completed."]
    if report["request_goodput"] is not None:
        sentences.append(f"{percent(report['attainment'])} met the limits.")
    if rate := report["max_request_rate"]:
        sentences.append(f"The highest rate that meets them is {rate:,.3g} requests a second.")
    names = statistics_of(report)
    rows = [
        (Cell(title), *(cell(report[f"{each}_{name}_ms"], milliseconds) for each in names))
        for name, title in METRICS.items()
    ]
    table = Table("Latencies", ("Latency", *map(str.capitalize, names)), rows)
    parts: list[Plot | Table] = [*_against_load(report), *_over_time(report["timeline"]), table]
    settings = settings_of(report, ("serving", "options", "seed", "config"))
    return Page(f"Serving {run_title(report)}", cards, parts, sentences, settings)


def _against_load(report: Data) -> Iterator[Plot]:
    for name in ("ttft", "tpot") if report["load_curve"] else ():
        series = []
        for statistic, tone in zip(statistics_of(report)[1:], TONES, strict=False):
            points = [
                (p["request_rate"], p[f"{statistic}_{name}_ms"]) for p in report["load_curve"]
            ]
            markers = [Marker(x, y, f"{x:.3g}/s: {milliseconds(y)}") for x, y in points if y]
            series.append(Series(statistic, tone, markers, "line"))
        y_axis = Axis(METRICS[name], milliseconds, 10 if name == "ttft" else None)
        yield Plot(f"{METRICS[name]} against load", Axis("Requests a second"), y_axis, series)


def _over_time(timeline: Data) -> Iterator[Plot]:
    seconds, x_axis = timeline["seconds"], Axis("Seconds")

    def series(name: str, tone: str) -> Series:
        points = [Marker(x, y, radius=0) for x, y in zip(seconds, timeline[name], strict=True)]
        return Series(name.replace("_", " ").capitalize(), tone, points, "line")

    queues = [series("running", "blue"), series("waiting", "orange")]
    yield Plot("Requests over time", x_axis, Axis("Requests"), queues)
    yield Plot("Cache over time", x_axis, Axis("In use", percent), [series("cache_use", "green")])
    totals = list(zip(seconds, timeline["output_tokens"], strict=True))
    spans = pairwise(totals[:: len(totals) // _THROUGHPUT_POINTS + 1])
    rates = [Marker(t1, (n1 - n0) / (t1 - t0), radius=0) for (t0, n0), (t1, n1) in spans if t1 > t0]
    yield Plot(
        "Output over time", x_axis, Axis("Tokens a second"), [Series("", "blue", rates, "line")]
    )
