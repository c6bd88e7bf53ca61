from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.frontend.builder import Builder
from npucc.compiler.gather_scatter import AUTO, DMA, ONE_HOT
from npucc.compiler.graph_passes.fusion_groups import fusion_groups, readers_of
from npucc.compiler.graph_passes.inline import inline_stages
from npucc.compiler.graph_passes.one_hot import Indexed, Selection
from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling import bounds, estimates
from npucc.compiler.scheduling.scheduler import Scheduler
from npucc.compiler.scheduling.stage import Stage
from npucc.errors import Error, suggestion
from npucc.ir import cycles
from npucc.ir.graph import Generic, Graph, Kernel
from npucc.ir.view import Value, View


@dataclass(frozen=True)
class ChooseIndexing:
    """Turn gathers and scatters into one-hot products, where that is quicker or asked for."""

    name: ClassVar[str] = "choose-indexing"

    def run(self, graph: Graph, context: Context) -> Graph:
        lone = (k.stages[0] for k in graph.kernels if len(k.stages) == 1 and not k.schedule)
        candidates = [indexed for op in lone if not op.bounds and (indexed := Indexed.of(op))]
        _refuse_idle_rules(graph, candidates, context)
        chosen = _Chooser(graph, context).choose(candidates) if candidates else {}
        if not chosen:
            return graph
        builder, kernels = Builder.after(graph), []
        matrices: dict[Selection, View] = {}
        for kernel in graph.kernels:
            if not (indexed := chosen.get(kernel.stages[0].result)):
                kernels.append(kernel)
                continue
            location = indexed.op.location
            builder.location = replace(location, operator=f"{location.operator}+one_hot".strip("+"))
            builder.name_stem = f"{indexed.op.result.name}.one_hot"
            if indexed.selection not in matrices:
                matrices[indexed.selection] = indexed.selection.matrix(builder)
            indexed.multiply(builder, matrices[indexed.selection])
            kernels += map(Kernel.of, builder.ops)
            builder.ops.clear()
        constants = {**graph.constants, **builder.constants}
        return replace(graph, constants=constants, kernels=tuple(kernels))


def _refuse_idle_rules(graph: Graph, candidates: Sequence[Indexed], context: Context) -> None:
    for rule in context.gather_scatter:
        if rule.way == ONE_HOT:
            ops = [each.op for each in candidates]
            wanted = "gather of floats, nor a scatter that adds them, to make one-hot"
        else:
            ops = [op for op in graph.ops() if any(a.lookup for a in (*op.inputs, op.output))]
            wanted = "gather or scatter"
        modules = {op.location.module for op in ops}
        if (rule.way == ONE_HOT or rule.modules is not None) and not any(map(rule.covers, modules)):
            where = "The model" if rule.modules is None else f"The module '{rule.modules}'"
            raise Error(
                f"{where} has no {wanted}.{suggestion(rule.modules or '', modules - {''})} "
                "Change --gather-scatter, or leave it out."
            )


class _Chooser:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        self._scheduler, self._readers = Scheduler(graph, context), readers_of(graph)
        self._writers = {op.result: op for op in graph.ops()}
        self._builder = Builder.after(graph)  # for trials

    def choose(self, candidates: Sequence[Indexed]) -> dict[Value, Indexed]:
        """Choose the ops to multiply, by their results.

        Ops that share a matrix share its cost too.
        """
        sharing: dict[Selection, list[Indexed]] = defaultdict(list)
        for each in candidates:
            sharing[each.selection].append(each)
        chosen = []
        for selection, group in sharing.items():
            asked = [each for each in group if self._way(each) == ONE_HOT]
            gains = {each: self._gain_cycles(each) for each in group if self._way(each) == AUTO}
            quicker = [each for each, gain in gains.items() if gain > 0]
            chosen += asked
            if quicker and (
                asked or sum(gains[e] for e in quicker) > self._trial(selection.matrix)
            ):
                chosen += quicker
        return {each.op.result: each for each in chosen}

    def _way(self, indexed: Indexed) -> str:
        """Return the way of the last rule that covers the op."""
        context, module = self._context, indexed.op.location.module
        ways = [AUTO, *(rule.way for rule in context.gather_scatter if rule.covers(module))]
        can_multiply = indexed.selection.dtype.label in map(str, context.config.array.rates)
        may_pick = can_multiply and Optimization.ONE_HOT in context.enabled
        return DMA if ways[-1] == AUTO and not may_pick else ways[-1]

    def _gain_cycles(self, indexed: Indexed) -> float:
        """Return how much sooner it is done as a product, once the matrix is there."""
        op, config, selection = indexed.op, self._context.config, indexed.selection
        by_dma = self._scheduler.cycles(Kernel.of(op))
        least_steps = bounds.unpadded_steps(Stage.of(op, True), config) * selection.rows
        arrays = config.cores * config.array.count
        if least_steps / arrays / cycles.array_rate(config, selection.dtype) > by_dma:
            return 0.0
        if op.init and (start := self._writers.get(op.init)) and not any(start.reads()):
            by_dma += self._scheduler.cycles(Kernel.of(start))  # the zeros that it adds to
            op = replace(op, init=None)
        matrix = self._builder.new((*selection.indices.shape, selection.rows), selection.dtype)
        by_product = self._trial(lambda builder: Indexed(op).multiply(builder, matrix))
        return by_dma - by_product - self._lost_fusion_cycles(indexed)

    def _lost_fusion_cycles(self, indexed: Indexed) -> float:
        """Estimate what a product loses in fusion.

        A kernel holds one product, so rows that a DMA hands on now go through memory.
        """
        op = indexed.op
        rows = op.inputs[0].value if indexed.is_scatter else op.result
        neighbours = {rows} if indexed.is_scatter else self._readers[rows]
        if len(self._readers[rows]) > 1 or not neighbours & self._writers.keys():
            return 0.0
        if not any(self._ends_at_product(self._writers[each], indexed) for each in neighbours):
            return 0.0
        return 2 * rows.size_bytes / estimates.dram_bytes_per_cycle(self._context.config)

    def _ends_at_product(self, neighbour: Generic, indexed: Indexed) -> bool:
        """Return whether `neighbour` is a product, or joins the rows to those of another gather."""
        others = (self._writers.get(value) for value in neighbour.reads())
        return neighbour.is_contraction or any(
            other
            and other.result != indexed.op.result
            and (other.is_contraction or Indexed.of(other))
            for other in others
        )

    def _trial(self, build: Callable[[Builder], object]) -> float:
        """Return the cycles of the ops that `build` makes, joined as far as they can be."""
        self._builder.ops.clear()
        build(self._builder)
        graph = Graph((), (), {}, tuple(map(Kernel.of, self._builder.ops)))
        return sum(
            self._scheduler.cycles(inline_stages(Kernel(each.stages, (each.stages[-1].result,))))
            for each in fusion_groups(graph)
        )
