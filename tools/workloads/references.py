"""PyTorch as the reference for a workload's values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch.export import ExportedProgram

from npucc import progress
from npucc.compiler.context import Pass
from npucc.compiler.frontend.importer import Imported
from npucc.ir.graph import Graph
from npucc.ir.view import View
from npucc.tools.checking.compare import Check, Fault
from npucc.tools.checking.faults.search import Search
from npucc.tools.checking.outputs import check_outputs
from npucc.tools.run.program import Program
from npucc.tools.run.workload import Workload
from npucc.tools.workloads.precision import int8_activations
from npucc.tools.workloads.request import Model
from npucc.tools.workloads.training.reference import check_step
from npucc.tools.workloads.training.step import TrainingStep

Watched = Mapping[str, np.ndarray] | None


@dataclass(frozen=True, repr=False)
class ModuleReference:
    """A module's forward pass in eager PyTorch."""

    model: Model  # as it was exported, so in the dtype asked for
    exported: ExportedProgram
    imported: Imported

    @property
    def watched(self) -> Sequence[View]:
        return int8_activations(self.imported.graph)

    def check(self, outputs: Sequence[np.ndarray], watched: Watched = None) -> Check:
        model, graph = self.model, self.imported.graph
        places = {p.name: p.name if p.is_state else n for n, p in enumerate(graph.inputs)}
        updated = {port.name: places[port.updates] for port in graph.outputs if port.updates}
        return check_outputs(model.module, model.inputs, outputs, model.kwargs, watched, updated)

    def locate_fault(self, workload: Workload, program: Program, failed: Check) -> Fault | None:
        inputs, imported = workload.example_inputs, self.imported
        if inputs is None or workload.rank_graphs:
            return None
        graphs: list[tuple[str, Graph]] = []

        def keep(each: Pass, result: object) -> None:
            if isinstance(result, Graph):
                graphs.append((each.name, result))

        with progress.task("Locating the fault"):
            workload.compile(program.binary.config, keep)
            search = Search(self.exported, imported.views, imported.graph, inputs, failed)
            return search.run(graphs, program.binary, self.check)


@dataclass(frozen=True, repr=False)
class StepReference:
    """A first training step in eager PyTorch, in which each chip has its batch."""

    step: TrainingStep
    graph: Graph
    batches: Callable[[], Sequence[Model]]
    watched: Sequence[View] = ()

    def check(self, outputs: Sequence[np.ndarray], watched: Watched = None) -> Check:
        return check_step(self.step, self.graph, outputs, self.batches())

    def locate_fault(self, workload: Workload, program: Program, failed: Check) -> None:
        """Do nothing: a fault is located by the nodes of an exported module, and there is none."""
