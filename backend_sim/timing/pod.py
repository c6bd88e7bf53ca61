"""Timing many chips that run one binary, at a cost that does not grow with their number.

One chip for each class of equal ranks is simulated alone. Each distinct collective is laid on all
the links once. The layers and the link queue are then replayed side by side, sharing the DRAM.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from npucc.backend_sim.links.axis_plans import AxisPlanner
from npucc.backend_sim.links.fabric import Fabric
from npucc.backend_sim.links.requests import CollectiveCall, request_of
from npucc.backend_sim.timing import engine
from npucc.backend_sim.timing.chip import ChipTiming
from npucc.backend_sim.timing.cluster import ClusterTiming, CollectiveTiming, timing_of
from npucc.backend_sim.timing.job import Job
from npucc.backend_sim.timing.results import Counts, added, delayed
from npucc.configs.schema import Config
from npucc.ir import isa

_REACHED = 0.9  # the share of the DRAM's peak that reads and writes reach together


def simulate_pod(jobs: Sequence[Job], config: Config, fabric: Fabric) -> ClusterTiming:
    """Time a binary whose collectives go along mesh axes. `jobs` has each rank's of one stage."""
    alone = [engine.simulate([job], config).jobs[0] for job in dict.fromkeys(jobs)]
    replay = _Replay(jobs[0], config, _Links(fabric, len(jobs), config))
    layers = replay.run([each.layers for each in alone])
    read, written = replay.dram_bytes
    total = added(layers)
    traffic = {"read_bytes": read, "write_bytes": written}
    traffic |= {f"requested_{name}": count for name, count in traffic.items()}
    total = replace(total, **{name: getattr(total, name) + n for name, n in traffic.items()})
    chip = ChipTiming(
        total=total,
        layers=tuple(layers),
        guessed_indices=alone[0].guessed_indices,
        cores_end_cycle=total.end_cycle,
        end_cycle=total.end_cycle,
        exposed_cycles=round(sum(end - start for start, end in replay.waits)),
        issue_cycles=round(replay.issue_cycles),
        link_dram_bytes=read + written,
        is_fast_forwarded=True,
        waits=tuple(replay.waits),
    )
    carried = replay.links.carried_bytes()
    seconds = carried / fabric.bytes_per_second
    return ClusterTiming(
        chips=(chip,) * len(jobs),
        collectives=tuple(replay.collectives),
        link_seconds={fabric.link_name(int(n)): float(seconds[n]) for n in np.flatnonzero(carried)},
        link_bytes=round(float(carried.sum())),
        clock_hz=config.clock_hz,
        used_symmetry=len(alone) < len(jobs),
    )


@dataclass
class _Cost:
    """What a kind of collective costs for each of its bytes, with all groups at once."""

    group: tuple[int, ...]
    phases: list[tuple[float, float, float, float]]  # seconds, latency, bytes read and written
    link_bytes: np.ndarray | float
    sent_bytes: int = 0


class _Links:
    def __init__(self, fabric: Fabric, chips: int, config: Config) -> None:
        self.fabric, self._planner, self._ranks = fabric, AxisPlanner(fabric), tuple(range(chips))
        self._dram_rate = _REACHED * config.dram.peak_bytes_per_second
        self._costs: dict[tuple[isa.Pattern, tuple[int, ...]], _Cost] = {}

    def send(self, request: CollectiveCall) -> tuple[tuple[int, ...], float, float, float]:
        """Give a collective's group, its seconds, and the bytes that a chip reads and writes."""
        key, size = (request.instruction.pattern, request.instruction.axes), request.size_bytes
        if key not in self._costs:
            self._costs[key] = self._cost(request)
        cost = self._costs[key]
        cost.sent_bytes += size
        seconds = sum(
            max(size * link + latency, size * (read + written) / self._dram_rate)
            for link, latency, read, written in (cost.phases if size else ())
        )
        read, written = (size * sum(phase[n] for phase in cost.phases) for n in (2, 3))
        return cost.group, seconds, read, written

    def carried_bytes(self) -> np.ndarray:
        carried = np.zeros(len(self.fabric.bytes_per_second))
        for cost in self._costs.values():
            carried += cost.link_bytes * cost.sent_bytes
        return carried

    def _cost(self, request: CollectiveCall) -> _Cost:
        pattern, speeds = request.instruction.pattern, self.fabric.bytes_per_second
        cost = _Cost(request.group(len(self._ranks)), [], 0.0)
        if pattern.is_with_host:
            host, leaves = self.fabric.topology.host, pattern is isa.Pattern.TO_HOST
            cost.phases += [
                (1 / host.bandwidth_bytes_per_second, host.latency_seconds, leaves, not leaves)
            ]
            return cost
        for (wiring, shares, _), adds in self._planner.phases(request, self._ranks):
            loads = np.bincount(wiring.links, shares[wiring.messages], len(speeds))
            sent = float(shares[wiring.sources == 0].sum())
            seconds, latency = float((loads / speeds).max()), float(wiring.latency_seconds.max())
            cost.phases.append((seconds, latency, sent * (1 + adds), sent))
            cost.link_bytes = cost.link_bytes + loads
        return cost


