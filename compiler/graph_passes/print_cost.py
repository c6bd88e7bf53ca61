import sys
from dataclasses import dataclass
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.keep_on_chip import tile_capacities
from npucc.compiler.scheduling.scheduler import Scheduler
from npucc.compiler.scheduling.search import ranked
from npucc.errors import Error, suggestion
from npucc.ir.graph import Graph


@dataclass(frozen=True)
class PrintCost:
    """Print the cost model's terms, in cycles, for the best schedules of a layer or of all."""

    name: ClassVar[str] = "print-cost"
    layer: str = ""
    schedules: int = 3

    def run(self, graph: Graph, context: Context) -> Graph:
        names, scheduler = graph.layer_names(), Scheduler(graph, context)
        if self.layer and self.layer not in names:
            hint = suggestion(self.layer, names)
            raise Error(f"There is no layer '{self.layer}'.{hint} Leave it out to see them all.")
        if self.schedules < 1:
            raise Error(f"print-cost needs at least 1 schedule, not {self.schedules}.")
        rooms = tile_capacities(graph, context.config)
        for name, kernel, room in zip(names, graph.kernels, rooms, strict=True):
            if self.layer not in ("", name):
                continue
            scheduler.require(kernel, room)
            for choice in ranked(scheduler.problem(kernel, room), self.schedules, with_terms=True):
                terms = ", ".join(f"{term} {cycles:,.0f}" for term, cycles in choice.terms)
                line = f"{name}: {choice.schedule}\n  {choice.cycles:,.0f} cycles: {terms}"
                print(line, file=sys.stderr)
        return graph
