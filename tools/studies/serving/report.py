"""The report of serving. Its plain fields are those of `vllm bench serve`."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType

from npucc.quantities import count, duration, joules, percent, size
from npucc.tools.reports.diff.rows import Figure, Row, shared_settings
from npucc.tools.reports.energy import area
from npucc.tools.reports.report import Data, Report, ReportKind
from npucc.tools.reports.run import has_not_failed
from npucc.tools.reports.terminal import facts, literal, run_title, table
from npucc.tools.studies.serving.options import Serving, ServingStudy
from npucc.tools.studies.serving.page import METRICS, milliseconds, serving_page, statistics_of
from npucc.tools.studies.serving.steps import COSTS

if TYPE_CHECKING:
    from npucc.tools.studies.serving.runs import Run, Stage

_LARGE_ERROR = 0.05


def curve_point(rate: float, run: "Run", serving: Serving) -> dict[str, Any]:
    measured = run.measured
    figures = measured.figures(serving)
    kept = {k: v for k, v in figures.items() if k.endswith(("_ms", "put")) and "std" not in k}
    attainment = measured.good_count(serving) / measured.count
    return {"request_rate": rate, "attainment": attainment if serving.goodput else None, **kept}


def serving_report(
    stages: Sequence["Stage"],
    serving: Serving,
    run: "Run",
    found: Mapping[str, Any],
    study: ServingStudy,
    warnings: Sequence[str],
) -> Report:
    step, measured, cluster = stages[0].step, run.measured, run.cluster
    workload, settings = step.workload, serving.to_dict()
    schedulers = [each.scheduler for each in (*cluster.replicas, *cluster.prefillers)]
    errors = [error for stage in stages for error in stage.errors()]
    described = [_stage(stage, measured.duration_seconds) for stage in stages]
    total_joules = sum(each["joules"] for each in described)
    queried = sum(each.queried_tokens for each in schedulers)
    data = {
        **SERVING.header,
        "date": datetime.now().strftime("%Y%m%d-%H%M%S"),
        "backend": "npucc",
        "label": None,
        **dict.fromkeys(("model_id", "tokenizer_id", "model"), workload.name),
        "num_prompts": measured.count,
        "request_rate": found["max_request_rate"] or settings["request_rate"] or "inf",
        "burstiness": serving.burstiness or 1.0,
        "max_concurrency": serving.max_concurrency,
        **measured.figures(serving),
        "seconds": measured.duration_seconds,
        "cycles": round(measured.duration_seconds * step.chip.clock_hz),
        "attainment": measured.good_count(serving) / measured.count if serving.goodput else None,
        "load": measured.load_totals(),
        "failures": dict(measured.failures),
        "preemptions": sum(each.preemptions for each in schedulers),
        "cache": {
            **measured.cache_use(),
            "prefix_hit_tokens": (hits := sum(each.hit_tokens for each in schedulers)),
            "prefix_hit_rate": hits / queried if queried else 0.0,
            "bytes_per_token": step.block_bytes * step.system.chips // serving.block_size,
            "sent_bytes": cluster.sent_blocks * step.block_bytes * step.system.chips,
        },
        "energy": {
            "total_joules": total_joules,
            "average_watts": total_joules / (measured.duration_seconds or 1),
            "joules_per_output_token": total_joules / (measured.output_tokens or 1),
        },
        "stages": dict(zip(("decode", "prefill"), described, strict=False)),
        "interpolation": (errors or None)
        and {"steps": len(errors), "mean_error": fmean(errors), "worst_error": max(errors)},
        **found,
        "timeline": measured.timeline(),
        "serving": settings | {"max_model_len": step.paging.context},
        "options": workload.options.to_dict() | {"context": None},
        "config": step.chip.to_dict(),
        "seed": workload.options.seed,
        **(measured.details() if study.save_detailed else {}),
    }
    data["warnings"] = [*workload.metadata.warnings, *warnings, *_warnings(data)]
    return Report(data, SERVING)


def _stage(stage: "Stage", seconds: float) -> dict[str, Any]:
    """Describe the replicas on one kind of chip. Shares are of the time in which they step."""
    step, spent = stage.step, dict(zip(COSTS, stage.spent.tolist(), strict=True))
    chip, chips, stepping = step.chip, stage.replicas * step.system.chips, spent["seconds"] or 1
    busy = {unit: spent[unit] / stepping for unit in ("matrix", "vector")}
    busy["dram"] = spent["dram_bytes"] / chip.dram.peak_bytes_per_second / stepping
    idle_seconds = chips * seconds - step.system.chips * spent["seconds"]
    return {
        "chip": chip.name,
        "replicas": stage.replicas,
        "chips": chips,
        "area_mm2": chips * area(chip)["total_mm2"],
        "weight_bytes": step.weight_bytes,
        "blocks": step.blocks,
        "steps": stage.steps,
        "stepping": spent["seconds"] / (stage.replicas * seconds or 1),
        "macs": round(spent["macs"]) * step.system.chips,
        "dram_bytes": round(spent["dram_bytes"]) * step.system.chips,
        "mac_utilization": spent["peak_seconds"] / stepping,
        "busy": busy,
        "limit": max(busy, key=busy.__getitem__),
        "joules": spent["joules"] + idle_seconds * chip.cores * chip.energy.static_per_core,
    }


def _warnings(report: Data) -> Iterator[str]:
    for reason, number in report["failures"].items():
        yield f"{number:,} request(s) failed: {reason}."
    if (measured := report["interpolation"]) and measured["mean_error"] > _LARGE_ERROR:
        error = percent(measured["mean_error"])
        yield f"Interpolated step times are off by {error} on average. --exact simulates them all."


def _summary(report: Data) -> RenderableType:
    cache, rows = report["cache"], dict[str, Any]()
    if rate := report["max_request_rate"]:
        rows["Highest rate"] = f"{rate:,.3g} requests/s meet the limits; all below is at that rate"
    rows["Requests"] = (
        f"{report['completed']:,} completed and {report['failed']:,} failed in "
        f"{duration(report['duration'])}, with {report['total_input_tokens']:,} prompt and "
        f"{report['total_output_tokens']:,} output tokens"
    )
    rows["Throughput"] = (
        f"{report['request_throughput']:,.2f} requests/s; {report['output_throughput']:,.1f} "
        f"output tokens/s; {joules(report['energy']['joules_per_output_token'])} per output token"
    )
    if report["request_goodput"] is not None:
        share = percent(report["attainment"])
        rows["Goodput"] = f"{report['request_goodput']:,.2f} requests/s; {share} meet the limits"
    for name, stage in report["stages"].items():
        busy = stage["busy"]
        rows[name.capitalize() if len(report["stages"]) > 1 else "Chips"] = (
            f"{stage['chips']} of {stage['chip']} step {percent(stage['stepping'])} of the time "
            f"({stage['steps']:,} steps); then DRAM is busy {percent(busy['dram'])}, the arrays "
            f"{percent(busy['matrix'])}"
        )
    tokens = report["stages"]["decode"]["blocks"] * report["serving"]["block_size"]
    rows["Cache"] = (
        f"{count(tokens)} tokens a replica, at most {percent(cache['peak_use'])} used; "
        f"{percent(cache['prefix_hit_rate'])} prefix hits; {report['preemptions']:,} preemptions"
        + f"; {size(cache['sent_bytes'])} sent"
        * bool(cache["sent_bytes"])
    )
    rows["Step times"] = "all simulated"
    if measured := report["interpolation"]:
        rows["Step times"] = (
            f"interpolated; off by {percent(measured['mean_error'])} on average and "
            f"{percent(measured['worst_error'])} at worst, on {measured['steps']} of the steps"
        )
    rows["Host"] = f"{report['serving']['step_overhead'] or 'no time'} for each step"
    if check := report["check"]:
        equal = f"{check['tokens']:,} tokens are transformers', {check['near_ties']} at near-ties"
        rows["Tokens"] = f"{check['verdict']}: {check['problem'] or equal}"
    names = statistics_of(report)
    lines = [
        (title, *(milliseconds(report[f"{each}_{name}_ms"]) for each in names))
        for name, title in METRICS.items()
    ]
    latencies = table(("Latency", *map(str.capitalize, names)), lines, range(1, len(names) + 1))
    return Group(literal(run_title(report), "bold"), "", facts(rows), "", latencies)


def _csv_rows(report: Data) -> Iterator[Data]:
    if "ttfts" not in report:
        yield {key: value for key, value in report.items() if not isinstance(value, list | dict)}
    columns = ("start_times", "input_lens", "output_lens", "ttfts", "itls", "errors")
    for start, prompt, output, ttft, gaps, error in zip(
        *(report.get(c, ()) for c in columns), strict=True
    ):
        times = {"ttft": ttft, "e2el": ttft + sum(gaps), "error": error}
        yield {"start_time": start, "input_len": prompt, "output_len": output, **times}


def _diff_rows(report: Data) -> Iterator[Row]:
    for name, title in METRICS.items():
        figures = {
            each: Figure(report[f"{each}_{name}_ms"], milliseconds, is_judged=True)
            for each in statistics_of(report)
        }
        yield Row("Latency", title, figures)
    for name in ("request_throughput", "request_goodput", "output_throughput", "max_request_rate"):
        if report[name] is not None:
            figure = Figure(report[name], is_judged=True, higher_is_better=True)
            yield Row("Rate", name, {"per second": figure})
    energy = Figure(report["energy"]["joules_per_output_token"], joules)
    yield Row(
        "Run", "total", {"per token": energy, "failed": Figure(report["failed"], is_judged=True)}
    )


SERVING = ReportKind(
    "serve",
    _summary,
    _csv_rows,
    serving_page,
    passed=has_not_failed,
    diff_rows=_diff_rows,
    diff_settings=lambda report: {**shared_settings(report), "serving": report["serving"]},
)
