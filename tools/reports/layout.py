"""What a report adds for a step whose work is divided: its rate, its memory and its waits."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from npucc.ir.footprint import bytes_by_stage
from npucc.ir.manifest import Manifest
from npucc.quantities import duration, percent, size
from npucc.tools.reports.training import samples_per_step
from npucc.tools.run.layout_words import AXES, spelt

if TYPE_CHECKING:
    from npucc.backend_sim.timing.cluster import ClusterTiming


def layout_figures(
    manifest: Manifest, timing: "ClusterTiming", report: Mapping[str, Any]
) -> dict[str, Any]:
    mesh, work, seconds, clock_hz = manifest.mesh, manifest.work, report["seconds"], timing.clock_hz
    degrees = dict.fromkeys(AXES, 1) | {axis.name: axis.size for axis in mesh.axes}
    degrees["pp"] = mesh.pipeline.stages if mesh.pipeline else 1
    samples_per_second, stages = samples_per_step(manifest) / seconds, bytes_by_stage(manifest)
    pipeline = timing.pipeline
    return {
        "parallel": degrees,
        "micro_batches": mesh.micro_batches,
        "samples_per_second": samples_per_second,
        "tokens_per_second": work.seq and samples_per_second * work.seq,
        "model_flops_utilization": report["mac_utilization"] * work.distinct_mac_share,
        "memory_bytes": max(stages, key=lambda stage: sum(stage.values())),
        "exposed_seconds": {k: v / clock_hz for k, v in timing.exposed_cycles_by_axis.items()},
        "bubble_seconds": pipeline.bubble_cycles / clock_hz if pipeline else 0.0,
        "sent_bytes": pipeline.sent_bytes if pipeline else 0,
        "stages": [
            {"busy_seconds": cycles / clock_hz, "memory_bytes": stage}
            for cycles, stage in zip(pipeline.busy_cycles if pipeline else (), stages, strict=False)
        ],
    }


def layout_facts(report: Mapping[str, Any]) -> dict[str, str]:
    """Give the lines that a summary has if the user stated a layout."""
    layout, options = report.get("layout"), report["options"]
    if not (layout and any(options.get(key) for key in ("parallel", "micro_batches", "offload"))):
        return {}
    memory, seconds, tokens = layout["memory_bytes"], report["seconds"], layout["tokens_per_second"]
    rate = f"{tokens:,.0f} tokens/s" if tokens else f"{layout['samples_per_second']:,.1f} samples/s"
    waits = {"the pipeline's bubble": layout["bubble_seconds"]} | layout["exposed_seconds"]
    count = layout["micro_batches"]
    return {
        "Layout": f"{spelt(layout['parallel'])}{f' in {count} micro-batches' * (count > 1)}: "
        f"{rate}, {percent(layout['model_flops_utilization'])} model FLOPs utilisation",
        "Memory": f"{size(sum(memory.values()))} on the fullest chip: "
        + ", ".join(f"{size(count)} of {kind}" for kind, count in memory.items() if count),
        "Waits": ", ".join(
            f"{duration(t)} ({percent(t / seconds)}) for {cause}" for cause, t in waits.items() if t
        )
        or "none",
    }
