"""The report of one program on one chip."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from html import escape
from math import ceil
from typing import Any

from rich.console import RenderableType

from npucc.backend_sim.hazards.checker import HazardReport
from npucc.backend_sim.timing.cluster import ClusterTiming
from npucc.backend_sim.timing.results import Counts, JobTiming
from npucc.configs.schema import Config
from npucc.ir import cycles
from npucc.ir.manifest import Layer, Manifest
from npucc.tools.checking.compare import Check
from npucc.tools.reports.cluster import cluster_figures
from npucc.tools.reports.energy import area, energy, events, per_item
from npucc.tools.reports.limit import limit
from npucc.tools.reports.llm import llm_figures
from npucc.tools.reports.sheets import csv_text
from npucc.tools.reports.terminal import plain_text, run_summary
from npucc.tools.reports.training import training_figures
from npucc.tools.run.stopwatch import PHASES
from npucc.tools.run.system import Cluster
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

    @property
    def passed(self) -> bool:
        """False if a check of values failed."""
        checks = [each.get("check") for each in self._data.get("tenants", [self._data])]
        return all(check["passed"] for check in checks if check)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        return deepcopy(self._data)

    def to_json(self) -> str:
        return json.dumps(self._data, indent=2, allow_nan=False) + "\n"

    def to_csv(self) -> str:
        """A row for each layer."""
        return csv_text(self._data["layers"])

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        from npucc.tools.reports.pages import page

        return page(self._data)

    def _repr_html_(self) -> str:
        """For notebooks. The frame keeps the page's styles and script to itself."""
        return (
            f'<iframe sandbox="allow-scripts allow-downloads" srcdoc="{escape(self.to_html())}" '
            'title="npucc report" style="width:100%;height:720px;border:0"></iframe>'
        )

    def summary(self) -> RenderableType:
        """The main figures, for a terminal."""
        return run_summary(self._data)

    def __str__(self) -> str:
        return plain_text(self.summary())

    __repr__ = __str__


def run_report(
    manifest: Manifest,
    config: Config,
    timed: JobTiming | ClusterTiming,
    check: Check | None,
    host_seconds: Mapping[str, float],
    hazards: HazardReport | None = None,
    what_if: list[dict[str, Any]] | None = None,
    timeline: dict[str, Any] | None = None,
) -> Report:
    timing = timed.last_chip if isinstance(timed, ClusterTiming) else timed
    cluster, together = Cluster.of(manifest.origin.options), None
    if cluster and isinstance(timed, ClusterTiming):
        together = cluster_figures(timed, cluster, config)
    pairs = zip(manifest.layers, timing.layers, strict=True)
    layers = [_layer(layer, counts, config) for layer, counts in pairs]
    gathers = any(layer.steers_addresses for layer in manifest.layers)
    data: dict[str, Any] = {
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
        "peak": _peak(timing.total, config),
        "area": area(config),
        "limit": None,
        "what_if": what_if,
        "check": check and check.to_dict(),
        "hazards": hazards and hazards.to_dict(),
        "training": training_figures(manifest, layers),
        "llm": None,
        "cluster": together,
        "layers": layers,
        "timeline": timeline,
        "host": {f"{phase}_seconds": host_seconds.get(phase, 0.0) for phase in PHASES},
    }
    if together:  # a chip's share of what the links use
        link_joules = together["link_joules"] / together["chips"]
        data["energy"] = energy(timing.total, config, link=link_joules)
    shares = per_item(data["energy"]["total_joules"], manifest.origin.options)
    data["energy"] |= {f"joules_{name}": joules for name, joules in shares.items()}
    return Report(data | {"limit": limit(data), "llm": llm_figures(manifest, data)})


def figures(counts: Counts, config: Config) -> dict[str, Any]:
    """What a report says alike of a whole program and of each layer."""
    seconds = counts.cycles / config.clock_hz
    bus_bytes = counts.read_bytes + counts.write_bytes
    core_cycles = counts.cycles * config.cores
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
        "mac_utilization": _ratio(_peak_cycles(counts, config), core_cycles),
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
        "events": events(counts),
        "energy": energy(counts, config),
    }


def _peak_cycles(counts: Counts, config: Config) -> float:
    """What the MACs would take on one core with every PE at work."""
    elements = config.array.rows * config.array.cols * config.array.count
    return sum(
        macs / (elements * cycles.array_rate(config, dtype))
        for dtype, macs in counts.macs_by_dtype.items()
    )


def _peak(counts: Counts, config: Config) -> dict[str, float]:
    """The roofline, for the program's mix of types."""
    macs_per_cycle = config.cores * _ratio(counts.macs, _peak_cycles(counts, config))
    return {
        "macs_per_s": macs_per_cycle * config.clock_hz,
        "dram_gb_per_s": config.dram.peak_bytes_per_second / 1e9,
    }


def _layer(layer: Layer, counts: Counts, config: Config) -> dict[str, Any]:
    return {
        "name": layer.name,
        "operators": list(layer.operators),
        "source": layer.source,
        "phase": layer.phase or None,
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
