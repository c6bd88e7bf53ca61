"""A co-location report for people. It is all drawn from the report's data."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from npucc.quantities import count, duration, percent
from npucc.tools.reports.bars import Panel, bar_chart
from npucc.tools.reports.differences import in_words
from npucc.tools.reports.terminal import facts, literal, table, verdict

MODES = ("alone", "shared")


def summary(report: Mapping[str, Any]) -> RenderableType:
    chip, tenants = report["chip"], report["tenants"]
    runs = [(tenant, mode, tenant[mode]) for tenant in tenants for mode in MODES]
    latencies = [
        (
            tenant["name"] if mode == "alone" else "",
            mode,
            *(duration(run["latency_seconds"][key]) for key in ("mean", "p50", "p95", "p99")),
            duration(run["queueing_seconds"]["mean"]),
            duration(run["service_seconds"]["mean"]),
            f"{tenant['slowdown']:.2f}×" if mode == "shared" else "",
        )
        for tenant, mode, run in runs
    ]
    rates = [
        (
            tenant["name"] if mode == "alone" else "",
            mode,
            duration(run["seconds"]),
            f"{run['requests']:,}",
            "-" if run["deadline_misses"] is None else f"{run['deadline_misses']:,}",
            count(run["requests_per_s"]),
            f"{run['dram_gb_per_s']:,.1f}",
            "-" if run["row_hit_rate"] is None else percent(run["row_hit_rate"]),
            percent(run["mac_utilization"]),
        )
        for tenant, mode, run in runs
    ]
    overall = {
        "Chip": f"{duration(report['seconds'])}, {duration(chip['overlap_seconds'])} of it with "
        f"all tenants; DRAM {chip['dram_gb_per_s']:,.1f} of {chip['dram_peak_gb_per_s']:,.1f} GB/s",
        "Sharing": f"system throughput {chip['system_throughput']:.2f}, "
        f"fairness {chip['fairness']:.2f}",
        "Alone": baseline_words(report),
        "Window": report["window"],
    }
    latency_headings = ("Latency", "p50", "p95", "p99", "Queueing", "Service", "Slowdown")
    rate_headings = ("Window", "Requests", "Late", "Per second", "GB/s", "Row hits", "Of peak")
    return Group(
        literal(title_of(report), "bold"),
        "",
        table(("Tenant", "Model", "Cores", "Channels", "Values"), _set_up(report)),
        "",
        table(("Tenant", "", *latency_headings), latencies, numeric=range(2, 9)),
        "",
        table(("Tenant", "", *rate_headings), rates, numeric=range(2, 9)),
        "",
        facts(dict[str, str | Text](overall)),
    )


def baseline_words(report: Mapping[str, Any]) -> str:
    """Say what a tenant has when it is alone, and so what besides sharing the comparison holds."""
    if not (alone := report["scenario"].get("alone")):
        return "the same cores and DRAM, without the others"
    differing = report.get("alone_differs_in")
    return f"on {alone['name']}" + (f", with {in_words(differing)}" if differing else "")


def title_of(report: Mapping[str, Any]) -> str:
    scenario = report["scenario"]
    slicing = scenario.get("time_slicing", "").replace("_", " ")
    title = f"{len(report['tenants'])} tenant(s) on {scenario['config']['name']}"
    return f"{title}, time-sliced ({slicing})" if slicing else title


def _set_up(report: Mapping[str, Any]) -> Iterator[tuple[object, ...]]:
    for tenant in report["tenants"]:
        options = tenant["options"]
        shown = [f"{key} {options[key]}" for key in ("batch", "seq", "dtype") if options.get(key)]
        model = ", ".join([tenant["model"], *shown])
        cores, channels = _ranges(tenant["cores"]), _ranges(tenant["channels"])
        yield tenant["name"], model, cores, channels, verdict(tenant["check"])


def _ranges(numbers: list[int]) -> str:
    firsts = [n for n in sorted(numbers) if n - 1 not in numbers]
    lasts = [n for n in sorted(numbers) if n + 1 not in numbers]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def chart(report: Mapping[str, Any]) -> str:
    """Draw alone against shared, as an SVG picture."""
    tenants = report["tenants"]
    panels = [
        Panel(title, [[figure(tenant[mode]) for mode in MODES] for tenant in tenants])
        for title, figure in (
            ("DRAM bandwidth, GB/s", lambda run: run["dram_gb_per_s"]),
            ("Mean latency, ms", lambda run: run["latency_seconds"]["mean"] * 1e3),
            ("Requests per second", lambda run: run["requests_per_s"]),
        )
    ]
    return bar_chart(title_of(report), [tenant["name"] for tenant in tenants], MODES, panels)
