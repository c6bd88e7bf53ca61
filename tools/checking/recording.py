"""Copying the tensors that a program stores out of simulated memory, while it runs."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from npucc.backend_sim.execution.memory import Memories
from npucc.backend_sim.execution.pipeline import after_task
from npucc.ir.graph import Graph
from npucc.ir.manifest import Allocation, Manifest
from npucc.ir.view import Value


@dataclass
class Recording:
    """A recording holds what one chip stored of a graph's values, on chip or in DRAM."""

    stored: dict[Value, np.ndarray] = field(default_factory=dict)
    sent: dict[Value, np.ndarray] = field(default_factory=dict)  # as they were before an exchange
    # In a graph with while loops, what it stored each time, for `unrolling`.
    visits: dict[Value, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))


class Recorder:
    """An observer for the executor, which fills a recording for each chip and micro-batch.

    It finds a value by the allocation of the same name. A value that never leaves its kernel has
    none; nor has one that a later op updates in place, since the buffer has the last one's name.
    """

    def __init__(self, graph: Graph, manifest: Manifest) -> None:
        self._mesh = manifest.mesh
        self._recordings: dict[tuple[int, int], Recording] = defaultdict(Recording)
        self._reads: dict[int, list[tuple[Value, Allocation, bool]]] = defaultdict(list)
        places = {each.name: each for each in manifest.allocations}
        exchanged, outputs = graph.exchanged_values(), {port.view.value for port in graph.outputs}
        needed = {value for op in graph.ops() for value in op.reads()}
        carries = [carry for loop in graph.while_loops for carry in loop.carries]
        self._has_loops, self._last_layer = bool(carries), -1
        rewritten = {carry.after for carry in carries}
        for op in graph.ops():
            value, place = op.result, places.get(op.result.name)
            if place is None or place.size_bytes != value.size_bytes:
                continue
            if carries:
                if not op.init and value.name not in rewritten:
                    self._reads[place.first_layer].append((value, place, False))
                continue
            if value in exchanged and not op.init:
                self._reads[place.first_layer].append((value, place, True))
            if value in needed and value not in outputs:
                self._reads[place.last_layer].append((value, place, False))

        self._follow_tasks(graph, manifest)

    def _follow_tasks(self, graph: Graph, manifest: Manifest) -> None:
        """Read the outputs that each micro-batch makes anew, as their task ends."""
        pipeline, places = manifest.mesh.pipeline, {x.name: x for x in manifest.allocations}
        for task in (each for each in manifest.tasks if pipeline and pipeline.repeats(each.number)):
            written = {places[name].address: places[name] for name in task.writes}
            for port, tensor in zip(graph.outputs, manifest.outputs, strict=False):
                if (place := written.get(tensor.address)) and place.last_layer > manifest.tasks[
                    -1
                ].last_layer:
                    self._reads[after_task(manifest, task)].append((port.view.value, place, False))

    def __call__(self, layer: int, memories: Memories) -> None:
        recording = self._recordings[memories.micro_batch, memories.rank]
        is_new, self._last_layer = layer != self._last_layer, layer
        for value, place, is_sent in self._reads.get(layer, ()):
            arrays = recording.sent if is_sent else recording.stored
            # A layer's later barriers are those of collectives, and of a loop's tests.
            if is_new if self._has_loops else value not in arrays:
                memory = memories.holding(place.space, place.address)
                flat = memory.array(place.address, value.dtype.numpy, [value.size], [1])
                arrays[value] = flat.reshape(value.shape).copy()
                recording.visits[value] += [arrays[value]] * self._has_loops

    def take_recordings(self, micro_batch: int = 0) -> list[Recording]:
        ranks = range(self._mesh.chips)
        return [self._recordings.pop((micro_batch, rank), Recording()) for rank in ranks]
