from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.ir.graph import Graph


@dataclass(frozen=True)
class RemoveDeadCode:
    """Drop the kernels and constants that no output depends on."""

    name: ClassVar[str] = "remove-dead-code"

    def run(self, graph: Graph, context: Context) -> Graph:
        return without_dead_code(graph)


def without_dead_code(graph: Graph) -> Graph:
    live = graph.lasting_values()
    kept = []
    for kernel in reversed(graph.kernels):
        if not live.isdisjoint(kernel.results):
            kept.append(kernel)
            live.update(kernel.operands)
    constants = {value: data for value, data in graph.constants.items() if value in live}
    return replace(graph, constants=constants, kernels=tuple(reversed(kept)))
