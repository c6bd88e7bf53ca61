"""What the timing engine found. Times are in core cycles from the start of the simulation."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from npucc.backend_sim.dram.state import NEVER, READ, WRITE
from npucc.backend_sim.timing.loads import Loads
from npucc.backend_sim.timing.state import (
    ACTIVITIES,
    BUSY,
    COUNTERS,
    CUSTOM,
    IDLE,
    MAC_KINDS,
)
from npucc.ir.binary import Binary
from npucc.ir.dtypes import DType
from npucc.ir.formats import Format
from npucc.ir.isa import Queue

UNITS = tuple(queue.name.lower() for queue in Queue)
STALL_CAUSES = (*UNITS, "pipeline", "barrier")


def units_of(binary: Binary) -> tuple[str, ...]:
    """Name the units that run a binary: the custom queue's only if it uses that."""
    return UNITS if binary.units else UNITS[:CUSTOM]


@dataclass(frozen=True)
class UnitCycles:
    """One kind of unit, summed over a job's cores. The parts add up to cycles × cores."""

    busy: int
    stalled: Mapping[str, int]  # by each of STALL_CAUSES
    idle: int


@dataclass(frozen=True)
class Counts:
    """The time and work of a layer, or of a whole job."""

    start_cycle: int
    end_cycle: int
    cycles: int
    macs_by_dtype: Mapping[DType | Format, int]  # what was multiplied
    vector_operations: int  # on single elements
    scratchpad_bytes: int  # read and written by all units
    shared_bytes: int  # read from and written to the shared on-chip memory
    network_bytes: int  # between a core and DRAM, the shared memory or another core
    requested_read_bytes: int  # from DRAM
    requested_write_bytes: int
    read_bytes: int  # on the DRAM's bus, in whole bursts
    write_bytes: int
    row_hits: int  # bursts that needed no activation; 0 with ideal DRAM, which has no rows
    activations: int
    units: Mapping[str, UnitCycles]  # by each of UNITS
    cores: int  # that do any work
    link_cycles: int  # for which the busiest link of the network carried its data, layer by layer
    shared_memory_cycles: int  # for which the shared memory moved its data
    # These two are summed over the cores.
    scratchpad_cycles: Mapping[str, int]  # for which the scratchpad's rate set each unit's pace
    dma_issue_cycles: int  # of the load or the store engine, whichever has more
    expansion_cycles: int = 0  # in which vector units expanded encoded operands
    unit_femtojoules: int = 0  # of plugins' units

    @property
    def macs(self) -> int:
        return sum(self.macs_by_dtype.values())

    @property
    def requested_bytes(self) -> int:
        return self.requested_read_bytes + self.requested_write_bytes


class Served(NamedTuple):
    """An entry for each request. What of its latency is not service, it spent queueing."""

    arrival_cycles: array
    service_cycles: array  # for which its run held the cores, context switches included
    end_cycles: array


@dataclass(frozen=True)
class JobTiming:
    """A job's complete rounds of requests."""

    cores: tuple[int, ...]
    total: Counts  # from its first arrival to its last end; `cycles` are those it held its cores
    layers: tuple[Counts, ...]  # one for each of the manifest's
    guessed_indices: bool  # it has gathers, and was given no index streams
    channels: tuple[int, ...]
    served: Served
    rounds: int
    switches: int  # times that it lost its cores in the middle of a run
    switch_cycles: int  # spent saving, launching again and restoring
    cut_off_bytes: int  # on the DRAM's bus, of a further round that was not completed
    loads: Loads  # of all that it ran


@dataclass(frozen=True)
class Timing:
    jobs: tuple[JobTiming, ...]
    clock_hz: float
    is_fast_forwarded: bool  # whether any work was

    @property
    def cycles(self) -> int:
        """The cycle at which the last job ended."""
        return max(job.total.end_cycle for job in self.jobs)

    @property
    def seconds(self) -> float:
        return self.cycles / self.clock_hz


