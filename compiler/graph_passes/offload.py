"""Hands the ops of some operators to a unit that is no part of the standard core."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.align import join
from npucc.compiler.graph_passes.fusion_groups import readers_of
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.box import box_of
from npucc.ir.graph import Generic, Graph, Kernel, Location
from npucc.ir.scalar import Body, Combiner, Step


def _bare(operator: str) -> str:
    return operator.removeprefix("aten.").strip("_").partition(".")[0]


@dataclass(frozen=True)
class Offload:
    """Make one op of the ops that each call of the unit's operators was lowered to."""

    name: ClassVar[str] = "offload"
    unit: isa.Unit
    operators: tuple[str, ...]
    is_beside_dram: bool
    takes: Callable[..., object]  # is given the shape of each input, as the unit would see it

    def run(self, graph: Graph, context: Context) -> Graph:
        readers, lasting = readers_of(graph), graph.lasting_values()
        wanted, kernels = set(map(_bare, self.operators)), []
        for (location, _), run in groupby(graph.kernels, _call_of):
            own = list(run)
            ops = [op for kernel in own for op in kernel.stages]
            if _bare(location.operator) in wanted and not any(op.unit for op in ops):
                made = {op.result for op in ops}
                if any(op.result in lasting or readers[op.result] - made for op in ops[:-1]):
                    raise self._refusal(location, "it has several results")
                own = [Kernel.of(op)] if (op := self._as_one(ops, graph)) else own
            kernels += own
        if not any(k.stages[0].unit and k.stages[0].unit.name == self.unit.name for k in kernels):
            present = sorted({_bare(op.location.operator) for op in graph.ops()} - {""})
            warnings.warn(
                f"The unit '{self.unit.name}' takes over nothing. The model's operators are "
                f"{', '.join(present)}.",
                stacklevel=1,
            )
        return replace(graph, kernels=tuple(kernels))

    def _as_one(self, ops: Sequence[Generic], graph: Graph) -> Generic | None:
        location, stages = ops[0].location, tuple(ops[:1])
        for op in ops[1:]:
            if not (stages := join(stages, [op]) or ()):
                raise self._refusal(location, "its ops do not run over the same loops")
        if any(op.encoding or op.init or op.indices or op.output.lookup for op in stages):
            raise self._refusal(location, "it has a format, reads positions or works in place")
        kernel, output = Kernel(stages, ()), stages[-1].output
        extents = {loop: extent for loop, extent in kernel.extents.items() if extent > 1}
        reads = (access for op in stages for access in op.inputs)
        inputs = list(dict.fromkeys(each for each in reads if each.value in kernel.operands))
        whole = {
            loop
            for op in stages
            for loop in dict(op.loops).keys() - box_of(op.output, kernel.extents).loops
        }
        loops = sorted(extents, key=whole.__contains__)
        boxes = [box_of(each, kernel.extents) for each in inputs]
        weights = [n for n, x in enumerate(boxes) if x.value in graph.constants and x.is_plain]
        shapes = [tuple(extents[x] if x in box.loops else 1 for x in loops) for box in boxes]
        if (self.is_beside_dram and not weights) or not self.takes(*shapes):
            return None
        in_dram = max(weights, key=lambda n: boxes[n].value.size) if self.is_beside_dram else None
        is_reduced = not box_of(output, kernel.extents).loops.issuperset(loops)
        return Generic(
            loops=tuple(sorted(kernel.extents.items(), key=lambda x: (x[1] > 1, x[0] in whole))),
            inputs=tuple(inputs),
            output=output,
            body=Body((Step("constant", output.view.dtype.compute),), (0,)),
            combiner=Combiner.ADD if is_reduced else None,
            location=location,
            bounds=kernel.bounds,
            unit=replace(self.unit, whole=len(whole & extents.keys()), in_dram=in_dram),
        )

    def _refusal(self, location: Location, reason: str) -> Error:
        return Error(
            f"The unit '{self.unit.name}' cannot take over {location}, since {reason}. Leave that "
            "operator out of its list."
        )


def _call_of(kernel: Kernel) -> tuple[Location, str]:
    """Give a key that the kernels of one call share: their values have its name, with numbers."""
    op = kernel.stages[0]
    return op.location, re.sub(r"\.\d+$", "", op.result.name)
