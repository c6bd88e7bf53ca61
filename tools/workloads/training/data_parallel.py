"""Turning one chip's training step into that of several, each with its own batch and state."""

from dataclasses import replace

from npucc.compiler.frontend.buckets import with_averaging
from npucc.ir.graph import Graph
from npucc.ir.manifest import Mesh, MeshAxis, Shard
from npucc.tools.run.system import chip_count
from npucc.tools.run.workload import Workload

RANDOM_SEED = "random.seed"  # rank r holds the seed plus r, so that its dropout is its own
_AXIS = "dp"


def data_parallel(step: Workload) -> Workload:
    """Average the step's gradients over the chips that its options name."""
    assert isinstance(step.graph, Graph)
    graph = with_averaging(step.graph, step.gradients, step.options.bucket_size)
    chips = chip_count(step.options)
    shardings = {
        port.name: (Shard(mesh_axis=_AXIS, adds_position=port.name == RANDOM_SEED),)
        for port in ((*graph.inputs, *graph.outputs) if chips > 1 else ())
    }
    mesh = Mesh(axes=(MeshAxis(name=_AXIS, size=chips),))
    return replace(
        step, graph=graph, metadata=replace(step.metadata, mesh=mesh, shardings=shardings)
    )
