"""The report of one program on one chip."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from npucc.configs.physical import why_unbuildable
from npucc.configs.schema import Config
from npucc.ir import cycles
from npucc.ir.isa import Transfer
from npucc.ir.manifest import Layer
from npucc.quantities import duration, joules, size
from npucc.tools.reports.bottleneck import bound_by, busy_shares
from npucc.tools.reports.bounds import lower_bound_cycles, processing_elements, slow_layer_warnings
from npucc.tools.reports.cluster import cluster_figures
from npucc.tools.reports.diff.rows import Figure, Row
from npucc.tools.reports.differences import compiled_for_another
from npucc.tools.reports.energy import area, energy, events, joules_per_item
from npucc.tools.reports.fitted import issue_time_warnings
from npucc.tools.reports.formats import format_figures
from npucc.tools.reports.grid import grid_figures
from npucc.tools.reports.layout import layout_figures
from npucc.tools.reports.limit import limit
from npucc.tools.reports.llm import llm_figures
from npucc.tools.reports.pages.run import run_page
from npucc.tools.reports.report import Data, Report, ReportKind
from npucc.tools.reports.terminal import run_summary
from npucc.tools.reports.training import training_figures
from npucc.tools.reports.validated import validation_note
from npucc.tools.run.stopwatch import PHASES

if TYPE_CHECKING:
    from npucc.backend_sim.timing.results import Counts
    from npucc.tools.run.simulation import Result


def run_report(result: "Result", host_seconds: Mapping[str, float], **sections: Any) -> Report:
    """Report on a result's one job. `sections` add to its fields, or fill in the empty ones."""
    (job,), (timing,), config = result.jobs, result.timings, result.system.chip
    manifest = job.binary.manifest
    pipeline = result.links and result.links.pipeline
    run_layers = list(
        map(_repeated, manifest.layers, pipeline.layer_runs) if pipeline else manifest.layers
    )
    pairs = zip(run_layers, timing.layers, strict=True)
    live = job.launch.live_macs if config.array.zeros else None
    live_total = None if live is None else sum(live.values())
    layers = [
        _layer(layer, counts, config, None if live is None else live.get(number, 0))
        for number, (layer, counts) in enumerate(pairs)
    ]
    gathers = any(isinstance(each, Transfer) and each.gather for each in job.binary.code)
    launch, options = job.launch, manifest.origin.options
    sizes = {name: n for name, n in launch.argument_values.items() if name in ("batch", "seq")}
    data: dict[str, Any] = {
        **RUN.header,
        "warnings": [*manifest.warnings, *compiled_for_another(job.binary.config, config)],
        "model": manifest.origin.model,
        "options": options | sizes,
        "config": config.to_dict(),
        "seed": manifest.origin.seed,
        **figures(timing.total, config, live_total),
        "lower_bound_cycles": sum(layer["lower_bound_cycles"] for layer in layers),
        "fast_forwarded": result.is_fast_forwarded,
        "accumulators": {d.label: d.accumulator.label for d in timing.total.macs_by_dtype},
        "indices": "uniform" if timing.guessed_indices else "real" if gathers else None,
        "bounds": "seeded" if launch.has_drawn_tables else "real" if manifest.draws else None,
        "arguments": launch.argument_values,
        "has_variable_work": any(layer.has_variable_work for layer in manifest.layers),
        "memory": {
            "dram_bytes": job.binary.chip_dram_bytes,
            "weight_bytes": manifest.constant_bytes,
            "scratchpad_bytes": manifest.scratchpad_bytes,
        },
        "peak": _peak(timing.total, config),
        "area": area(config, job.binary.units.values()),
        "formats": format_figures(job.binary, timing.total, config, live_total),
        "accuracy": None,
        "validation": validation_note(config, options),
        **dict.fromkeys(("limit", "what_if", "check", "hazards")),
        "training": training_figures(manifest, layers),
        "llm": None,
        "layout": None,
        "cluster": result.links and cluster_figures(result.links, result.system),
        "grid": None if result.links else grid_figures(timing, config),
        "layers": layers,
        "timeline": result.timeline,
        "host": {f"{phase}_seconds": host_seconds.get(phase, 0.0) for phase in PHASES},
    }
    if cluster := data["cluster"]:  # a chip's share of what the links use
        link_joules = cluster["link_joules"] / cluster["chips"]
        data["energy"] = energy(timing.total, config, live_total, link=link_joules)
        issuing = _ratio(cluster["issue_seconds"], data["seconds"])
        data["warnings"] += issue_time_warnings(
            result.system.topology.to_dict(), issuing, "the time"
        )
    if result.links:
        data["layout"] = layout_figures(manifest, result.links, data)
    data["warnings"] += slow_layer_warnings(run_layers, layers, config, bool(cluster))
    if config.array.zeros and live is None:
        data["warnings"].append("array.zeros saves nothing here, since the run has no values.")
    if reasons := why_unbuildable(config, data["energy"]["average_watts"]):
        data["warnings"].append(f"This chip could hardly be built: {reasons}.")
    data["energy"] |= joules_per_item(data["energy"]["total_joules"], manifest.work)
    data |= {"limit": limit(data), "llm": llm_figures(job.launch, data)}
    return Report(data | sections, RUN)