def summarise(
    counters: np.ndarray, has_worked: np.ndarray, start_cycle: int
) -> tuple[Counts, tuple[Counts, ...]]:
    """Give a job's total and its layers, from its rows of the engine's counters."""
    counters = counters.copy()
    # A layer that was never the job's oldest took no time, and lies where the one before ends.
    for row in np.flatnonzero(counters["start"] == NEVER):
        previous_end = counters["end"][row - 1] if row else start_cycle
        counters["start"][row] = counters["end"][row] = previous_end
    total = counters.view(np.int64).reshape(len(counters), -1).sum(axis=0).view(COUNTERS)
    total["start"], total["end"] = start_cycle, counters["end"].max()
    units = UNITS if total["unit_cycles"][0, CUSTOM * ACTIVITIES + BUSY] else UNITS[:CUSTOM]
    (whole,) = _counts(total, has_worked.max(axis=0, keepdims=True), units)
    return whole, _counts(counters, has_worked, units)


def _counts(
    counters: np.ndarray, has_worked: np.ndarray, units: tuple[str, ...]
) -> tuple[Counts, ...]:
    macs, unit_cycles = counters["macs"].tolist(), counters["unit_cycles"]
    by_unit = unit_cycles.reshape(len(counters), len(UNITS), ACTIVITIES).tolist()
    numbers = {
        "start_cycle": counters["start"],
        "end_cycle": counters["end"],
        "requested_read_bytes": counters["requested_bytes"][:, READ],
        "requested_write_bytes": counters["requested_bytes"][:, WRITE],
        "read_bytes": counters["bus_bytes"][:, READ],
        "write_bytes": counters["bus_bytes"][:, WRITE],
        "cores": has_worked.sum(axis=1),
        "dma_issue_cycles": counters["issue_cycles"].max(axis=1),
    }
    port_cycles = counters["port_cycles"].tolist()
    columns: dict[str, list[Any]] = {
        "scratchpad_cycles": [dict(zip(units, row, strict=False)) for row in port_cycles],
        "macs_by_dtype": [{MAC_KINDS[i]: n for i, n in enumerate(row) if n} for row in macs],
        "units": [
            {name: _unit_cycles(each, units) for name, each in zip(units, row, strict=False)}
            for row in by_unit
        ],
    }
    ordered = (
        columns.get(name) or (numbers[name] if name in numbers else counters[name]).tolist()
        for name in (field.name for field in fields(Counts))
    )
    return tuple(map(Counts, *ordered))


def _unit_cycles(cycles: list[int], units: tuple[str, ...]) -> UnitCycles:
    stalled = dict(zip(STALL_CAUSES, cycles, strict=False))
    if len(units) < len(UNITS):
        del stalled[UNITS[CUSTOM]]
    return UnitCycles(cycles[BUSY], stalled, cycles[IDLE])


def added(parts: Sequence[Counts], weights: Sequence[float] | None = None) -> Counts:
    """Add up the work of some layers, each so many times. It starts where the first one does."""
    factors = [1] * len(parts) if weights is None else weights

    def total(values: Sequence[Any]) -> Any:
        if isinstance(values[0], UnitCycles):
            return UnitCycles(**total([vars(each) for each in values]))
        if isinstance(values[0], Mapping):
            keys = dict.fromkeys(key for each in values for key in each)
            return {key: total([each.get(key, 0) for each in values]) for key in keys}
        return round(sum(map(mul, values, factors)))

    sums, start = total([vars(part) for part in parts]), parts[0].start_cycle
    span = {"start_cycle": start, "end_cycle": start + sums["cycles"]}
    return Counts(**sums | span | {"cores": max(part.cores for part in parts)})


def delayed(counts: Counts, start_cycle: int, end_cycle: int, cores: int) -> Counts:
    """Give the same work in another span of time, whose rest its cores spend at a barrier."""
    cycles, units = end_cycle - start_cycle, {}
    for name, unit in counts.units.items():
        rest = cycles * cores - unit.busy - unit.idle - sum(unit.stalled.values())
        stalled = {**unit.stalled, "barrier": max(unit.stalled["barrier"] + rest, 0)}
        units[name] = UnitCycles(unit.busy, stalled, unit.idle) if rest else unit
    return replace(counts, start_cycle=start_cycle, end_cycle=end_cycle, cycles=cycles, units=units)
