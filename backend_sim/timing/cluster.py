"""Timing several chips and the links between them.

A collective begins when all its chips have it at the head of their link queues. A message starts
when both its chips have reached its step. It streams through all the links of its route and both
DRAMs at once, so the slowest decides; a link serves messages in the order they start.
"""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from npucc import progress
from npucc.backend_sim.links import requests
from npucc.backend_sim.links.fabric import Fabric
from npucc.backend_sim.links.plans import Planner
from npucc.backend_sim.links.requests import CollectiveCall
from npucc.backend_sim.links.wiring import CollectiveStep
from npucc.backend_sim.timing.chip import Chip, ChipTiming, Ranges
from npucc.backend_sim.timing.job import Job
from npucc.backend_sim.timing.log import EventLog
from npucc.backend_sim.timing.results import Counts
from npucc.configs.schema import Config
from npucc.configs.topology import Topology
from npucc.ir import isa


@dataclass(frozen=True)
class CollectiveTiming:
    pattern: isa.Pattern
    ranks: tuple[int, ...]
    size_bytes: int
    start_cycle: float  # when the last of its chips began it
    end_cycle: float
    pc: int = 0
    axes: str = ""  # the names of the mesh axes that it goes along, or "host"
    runs: float = 1  # on a chip, if a pipeline repeats it or has it on only one stage


@dataclass(frozen=True)
class PipelineTiming:
    """Cycles are means over the stages."""

    busy_cycles: tuple[int, ...]  # by stage
    bubble_cycles: float  # in which a stage would wait even if links took no time
    transfer_cycles: float  # in which it waits because they do
    sent_bytes: int  # by one chip of each stage
    layer_runs: tuple[float, ...]


@dataclass(frozen=True)
class ClusterTiming:
    chips: tuple[ChipTiming, ...]  # by rank
    collectives: tuple[CollectiveTiming, ...]
    link_seconds: Mapping[str, float]  # for which each link that was used carried data
    link_bytes: int  # counted on each link that they cross
    clock_hz: float
    used_symmetry: bool
    pipeline: PipelineTiming | None = None  # with one, each of `chips` is the mean chip

    @property
    def cycles(self) -> int:
        return max(chip.end_cycle for chip in self.chips)

    @property
    def seconds(self) -> float:
        return self.cycles / self.clock_hz

    @property
    def last_chip(self) -> ChipTiming:
        return max(self.chips, key=lambda chip: chip.end_cycle)

    @property
    def total(self) -> Counts:
        return self.last_chip.total

    @property
    def communication_cycles(self) -> float:
        """The cycles in which any collective was under way."""
        cycles = end = 0.0
        for each in sorted(self.collectives, key=lambda each: each.start_cycle):
            cycles += max(each.end_cycle - max(each.start_cycle, end), 0) * each.runs
            end = max(end, each.end_cycle)
        return cycles

    @property
    def exposed_cycles_by_axis(self) -> dict[str, float]:
        """Give each cycle in which the last chip waited to the collective that was then next."""
        rank, waits = self.chips.index(self.last_chip), self.last_chip.waits
        own = [each for each in self.collectives if self.used_symmetry or rank in each.ranks]
        edges = np.ravel([(0, 0), *waits])
        waited = np.repeat(np.cumsum([0, 0, *(end - start for start, end in waits)]), 2)[1:-1]
        totals = np.diff(np.interp([0, *(each.end_cycle for each in own)], edges, waited))
        exposed: dict[str, float] = {}
        for each, cycles in zip(own, totals.tolist(), strict=True):
            exposed[each.axes] = exposed.get(each.axes, 0) + cycles * each.runs
        if self.pipeline and len(self.pipeline.busy_cycles) > 1:
            exposed["pp"] = self.pipeline.transfer_cycles
        return exposed

    @property
    def limiting_link(self) -> str | None:
        """The name of the busiest link; the first, if several are as busy."""
        return max(self.link_seconds, key=lambda n: round(self.link_seconds[n], 9), default=None)


