"""The values that a chip starts from."""

from collections.abc import Mapping, Sequence

import numpy as np

from npucc.ir.evaluate import ARGUMENT_VALUE, arguments_of, stored_array
from npucc.ir.graph import Graph
from npucc.ir.view import Value
from npucc.tools.checking.walk import Leaves


def leaves_of(
    graph: Graph,
    inputs: Sequence[np.ndarray],
    offsets: Mapping[str, int] = {},
    state: Mapping[str, np.ndarray] = {},
) -> Leaves:
    """Give a chip's inputs, state and constants. `offsets` add to state; `state` replaces it."""
    given = iter(inputs)
    arrays = {ARGUMENT_VALUE: arguments_of(graph, inputs)}
    loaders = dict(graph.constants)
    for port in graph.inputs:
        array = port.initial() if port.initial else next(given)
        array = np.asarray(array + offsets[port.name]) if offsets.get(port.name) else array
        arrays[port.view.value] = stored_array(port.view, state.get(port.name, array))
    for kernel in graph.kernels:
        loaders.update({copy: loaders[constant] for constant, copy in kernel.prefetches})

    def leaf(value: Value) -> np.ndarray:
        if value not in arrays:
            load = loaders[value]
            assert load is not None
            return np.asarray(load(), order="C")
        return arrays[value]

    return leaf
