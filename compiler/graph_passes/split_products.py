"""Splits a product whose result is only read in slices, as a gate and its value are."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.fusion_groups import large_bytes
from npucc.compiler.optimizations import Optimization
from npucc.ir.affine import Affine
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.view import Value, View

_SLICES = 2


@dataclass(frozen=True)
class SplitProducts:
    """Make each half of a large product apart, so that what joins the halves can be fused."""

    name: ClassVar[str] = "split-products"
    switches: ClassVar = {Optimization.CHAIN}

    def run(self, graph: Graph, context: Context) -> Graph:
        least_bytes, lasting = large_bytes(context.config), graph.lasting_values()
        if any(len(kernel.stages) > 1 or kernel.schedule for kernel in graph.kernels):
            return graph
        ops = {op.result: [op] for op in graph.ops()}  # each by the op that it comes from
        readers = defaultdict(set)
        for op in graph.ops():
            for value in op.reads():
                readers[value].add(op.result)

        def leads_to_product(op: Generic) -> bool:
            whole = [a.value for a in op.inputs if a.value.shape == op.result.shape]
            if op.is_contraction or len(whole) != 1 or len(readers[whole[0]]) > 1:
                return op.is_contraction and not graph.constants.keys().isdisjoint(op.reads())
            return whole[0] in ops and leads_to_product(ops[whole[0]][0])

        for value in reversed(list(ops)):
            op = ops[value][0]
            if value.size_bytes <= least_bytes or value in lasting or not _can_split(op):
                continue
            users = [user for key in readers[value] for user in ops[key]]
            if users and leads_to_product(op) and all(_reads_halves(x, value) for x in users):
                ops[value] = [_half(op, number) for number in range(_SLICES)]
                for key in readers[value]:
                    ops[key] = [_reading(user, value, ops[value]) for user in ops[key]]
        return replace(graph, kernels=tuple(Kernel.of(op) for own in ops.values() for op in own))


def _can_split(op: Generic) -> bool:
    is_plain = not (
        op.init or op.bounds or op.encoding or op.nonzero or op.unit or op.output.lookup
    )
    if not (is_plain and op.result.shape and op.output.view == View.of(op.result)):
        return False
    last, width = op.output.coords[-1], op.result.shape[-1]
    return not width % _SLICES and [Affine.of(x) for x, n in op.loops if n == width].count(last) > 0


def _half_read(access: Access, value: Value) -> int | None:
    """Say which half of each row an access reads, if it reads just one."""
    view, width = access.view, value.shape[-1]
    if access.lookup or not view.rank or view.strides[-1] != 1:
        return None
    if any(stride % width for stride in view.strides[:-1]):
        return None
    last, start = access.coords[-1], view.offset
    is_sliced = view.shape[-1] == width // _SLICES and not last.constant
    return start // view.shape[-1] if is_sliced and start in (0, view.shape[-1]) else None


def _reads_halves(op: Generic, value: Value) -> bool:
    accesses = [access for access in op.inputs if access.value == value]
    is_only_input = op.mentioned.count(value) == len(accesses)
    return is_only_input and None not in (_half_read(access, value) for access in accesses)


def _half(op: Generic, number: int) -> Generic:
    (loop,), value = op.output.coords[-1].variables, op.result
    width = value.shape[-1] // _SLICES

    def sliced(access: Access) -> Access:
        """Narrow the view where that can be done, so that its own producer can be split too."""
        uses = [loop in coord.variables for coord in access.coords]
        if access.lookup or sum(uses) != 1 or access.coords[-1] != Affine.of(loop):
            return access.rewrite({loop: Affine.of(loop) + number * width}, {})
        view = access.view
        offset, shape = view.offset + number * width * view.strides[-1], (*view.shape[:-1], width)
        return replace(access, view=replace(view, offset=offset, shape=shape))

    half = replace(value, name=f"{value.name}.half{number}", shape=(*value.shape[:-1], width))
    return replace(
        op,
        loops=tuple((name, width if name == loop else extent) for name, extent in op.loops),
        inputs=tuple(map(sliced, op.inputs)),
        indices=tuple(x.substitute({loop: Affine.of(loop) + number * width}) for x in op.indices),
        output=replace(op.output, view=View.of(half)),
    )


def _reading(op: Generic, value: Value, halves: Sequence[Generic]) -> Generic:
    def moved(access: Access) -> Access:
        if access.value != value or (number := _half_read(access, value)) is None:
            return access
        strides = (*(stride // _SLICES for stride in access.view.strides[:-1]), 1)
        return replace(access, view=View(halves[number].result, 0, access.view.shape, strides))

    return replace(op, inputs=tuple(map(moved, op.inputs)))
