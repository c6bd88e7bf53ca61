"""The page of several tenants on one chip."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from npucc.quantities import count, duration, joules, percent
from npucc.tools.reports.pages.parts import (
    Bar,
    Bars,
    Card,
    Cell,
    Page,
    Table,
    Timeline,
    cell,
    settings_of,
)
from npucc.tools.reports.terminal import verdict
from npucc.tools.studies.colocation.views import MODES, baseline_words, title_of

Data = Mapping[str, Any]

_COMPARED: dict[str, tuple[Callable[[Data], float], Callable[[float], str]]] = {
    "Mean latency": (lambda run: run["latency_seconds"]["mean"], duration),
    "p99 latency": (lambda run: run["latency_seconds"]["p99"], duration),
    "DRAM bandwidth": (lambda run: run["dram_gb_per_s"], "{:,.1f} GB/s".format),
    "Requests per second": (lambda run: run["requests_per_s"], count),
}


def colocation_page(report: Data) -> Page:
    chip, tenants = report["chip"], report["tenants"]
    worst = max(tenants, key=lambda tenant: tenant["slowdown"])
    peak = chip["dram_peak_gb_per_s"]
    cards = [
        Card("Time", duration(report["seconds"]), f"{duration(chip['overlap_seconds'])} with all"),
        Card("Worst slowdown", f"{worst['slowdown']:.2f}×", worst["name"]),
        Card("System throughput", f"{chip['system_throughput']:.2f}", f"of {len(tenants)}"),
        Card("Fairness", f"{chip['fairness']:.2f}", "least slowdown ÷ greatest"),
        Card("DRAM", f"{chip['dram_gb_per_s']:,.0f} GB/s", f"of {peak:,.0f} GB/s"),
    ]
    parts: list[Bars | Table | Timeline] = [*_comparisons(report), _tenants(report)]
    if timeline := report.get("timeline"):
        rate = report["cycles"] / report["seconds"] if report["seconds"] else 1.0
        parts.insert(0, Timeline(timeline, rate, peak, title="Timeline of the shared run"))
    baseline = [f"Alone means {baseline_words(report)}."]
    return Page(title_of(report), cards, parts, baseline, settings_of(report, ["scenario"]))


def _comparisons(report: Data) -> Iterator[Bars]:
    for title, (figure, form) in _COMPARED.items():
        bars = [
            Bar(name, {mode: figure(tenant[mode])}, form(figure(tenant[mode])))
            for tenant in report["tenants"]
            for mode, name in zip(MODES, (tenant["name"], ""), strict=True)
        ]
        yield Bars(title, dict(zip(MODES, ("grey", "blue"), strict=True)), bars)


def _tenants(report: Data) -> Table:
    rows = [
        (
            Cell(tenant["name"], detail=tenant["model"]),
            Cell(mode),
            cell(tenant["slowdown"] if mode == "shared" else None, "{:.2f}×".format),
            cell(run["requests"]),
            *(cell(run["latency_seconds"][key], duration) for key in ("mean", "p50", "p99")),
            cell(run["queueing_seconds"]["mean"], duration),
            cell(run["deadline_misses"]),
            cell(run["mac_utilization"], percent),
            cell(run["joules_per_request"], joules),
            Cell(verdict(tenant["check"]).plain.partition(":")[0]),
        )
        for tenant in report["tenants"]
        for mode, run in ((mode, tenant[mode]) for mode in MODES)
    ]
    headings = ("Tenant", "Run", "Slowdown", "Requests", "Latency", "p50", "p99", "Queueing")
    more = ("Late", "Of peak", "Per request", "Values")
    return Table("Tenants", (*headings, *more), rows, f"Measured {report['window']}.")