def simulate_chips(
    jobs: Sequence[Job],
    config: Config,
    topology: Topology,
    algorithm: str = "ring",
    symmetry: bool = True,
    event_log: EventLog | None = None,
    exact: bool = False,
) -> ClusterTiming:
    """Run `jobs[r]` at rank r of the topology, each on a chip like `config`.

    With `symmetry`, if all ranks have the very same job and all take part in every collective, one
    chip stands for them all. Every message is still laid on its links. In `event_log`, each chip
    that is simulated is the job of its rank. `exact` is as in `engine.simulate`.
    """
    requests.require_room(len(jobs), topology)
    count = simulated_chips(jobs) if symmetry else len(jobs)
    kind = _AllChips if count == len(jobs) else _EqualChips
    simulation = kind(jobs, config, Planner(Fabric(topology), algorithm), event_log, exact)
    with progress.task("Timing", total=1) as advance:
        shown = 0.0
        for _ in simulation.run():
            advance(simulation.chips[0].share_done - shown)
            shown = simulation.chips[0].share_done
    return simulation.timing()


def simulated_chips(jobs: Sequence[Job]) -> int:
    """Count the chips that must be simulated: 1 if all behave as the first does."""
    groups = (each.ranks for each in jobs[0].binary.code if isinstance(each, isa.Collective))
    return 1 if all(job is jobs[0] for job in jobs) and not any(groups) else len(jobs)


def _logs(jobs: Sequence[Job], log: EventLog | None) -> Iterator[EventLog | None]:
    """Make a log for each chip, which numbers its job and layers among those of all."""
    layers = [job.binary.manifest.layers for job in jobs] if log else []
    names = [layer.name for own in layers for layer in own]

    def forward(rank: int, events: np.ndarray, _: Sequence[str]) -> None:
        assert log
        events["job"] = rank
        events["layer"] += sum(map(len, layers[:rank]))
        log(events, names)

    return (log and partial(forward, rank) for rank in range(len(jobs)))


class _Simulation:
    def __init__(
        self,
        jobs: Sequence[Job],
        config: Config,
        planner: Planner,
        log: EventLog | None,
        exact: bool,
        count: int,
    ) -> None:
        issue_seconds = planner.fabric.topology.issue_seconds
        logged = zip(jobs, _logs(jobs[:count], log), strict=False)
        self.chips = [
            Chip(job, config, len(jobs), issue_seconds, own, exact) for job, own in logged
        ]
        self._ranks, self._planner, self._clock_hz = len(jobs), planner, config.clock_hz
        self._cycles_per_byte = config.clock_hz / planner.fabric.bytes_per_second
        self._busy_cycles = np.zeros(len(self._cycles_per_byte))
        self._collectives: list[CollectiveTiming] = []

    def timing(self) -> ClusterTiming:
        busy, name = self._busy_cycles / self._clock_hz, self._planner.fabric.link_name
        copies = self._ranks // len(self.chips)
        return ClusterTiming(
            chips=tuple(chip.timing() for chip in self.chips) * copies,
            collectives=tuple(self._collectives),
            link_seconds={name(int(link)): float(busy[link]) for link in np.flatnonzero(busy)},
            link_bytes=round(float((self._busy_cycles / self._cycles_per_byte).sum())),
            clock_hz=self._clock_hz,
            used_symmetry=copies > 1,
        )

    def _record(self, request: CollectiveCall, start: float, end: float, rank: int = 0) -> None:
        self._collectives.append(timing_of(request, request.group(self._ranks, rank), start, end))

    def _with_host(self, chip: Chip, request: CollectiveCall, start: float, rank: int = 0) -> None:
        host, ranges = self._planner.fabric.topology.host, request.extents
        end = start + request.size_bytes / host.bandwidth_bytes_per_second * self._clock_hz
        is_leaving = request.instruction.pattern is isa.Pattern.TO_HOST
        if request.size_bytes:
            chip.move(start, end, *((ranges, ()) if is_leaving else ((), ranges)))
        chip.finish_request(end := max(end + host.latency_seconds * self._clock_hz, chip.now))
        self._record(request, start, end, rank)


def timing_of(
    request: CollectiveCall, group: tuple[int, ...], start: float, end: float
) -> CollectiveTiming:
    pattern, size_bytes = request.instruction.pattern, request.size_bytes
    return CollectiveTiming(pattern, group, size_bytes, start, end, request.pc, request.axis_names)