@dataclass
class _Queued:
    request: CollectiveCall
    group: tuple[int, ...]
    cycles_left: float
    dram_share: float
    start_cycle: float | None = None


class _Replay:
    def __init__(self, job: Job, config: Config, links: _Links) -> None:
        self._job, self._config, self.links = job, config, links
        self._peak_bytes = config.dram.peak_bytes_per_second / config.clock_hz  # in a cycle
        self._now, self._queue = 0.0, deque[_Queued]()
        self.waits: list[tuple[float, float]] = []
        self.collectives: list[CollectiveTiming] = []
        self.dram_bytes, self.issue_cycles = [0, 0], 0.0

    def run(self, classes: Sequence[Sequence[Counts]]) -> list[Counts]:
        """Replay the layers. Between two collectives, the slowest class of ranks decides."""
        ends, layers, first = dict(self._layer_ends()), list[Counts](), 0
        count = len(classes[0])
        for last in sorted({*ends, count - 1}):
            runs = (each[first : last + 1] for each in classes)
            for counts in max(runs, key=lambda run: sum(each.cycles for each in run)):
                start = round(self._now)
                self._work(counts)
                for each in ends.get(len(layers), ()):
                    self._issue(each) if isinstance(each, CollectiveCall) else self._wait(each.lag)
                if len(layers) == count - 1:
                    self._wait(0)
                layers.append(delayed(counts, start, round(self._now), self._config.cores))
            first = last + 1
        return layers

    def _layer_ends(self) -> Iterator[tuple[int, list[CollectiveCall | isa.Await]]]:
        launch, registers = self._job.launch, np.zeros(isa.REGISTER_COUNT, np.int64)
        for argument in launch.binary.manifest.arguments:
            registers[argument.register_number] = launch.argument_values[argument.name]
        layer, found = 0, list[CollectiveCall | isa.Await]()
        for pc, each in enumerate(
            takewhile(lambda x: type(x) is not isa.Return, launch.binary.code)
        ):
            if isinstance(each, isa.Layer):
                layer, found = each.number, []
            elif isinstance(each, isa.Collective):
                found.append(request_of(each, registers, pc, launch.binary.manifest))
                yield layer, found
            elif isinstance(each, isa.Await):
                found.append(each)
                yield layer, found

    def _work(self, counts: Counts) -> None:
        """Run a layer. It gets what the links leave of the DRAM's rate, and half at least."""
        left = float(counts.cycles)
        own = (counts.read_bytes + counts.write_bytes) / self._peak_bytes / max(left, 1)
        while left > 0 and self._queue:
            head, reached = self._queue[0], max(_REACHED, own)
            theirs = min(head.dram_share, max(reached - own, reached / 2))
            speed = min((reached - theirs) / own, 1) if own else 1
            link_speed = theirs / head.dram_share if head.dram_share else 1
            cycles = min(left / speed, head.cycles_left / link_speed)
            left = 0 if cycles == left / speed else left - cycles * speed
            self._advance(cycles, link_speed)
        self._now += left

    def _advance(self, cycles: float, link_speed: float = 1) -> None:
        head = self._queue[0]
        head.start_cycle = self._now if head.start_cycle is None else head.start_cycle
        self._now, head.cycles_left = self._now + cycles, head.cycles_left - cycles * link_speed
        if head.cycles_left < 1e-3:
            self._queue.popleft()
            self.collectives.append(
                timing_of(head.request, head.group, head.start_cycle, self._now)
            )

    def _issue(self, request: CollectiveCall) -> None:
        clock_hz, tensors = self._config.clock_hz, len(request.instruction.tensors)
        held = self.links.fabric.topology.issue_seconds * clock_hz * (tensors + 1)
        self.issue_cycles += held
        while held > 0 and self._queue:
            self._advance(cycles := min(held, self._queue[0].cycles_left))
            held -= cycles
        self._now += held
        group, seconds, read, written = self.links.send(request)
        self.dram_bytes = [self.dram_bytes[0] + round(read), self.dram_bytes[1] + round(written)]
        share = (read + written) / self._peak_bytes / max(seconds * clock_hz, 1)
        self._queue.append(_Queued(request, group, seconds * clock_hz, share))

    def _wait(self, lag: int) -> None:
        start = self._now
        while len(self._queue) > lag:
            self._advance(self._queue[0].cycles_left)
        self.waits += [(start, self._now)] * (self._now > start)
