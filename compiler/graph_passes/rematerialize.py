from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.align import align
from npucc.compiler.graph_passes.inline import inline
from npucc.compiler.optimizations import Optimization
from npucc.ir.dtypes import DType
from npucc.ir.graph import Generic, Graph, Kernel
from npucc.ir.view import Value


@dataclass(frozen=True)
class Rematerialize:
    """Compute ranges, fills and masks where they are used, instead of storing them."""

    name: ClassVar[str] = "rematerialize"
    switches: ClassVar = {Optimization.FUSE}
    max_steps: int = 12  # a longer body is not worth repeating
    max_mask_steps: int = 32  # a mask's is, since attention skips the tiles that it hides

    def run(self, graph: Graph, context: Context) -> Graph:
        recipes: dict[Value, Generic] = {}
        kernels, volatile = [], graph.volatile_values()
        for kernel in graph.kernels:
            if len(kernel.stages) == 1 and not kernel.schedule:
                op = with_recipes(kernel.stages[0], recipes)
                if self._is_recipe(op) and op.result not in volatile:
                    recipes[op.result] = op
                kernel = Kernel.of(op)
            kernels.append(kernel)
        return replace(graph, kernels=tuple(kernels))

    def _is_recipe(self, op: Generic) -> bool:
        if op.combiner or op.init or any(each.lookup for each in (*op.inputs, op.output)):
            return False
        if op.result.dtype is not DType.BOOL:
            return not op.inputs and len(op.body.steps) <= self.max_steps
        # A mask may read what has fewer axes than itself, such as which keys are padding.
        is_outer = all(2 * each.value.size <= op.result.size for each in op.inputs)
        return is_outer and len(op.body.steps) <= self.max_mask_steps


def with_recipes(op: Generic, recipes: dict[Value, Generic]) -> Generic:
    """Let `op` compute what it reads from `recipes`, anew for each place where it reads that."""
    wanted = [each.value for each in op.inputs if each.value in recipes and not op.is_contraction]
    for value in wanted:
        if access := next((each for each in op.inputs if each.value == value), None):
            own = {value: replace(value, name=f"{value.name}.again")}
            inputs = tuple(each.rewrite({}, own) if each == access else each for each in op.inputs)
            recipe = replace(recipes[value].rewrite({}, own), bounds=())  # the reader's hold
            pair = align([recipe], [replace(op, inputs=inputs)])
            if pair and (merged := inline(*pair)):
                op = replace(merged, location=op.location)
    return op
