from collections import defaultdict
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc import progress
from npucc.compiler.context import Context
from npucc.compiler.graph_passes.align import join
from npucc.compiler.graph_passes.inline import inline_stages
from npucc.ir import isa
from npucc.ir.graph import Graph, Kernel
from npucc.ir.view import Value

_MAX_STAGES = 12
_MAX_OPERANDS = 24  # with the stages, this bounds a kernel's registers and counters


@dataclass(frozen=True)
class Fuse:
    """Join each kernel to those that feed it, where the cost model finds the pair no slower.

    Epilogues, prologues, single-pass softmax and norms, and attention all come from this one rule.
    """

    name: ClassVar[str] = "fuse"

    def run(self, graph: Graph, context: Context) -> Graph:
        fuser = _Fuser(graph, context)
        with progress.task("Fusing", total=len(graph.kernels)) as advance:
            for position, kernel in enumerate(graph.kernels):
                fuser.add(kernel, position)
                advance()
        return replace(graph, kernels=fuser.kernels())


@dataclass(frozen=True, eq=False)
class _Cluster:
    kernel: Kernel
    members: frozenset[int]  # the positions of the original kernels in it
    position: int  # where it runs
    cycles: float


class _Fuser:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        self._outputs = {port.view.value for port in graph.outputs}
        self._readers: dict[Value, set[int]] = defaultdict(set)
        for position, kernel in enumerate(graph.kernels):
            for value in kernel.operands:
                self._readers[value].add(position)
        self._clusters: dict[int, _Cluster] = {}
        self._writers: dict[Value, _Cluster] = {}

    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(self._clusters[position].kernel for position in sorted(self._clusters))

    def add(self, kernel: Kernel, position: int) -> None:
        cycles = self._context.scheduler.choose(kernel).cycles
        cluster = _Cluster(kernel, frozenset({position}), position, cycles)
        for producer in self._producers(kernel):
            if merged := self._merge(producer, cluster, position):
                del self._clusters[producer.position]
                self._writers.update(dict.fromkeys(merged.kernel.results, merged))
                cluster = merged
        self._clusters[cluster.position] = cluster
        self._writers.update(dict.fromkeys(cluster.kernel.results, cluster))

    def _producers(self, kernel: Kernel) -> list[_Cluster]:
        """Those that feed `kernel`, the latest first."""
        found = {self._writers[value] for value in kernel.operands if value in self._writers}
        return sorted(found, key=lambda cluster: -cluster.position)

    def _merge(self, producer: _Cluster, consumer: _Cluster, newest: int) -> _Cluster | None:
        first, second = producer.kernel, consumer.kernel
        position = self._position(producer, consumer, newest)
        if position is None or first.schedule or second.schedule or self._are_layers(first, second):
            return None
        if (stages := join(first.stages, second.stages)) is None:
            return None
        members = producer.members | consumer.members
        results = tuple(
            value
            for value in first.results + second.results
            if value in self._outputs or not self._readers[value] <= members
        )
        kernel = inline_stages(Kernel(stages, results))
        if (
            len(kernel.stages) > _MAX_STAGES
            or len(kernel.extents) > isa.MAX_LOOPS
            or sum(len(op.inputs) for op in kernel.stages) > _MAX_OPERANDS
        ):
            return None
        cycles = self._context.scheduler.choose(kernel).cycles
        apart_cycles = producer.cycles + self._context.config.barrier_cycles + consumer.cycles
        fits = cycles < float("inf")
        return (
            _Cluster(kernel, members, position, cycles) if fits and cycles <= apart_cycles else None
        )

    def _position(self, producer: _Cluster, consumer: _Cluster, newest: int) -> int | None:
        """Where both can run, with every value still written before it is read."""
        if all(other.position <= producer.position for other in self._producers(consumer.kernel)):
            return producer.position
        members = producer.members | consumer.members
        readers = (n for value in producer.kernel.results for n in self._readers[value])
        if all(n in members or n > newest for n in readers):
            return consumer.position
        return None

    def _are_layers(self, first: Kernel, second: Kernel) -> bool:
        """A contraction with weights is a layer, and shares its kernel with no other."""
        ours, theirs = ([op for op in k.stages if op.is_contraction] for k in (first, second))
        weighted = (a.value in self._graph.constants for op in ours + theirs for a in op.inputs)
        return bool(ours and theirs and any(weighted))
