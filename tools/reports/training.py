"""What a report adds for a training step: its phases, and the most memory that it needs."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from npucc.ir.footprint import bytes_by_stage
from npucc.ir.manifest import Manifest
from npucc.ir.space import Space
from npucc.quantities import duration, percent, size

STEP_PHASES = ("forward", "backward", "update")


def samples_per_step(manifest: Manifest) -> int:
    """Count the samples of all passes and chips. A batch is by default an input's first axis."""
    work = manifest.work
    shapes = (tensor.shape[work.passes > 1 :] for tensor in manifest.inputs)
    batch = work.batch or next((shape[0] for shape in shapes if shape), 1)
    return batch * work.passes * manifest.mesh.data_ranks


def training_figures(
    manifest: Manifest, layers: Sequence[Mapping[str, Any]]
) -> dict[str, Any] | None:
    """Sum the report's `layers` by phase, if the program is a training step."""
    if not any(layer.phase for layer in manifest.layers):
        return None
    phases = {
        phase: _totals([layer for layer in layers if layer["phase"] == phase])
        for phase in STEP_PHASES
    }
    live_bytes = _live_bytes(manifest)
    peak = max(range(len(live_bytes)), key=live_bytes.__getitem__)
    state_bytes = sum(tensor.size_bytes for tensor in manifest.state)
    if manifest.tasks:  # a stage holds only its part
        stage = max(bytes_by_stage(manifest), key=lambda each: sum(each.values()))
        live_bytes[peak], state_bytes = sum(stage.values()), stage["weights"] + stage["optimizer"]
    return {
        "phases": phases,
        "peak_bytes": live_bytes[peak],
        "peak_layer": manifest.layers[peak].name,
        "state_bytes": state_bytes,
    }


def _totals(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    totals = {key: sum(layer[key] for layer in layers) for key in ("cycles", "seconds", "macs")}
    traffic = (layer["dram"]["read_bytes"] + layer["dram"]["write_bytes"] for layer in layers)
    return totals | {"dram_bytes": sum(traffic)}


def _live_bytes(manifest: Manifest) -> list[int]:
    """Return the DRAM in use during each layer.

    An update in place shares its address with its input.
    """
    count = len(manifest.layers)
    changes = [0] * (count + 1)
    counted_until: dict[int, int] = {}  # by address
    in_dram = (each for each in manifest.allocations if each.space is Space.DRAM)
    for each in sorted(in_dram, key=lambda each: each.first_layer):
        start = max(each.first_layer, counted_until.get(each.address, 0))
        stop = min(each.last_layer + 1, count)
        if start < stop and each.size_bytes:
            changes[start] += each.size_bytes
            changes[stop] -= each.size_bytes
            counted_until[each.address] = stop
    return list(accumulate(changes[:count]))


def training_facts(report: Mapping[str, Any]) -> dict[str, str]:
    """Give the lines that a summary has for a training step."""
    if not (training := report.get("training")):
        return {}
    cycles = max(report["cycles"], 1)
    phases = (
        f"{name} {duration(phase['seconds'])} ({percent(phase['cycles'] / cycles)})"
        for name, phase in training["phases"].items()
    )
    return {
        "Phases": ", ".join(phases),
        "Memory": f"{size(training['peak_bytes'])} at its peak, in {training['peak_layer']}; "
        f"{size(training['state_bytes'])} of that is state",
    }
