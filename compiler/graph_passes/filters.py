"""Lays out the filters of depthwise convolutions as the vector unit reads their images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling.stage import Stage
from npucc.ir.affine import Affine
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.isa import Role
from npucc.ir.scalar import Body, Step
from npucc.ir.view import Value, View


@dataclass(frozen=True)
class LayOutFilters:
    """Copy a filter so that its channels are fastest. It is else transposed at every pixel."""

    name: ClassVar[str] = "lay-out-filters"
    switches: ClassVar = {Optimization.LAYOUT}

    def run(self, graph: Graph, context: Context) -> Graph:
        expanded = {op.result for op in graph.ops() if op.encoding}

        def kernels() -> Iterator[Kernel]:
            for kernel in graph.kernels:
                op, *others = kernel.stages
                is_plain = not (others or kernel.schedule or op.encoding or op.nonzero or op.bounds)
                if is_plain and _slides(op) and op.inputs[1].value not in expanded:
                    yield from map(Kernel.of, _with_filter_copied(op))
                else:
                    yield kernel

        return replace(graph, kernels=tuple(kernels()))


def _slides(op: Generic) -> bool:
    return op.is_contraction and any(len(coord.terms) > 1 for coord in op.inputs[0].coords)


def _with_filter_copied(op: Generic) -> list[Generic]:
    stage, extents = Stage.of(op, True), dict(op.loops)
    image, taps = (box.loop_strides(extents) for box in stage.inputs)
    lanes, fastest = (min(each, key=lambda x: abs(each[x]), default="") for each in (image, taps))
    is_window = any(axis.is_window for axis in stage.inputs[0].axes)
    if not (is_window and stage.inputs[1].is_plain and lanes in taps and lanes != fastest):
        return [op]
    if stage.role(lanes) is not Role.BATCH:
        return [op]
    loops, source = sorted(taps, key=lambda loop: loop == lanes), op.inputs[1]
    value = Value(f"{op.result.name}.filter", tuple(extents[x] for x in loops), source.value.dtype)
    laid_out = Access(View.of(value), tuple(map(Affine.of, loops)))
    copy = Generic(
        loops=tuple((loop, extents[loop]) for loop in loops),
        inputs=(source.rewrite({x: Affine() for x in extents if x not in taps}, {}),),
        output=laid_out,
        body=Body((Step("input", value.dtype),), (0,)),
        location=op.location,
    )
    return [copy, replace(op, inputs=(op.inputs[0], laid_out))]
