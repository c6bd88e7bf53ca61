import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.keep_on_chip import Heap, activations, in_steps, scheduled_bytes
from npucc.compiler.mimic.multi_pass import SPILLED, tensor_budget_bytes
from npucc.compiler.scheduling.scheduler import Scheduler
from npucc.compiler.scheduling.search import least_bytes
from npucc.compiler.scheduling.stage import Stage
from npucc.ir.affine import Affine
from npucc.ir.graph import Access, Generic, Graph, Kernel, Location
from npucc.ir.isa import Role
from npucc.ir.scalar import Body, Step
from npucc.ir.space import Space
from npucc.ir.view import Value, View

_MATRICES = {Role.M, Role.N, Role.K}
_MIN_PRELOAD_BYTES = 4096  # a smaller operand is one tile anyway


@dataclass(frozen=True)
class WholeTensors:
    """As XLA does, keep the largest tensors that fit on chip, whether or not that saves time.

    XLA copies a product's operands there while the product before it runs. The first product waits
    for its copies, and so does one whose operands do not fit beside those of the one before."""

    name: ClassVar[str] = "whole-tensors"

    def run(self, graph: Graph, context: Context) -> Graph:
        config = context.config
        if graph.addresses or not (budget_bytes := tensor_budget_bytes(config)):
            return graph
        size_bytes = config.shared_memory.size_bytes or config.scratchpad.size_bytes
        space = Space.SHARED if config.shared_memory.size_bytes else Space.SCRATCHPADS
        heap, scheduler = Heap(space, 0, size_bytes), Scheduler(graph, context)
        least_rooms = [
            scheduled_bytes(k, config) if k.schedule else least_bytes(scheduler.problem(k))
            for k in graph.kernels
        ]
        kernels, addresses, loads = list(graph.kernels), {}, defaultdict(list)
        candidates = [
            *((v, v.name, users) for v, users in activations(graph) if SPILLED not in v.name),
            *(
                (v, f"{v.name}.on_chip{number}", [number])
                for v, number in _awaited(graph, budget_bytes)
            ),
        ]
        for value, name, users in sorted(candidates, key=lambda each: -each[0].size_bytes):
            layers = range(users[0], users[-1] + 1)
            span = heap.span_for(value, layers)
            address = size_bytes - span[1]
            room_bytes = math.inf if space is Space.SHARED else in_steps(address, config)
            if span[1] > budget_bytes or any(room_bytes < least_rooms[n] for n in layers):
                continue
            kept = replace(value, name=name, space=heap.space)
            addresses[kept] = address
            for number in layers:
                heap.taken[number].append(span)
                kernels[number] = kernels[number].renamed({value: kept})
            if name != value.name:
                loads[users[0]].append(_copy(value, kept, kernels[users[0]].location))
        ordered = (each for n, kernel in enumerate(kernels) for each in (*loads[n], kernel))
        return replace(graph, kernels=tuple(ordered), addresses=addresses)


def _awaited(graph: Graph, budget_bytes: float) -> Iterator[tuple[Value, int]]:
    """Yield the inputs and weights whose copies nothing hides, each with its kernel."""
    before_bytes = budget_bytes
    given = {*graph.constants, *(port.view.value for port in graph.inputs)}
    given -= {op.init for op in graph.ops() if op.init}
    for number, kernel in enumerate(graph.kernels):
        stages = [Stage.of(op, False) for op in kernel.stages if op.is_contraction]
        boxes = [b for s in stages if {*map(s.role, s.loops)} == _MATRICES for b in s.inputs]
        whole = dict.fromkeys(box.value for box in boxes if box.is_plain and box.is_whole)
        copied = [
            x for x in whole if x in given and _MIN_PRELOAD_BYTES <= x.size_bytes <= budget_bytes
        ]
        own_bytes = sum(value.size_bytes for value in copied)
        if before_bytes + own_bytes > budget_bytes and not kernel.schedule:
            yield from ((value, number) for value in copied)
        before_bytes = own_bytes if stages else before_bytes


def _copy(source: Value, target: Value, reader: Location) -> Kernel:
    def whole(value: Value) -> Access:
        return Access(View(value, 0, (value.size,), (1,)), (Affine.of("element"),))

    module = reader.module and f"{reader.module}.preload"
    return Kernel.of(
        Generic(
            loops=(("element", source.size),),
            inputs=(whole(source),),
            output=whole(target),
            body=Body((Step("input", source.dtype),), (0,)),
            location=replace(reader, module=module, operator="preload"),
        )
    )
