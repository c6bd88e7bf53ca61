from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.ir.graph import Graph


@dataclass(frozen=True)
class ChooseSchedules:
    """Give tile sizes, a loop order and a split across cores to each kernel that has none."""

    name: ClassVar[str] = "schedule"

    def run(self, graph: Graph, context: Context) -> Graph:
        kernels = tuple(
            kernel
            if kernel.schedule
            else replace(kernel, schedule=context.scheduler.schedule(kernel))
            for kernel in graph.kernels
        )
        return replace(graph, kernels=kernels)
