"""A workload without weights as plain data, for the cache and for a sweep's workers."""

from dataclasses import replace

from npucc.ir.dtypes import DType
from npucc.ir.graph import LazyArray
from npucc.tools.run.cache import codec
from npucc.tools.run.workload import Workload


def storable(workload: Workload) -> Workload:
    """Keep what compiling needs. Constants that a model's code computes keep their elements."""
    assert not workload.metadata.has_weights
    graph = workload.graph
    graph = replace(
        graph,
        inputs=tuple(replace(port, initial=None) for port in graph.inputs),
        constants={value: _known(load, value.dtype) for value, load in graph.constants.items()},
    )
    name, options, gradients = workload.name, workload.options, dict(workload.gradients)
    kept = Workload(name, options, graph, workload.metadata, gradients=gradients)
    return replace(kept, digest=workload.digest, own_formats=tuple(workload.own_formats))


def _known(load: LazyArray, dtype: DType) -> LazyArray:
    return load and codec.KnownArray.of(load(), dtype)
