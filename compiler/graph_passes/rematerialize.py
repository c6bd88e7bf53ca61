from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.align import join
from npucc.compiler.graph_passes.inline import inline
from npucc.compiler.optimizations import Optimization
from npucc.ir.graph import Generic, Graph, Kernel
from npucc.ir.view import Value


@dataclass(frozen=True)
class Rematerialize:
    """Compute ranges, fills and masks where they are used, instead of storing them."""

    name: ClassVar[str] = "rematerialize"
    switches: ClassVar = {Optimization.FUSE}
    max_steps: int = 12  # a longer body is not worth repeating

    def run(self, graph: Graph, context: Context) -> Graph:
        recipes: dict[Value, Generic] = {}
        kernels, exchanged = [], graph.exchanged_values()
        for kernel in graph.kernels:
            if len(kernel.stages) == 1 and not kernel.schedule:
                op = _with_recipes(kernel.stages[0], recipes)
                is_stored = any(op.reads()) or op.combiner or op.result in exchanged
                if not is_stored and len(op.body.steps) <= self.max_steps:
                    recipes[op.result] = op
                kernel = Kernel.of(op)
            kernels.append(kernel)
        return replace(graph, kernels=tuple(kernels))


def _with_recipes(op: Generic, recipes: dict[Value, Generic]) -> Generic:
    for value in dict.fromkeys(access.value for access in op.inputs):
        if value in recipes and not op.is_contraction:
            pair = join([recipes[value]], [op])
            if pair and (merged := inline(*pair)):
                op = replace(merged, location=op.location)
    return op
