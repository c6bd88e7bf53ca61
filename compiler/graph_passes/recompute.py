from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.inline import inline
from npucc.compiler.graph_passes.recompute_products import with_products_recomputed
from npucc.compiler.graph_passes.rematerialize import with_recipes
from npucc.compiler.optimizations import Optimization
from npucc.ir.affine import Affine
from npucc.ir.box import box_of
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.scalar import OPERATIONS
from npucc.ir.view import Value, View

_MAX_OPERATIONS = 4  # of a pointwise op that is worth repeating
_OUTER = 4  # how many times as large as its operands an outer product's result is at least


@dataclass(frozen=True)
class Recompute:
    """Make a tensor that is too large for the chip again where it is used, instead of storing it.

    So a cross-entropy keeps only its logits, and attention's backward pass keeps no scores.
    """

    name: ClassVar[str] = "recompute"
    switches: ClassVar = {Optimization.RECOMPUTE}

    def run(self, graph: Graph, context: Context) -> Graph:
        config = context.config
        # A tensor shares the chip with the one that is made from it.
        large_bytes = max(config.scratchpad.size_bytes, config.shared_memory.size_bytes) // 2
        large = {op.result for op in graph.ops() if op.result.size_bytes > large_bytes}
        large -= {value for op in graph.ops() if op.bounds for value in op.mentioned}
        large -= graph.lasting_values()
        if not large:
            return graph
        return with_products_recomputed(_with_pointwise_recomputed(graph, large), large)


def _with_pointwise_recomputed(graph: Graph, large: set[Value]) -> Graph:
    readers: dict[Value, list[Generic]] = defaultdict(list)
    for op in graph.ops():
        for value in large.intersection(op.reads()):
            readers[value].append(op)
    recipes: dict[Value, Generic] = {}
    kernels = []
    for kernel in graph.kernels:
        if len(kernel.stages) == 1 and not kernel.schedule:
            op = kernel.stages[0]
            if not recipes.keys().isdisjoint(op.reads()):
                op = _with_gathered(with_recipes(op, recipes), recipes)
                kernel = Kernel.of(op)
            if op.result in large and _is_worth_repeating(op, readers[op.result]):
                recipes[op.result] = op
        kernels.append(kernel)
    return replace(graph, kernels=tuple(kernels))


def _is_worth_repeating(op: Generic, readers: Sequence[Generic]) -> bool:
    """Tell whether a cheap op would have its result stored, when its operands take no more room."""
    value, accesses = op.result, (*op.inputs, op.output)
    if op.combiner or op.init or any(each.lookup for each in accesses):
        return False
    kinds = [kind for step in op.body.steps if (kind := OPERATIONS[step.operation].cost) != "free"]
    if len(kinds) > _MAX_OPERATIONS or not {*kinds} <= {"simple", "multiply"}:
        return False
    operands = {each.value for each in op.inputs}
    is_saved = any(
        reader.location.phase != op.location.phase or any(each.lookup for each in reader.inputs)
        for reader in readers
    )
    if is_saved or not kinds:
        is_smaller = (
            sum(v.size_bytes for v in operands if _OUTER * v.size > value.size) <= value.size_bytes
        )
    else:
        is_smaller = _OUTER * sum(v.size for v in operands) <= value.size
    is_stored = is_saved or len(readers) > 1
    return is_stored and is_smaller and all(_can_take_in(reader, op) for reader in readers)


def _can_take_in(reader: Generic, source: Generic) -> bool:
    if reader.is_contraction or reader.init:
        return False
    return all(
        _gathering(source, each, reader)
        if each.lookup
        else box_of(each, dict(reader.loops)).is_whole
        for each in reader.inputs
        if each.value == source.result
    )


def _with_gathered(op: Generic, recipes: Mapping[Value, Generic]) -> Generic:
    """Let a gather pick from a recipe's operands, and apply the recipe to just those elements."""
    for access in op.inputs:
        source = recipes.get(access.value) if access.lookup else None
        if source and (gathering := _gathering(source, access, op)):
            op = replace(inline(gathering, op) or op, location=op.location)
    return op


def _gathering(source: Generic, access: Access, reader: Generic) -> Generic | None:
    """Return `source` over the reader's loops, for just the elements that `access` looks up."""
    extents, lookup = dict(source.loops), access.lookup
    written, read = box_of(source.output, extents), box_of(access, dict(reader.loops))
    loops = {(axis.stride, axis.limit): axis.coord.variables[0] for axis in written.axes}
    picked = loops.pop((read.index_stride, read.index_limit), None)
    places = {(axis.stride, axis.limit): axis.coord for axis in read.axes if axis.stride}
    is_plain = written.is_whole and not read.offset and not any(a.is_window for a in read.axes)
    is_alone = sum(each.value == source.result for each in reader.inputs) == 1
    if not (lookup and picked and is_plain and is_alone) or places.keys() != loops.keys():
        return None
    boxes = [box_of(each, extents) for each in source.inputs]
    # An operand must be looked up, so that an index out of range is still an error.
    if (
        source.indices
        or not all(b.is_plain for b in boxes)
        or not any(picked in b.loops for b in boxes)
    ):
        return None
    coords: dict[str, Affine] = {loop: places[key] for key, loop in loops.items()}
    inputs = []
    for box in boxes:
        kept = [axis for axis in box.axes if picked not in axis.coord.variables]
        shape, strides = tuple(axis.limit for axis in kept), tuple(axis.stride for axis in kept)
        along = (replace(lookup, stride=axis.stride) for axis in box.axes if axis not in kept)
        inputs.append(
            Access(
                View(box.value, box.offset, shape, strides),
                tuple(axis.coord.substitute(coords) for axis in kept),
                lookup=next(along, None),
            )
        )
    return replace(source, loops=reader.loops, inputs=tuple(inputs))
