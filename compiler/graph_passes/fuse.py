from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import ClassVar, NamedTuple

from npucc import progress
from npucc.compiler.context import Context
from npucc.compiler.graph_passes.fusion_groups import (
    FusionGroup,
    fusion_groups,
    large_bytes,
    readers_of,
)
from npucc.compiler.graph_passes.inline import inline_stages
from npucc.compiler.graph_passes.layout import with_quickest_layouts
from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling import bounds, estimates
from npucc.compiler.scheduling.scheduler import Scheduler
from npucc.compiler.scheduling.stage import Stage
from npucc.ir import isa
from npucc.ir.graph import Generic, Graph, Kernel
from npucc.ir.signature import RewriteCache
from npucc.ir.view import Value

# These bound a kernel's registers and counters.
_MAX_STAGES = 16
_MAX_READS = 32

Ops = Sequence[Generic]


class _Part(NamedTuple):
    ops: Ops
    kernel: Kernel
    cycles: float


@dataclass(frozen=True)
class Fuse:
    """Join all the ops that can run tile by tile, then cut where the cost model finds it quicker.

    Epilogues, prologues, single-pass softmax and norms, and attention all come from this one rule.
    """

    name: ClassVar[str] = "fuse"
    switches: ClassVar = {Optimization.FUSE}

    def run(self, graph: Graph, context: Context) -> Graph:
        graph, found = self.groups(graph, context)
        cutter = _Cutter(graph, context)
        kernels: list[Kernel] = []
        with progress.task("Fusing", total=len(found)) as advance:
            for group in found:
                kernels += [group.decided] if group.decided else cutter.kernels(group.stages)
                advance()
        return replace(graph, kernels=tuple(kernels))

    def groups(self, graph: Graph, context: Context) -> tuple[Graph, list[FusionGroup]]:
        """Return the largest groups that may become kernels, and the graph of their ops."""
        chains = Optimization.CHAIN in context.enabled
        return graph, fusion_groups(graph, large_bytes(context.config) if chains else inf)


class _Cutter:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._config, self._scheduler = context.config, Scheduler(graph, context)
        self._enabled = context.enabled
        self._readers, self._outputs = readers_of(graph), graph.lasting_values()
        self._cuts = RewriteCache()

    def kernels(self, ops: Ops) -> Sequence[Kernel]:
        """Return the kernels that `_best` makes of the ops. Equal layers are cut only once."""

        def facts(values: Sequence[Value]) -> Hashable:
            # This must hold all that `_best` learns from the rest of the graph.
            results = tuple(map(values.index, self._results(ops)))
            return results, self._scheduler.which_are_own_weights(values)

        return self._cuts.rewritten(ops, lambda: self._rejoined(self._best(ops)), facts)

    def _rejoined(self, parts: list[_Part]) -> list[Kernel]:
        """Join neighbours again where that is quicker. The first cuts may have been ill placed."""
        kept = parts[:1]
        for part in parts[1:]:
            both = self._whole((*kept[-1].ops, *part.ops)) if len(parts) > 2 else None
            if both and both.cycles < kept[-1].cycles + part.cycles:
                kept[-1] = both
            else:
                kept.append(part)
        return [part.kernel for part in kept]

    def _whole(self, ops: Ops) -> _Part:
        kernel = inline_stages(Kernel(tuple(ops), self._results(ops)))
        if Optimization.LAYOUT in self._enabled:
            kernel = with_quickest_layouts(kernel, self._config)
        return _Part(ops, kernel, self._scheduler.cycles(kernel) if _is_encodable(kernel) else inf)

    def _best(self, ops: Ops) -> list[_Part]:
        """Return the ops as one kernel or several."""
        whole = self._whole(ops)
        if len(ops) == 1:
            return [whole]
        parts_epilogue, _, cut = min(self._cut_cost(ops, at) for at in range(1, len(ops)))
        halves = ops[:-cut], ops[-cut:]
        is_enough = parts_epilogue or whole.cycles <= sum(map(self._least_cycles, halves))
        if is_enough and whole.cycles < inf:
            return [whole]
        parts = [part for half in halves for part in self._best(half)]
        is_best = whole.cycles < inf and whole.cycles <= sum(part.cycles for part in parts)
        return [whole] if is_best else parts

    def _results(self, ops: Ops) -> tuple[Value, ...]:
        made = [op.result for op in ops]
        inside = set(made)
        return tuple(v for v in made if v in self._outputs or not self._readers[v] <= inside)

    def _cut_cost(self, ops: Ops, at: int) -> tuple[bool, int, int]:
        """Return whether a cut here parts an op from its epilogue, the bytes it adds, the ops
        after.
        """
        after, op = {op.result for op in ops[at:]}, ops[at]
        crossing = [each.result for each in ops[:at] if self._readers[each.result] & after]
        parts_epilogue = not op.combiner and any(
            self._readers[value] == {op.result} and value.size == op.result.size
            for value in crossing
        )
        return parts_epilogue, sum(value.size_bytes for value in crossing), len(ops) - at

    def _least_cycles(self, ops: Ops) -> float:
        config, results = self._config, self._results(ops)
        if any(op.bounds for op in ops):
            return config.barrier_cycles
        stages = [Stage.of(op, op.result in results) for op in ops]
        touched_bytes = sum(bounds.touched_by_value(stages).values())
        moving = touched_bytes / estimates.dram_bytes_per_cycle(config)
        multiplying = sum(
            bounds.unpadded_steps(stage, config) / estimates.peak_rate(stage.op, config)
            for stage in stages
            if stage.op.is_contraction
        )
        fixed = config.barrier_cycles + estimates.dram_latency_cycles(config)
        return max(moving, multiplying / (config.cores * config.array.count)) + fixed


def _is_encodable(kernel: Kernel) -> bool:
    return (
        len(kernel.stages) <= _MAX_STAGES
        and all(len(op.loops) <= isa.MAX_LOOPS for op in kernel.stages)
        and sum(len(op.inputs) for op in kernel.stages) <= _MAX_READS
    )
