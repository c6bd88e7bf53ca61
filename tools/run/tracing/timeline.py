"""The timeline that a report carries for its page: each job's units and DRAM traffic over time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npucc.backend_sim.timing.job import Job
from npucc.backend_sim.timing.results import UNITS, units_of
from npucc.backend_sim.timing.state import BUSY, IDLE, SPAN
from npucc.configs.schema import Config
from npucc.tools.run.tracing.series import SLICE, Bins, bus_transfers, merged, slices_of

_BINS = 2048
_MAX_LAYER_RUNS = 20_000
# A job's rows: each unit busy, each unit stalled, and DRAM.
_DRAM_ROW = 2 * len(UNITS)
_ROWS = _DRAM_ROW + 1


class Timeline:
    """An `EventLog`."""

    def __init__(self, jobs: Sequence[Job], config: Config) -> None:
        self._jobs, self._config = jobs, config
        self._first_sites = np.array([job.chip_cores[0] for job in jobs])
        self._bins = Bins(len(jobs) * _ROWS, _BINS)
        self._layers = np.zeros(0, SLICE)
        self._names: Sequence[str] = ()

    def __call__(self, events: np.ndarray, names: Sequence[str]) -> None:
        self._names, spans = names, events[events["kind"] == SPAN]
        span, unit = np.nonzero(spans["activities"] != IDLE)
        rows = spans["job"][span] * _ROWS + unit
        rows += len(UNITS) * (spans["activities"][span, unit] != BUSY)
        starts, ends = spans["start"][span], spans["end"][span]
        self._bins.add(rows, starts, ends, ends - starts)
        peak = self._config.dram.peak_bytes_per_second / self._config.clock_hz
        moved = bus_transfers(events, peak)
        rows = moved["job"] * _ROWS + _DRAM_ROW
        self._bins.add(rows, moved["start"], moved["end"], moved["size_bytes"])
        if len(self._layers) < _MAX_LAYER_RUNS:
            leading = spans[spans["site"] == self._first_sites[spans["job"]]]
            self._layers = merged(np.concatenate([self._layers, slices_of(leading, 0)]))

    def to_dict(self, end_cycle: int) -> dict[str, Any]:
        edges, rates = self._bins.rates(end_cycle)
        return {
            "edge_cycles": edges.tolist(),
            "layers_are_cut": len(self._layers) >= _MAX_LAYER_RUNS,
            "jobs": [self._job(n, rows) for n, rows in enumerate(np.split(rates, len(self._jobs)))],
        }

    def _job(self, number: int, rates: np.ndarray) -> dict[str, Any]:
        job, runs = self._jobs[number], self._layers[self._layers["job"] == number]
        shares = (rates[:_DRAM_ROW] / len(job.chip_cores)).round(3).tolist()
        return {
            "name": job.name,
            "layers": [
                [self._names[layer], start, end]
                for layer, start, end in runs[["layer", "start", "end"]].tolist()
            ],
            "busy": dict(zip(units_of(job.binary), shares, strict=False)),
            "stalled": dict(zip(units_of(job.binary), shares[len(UNITS) :], strict=False)),
            "dram_gb_per_s": (rates[_DRAM_ROW] * self._config.clock_hz / 1e9).round(2).tolist(),
        }
