"""What each kernel of a binary leaves in memory, on chip or off."""

from collections.abc import Sequence

import numpy as np

from npucc.backend_sim.execution.executor import execute
from npucc.backend_sim.execution.memory import Memories
from npucc.backend_sim.launch import Launch
from npucc.ir.binary import Binary
from npucc.ir.evaluate import Arrays
from npucc.ir.graph import Graph
from npucc.ir.manifest import Allocation
from npucc.ir.view import Value, row_major_strides


def stored_values(
    binary: Binary, graph: Graph, inputs: Sequence[np.ndarray], wanted: Arrays
) -> dict[Value, np.ndarray]:
    """`graph` was lowered to `binary`, a kernel to a layer; `wanted`, its values."""
    places = {each.name: each for each in binary.manifest.allocations}
    updates = {op.init: op.result for op in graph.ops() if op.init}
    renewed = graph.updates
    pending = list(enumerate(graph.kernels))[::-1]
    arrays = {}

    def place_of(value: Value) -> Allocation | None:
        """A chain of updates in place lies under its last name, or that of the input it renews."""
        while value.name not in places and value in updates:
            value = updates[value]
        return places.get(value.name) or places.get(renewed.get(value, value).name)

    def copy_results(layer: int, memories: Memories) -> None:
        while pending and pending[-1][0] <= layer:
            for value in pending.pop()[1].results:
                place = place_of(value)
                if place is None or place.last_layer < layer:
                    continue
                memory = memories.holding(place.space, place.address)
                strides = row_major_strides(value.shape)
                array = memory.array(place.address, value.dtype.numpy, value.shape, strides).copy()
                if value in updates:  # the parts that later kernels fill in are undefined so far
                    array[wanted[value] == 0] = 0
                arrays[value] = array

    execute(Launch(binary), inputs, copy_results)
    return arrays
