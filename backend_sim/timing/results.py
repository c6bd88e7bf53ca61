"""What the timing engine found. Times are in core cycles from the start of the simulation."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npucc.backend_sim.dram.state import NEVER, READ, WRITE
from npucc.backend_sim.timing.state import ACTIVITIES, BUSY, COUNTERS, DTYPES, IDLE
from npucc.ir.dtypes import DType
from npucc.ir.isa import Queue

UNITS = tuple(queue.name.lower() for queue in Queue)
STALL_CAUSES = (*UNITS, "pipeline", "barrier")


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
    macs_by_dtype: Mapping[DType, int]  # the types that were multiplied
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


@dataclass(frozen=True)
class Timing:
    jobs: tuple[JobTiming, ...]
    clock_hz: float

    @property
    def cycles(self) -> int:
        """When the last job ended."""
        return max(job.total.end_cycle for job in self.jobs)

    @property
    def seconds(self) -> float:
        return self.cycles / self.clock_hz


def summarise(counters: np.ndarray, start_cycle: int) -> tuple[Counts, tuple[Counts, ...]]:
    """A job's total and layers, from its rows of the engine's counters."""
    counters = counters.copy()
    previous_end = start_cycle
    for layer in counters:
        if layer["start"] == NEVER:  # never the job's oldest, so it took no time
            layer["start"] = layer["end"] = previous_end
        previous_end = layer["end"]
    total = counters.view(np.int64).reshape(len(counters), -1).sum(axis=0).view(COUNTERS)
    total["start"], total["end"] = start_cycle, counters["end"].max()
    return _counts(total)[0], _counts(counters)


def _counts(counters: np.ndarray) -> tuple[Counts, ...]:
    columns = {name: counters[name].tolist() for name in COUNTERS.names or ()}
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return tuple(
        Counts(
            start_cycle=row["start"],
            end_cycle=row["end"],
            cycles=row["cycles"],
            macs_by_dtype={DTYPES[i]: macs for i, macs in enumerate(row["macs"]) if macs},
            vector_operations=row["vector_operations"],
            scratchpad_bytes=row["scratchpad_bytes"],
            shared_bytes=row["shared_bytes"],
            network_bytes=row["network_bytes"],
            requested_read_bytes=row["requested_bytes"][READ],
            requested_write_bytes=row["requested_bytes"][WRITE],
            read_bytes=row["bus_bytes"][READ],
            write_bytes=row["bus_bytes"][WRITE],
            row_hits=row["row_hits"],
            activations=row["activations"],
            units={
                name: _unit_cycles(row["unit_cycles"][queue * ACTIVITIES :])
                for queue, name in enumerate(UNITS)
            },
        )
        for row in rows
    )


def _unit_cycles(cycles: list[int]) -> UnitCycles:
    return UnitCycles(cycles[BUSY], dict(zip(STALL_CAUSES, cycles, strict=False)), cycles[IDLE])
