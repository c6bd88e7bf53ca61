"""Norms, softmax and attention as several passes over memory, instead of one fused kernel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from math import prod

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.fuse import Fuse
from npucc.compiler.graph_passes.fusion_groups import FusionGroup
from npucc.compiler.mimic.bodies import can_split, converted, split
from npucc.configs.schema import Config
from npucc.ir.graph import Generic, Graph, Kernel
from npucc.ir.view import Value

SPILLED = ".spilled"  # ends the name of a value that has to go through DRAM
SHIFTED = ".shifted"  # ends the name of scores less their maximum
_MOST_SCORE_PASSES = 4

Ops = Sequence[Generic]


@dataclass(frozen=True)
class FuseInPasses(Fuse):
    """Fuse ops as usual, but never across two passes of a norm, a softmax or an attention."""

    def groups(self, graph: Graph, context: Context) -> tuple[Graph, list[FusionGroup]]:
        graph, groups = super().groups(graph, context)
        shared = graph.lasting_values() | {
            value for group in groups for value in Kernel(group.stages, ()).operands
        }
        cut = [
            replace(group, stages=tuple(ops))
            for group in groups
            for ops in (
                [group.stages] if group.decided else _passes(group.stages, shared, context.config)
            )
        ]
        kernels = (Kernel.of(op) for group in cut for op in group.stages)
        return replace(graph, kernels=tuple(kernels)), cut


def tensor_budget_bytes(config: Config) -> float:
    """Give the room for whole tensors: in the shared memory, or else in the first scratchpad."""
    size_bytes = config.shared_memory.size_bytes or config.scratchpad.size_bytes
    return config.xla.tensor_share * size_bytes


def _passes(ops: Ops, shared: set[Value], config: Config) -> Sequence[Ops]:
    contractions = [op for op in ops if op.is_contraction]
    statistics = _statistics(ops)
    if len(contractions) < 2:
        pieces = [list(_one_statistic_each(op, statistics)) for op in ops]
        return _by_depth(pieces, statistics)
    scores = contractions[0].result
    needed_bytes = sum(value.size_bytes for value in (scores, *Kernel(tuple(ops), ()).operands))
    if needed_bytes <= tensor_budget_bytes(config):
        return [ops]
    # The first pass stores the scores less their maximum, so that rounding spares those that
    # matter. If the second one is not to store anything, the first takes their exponentials too.
    pieces, early = [], set()
    for op in ops:
        piece = [op]
        if (shift := _first_use(op, statistics)) and op.body.steps[shift].operation == "sub":
            if config.xla.score_passes == _MOST_SCORE_PASSES:
                piece = list(split(op, shift, op.result.name + SHIFTED))
            early.add(piece[0].result)
        pieces.append(piece)
    return _spilling(_by_depth(pieces, statistics, early), contractions[0], shared)


def _statistics(ops: Ops) -> set[Value]:
    """Return the results of reductions on the vector unit, and whatever is computed from them
    alone.
    """
    found: set[Value] = set()
    for op in ops:
        is_derived = any(v in found and v.size == op.result.size for v in op.reads())
        if is_derived or (op.combiner and not op.is_contraction):
            found.add(op.result)
    return found


def _first_use(op: Generic, statistics: set[Value]) -> int | None:
    """Return the first step that applies a statistic to a larger tensor."""
    if not can_split(op) or op.result in statistics:
        return None
    steps = op.body.steps
    given = {
        position
        for position, step in enumerate(steps)
        if step.operation == "input" and op.inputs[step.literal].value in statistics
    }
    uses = (
        n for n, step in enumerate(steps) if len(step.arguments) > 1 and given & {*step.arguments}
    )
    return next(uses, None)


def _one_statistic_each(op: Generic, statistics: set[Value]) -> Iterator[Generic]:
    """Make an op each of centring, dividing by the deviation, and scaling and shifting."""
    number = 0
    while (position := _first_use(op, statistics)) is not None:
        first, rest = split(op, position, f"{op.result.name}.pass{number}")
        if all(access.value.size >= op.result.size for access in rest.inputs):
            break
        yield first
        op, number = rest, number + 1
    yield op


def _by_depth(
    pieces: Sequence[Ops], statistics: set[Value], early: Set[Value] = frozenset()
) -> list[list[Generic]]:
    """Divide ops among passes.

    Each op goes in the first pass that it can. The pieces of one op go in different ones.
    A statistic is known in the pass after its own, except to the ops that give `early` values,
    which end their pass. A product comes a pass after the reductions of its operand.
    """
    ops = [op for piece in pieces for op in piece]
    stored = {op.result for piece in pieces for op in piece[:-1]} | set(early)
    reduced = {v for op in ops if op.combiner and op.result in statistics for v in op.reads()}
    depths: dict[Value, int] = {}
    passes = defaultdict(list)
    for op in ops:
        points = prod(extent for _, extent in op.loops)
        awaited = set(reduced) if op.is_contraction else set()
        if op.result not in early:
            awaited |= {value for value in statistics if value.size < points}
        ready = (depths[v] + (v in stored) + (v in awaited) for v in op.reads() if v in depths)
        depths[op.result] = max(ready, default=0)
        passes[depths[op.result]].append(op)
    return [passes[depth] for depth in sorted(passes)]


def _spilling(passes: list[list[Generic]], product: Generic, shared: set[Value]) -> Sequence[Ops]:
    """Send scores from pass to pass through DRAM, in the type that the `product` multiplies."""
    dtype = product.inputs[0].value.dtype
    for number, ops in enumerate(passes):
        for op in list(ops):
            value = op.result
            readers = [later for later in passes[number + 1 :] if _reads(later, value)]
            if not readers or value.size < product.result.size or value in shared:
                continue
            spilled = replace(value, name=value.name + SPILLED)
            if can_split(op) and dtype.compute is value.dtype is not dtype:
                down = converted(op, replace(spilled, dtype=dtype))
                ops.insert([each.result for each in ops].index(value) + 1, down)
                for count, later in enumerate(readers):
                    up = converted(down, replace(value, name=f"{value.name}.widened{count}"))
                    later[:] = [up, *_renamed(later, {value: up.result})]
            else:
                for each in (ops, *readers):
                    each[:] = _renamed(each, {value: spilled})
    return passes


def _reads(ops: Ops, value: Value) -> bool:
    return any(value in op.reads() for op in ops)


def _renamed(ops: Ops, values: Mapping[Value, Value]) -> list[Generic]:
    return [op.rewrite({}, values) for op in ops]
