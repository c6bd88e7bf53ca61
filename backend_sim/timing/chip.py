"""Times one chip among several: a job on its cores, and the DMA engine of its links."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NEVER
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.links.requests import CollectiveCall, request_of, require_ranks
from npucc.backend_sim.timing import state
from npucc.backend_sim.timing.driver import Driver
from npucc.backend_sim.timing.job import Job, check_jobs
from npucc.backend_sim.timing.layout import Placement, place
from npucc.backend_sim.timing.log import EventLog
from npucc.backend_sim.timing.results import Counts, summarise
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.binary import Binary
from npucc.ir.dtypes import DType
from npucc.ir.manifest import Manifest

Ranges = Sequence[tuple[int, int]]  # addresses and bytes

_PAIRS = (isa.REGISTER_COUNT - 1) // 4  # a LOAD and a STORE take two registers each
_DRAM_COUNTS = (
    *("requested_read_bytes", "requested_write_bytes", "read_bytes", "write_bytes"),
    *("row_hits", "activations"),
)


@dataclass(frozen=True)
class ChipTiming:
    """The time and work of one chip among several."""

    total: Counts  # up to `end_cycle`, and with the DRAM traffic of the links
    layers: tuple[Counts, ...]  # each includes the wait at the AWAIT that ends it
    guessed_indices: bool  # it has gathers, and was given no index streams
    cores_end_cycle: int
    end_cycle: int  # when its cores and its link queue were both done
    exposed_cycles: int  # for which its cores waited for the link queue, or had ended before it
    issue_cycles: int  # for which they were held to start collectives
    link_dram_bytes: int  # on the DRAM's bus, for the links
    is_fast_forwarded: bool  # whether any of its work was
    waits: tuple[tuple[float, float], ...] = ()  # the spans of `exposed_cycles`


class Chip:
    """A chip with its own clock, which is told when the collectives in its queue move data."""

    def __init__(
        self,
        job: Job,
        config: Config,
        chips: int,
        issue_seconds: float,
        log: EventLog | None,
        exact: bool,
    ) -> None:
        check_jobs([job], config, None)
        if len(job.requests.arrival_cycles) > 1 or job.requests.repeat_cycles is not None:
            raise Error("A job among several chips runs once. Give it no further requests.")
        (own,) = place([job], config)
        mover = Launch(_mover())
        links = Placement(Job(mover, job.chip_cores[:1]), 1, "links", own.channels, 0, 0, None)
        self._log = log
        self._driver = Driver([own, links], config, exact, event_log=self._pass_on if log else None)
        (self._cores,), (self._mover,) = self._driver.tasks_by_job
        self._job, self._config, self._chips = job, config, chips
        self._issue_cycles = issue_seconds * config.clock_hz
        self._queue: deque[tuple[CollectiveCall, int]] = (
            deque()
        )  # each with the cycle it may start at
        self._awaiting: tuple[int, int] | None = None  # the lag, and since when
        self._ended_at: int | None = None
        self._is_moving = False
        self._held_cycles, self._waits = 0, list[tuple[int, int]]()
        self._cores.launch(job.start_cycle, config.launch_cycles)

    @property
    def now(self) -> int:
        return self._driver.now

    @property
    def share_done(self) -> float:
        return min(self._cores.layer / len(self._cores.counters), 1)

    def next_request(self) -> tuple[CollectiveCall, int] | None:
        """Run until a collective is queued, and return the oldest with the cycle it may start."""
        while not self._queue and self._ended_at is None:
            self._run(NEVER)
        return (self._queue[0][0], max(self._queue[0][1], self.now)) if self._queue else None

    def move(self, start: float, end: float, reads: Ranges, writes: Ranges) -> None:
        """Do a step's DRAM accesses, spread over the cycles in which the links carry its data."""
        self._run_until(int(start))
        machine = self._driver.machine
        shift = int(machine.chip[0]["burst_shift"])
        bursts = sum(((a + n - 1) >> shift) - (a >> shift) + 1 for a, n in (*reads, *writes))
        machine.jobs[1]["capped_cycles_per_burst"] = max(end - self.now, 0) / bursts
        for at in range(0, max(len(reads), len(writes)), _PAIRS):
            batch = reads[at : at + _PAIRS], writes[at : at + _PAIRS]
            self._mover.launch(self.now, 0, 2 * (_PAIRS - max(map(len, batch))))
            registers = sequencer.registers(machine.cores[-1]["sequencer"])
            for first, ranges in zip((1, 3), batch, strict=True):
                for pair, extent in enumerate(ranges):
                    registers[first + 4 * pair], registers[first + 4 * pair + 1] = extent
            self._is_moving = True
            while self._is_moving:
                self._run(NEVER)

    def finish_request(self, cycle: float) -> None:
        self._run_until(math.ceil(round(cycle, 6)))
        self._queue.popleft()
        self._end_wait()

    def timing(self) -> ChipTiming:
        """Sum up the chip's run, once `next_request` has found no more collectives."""
        assert self._ended_at is not None
        total, layers = summarise(
            self._cores.counters, self._cores.has_worked, self._job.start_cycle
        )
        waits = (*self._waits, (self._ended_at, self.now))
        links, _ = summarise(self._mover.counters, self._mover.has_worked, 0)
        sums = {name: getattr(total, name) + getattr(links, name) for name in _DRAM_COUNTS}
        cycles = total.cycles + self.now - total.end_cycle
        code = self._job.binary.code
        gathers = any(isinstance(each, isa.Transfer) and each.gather for each in code)
        return ChipTiming(
            total=replace(total, end_cycle=self.now, cycles=cycles, **sums),
            layers=layers,
            guessed_indices=gathers and self._job.launch.indices is None,
            cores_end_cycle=total.end_cycle,
            end_cycle=self.now,
            exposed_cycles=sum(end - start for start, end in waits),
            waits=waits,
            issue_cycles=self._held_cycles,
            link_dram_bytes=links.read_bytes + links.write_bytes,
            is_fast_forwarded=self._driver.has_skipped,
        )

    def _run_until(self, cycle: int) -> None:
        while self.now < cycle:
            self._run(cycle)

    def _run(self, until: int) -> None:
        task = self._driver.run(until)
        if task is self._mover:
            self._is_moving = False
        elif task:
            self._on_cores_idle()

    def _pass_on(self, events: np.ndarray, names: Sequence[str]) -> None:
        """Log the events, keeping only the DRAM requests of the links, as the current layer's."""
        assert self._log
        own_names, is_links = names[:-1], events["job"] == 1
        events["layer"][is_links], events["job"] = min(self._cores.layer, len(own_names) - 1), 0
        self._log(events[~is_links | (events["kind"] == state.REQUEST)], own_names)

    def _on_cores_idle(self) -> None:
        match self._cores.link_instruction():
            case isa.Collective() as collective, registers, pc:
                require_ranks(collective, pc, self._chips)
                held_cycles = round(self._issue_cycles * (len(collective.tensors) + 1))
                issued_at = self.now + self._config.barrier_cycles + held_cycles
                request = request_of(collective, registers, pc, self._job.binary.manifest)
                self._queue.append((request, issued_at))
                self._held_cycles += held_cycles
                self._cores.release(issued_at)
            case isa.Await(lag), _, _:
                self._awaiting = lag, self.now
                self._end_wait()
            case None if self._cores.has_ended(self.now):
                self._ended_at = self.now

    def _end_wait(self) -> None:
        if self._awaiting and len(self._queue) <= self._awaiting[0]:
            self._waits.append((self._awaiting[1], self.now))
            self._awaiting = None
            self._cores.release(self.now + self._config.barrier_cycles)


@cache
def _mover() -> Binary:
    """Write the links' DMA as a program of LOAD and STORE pairs, to be entered at any pair."""
    code: list[isa.Instruction] = []
    for pair in reversed(range(_PAIRS)):
        for kind, register in ((isa.Load, 4 * pair + 1), (isa.Store, 4 * pair + 3)):
            address, size = (Affine.of(isa.register_name(register + n)) for n in (0, 1))
            tensor, tile = (isa.Operand("", at, DType.I8, (1,)) for at in (address, Affine()))
            code.append(kind((isa.Axis(size, Affine(), 1, NEVER),), tensor, tile, None))
    # `request_of` has checked the ranges that it is given.
    manifest = Manifest(npucc_version="", config={}, dram_bytes=2**48, scratchpad_bytes=0)
    return Binary(manifest, (*code, isa.Return()))