def _accesses(request: CollectiveCall, step: CollectiveStep, rank: int) -> tuple[Ranges, Ranges]:
    """Return what a chip reads and writes in DRAM for a step. Adding does both."""
    reads: list[tuple[int, int]] = []
    writes: list[tuple[int, int]] = []
    for message in step.wiring.of_rank[rank]:
        ranges = list(request.ranges(int(step.firsts[message]), int(step.ends[message])))
        is_received = step.wiring.targets[message] == rank
        reads += ranges if step.adds or not is_received else []
        writes += ranges if is_received else []
    return reads, writes


class _EqualChips(_Simulation):
    """Simulates one chip's cores and DRAM for all ranks, and every rank's time on the links.

    That chip does the accesses of the rank with the most messages. If its DRAM holds up a step, the
    step takes as much longer for every rank.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        config: Config,
        planner: Planner,
        log: EventLog | None,
        exact: bool,
    ) -> None:
        super().__init__(jobs, config, planner, log, exact, 1)

    def run(self) -> Iterator[None]:
        (chip,) = self.chips
        while head := chip.next_request():
            request, start = head
            if request.instruction.pattern.is_with_host:
                self._with_host(chip, request, start)
                continue
            # Times count from the collective's start.
            ready, free = np.zeros(self._ranks), np.zeros(len(self._busy_cycles))
            rank = None
            for step in self._planner.steps(request, tuple(range(self._ranks))):
                of_rank = step.wiring.of_rank
                rank = max(of_rank, key=lambda r: len(of_rank[r])) if rank is None else rank
                self._take(step, request, rank, start, ready, free)
            chip.finish_request(start + ready.max())
            self._record(request, start, start + float(ready.max()))
            yield

    def _take(
        self,
        step: CollectiveStep,
        request: CollectiveCall,
        rank: int,
        zero: int,
        ready: np.ndarray,
        free: np.ndarray,
    ) -> None:
        wiring, sizes = step.wiring, (step.ends - step.firsts) * request.dtype.size_bytes
        is_used, is_sent = sizes[wiring.messages] > 0, sizes > 0
        if not is_sent.any():
            return
        links, messages = wiring.links[is_used], wiring.messages[is_used]
        starts, carried = (
            np.maximum(ready[wiring.sources], ready[wiring.targets]),
            np.zeros(len(sizes)),
        )
        cycles = sizes[messages] * self._cycles_per_byte[links]
        np.add.at(self._busy_cycles, links, cycles)
        np.maximum.at(carried, messages, _in_turn(links, starts[messages], cycles, free))
        arrivals = carried + wiring.latency_seconds * self._clock_hz
        if own := [message for message in wiring.of_rank[rank] if is_sent[message]]:
            (chip,) = self.chips
            accesses = _accesses(request, step, rank)
            chip.move(zero + starts[own].max(), zero + carried[own].max(), *accesses)
            arrivals += max(chip.now - zero - arrivals[own].max(), 0)
        for ends in (wiring.sources, wiring.targets):
            np.maximum.at(ready, ends[is_sent], arrivals[is_sent])


def _in_turn(
    links: np.ndarray, starts: np.ndarray, cycles: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """Find when each use of a link ends, served in the order of `starts`. Moves `free` on."""
    ends, waiting = np.empty(len(links)), np.lexsort((starts, links))
    while len(waiting):
        is_first = np.diff(links[waiting], prepend=-1) > 0
        served, waiting = waiting[is_first], waiting[~is_first]
        ends[served] = np.maximum(free[links[served]], starts[served]) + cycles[served]
        free[links[served]] = ends[served]
    return ends


@dataclass
class _Collective:
    """One collective, as its chips join it."""

    steps: list[CollectiveStep]
    unfinished: int
    asked: dict[int, CollectiveCall] = field(default_factory=dict)
    start_cycle: float = 0.0


@dataclass
class _Progress:
    """Where a rank is in a collective."""

    collective: _Collective
    step: int = -1
    unstarted: set[int] = field(default_factory=set)  # messages that wait for their other chip
    carried_at: float = 0.0
    arrives_at: float = 0.0


class _AllChips(_Simulation):
    """Simulates every chip. An event is a rank being ready for its next step."""

    def __init__(
        self,
        jobs: Sequence[Job],
        config: Config,
        planner: Planner,
        log: EventLog | None,
        exact: bool,
    ) -> None:
        super().__init__(jobs, config, planner, log, exact, len(jobs))
        self._events: list[tuple[float, int]] = []
        self._progress: dict[int, _Progress] = {}
        self._forming: dict[tuple[tuple[int, ...], int], _Collective] = {}
        self._joined: Counter[tuple[int, tuple[int, ...]]] = Counter()
        self._free_at = [0.0] * len(self._busy_cycles)

    def run(self) -> Iterator[None]:
        for rank in range(self._ranks):
            self._begin_next(rank)
        while self._events:
            self._enter_step(*heapq.heappop(self._events))
            yield
        if self._progress:
            heads = (chip.next_request() for chip in self.chips)
            raise requests.deadlock([head and head[0] for head in heads])

    def _begin_next(self, rank: int) -> None:
        chip = self.chips[rank]
        while head := chip.next_request():
            request, group = head[0], head[0].group(self._ranks, rank)
            if request.instruction.pattern.is_with_host:
                self._with_host(chip, *head, rank)
            elif rank in group:
                break
            else:
                chip.finish_request(head[1])
        else:
            return
        self._joined[rank, group] += 1
        key = group, self._joined[rank, group]
        if key not in self._forming:
            self._forming[key] = _Collective(list(self._planner.steps(request, group)), len(group))
        collective = self._forming[key]
        self._progress[rank] = _Progress(collective)
        collective.asked[rank], collective.start_cycle = (
            request,
            max(collective.start_cycle, head[1]),
        )
        if len(collective.asked) == len(group):
            requests.require_alike(self._forming.pop(key).asked)
            for member in group:
                heapq.heappush(self._events, (collective.start_cycle, member))

    def _enter_step(self, now: float, rank: int) -> None:
        position = self._progress[rank]
        collective, position.step = position.collective, position.step + 1
        if position.step == len(collective.steps):
            self._leave(now, rank)
            return
        wiring, firsts, ends, _ = collective.steps[position.step]
        position.unstarted = {each for each in wiring.of_rank[rank] if firsts[each] < ends[each]}
        position.carried_at = position.arrives_at = now
        if not position.unstarted:
            heapq.heappush(self._events, (now, rank))
        for message in sorted(position.unstarted):
            peer = int(wiring.sources[message] + wiring.targets[message]) - rank
            if self._progress[peer].step == position.step:
                self._send(now, message, (rank, peer))

    def _send(self, now: float, message: int, ranks: tuple[int, int]) -> None:
        collective = self._progress[ranks[0]].collective
        step, request = collective.steps[self._progress[ranks[0]].step], collective.asked[ranks[0]]
        size_bytes = int(step.ends[message] - step.firsts[message]) * request.dtype.size_bytes
        route = step.wiring.routes[message]
        for link in route.links:
            cycles = size_bytes * self._cycles_per_byte[link]
            self._free_at[link] = max(self._free_at[link], now) + cycles
            self._busy_cycles[link] += cycles
        carried_at = max(self._free_at[link] for link in route.links)
        arrives_at = carried_at + step.wiring.latency_seconds[message] * self._clock_hz
        for rank in ranks:
            position, chip = self._progress[rank], self.chips[rank]
            position.carried_at = max(position.carried_at, carried_at)
            position.arrives_at = max(position.arrives_at, arrives_at)
            position.unstarted.remove(message)
            if not position.unstarted:
                chip.move(now, position.carried_at, *_accesses(collective.asked[rank], step, rank))
                heapq.heappush(self._events, (max(position.arrives_at, chip.now), rank))

    def _leave(self, now: float, rank: int) -> None:
        collective = self._progress.pop(rank).collective
        collective.unfinished -= 1
        if not collective.unfinished:
            self._record(collective.asked[rank], collective.start_cycle, now, rank)
        self.chips[rank].finish_request(now)
        self._begin_next(rank)
