from dataclasses import dataclass, replace
from typing import ClassVar

from npucc import progress
from npucc.compiler.context import Context
from npucc.compiler.graph_passes.keep_on_chip import tile_capacities
from npucc.compiler.scheduling.problem import Problem
from npucc.compiler.scheduling.scheduler import Scheduler
from npucc.compiler.scheduling.search import ranked
from npucc.ir.graph import Graph, Kernel, Port
from npucc.ir.schedule import Schedule
from npucc.ir.space import Space
from npucc.ir.view import View


@dataclass(frozen=True)
class ChooseSchedules:
    """Give tile sizes, a loop order and a split across cores to each kernel that has none."""

    name: ClassVar[str] = "schedule"
    candidates: int = 24  # that autotuning times for each distinct kernel

    def run(self, graph: Graph, context: Context) -> Graph:
        scheduler, kernels = Scheduler(graph, context), []
        tuned: dict[Problem, Schedule] = {}
        with progress.task("Scheduling", total=len(graph.kernels)) as advance:
            for kernel, room in zip(
                graph.kernels, tile_capacities(graph, context.config), strict=True
            ):
                schedule = kernel.schedule or scheduler.require(kernel, room).schedule
                if context.measure and not (kernel.schedule or kernel.bounds):
                    problem, measure = scheduler.problem(kernel, room), context.measure
                    if problem not in tuned:
                        trials = [choice.schedule for choice in ranked(problem, self.candidates)]
                        tuned[problem] = min(
                            trials, key=lambda s: measure(_alone(graph, kernel, s))
                        )
                    schedule = tuned[problem]
                kernels.append(replace(kernel, schedule=schedule))
                advance()
        return replace(graph, kernels=tuple(kernels))


def _alone(graph: Graph, kernel: Kernel, schedule: Schedule) -> Graph:
    """Return a graph of just this kernel, with its tensors in the memories where they are."""
    given = [value for value in kernel.parameters if value not in kernel.results]
    inputs = [v for v in given if v.space is Space.DRAM and v not in graph.constants]
    return Graph(
        inputs=tuple(Port(value.name, View.of(value)) for value in inputs),
        outputs=(),
        constants={value: None for value in given if value in graph.constants},
        kernels=(replace(kernel, schedule=schedule),),
        addresses={v: graph.addresses[v] for v in kernel.parameters if v in graph.addresses},
    )
