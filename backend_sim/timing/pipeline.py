"""The time of a pipeline's step, from that of each of its tasks.

What a task sends leaves when it ends, from all chips of its stage at once, beside the stages' work.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

import numpy as np

from npucc.backend_sim.links.fabric import Fabric
from npucc.backend_sim.links.wiring import Wiring
from npucc.backend_sim.timing.cluster import ClusterTiming, PipelineTiming
from npucc.backend_sim.timing.results import added, delayed
from npucc.configs.schema import Config
from npucc.ir.binary import Binary
from npucc.ir.pipelines import Timetable, Turn, code_ranges


def pipelined(once: ClusterTiming, binary: Binary, config: Config, fabric: Fabric) -> ClusterTiming:
    """Give the step of the mean chip. In `once`, one stage ran every task for one micro-batch."""
    manifest = binary.manifest
    table, chip = Timetable(manifest), once.last_chip
    pipeline, tasks = table.pipeline, manifest.tasks
    cycles = {
        t.number: sum(x.cycles for x in chip.layers[t.first_layer : t.last_layer + 1])
        for t in tasks
    }
    busy = [sum(cycles[turn.task] for turn in order) for order in table.orders]
    sends = _Sends(fabric, manifest.mesh.chips, config.clock_hz)
    ideal, end = end_cycle(table, cycles, None), round(end_cycle(table, cycles, sends))

    def runs(task: int) -> float:
        return (pipeline.micro_batches if pipeline.repeats(task) else 1) / pipeline.stages

    layer_runs, layers, now = [runs(layer.task) for layer in manifest.layers], [], 0.0
    for number, (counts, times) in enumerate(zip(chip.layers, layer_runs, strict=True), 1):
        start, now = now, end if number == len(chip.layers) else now + counts.cycles * times
        layers.append(delayed(added([counts], [times]), round(start), round(now), config.cores))
    pcs = [span.start for span in code_ranges(manifest, binary.code)]
    collectives = [
        replace(x, runs=runs(tasks[bisect_right(pcs, x.pc) - 1].number)) for x in once.collectives
    ]
    sizes = np.array(
        [(each.size_bytes, each.size_bytes * each.runs) for each in collectives] or [(1, 0)]
    )
    share = float(sizes[:, 1].sum() / max(sizes[:, 0].sum(), 1))
    link_dram_bytes, total = round(chip.link_dram_bytes * share), added(layers)
    total = replace(
        total,
        read_bytes=total.read_bytes + link_dram_bytes // 2,
        write_bytes=total.write_bytes + link_dram_bytes // 2,
    )
    mean = replace(
        chip,
        total=total,
        layers=tuple(layers),
        cores_end_cycle=end,
        end_cycle=end,
        issue_cycles=round(chip.issue_cycles * share),
        link_dram_bytes=link_dram_bytes,
    )
    seconds = Counter({name: each * share for name, each in once.link_seconds.items()})
    for link in np.flatnonzero(sends.carried_bytes):
        seconds[fabric.link_name(int(link))] += (
            sends.carried_bytes[link] / fabric.bytes_per_second[link]
        )
    timing = replace(
        once,
        chips=(mean,) * manifest.mesh.all_chips,
        collectives=tuple(each for each in collectives if once.used_symmetry or 0 in each.ranks),
        link_seconds=dict(seconds),
        link_bytes=round(once.link_bytes * share * pipeline.stages + sends.carried_bytes.sum()),
        pipeline=PipelineTiming(
            tuple(busy),
            ideal - sum(busy) / len(busy),
            end - ideal,
            sends.sent_bytes,
            tuple(layer_runs),
        ),
    )
    mean = replace(mean, exposed_cycles=round(sum(timing.exposed_cycles_by_axis.values())))
    return replace(timing, chips=(mean,) * len(timing.chips))


class _Sends:
    """The transfers between stages. Those from one stage to another go one after the other."""

    def __init__(self, fabric: Fabric, chips: int, clock_hz: float) -> None:
        self._fabric, self._chips, self._clock_hz = fabric, chips, clock_hz
        self._free_at: dict[tuple[int, int], float] = defaultdict(float)
        self._sent, self._way = Counter[tuple[int, int]](), cache(self._find_way)

    @property
    def sent_bytes(self) -> int:
        return self._sent.total()

    @property
    def carried_bytes(self) -> np.ndarray:
        zeros = np.zeros(len(self._fabric.bytes_per_second))
        return sum((self._way(*pair)[0] * size for pair, size in self._sent.items()), zeros)

    def arrival(self, source: int, target: int, size_bytes: int, ready: float) -> float:
        pair, (_, cycles_per_byte, latency) = (source, target), self._way(source, target)
        self._sent[pair] += size_bytes
        self._free_at[pair] = max(self._free_at[pair], ready) + size_bytes * cycles_per_byte
        return self._free_at[pair] + latency

    def _find_way(self, source: int, target: int) -> tuple[np.ndarray, float, float]:
        fabric, chips = self._fabric, self._chips
        ranks = range(source * chips, (source + 1) * chips)
        pairs = [(r, r + (target - source) * chips, r % fabric.machine.chips) for r in ranks]
        wiring = Wiring(fabric, pairs)
        loads = np.bincount(wiring.links, minlength=len(fabric.bytes_per_second))
        seconds = float((loads / fabric.bytes_per_second).max())
        return loads, seconds * self._clock_hz, float(wiring.latency_seconds.max()) * self._clock_hz


def end_cycle(table: Timetable, cycles: dict[int, int], sends: _Sends | None) -> float:
    stage_of, free = table.pipeline.stage_of, [0.0] * table.pipeline.stages
    ends: dict[Turn, float] = {}
    arrivals: dict[tuple[Turn, int], float] = {}
    wanted: dict[int, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for task, needs in table.needs.items():
        for source, names in needs.items():
            wanted[source][stage_of(task)].update(names)
    for (source, stage), names in table.returned().items():
        wanted[source][stage].update(names)
    sizes = {n: {s: table.size_bytes([*x]) for s, x in own.items()} for n, own in wanted.items()}
    for turn, _ in table.turns():
        stage = stage_of(turn.task)
        ready = (arrivals[table.source(task, turn), stage] for task in table.needs[turn.task])
        free[stage] = ends[turn] = max([free[stage], *ready]) + cycles[turn.task]
        for target, size_bytes in sizes.get(turn.task, {}).items():
            arrivals[turn, target] = ends[turn]
            if sends and target != stage:
                arrivals[turn, target] = sends.arrival(stage, target, size_bytes, ends[turn])
    return max([*free, *arrivals.values()])
