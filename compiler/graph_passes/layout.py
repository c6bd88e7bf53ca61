"""Lays out the values that stay inside a kernel so that the vector unit handles them soonest.

The lanes run along a tile's fastest loop. Reducing that loop crosses lanes, and an operand that
lies along another is transposed. Attention's scores are best kept with the queries fastest.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import inf, prod

from npucc.compiler.scheduling import bounds, estimates
from npucc.compiler.scheduling.stage import Stage
from npucc.configs.schema import Config
from npucc.ir import cycles
from npucc.ir.affine import Affine
from npucc.ir.box import Box
from npucc.ir.graph import Access, Kernel
from npucc.ir.isa import Role
from npucc.ir.view import Value, View

_SHORTEST_LANE_LOOP = 16


def with_quickest_layouts(kernel: Kernel, config: Config) -> Kernel:
    """Choose the fastest loop of the kernel's inner values, alike for those of the same loops."""
    if len(kernel.stages) == len(kernel.results):
        return kernel
    stages = [Stage.of(op, op.result in kernel.results) for op in kernel.stages]
    inner = {s.output for s in stages if not s.is_stored and len(s.output.axes) > 1}
    extents = kernel.extents
    fastest: dict[Box, str] = {}
    for loops in dict.fromkeys(stage.output.loops for stage in stages if stage.output in inner):
        boxes = {box for box in inner if box.loops == loops}
        users = [s for s in stages if not boxes.isdisjoint((s.output, *s.inputs))]
        costs = [_VectorCost(stage, extents, config) for stage in users]
        choices = (
            fastest | dict.fromkeys(boxes, loop)
            for loop in extents
            if loop in loops and extents[loop] >= _SHORTEST_LANE_LOOP
        )
        fastest = min([fastest, *choices], key=lambda c: sum(x.cycles(c) for x in costs))
    if not fastest:
        return kernel
    accesses = {box.value: _transposed(box, loop, extents) for box, loop in fastest.items()}
    ops = (
        replace(
            op,
            inputs=tuple(accesses.get(each.value, each) for each in op.inputs),
            output=accesses.get(op.result, op.output),
        )
        for op in kernel.stages
    )
    return replace(kernel, stages=tuple(ops))


class _VectorCost:
    """The cycles of one stage under different layouts."""

    def __init__(self, stage: Stage, extents: Mapping[str, int], config: Config) -> None:
        self._stage, self._config = stage, config
        self._layouts = [(box, box.loop_strides(extents)) for box in (stage.output, *stage.inputs)]
        self._points, self._array_cycles = prod(extents[loop] for loop in stage.loops), inf
        if stage.op.is_contraction:  # the array takes any layout, and all but narrow batches
            is_batch = Role.BATCH in map(stage.role, stage.loops)
            rate = config.array.count * estimates.peak_rate(stage.op, config)
            self._array_cycles = bounds.array_steps(stage, config) / rate if is_batch else 0

    def cycles(self, fastest: Mapping[Box, str]) -> float:
        if not self._array_cycles:
            return 0
        op, vector = self._stage.op, self._config.vector
        strides = [
            [1 if x == fastest.get(box) else 2 * layout.get(x, 0) for x in self._stage.loops]
            for box, layout in self._layouts
        ]
        slots = cycles.vector_slots(self._config, op.body, [op.combiner], strides)
        return min(self._points * slots / (vector.lanes * vector.alus), self._array_cycles)


def _transposed(box: Box, fastest: str, extents: Mapping[str, int]) -> Access:
    loops = sorted((axis.coord.variables[0] for axis in box.axes), key=lambda x: x == fastest)
    shape = tuple(extents[loop] for loop in loops)
    value = Value(f"{box.value.name}.transposed", shape, box.value.dtype)
    return Access(View.of(value), tuple(map(Affine.of, loops)))