def figures(counts: "Counts", config: Config, live_macs: int | None = None) -> dict[str, Any]:
    """Give what a report says alike of a whole program and of each layer."""
    seconds = counts.cycles / config.clock_hz
    bus_bytes = counts.read_bytes + counts.write_bytes
    core_cycles = counts.cycles * config.cores
    shares = busy_shares(counts, config)
    return {
        "cycles": counts.cycles,
        "seconds": seconds,
        "macs": counts.macs,
        "mac_utilization": _ratio(peak_cycles(counts, config), core_cycles),
        "busy": shares,
        "bound_by": bound_by(counts, shares, config),
        "dram": {
            "read_bytes": counts.read_bytes,
            "write_bytes": counts.write_bytes,
            "requested_bytes": counts.requested_bytes,
            "gb_per_s": _ratio(bus_bytes, seconds) / 1e9,
            "row_hit_rate": counts.row_hits / bursts
            if (bursts := counts.row_hits + counts.activations)
            else None,
        },
        "units": {name: dict(vars(unit)) for name, unit in counts.units.items()},
        "events": events(counts),
        "energy": energy(counts, config, live_macs),
    }


def peak_cycles(counts: "Counts", config: Config) -> float:
    """Return what the MACs would take on the mean core with every PE at work."""
    elements = config.per_cycle(processing_elements) / config.cores
    return sum(
        macs / (elements * cycles.array_rate(config, dtype))
        for dtype, macs in counts.macs_by_dtype.items()
    )


def _peak(counts: "Counts", config: Config) -> dict[str, float]:
    """Return the roofline, for the program's mix of types."""
    macs_per_cycle = config.cores * _ratio(counts.macs, peak_cycles(counts, config))
    return {
        "macs_per_s": macs_per_cycle * config.clock_hz,
        "dram_gb_per_s": config.dram.peak_bytes_per_second / 1e9,
    }


def _repeated(layer: Layer, runs: float) -> Layer:
    """Scale a layer's least work by how often the mean stage of a pipeline runs it."""
    names = ("least_dram_bytes", "vector_slots", "encoded_array_cycles")
    work: dict[str, Any] = {name: int(getattr(layer, name) * runs) for name in names}
    work["array_steps"] = {dtype: int(steps * runs) for dtype, steps in layer.array_steps.items()}
    return layer.model_copy(update=work)


def _layer(layer: Layer, counts: "Counts", config: Config, live_macs: int | None) -> dict[str, Any]:
    return {
        "name": layer.name,
        "operators": list(layer.operators),
        "source": layer.source,
        "phase": layer.phase or None,
        "schedule": layer.schedule,
        "start_cycle": counts.start_cycle,
        "cores": counts.cores,
        "lower_bound_cycles": lower_bound_cycles([layer], config),
        **figures(counts, config, live_macs),
    }


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _diff_rows(report: Data) -> Iterator[Row]:
    def figures(part: Data, is_judged: bool) -> dict[str, Figure]:
        return {
            "time": Figure(part["seconds"], duration, is_judged),
            "DRAM": Figure(part["dram"]["read_bytes"] + part["dram"]["write_bytes"], size),
            "energy": Figure(part["energy"]["total_joules"], joules),
        }

    for layer in report["layers"]:
        yield Row("Layer", str(layer["name"]), figures(layer, False))
    for name, phase in (report.get("training") or {}).get("phases", {}).items():
        yield Row("Part", name, {"time": Figure(phase["seconds"], duration)})
    if cluster := report.get("cluster"):
        exposed = Figure(cluster["exposed_seconds"], duration)
        yield Row("Part", "exposed communication", {"time": exposed})
    yield Row("Run", "total", figures(report, True))


def has_not_failed(report: Data) -> bool:
    """Say whether the values of a run or of a tenant were not found to be wrong."""
    return not report["check"] or report["check"]["passed"] is not False


RUN = ReportKind(
    "run",
    summary=run_summary,
    csv_rows=lambda report: report["layers"],
    page=run_page,
    passed=has_not_failed,
    diff_rows=_diff_rows,
)
