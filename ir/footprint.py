"""What fills a chip's DRAM when it is fullest, by kind."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from npucc.ir.manifest import Allocation, Manifest, Pipeline
from npucc.ir.pipelines import Timetable, Turn
from npucc.ir.space import Space

KINDS = ("weights", "gradients", "optimizer", "cache", "activations", "buffers")
_BY_PREFIX = {"optimizer.": "optimizer", "cache.": "cache", Pipeline.SUMS: "gradients"}


def bytes_by_stage(manifest: Manifest) -> list[dict[str, int]]:
    """Give each stage's bytes at its peak. Without a pipeline there is one stage."""
    return _Counter(manifest).by_stage()


class _Counter:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._places = {x.name: x for x in manifest.allocations if x.space is Space.DRAM}
        self._inputs = {tensor.address for tensor in manifest.inputs}

    def by_stage(self) -> list[dict[str, int]]:
        if self._manifest.tasks:
            table = Timetable(self._manifest)
            peaks = [self._of_stage(table, order) for order in table.orders]
        else:
            peaks = [self._peak(self._places.values())]
        return [{kind: peak[kind] for kind in KINDS} for peak in peaks]

    def _kind(self, place: Allocation) -> str:
        layers = self._manifest.layers
        if place.first_layer < 0:
            named = (kind for start, kind in _BY_PREFIX.items() if place.name.startswith(start))
            return "buffers" if place.address in self._inputs else next(named, "weights")
        first, last = (
            layers[min(n, len(layers) - 1)] for n in (place.first_layer, place.last_layer)
        )
        pipeline = self._manifest.mesh.pipeline
        if pipeline and first.task < pipeline.chunks:
            return "weights"
        phases = {("forward", "backward"): "activations", ("backward", "update"): "gradients"}
        return phases.get((first.phase, last.phase), "buffers")

    def _sum(self, names: Iterable[str]) -> Counter[str]:
        total = Counter[str]()
        for place in map(self._places.__getitem__, names):
            total[self._kind(place)] += place.size_bytes
        return total

    def _peak(self, places: Iterable[Allocation]) -> Counter[str]:
        changes: dict[int, Counter[str]] = defaultdict(Counter)
        for place in places:
            kind = self._kind(place)
            changes[place.first_layer][kind] += place.size_bytes
            changes[place.last_layer + 1][kind] -= place.size_bytes
        live, peak = Counter[str](), Counter[str]()
        for _, change in sorted(changes.items()):
            live.update(change)
            peak = live.copy() if live.total() > peak.total() else peak
        return peak

    def _of_stage(self, table: Timetable, order: list[Turn]) -> Counter[str]:
        """Follow a stage. What it has made or received stays until its last turn that needs it."""
        tasks = [table.tasks[number] for number in {turn.task for turn in order}]
        used = {name for task in tasks for name in (*task.reads, *task.writes)}
        live = self._sum(filter(table.is_lasting, used))
        own = {
            task.number: self._peak(
                x
                for x in self._places.values()
                if task.first_layer <= x.first_layer <= task.last_layer
            )
            for task in tasks
        }
        takers: dict[tuple[int, str], list[int]] = defaultdict(list)
        for task in tasks:
            for source, names in table.needs[task.number].items():
                for name in (name for name in names if not table.is_lasting(name)):
                    takers[source, name].append(task.number)
        bundles: dict[tuple[int, tuple[int, ...]], list[str]] = defaultdict(list)
        for (source, name), numbers in takers.items():
            bundles[source, tuple(numbers)].append(name)
        positions = {turn: position for position, turn in enumerate(order)}
        changes: dict[int, Counter[str]] = defaultdict(Counter)
        for (source, readers), names in bundles.items():
            size, spans = self._sum(names), defaultdict(list)
            for turn in (turn for turn in order if turn.task in readers):
                spans[table.source(source, turn)].append(positions[turn])
            for made, uses in spans.items():
                changes[positions.get(made, uses[0] - 1) + 1].update(size)
                changes[uses[-1] + 1].subtract(size)
        peak = live.copy()
        for position, turn in enumerate(order):
            live.update(changes[position])
            if live.total() + own[turn.task].total() > peak.total():
                peak = live + own[turn.task]
        return peak
