"""The report of a scenario: each tenant alone and shared, and the chip."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from npucc.configs.schema import Config
from npucc.quantities import duration, size
from npucc.tools.checking.verdicts import Check
from npucc.tools.reports.diff.rows import Figure, Row
from npucc.tools.reports.differences import differences, in_words
from npucc.tools.reports.report import FORMAT_VERSION, Data, Report, ReportKind
from npucc.tools.reports.run import figures, has_not_failed
from npucc.tools.studies.colocation.page import colocation_page
from npucc.tools.studies.colocation.schema import Tenant
from npucc.tools.studies.colocation.views import MODES, chart, summary

if TYPE_CHECKING:
    from npucc.backend_sim.timing.results import JobTiming
    from npucc.tools.studies.colocation.scenario import Scenario
    from npucc.tools.studies.colocation.tenants import Prepared

WINDOW = "from the tenant's first arrival to the end of its last complete round of requests"


@dataclass(frozen=True)
class AloneAndShared:
    tenant: "Prepared"
    alone: "JobTiming"
    shared: "JobTiming"
    check: Check | None


class ColocationReport(Report):
    """What `npucc.colocate` found. `cycles` and `seconds` are those of the shared run."""

    def to_svg(self) -> str:
        """Draw a chart of alone against shared."""
        return chart(self._data)


def colocation_report(
    scenario: "Scenario",
    outcomes: Sequence[AloneAndShared],
    host_seconds: Mapping[str, float],
    timeline: dict[str, Any] | None = None,
) -> ColocationReport:
    chip, resolved = scenario.config, scenario.to_dict()
    tenants = [
        _tenant(*each, scenario) for each in zip(scenario.file.tenants, outcomes, strict=True)
    ]
    for given, outcome in zip(resolved["tenants"], outcomes, strict=True):
        if outcome.tenant.workload:  # the model's defaults can be spelt out
            options = outcome.tenant.workload.options
            settled = {"batch": options.batch, "seq": options.seq, "weights": options.weights}
            given |= {key: value for key, value in settled.items() if value is not None}
    totals = [outcome.shared.total for outcome in outcomes]
    cycles = max(total.end_cycle for total in totals)
    overlap_cycles = min(t.end_cycle for t in totals) - max(t.start_cycle for t in totals)
    dram_bytes = sum(t["shared"]["dram_bytes"] + t["shared"]["cut_off_bytes"] for t in tenants)
    slowdowns = sorted(tenant["slowdown"] for tenant in tenants)
    return ColocationReport(
        {
            **COLOCATION.header,
            "warnings": [
                w for pair in zip(tenants, outcomes, strict=True) for w in _warnings(*pair)
            ],
            "cycles": cycles,
            "seconds": cycles / chip.clock_hz,
            "window": WINDOW,
            "alone_differs_in": differences(scenario.alone or chip, chip),
            "tenants": tenants,
            "chip": {
                "dram_bytes": dram_bytes,
                "dram_gb_per_s": dram_bytes / max(cycles, 1) * chip.clock_hz / 1e9,
                "dram_peak_gb_per_s": chip.dram.peak_bytes_per_second / 1e9,
                "overlap_seconds": max(overlap_cycles, 0) / chip.clock_hz,
                "system_throughput": sum(1 / slowdown for slowdown in slowdowns),
                "fairness": slowdowns[0] / slowdowns[-1],
            },
            "scenario": resolved,
            "timeline": timeline,
            "host": {f"{phase}_seconds": seconds for phase, seconds in host_seconds.items()},
        },
        COLOCATION,
    )


def _tenant(tenant: Tenant, outcome: AloneAndShared, scenario: "Scenario") -> dict[str, Any]:
    manifest = outcome.tenant.program.binary.manifest
    samples = manifest.work.batch or 1
    alone = _run_figures(outcome.alone, scenario.alone or scenario.config, tenant, samples)
    shared = _run_figures(outcome.shared, scenario.config, tenant, samples)
    before, after = (run["latency_seconds"]["mean"] for run in (alone, shared))
    return {
        "name": tenant.name,
        "model": tenant.model,
        "options": manifest.origin.options,
        "cores": list(outcome.shared.cores),
        "channels": list(outcome.shared.channels),
        "slowdown": after / before if before and after else 1.0,
        "same_binary": outcome.tenant.alone.binary is outcome.tenant.shared.binary,
        "check": outcome.check and outcome.check.to_dict(),
        "guessed_indices": outcome.shared.guessed_indices,
        "alone": alone,
        "shared": shared,
    }


def _warnings(tenant: Data, outcome: AloneAndShared) -> Iterator[str]:
    alone, shared = outcome.tenant.alone.binary, outcome.tenant.shared.binary
    yield from shared.manifest.warnings
    if alone is not shared:
        ours, theirs = alone.config.architecture(), shared.config.architecture()
        differing: dict[str, list[object]] = {
            k: [v, theirs[k]] for k, v in ours.items() if v != theirs[k]
        }
        before, after = (size(tenant[mode]["dram_bytes_per_request"]) for mode in MODES)
        yield (
            f"'{tenant['name']}' runs a different binary alone, since it has {in_words(differing)} "
            f"there. A request moves {before} alone and {after} shared, so its slowdown is not due "
            "to sharing only."
        )


def _run_figures(timing: "JobTiming", chip: Config, tenant: Tenant, samples: int) -> dict[str, Any]:
    total, clock_hz = timing.total, chip.clock_hz
    cycles = total.end_cycle - total.start_cycle
    part = chip.with_only(timing.cores)
    run = figures(replace(total, cycles=cycles), part.model_copy(update={"clock_hz": clock_hz}))
    run["mac_utilization"] *= clock_hz / part.clock_hz  # its cores may have a clock of their own
    latencies = np.subtract(timing.served.end_cycles, timing.served.arrival_cycles)
    services = np.asarray(timing.served.service_cycles)
    requests_per_s = len(latencies) / max(cycles, 1) * clock_hz
    deadline = tenant.deadline
    return {
        "cycles": cycles,
        "seconds": run["seconds"],
        "start_seconds": total.start_cycle / clock_hz,
        "rounds": timing.rounds,
        "requests": len(latencies),
        "requests_per_s": requests_per_s,
        "samples_per_s": requests_per_s * samples,
        "latency_seconds": _spread(latencies / clock_hz),
        "queueing_seconds": _spread((latencies - services) / clock_hz),
        "service_seconds": _spread(services / clock_hz),
        "deadline_misses": None
        if deadline is None
        else int((latencies > round(deadline * clock_hz)).sum()),
        "dram_bytes": total.read_bytes + total.write_bytes,
        "dram_bytes_per_request": (total.read_bytes + total.write_bytes) / len(latencies),
        "dram_gb_per_s": run["dram"]["gb_per_s"],
        "row_hit_rate": run["dram"]["row_hit_rate"],
        "cut_off_bytes": timing.cut_off_bytes,
        "macs": total.macs,
        "mac_utilization": run["mac_utilization"],
        "joules_per_request": run["energy"]["total_joules"] / len(latencies),
        "core_share": total.cycles / max(cycles, 1),
        "switches": timing.switches,
        "switch_seconds": timing.switch_cycles / clock_hz,
    }


def _spread(values: np.ndarray) -> dict[str, float]:
    """Summarise times by their mean and percentiles.

    Percentiles are by nearest rank, so each is the figure of a real request.
    """
    p50, p95, p99, most = np.percentile(values, [50, 95, 99, 100], method="inverted_cdf").tolist()
    return {"mean": float(values.mean()), "p50": p50, "p95": p95, "p99": p99, "max": most}


def _csv_rows(report: Data) -> list[Data]:
    """Give a row for each tenant, alone and shared. The first ends with the scenario."""
    rows = [
        {"tenant": tenant["name"], "model": tenant["model"], "run": mode}
        | {"slowdown": tenant["slowdown"] if mode == "shared" else 1.0}
        | tenant[mode]
        for tenant in report["tenants"]
        for mode in MODES
    ]
    rows[0] |= {"chip": report["chip"], "format_version": FORMAT_VERSION}
    rows[0] |= {"scenario": json.dumps(report["scenario"])}
    return rows


def _diff_rows(report: Data) -> Iterator[Row]:
    for tenant in report["tenants"]:
        for mode in ("alone", "shared"):
            run = tenant[mode]
            figures = {
                "mean latency": Figure(run["latency_seconds"]["mean"], duration, True),
                "p99": Figure(run["latency_seconds"]["p99"], duration, True),
                "slowdown": Figure(tenant["slowdown"] if mode == "shared" else 1, "{:.2f}×".format),
            }
            yield Row("Tenant", f"{tenant['name']}, {mode}", figures)
    yield Row("Run", "total", {"time": Figure(report["seconds"], duration, True)})


def _diff_settings(report: Data) -> Data:
    tenants = {str(tenant["name"]): tenant for tenant in report["scenario"]["tenants"]}
    return {"npucc_version": report["npucc_version"], **report["scenario"], "tenants": tenants}


COLOCATION = ReportKind(
    "colocate",
    summary=summary,
    csv_rows=_csv_rows,
    page=colocation_page,
    passed=lambda report: all(map(has_not_failed, report["tenants"])),
    diff_rows=_diff_rows,
    diff_settings=_diff_settings,
)
