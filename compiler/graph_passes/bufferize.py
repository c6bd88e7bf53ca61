from collections import Counter
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.ir.affine import Affine
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.scalar import Body, Step
from npucc.ir.view import Value, View


@dataclass(frozen=True)
class Bufferize:
    """Make every update safe to do in place, by copying the `init` values that are still needed."""

    name: ClassVar[str] = "bufferize"

    def run(self, graph: Graph, context: Context) -> Graph:
        uses_left = Counter(value for op in graph.ops() for value in op.reads())
        # These outlive the program.
        uses_left.update(port.view.value for port in (*graph.inputs, *graph.outputs))
        uses_left.update(graph.constants.keys())
        kernels = []
        for kernel in graph.kernels:
            uses = Counter(value for op in kernel.stages for value in op.reads())
            uses_left.subtract(uses)
            stages = []
            for op in kernel.stages:
                if op.init and (uses_left[op.init] or uses[op.init] > 1):
                    copy = _copy_of_init(op, op.init)
                    kernels.append(Kernel.of(copy))
                    op = replace(op, init=copy.result)
                stages.append(op)
            kernels.append(replace(kernel, stages=tuple(stages)))
        return replace(graph, kernels=tuple(kernels))


def _copy_of_init(op: Generic, init: Value) -> Generic:
    loops = tuple((f"i{axis}", size) for axis, size in enumerate(init.shape))
    coords = tuple(Affine.of(loop) for loop, _ in loops)
    copy = replace(init, name=f"{op.result.name}.init")
    body = Body((Step("input", init.dtype),), (0,))
    source, target = Access(View.of(init), coords), Access(View.of(copy), coords)
    return Generic(loops, (source,), target, body, location=op.location)
