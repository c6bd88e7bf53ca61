"""The report of one program on one chip."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from math import ceil
from typing import Any

from npucc.backend_sim.hazards.checker import HazardReport
from npucc.backend_sim.timing.results import Counts, JobTiming
from npucc.configs.schema import Config
from npucc.ir import cycles
from npucc.ir.manifest import Layer, Manifest
from npucc.tools.compare import Check
from npucc.tools.stopwatch import PHASES
from npucc.version import VERSION

FORMAT_VERSION = 1

# A layer that keeps no resource busier than this is waiting on latencies, not on a rate.
_BOUND_SHARE = 0.5


class Report:
    """What a simulation found. `to_dict()` has it all; `print(report)` shows the main figures."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._data = dict(data)

    @property
    def cycles(self) -> int:
        return self._data["cycles"]

    @property
    def seconds(self) -> float:
        return self._data["seconds"]

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        return deepcopy(self._data)

    def to_json(self) -> str:
        return json.dumps(self._data, indent=2, allow_nan=False) + "\n"

    def __str__(self) -> str:
        from npucc.tools.reports.terminal import plain_text, run_summary

        return plain_text(run_summary(self._data))

    __repr__ = __str__


def run_report(
    manifest: Manifest,
    config: Config,
    timing: JobTiming,
    check: Check | None,
    host_seconds: Mapping[str, float],
    hazards: HazardReport | None = None,
) -> Report:
    layers = zip(manifest.layers, timing.layers, strict=True)
    gathers = any(layer.steers_addresses for layer in manifest.layers)
    return Report(
        {
            "format_version": FORMAT_VERSION,
            "kind": "run",
            "npucc_version": VERSION,
            "model": manifest.origin.model,
            "options": manifest.origin.options,
            "config": config.to_dict(),
            "seed": manifest.origin.seed,
            **figures(timing.total, config),
            "lower_bound_cycles": sum(_lower_bound_cycles(x, config) for x in manifest.layers),
            "accumulators": {d.label: d.accumulator.label for d in timing.total.macs_by_dtype},
            "indices": "uniform" if timing.guessed_indices else "real" if gathers else None,
            "memory": {
                "dram_bytes": manifest.dram_bytes,
                "weight_bytes": manifest.constant_bytes,
                "scratchpad_bytes": manifest.scratchpad_bytes,
            },
            "check": check and check.to_dict(),
            "hazards": hazards and hazards.to_dict(),
            "layers": [_layer(layer, counts, config) for layer, counts in layers],
            "host": {f"{phase}_seconds": host_seconds.get(phase, 0.0) for phase in PHASES},
        }
    )


def figures(counts: Counts, config: Config) -> dict[str, Any]:
    """What a report says alike of a whole program and of each layer."""
    seconds = counts.cycles / config.clock_hz
    bus_bytes = counts.read_bytes + counts.write_bytes
    core_cycles = counts.cycles * config.cores
    elements = config.array.rows * config.array.cols * config.array.count
    peak_cycles = sum(
        macs / (elements * cycles.array_rate(config, dtype))
        for dtype, macs in counts.macs_by_dtype.items()
    )
    shares = {
        "matrix": _ratio(counts.units["matrix"].busy, core_cycles),
        "vector": _ratio(counts.units["vector"].busy, core_cycles),
        "dram": _ratio(bus_bytes, seconds * config.dram.peak_bytes_per_second),
    }
    busiest = max(shares, key=shares.__getitem__)
    return {
        "cycles": counts.cycles,
        "seconds": seconds,
        "macs": counts.macs,
        "mac_utilization": _ratio(peak_cycles, core_cycles),
        "busy": shares,
        "bound_by": busiest if shares[busiest] >= _BOUND_SHARE else "latency",
        "dram": {
            "read_bytes": counts.read_bytes,
            "write_bytes": counts.write_bytes,
            "requested_bytes": counts.requested_bytes,
            "gb_per_s": _ratio(bus_bytes, seconds) / 1e9,
            "row_hit_rate": counts.row_hits / bursts
            if (bursts := counts.row_hits + counts.activations)
            else None,
        },
        "units": {name: asdict(unit) for name, unit in counts.units.items()},
    }


def _layer(layer: Layer, counts: Counts, config: Config) -> dict[str, Any]:
    return {
        "name": layer.name,
        "operators": list(layer.operators),
        "source": layer.source,
        "schedule": layer.schedule,
        "start_cycle": counts.start_cycle,
        "lower_bound_cycles": _lower_bound_cycles(layer, config),
        **figures(counts, config),
    }


def _lower_bound_cycles(layer: Layer, config: Config) -> int:
    steps = sum(n / cycles.array_rate(config, dtype) for dtype, n in layer.array_steps.items())
    dram_seconds = layer.least_dram_bytes / config.dram.peak_bytes_per_second
    return ceil(max(steps / (config.cores * config.array.count), dram_seconds * config.clock_hz))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
