"""Groups the ops that could share a kernel, whether or not that is wise."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from npucc.compiler.graph_passes.align import join
from npucc.configs.schema import Config
from npucc.ir.graph import Generic, Graph, Kernel
from npucc.ir.isa import Pattern
from npucc.ir.scalar import Combiner
from npucc.ir.view import Value

_MAX_OPS = 40
_MAX_CHAINED = 3  # products, as in a gated feed-forward block


def large_bytes(config: Config) -> int:
    """Give the size beyond which a tensor leaves too little of the chip's memory for tiles."""
    return (config.cores * config.scratchpad.size_bytes + config.shared_memory.size_bytes) // 2


def readers_of(graph: Graph) -> Mapping[Value, set[Value]]:
    """Return, for each value, the results of the ops that read it."""
    readers: dict[Value, set[Value]] = defaultdict(set)
    for op in graph.ops():
        for value in op.reads():
            readers[value].add(op.result)
    return readers


@dataclass(frozen=True, eq=False)
class FusionGroup:
    """A fusion group is a list of ops that could run tile by tile as one kernel."""

    stages: tuple[Generic, ...]  # over one set of loops
    position: int  # where it runs
    decided: Kernel | None = None  # a kernel that has a schedule stays as it is


def fusion_groups(graph: Graph, large_bytes: float = inf) -> list[FusionGroup]:
    """Join each op with as many of its producers as it can be, and return the groups in order.

    Products with weights are chained only where they pass on a tensor of over `large_bytes`.
    """
    grouper = _Grouper(graph, large_bytes)
    for position, kernel in enumerate(graph.kernels):
        grouper.add(FusionGroup(kernel.stages, position, kernel if kernel.schedule else None))
    return [group for _, group in sorted(grouper.by_position.items())]


class _Grouper:
    def __init__(self, graph: Graph, large_bytes: float) -> None:
        self._large_bytes, self._lasting = large_bytes, graph.lasting_values()
        self._constants, self._readers = graph.constants, readers_of(graph)
        self._exchanged, self._segments = graph.exchanged_values(), graph.segments()
        carries = [carry for loop in graph.while_loops for carry in loop.carries]
        self._pinned = {name for carry in carries for name in (carry.inside, carry.after)}
        # What starts a transfer ahead of time stays where it was put.
        self._alone = {x.values[0] for x in graph.exchanges if x.pattern is Pattern.FROM_HOST}
        self._group_of: dict[Value, FusionGroup] = {}
        self.by_position: dict[int, FusionGroup] = {}

    def add(self, group: FusionGroup) -> None:
        for producer in self._producers(group.stages):
            if merged := self._merge(producer, group):
                del self.by_position[producer.position]
                self._group_of.update((op.result, merged) for op in merged.stages)
                group = merged
        self.by_position[group.position] = group
        self._group_of.update((op.result, group) for op in group.stages)

    def _producers(self, stages: tuple[Generic, ...]) -> list[FusionGroup]:
        """Return the other groups that feed these stages, the latest first."""
        operands = {value for op in stages for value in op.reads()} - {op.result for op in stages}
        found = {self._group_of[value] for value in operands if value in self._group_of}
        return sorted(found, key=lambda group: -group.position)

    def _merge(self, producer: FusionGroup, consumer: FusionGroup) -> FusionGroup | None:
        together = producer.stages + consumer.stages
        if producer.decided or consumer.decided or len(together) > _MAX_OPS:
            return None
        if producer.stages[0].unit or consumer.stages[0].unit or _expands(consumer, producer):
            return None
        if not self._alone.isdisjoint(op.result.name for op in together):
            return None
        if self._segments[producer.position] != self._segments[consumer.position] or (
            self._pinned and any(op.result.name in self._pinned for op in together)
        ):
            return None
        if producer.stages[0].location.phase != consumer.stages[0].location.phase:
            return None  # so that the time of each phase of a training step is its own
        if (
            not self._is_one_layer(producer, consumer)
            or (position := self._position(producer, consumer)) is None
        ):
            return None
        stages = join(producer.stages, consumer.stages)
        return FusionGroup(stages, position) if stages else None

    def _position(self, producer: FusionGroup, consumer: FusionGroup) -> int | None:
        """Return where both can run, with every value still written before it is read."""
        # An exchange parts a value from its readers, and they do not come forward into it.
        awaited = self._exchanged.intersection(v for op in consumer.stages for v in op.reads())
        if any(op.result in awaited for op in producer.stages):
            return None
        if not awaited and all(
            other.position <= producer.position for other in self._producers(consumer.stages)
        ):
            return producer.position
        inside = {op.result for op in producer.stages + consumer.stages}
        readers = (reader for op in producer.stages for reader in self._readers[op.result])
        if all(reader in inside or reader not in self._group_of for reader in readers):
            return consumer.position
        return None

    def _is_one_layer(self, producer: FusionGroup, consumer: FusionGroup) -> bool:
        """Say whether there is one contraction at most, those of an attention, or a chain."""
        if not all(any(op.is_contraction for op in each.stages) for each in (producer, consumer)):
            return True
        stages = producer.stages + consumer.stages
        ops = [op for op in stages if op.is_contraction or op.combiner is Combiner.MAX]
        contractions = [op for op in ops if op.is_contraction]
        has_weights = any(a.value in self._constants for op in contractions for a in op.inputs)
        has_weights |= any(op.encoding for op in contractions)
        if len(contractions) == len(ops):
            return self._is_chain(producer, consumer, contractions)
        return len(contractions) == 2 and not has_weights

    def _is_chain(
        self, producer: FusionGroup, consumer: FusionGroup, products: list[Generic]
    ) -> bool:
        """Say whether products with weights pass on large tensors that nothing else needs."""
        if len(products) > _MAX_CHAINED or any(op.encoding or op.nonzero for op in products):
            return False
        if any(self._constants.keys().isdisjoint(op.reads()) for op in products):
            return False
        inside = {op.result for op in producer.stages + consumer.stages}
        read = {value for op in consumer.stages for value in op.reads()}
        return all(
            value.size_bytes > self._large_bytes
            and self._readers[value] <= inside
            and value not in self._lasting
            for value in (op.result for op in producer.stages)
            if value in read
        )


def _expands(consumer: FusionGroup, producer: FusionGroup) -> bool:
    """Say whether one expands codes that the other makes. Codes are what is stored between them."""
    codes = {
        v for op in consumer.stages if op.encoding and not op.is_contraction for v in op.reads()
    }
    return any(op.result in codes for op in producer.stages)
