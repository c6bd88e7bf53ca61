from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.ir.affine import Affine
from npucc.ir.box import box_of
from npucc.ir.graph import Access, Generic, Graph, Kernel, Location
from npucc.ir.scalar import Body, Step
from npucc.ir.view import Value, View


@dataclass(frozen=True)
class Bufferize:
    """Make every update safe to do in place, by copying only what is still needed.

    Afterwards an op's result can take the buffer of its `init`, and an output that updates an input
    can take that input's.
    """

    name: ClassVar[str] = "bufferize"

    def run(self, graph: Graph, context: Context) -> Graph:
        if not graph.while_loops:  # a kernel that is held back might end up inside one
            graph = replace(graph, kernels=tuple(_overwrites_after_reads(graph)))
        return _copy_unsafe_updates(_copy_needed_inits(graph))


def _first_writers(graph: Graph, copied: frozenset[Value] = frozenset()) -> dict[Value, Generic]:
    """Return, for each updated input, the op at the start of the chain of `init`s that gives its
    content.

    A chain also starts at an op whose result is in `copied`.
    """
    writers = {op.result: op for op in graph.ops()}
    firsts = {}
    for new, old in graph.updates.items():
        op = writers[new]
        while op.init and op.init in writers and op.result not in copied:
            op = writers[op.init]
        firsts[old] = op
    return firsts


def _overwrites_after_reads(graph: Graph) -> Iterator[Kernel]:
    """Hold back a kernel that will overwrite an input until the others have read it, if it can."""
    overwritten = {op.result: old for old, op in _first_writers(graph).items()}
    readers_left = Counter(value for kernel in graph.kernels for value in kernel.operands)
    held: dict[Value, Kernel] = {}  # by each result
    held_by: dict[Value, Kernel] = {}  # by each input that it overwrites

    def targets(kernel: Kernel) -> list[Value]:
        return [overwritten[value] for value in kernel.results if value in overwritten]

    def is_early(kernel: Kernel) -> bool:
        return any(readers_left[old] > (old in kernel.operands) for old in targets(kernel))

    def release(kernel: Kernel) -> Iterator[Kernel]:
        for value in kernel.results:
            held.pop(value, None)
        for old in targets(kernel):
            held_by.pop(old, None)
        yield kernel
        readers_left.subtract(kernel.operands)
        for value in kernel.operands:
            if value in held_by and not is_early(held_by[value]):
                yield from release(held_by[value])

    for kernel in graph.kernels:
        for value in kernel.operands:
            if value in held:
                yield from release(held[value])
        if is_early(kernel):
            held.update(dict.fromkeys(kernel.results, kernel))
            held_by.update(dict.fromkeys(targets(kernel), kernel))
        else:
            yield from release(kernel)
    while held:
        yield from release(next(iter(held.values())))


def _copy_needed_inits(graph: Graph) -> Graph:
    copied = _results_with_needed_inits(graph)
    kernels = []
    for kernel in graph.kernels:
        stages = []
        for op in kernel.stages:
            if op.init and op.result in copied:
                copy = _copy(op.init, f"{op.result.name}.init", op.location)
                kernels.append(Kernel.of(copy))
                op = replace(op, init=copy.result)
            stages.append(op)
        kernels.append(replace(kernel, stages=tuple(stages)))
    return replace(graph, kernels=tuple(kernels))


def _results_with_needed_inits(graph: Graph) -> set[Value]:
    uses_left = Counter(value for op in graph.ops() for value in op.reads())
    uses_left.update(graph.lasting_values())
    uses_left.update(graph.constants.keys())
    needed = set()
    for kernel in graph.kernels:
        uses = Counter(value for op in kernel.stages for value in op.reads())
        uses_left.subtract(uses)
        needed |= {
            op.result for op in kernel.stages if op.init and uses_left[op.init] + uses[op.init] > 1
        }
    if graph.while_loops:  # every round needs what lies outside
        segments = list(zip(graph.segments(), graph.kernels, strict=True))
        made_in = {value: segment for segment, kernel in segments for value in kernel.results}
        inits = ((segment, op) for segment, kernel in segments for op in kernel.stages if op.init)
        needed |= {
            op.result for segment, op in inits if op.init and made_in.get(op.init, 0) != segment
        }
    # An input may change only on the way to its own new content.
    firsts = _first_writers(graph, frozenset(needed))
    inputs = {port.view.value for port in graph.inputs}
    return needed | {
        op.result for op in graph.ops() if op.init in inputs and firsts.get(op.init) is not op
    }


def _copy_unsafe_updates(graph: Graph) -> Graph:
    """Write aside the new content that cannot overwrite the old, and copy it at the end."""
    positions = {op.result: n for n, kernel in enumerate(graph.kernels) for op in kernel.stages}
    last_reads = {value: n for n, kernel in enumerate(graph.kernels) for value in kernel.operands}
    firsts, updates = _first_writers(graph), graph.updates
    kernels, outputs = list(graph.kernels), []
    for port in graph.outputs:
        if port.updates:
            new = port.view.value
            old = updates[new]
            first = firsts[old]
            if not _can_overwrite(old, first, positions[first.result], last_reads, kernels):
                copy = _copy(new, f"{new.name}.kept", first.location)
                kernels.append(Kernel.of(copy))
                port = replace(port, view=replace(port.view, value=copy.result))
        outputs.append(port)
    return replace(graph, kernels=tuple(kernels), outputs=tuple(outputs))


def _can_overwrite(
    old: Value,
    writer: Generic,
    position: int,
    last_reads: Mapping[Value, int],
    kernels: Sequence[Kernel],
) -> bool:
    last_read = last_reads.get(old, -1)
    if writer.init == old or last_read != position:
        return last_read <= position
    # Within one kernel, each tile must be loaded before it is stored, and never again.
    written = box_of(writer.output, dict(writer.loops))
    made_from_old = {old}
    for op in kernels[position].stages:
        reads = list(op.reads())
        boxes = [box_of(access, dict(op.loops)) for access in op.inputs if access.value == old]
        if boxes != [replace(written, value=old)] * reads.count(old):
            return False
        if not made_from_old.isdisjoint(reads):
            made_from_old.add(op.result)
    return written.is_whole and writer.result in made_from_old


def _copy(value: Value, name: str, location: Location) -> Generic:
    loops = tuple((f"i{axis}", size) for axis, size in enumerate(value.shape))
    coords = tuple(Affine.of(loop) for loop, _ in loops)
    body = Body((Step("input", value.dtype),), (0,))
    source = Access(View.of(value), coords)
    target = Access(View.of(replace(value, name=name)), coords)
    return Generic(loops, (source,), target, body, location=location)
