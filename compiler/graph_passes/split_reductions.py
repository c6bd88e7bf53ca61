from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling import estimates
from npucc.compiler.scheduling.scheduler import Scheduler
from npucc.compiler.scheduling.stage import Stage
from npucc.ir.affine import Affine
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.scalar import Body, Step
from npucc.ir.view import Value, View

_PART = "part_of_sum"
_WORTH_TRYING = 1.25  # a kernel's cycles over those of its least transfers


@dataclass(frozen=True)
class SplitReductions:
    """Give each core a part of a long reduction, and merge the parts in a second kernel."""

    name: ClassVar[str] = "split-reductions"
    switches: ClassVar = {Optimization.SPLIT_REDUCTIONS}

    def run(self, graph: Graph, context: Context) -> Graph:
        scheduler, kernels = Scheduler(graph, context), []
        for kernel in graph.kernels:
            options = [[kernel]]
            if _may_gain(kernel, scheduler, context):
                cores = context.config.cores
                counts = sorted({cores, max(cores // 2, 2), max(cores // 4, 2)})
                options += [parts for count in counts if (parts := _split(kernel, count))]
                options.sort(key=lambda option: sum(map(scheduler.cycles, option)))
            kernels += options[0]
        return replace(graph, kernels=tuple(kernels))


def _may_gain(kernel: Kernel, scheduler: Scheduler, context: Context) -> bool:
    config, op = context.config, kernel.stages[0]
    if config.cores == 1 or kernel.schedule or op.combiner is None or op.init or op.unit:
        return False
    # Partial results are written and read again, so they must be few beside the operands.
    operand_bytes = sum(access.value.size_bytes for access in op.inputs)
    if 2 * op.result.size_bytes > operand_bytes or not (choice := scheduler.choose(kernel)):
        return False
    if choice.schedule.shared:  # parts of the sum need not send each other tiles
        return True
    # Cores that share the outputs each read one operand whole; parts of the sum read it once.
    once_cycles = operand_bytes / estimates.dram_bytes_per_cycle(config)
    return choice.cycles > _WORTH_TRYING * min(choice.traffic_cycles, once_cycles)


def _split(kernel: Kernel, count: int) -> list[Kernel] | None:
    """Cut the first stage's longest reduced loop into `count` parts.

    What is left over joins part 0.
    """
    op, *rest = kernel.stages
    stage, extents = Stage.of(op, False), dict(op.loops)
    loop = max(sorted(stage.reduced), key=extents.__getitem__, default=None)
    if loop is None or extents[loop] < count or not stage.output.is_whole:
        return None
    if any(bound.loop in stage.reduced for bound in op.bounds):
        return None
    length, left_over = divmod(extents[loop], count)
    value = Value(f"{op.result.name}.parts", (count, *op.result.shape), op.result.dtype)

    def slot(of: Value, number: Affine) -> Access:
        view = op.output.view
        parts = View(of, view.offset, (count, *view.shape), (op.result.size, *view.strides))
        return Access(parts, (number, *op.output.coords))

    def part(start: Affine, loops: dict[str, int], output: Access) -> Generic:
        moved = op.rewrite({loop: start + Affine.of(loop)}, {})
        return replace(moved, loops=tuple(loops.items()), output=output)

    number = Affine.of(_PART)
    ops = [part(number * length, {_PART: count} | extents | {loop: length}, slot(value, number))]
    if left_over:
        value = replace(value, name=f"{value.name}.1")
        tail = part(Affine(count * length), extents | {loop: left_over}, slot(value, Affine()))
        ops.append(replace(tail, init=ops[0].result))
    kept = {name: extent for name, extent in op.loops if name in stage.output.loops or extent == 1}
    merge = Generic(
        loops=((_PART, count), *kept.items()),
        inputs=(slot(value, number),),
        output=op.output,
        body=Body((Step("input", value.dtype),), (0,)),
        combiner=op.combiner,
        location=op.location,
        bounds=op.bounds,
    )
    return [*map(Kernel.of, ops), replace(kernel, stages=(merge, *rest))]
