"""The queue instructions for one tile, given where the loops stand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npucc.compiler.scheduling.structure import Stage
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.box import Box, BoxAxis


@dataclass(frozen=True)
class Window:
    """The block of iterations that the current tile covers."""

    tiles: Mapping[str, int]  # a full tile's size, by loop
    starts: Mapping[str, Affine]
    sizes: Mapping[str, Affine]  # less than a full tile's at a ragged edge
    buffers: Mapping[Box, str]  # the scratchpad buffer that holds each box

    def load(self, box: Box) -> isa.Load:
        return isa.Load(*self._transfer(box), fill=box.fill)

    def store(self, stage: Stage) -> isa.Store:
        combiner = stage.op.combiner if stage.op.init else None
        return isa.Store(*self._transfer(stage.output), combiner=combiner)

    def matmul(self, stage: Stage, swapped: bool, accumulate: Affine) -> isa.Matmul:
        loops = self._moving_loops(stage)
        lhs, rhs = stage.inputs[::-1] if swapped else stage.inputs
        return isa.Matmul(
            extents=tuple(self.sizes[loop] for loop in loops),
            roles=tuple(stage.role(loop, swapped) for loop in loops),
            result=self._operand(stage.output, loops),
            lhs=self._operand(lhs, loops),
            rhs=self._operand(rhs, loops),
            accumulate=accumulate,
        )

    def vector(self, stage: Stage, accumulate: Affine) -> isa.Vector:
        op, loops = stage.op, self._moving_loops(stage)
        starts = {loop: self.starts.get(loop, Affine()) for loop, _ in op.loops}
        ramps = (
            isa.Ramp(index.substitute(starts), tuple(dict(index.terms).get(x, 0) for x in loops))
            for index in op.indices
        )
        return isa.Vector(
            extents=tuple(self.sizes[loop] for loop in loops),
            outputs=(self._operand(stage.output, loops),),
            combiners=(op.combiner if stage.reduced else None,),
            inputs=tuple(self._operand(box, loops) for box in stage.inputs),
            ramps=tuple(ramps),
            body=op.body,
            accumulate=accumulate,
            counts_macs=op.is_contraction,
        )

    def _moving_loops(self, stage: Stage) -> list[str]:
        return [loop for loop in stage.loops if self.tiles[loop] > 1]

    def _operand(self, box: Box, loops: Sequence[str]) -> isa.Operand:
        strides = box.loop_strides(self.tiles)
        # A loop that runs backwards through a window starts from the tile's far end.
        first = Affine.sum(
            self._reach(axis, backwards_only=True) * stride
            for axis, stride in zip(box.axes, box.tile_strides(self.tiles), strict=True)
        )
        dtype = box.value.dtype
        loop_strides = tuple(strides.get(loop, 0) for loop in loops)
        return isa.Operand(self.buffers[box], first * dtype.size_bytes, dtype, loop_strides)

    def _reach(self, axis: BoxAxis, backwards_only: bool = False) -> Affine:
        """How many steps along `axis` the tile's loops can move."""
        return Affine.sum(
            (self.sizes[loop] - 1) * (abs(coefficient) // axis.step)
            for loop, coefficient in axis.coord.terms
            if coefficient < 0 or not backwards_only
        )

    def _transfer(
        self, box: Box
    ) -> tuple[tuple[isa.Axis, ...], isa.Operand, isa.Operand, isa.Gather | None]:
        axes = tuple(
            isa.Axis(
                extent=self._reach(axis) + 1,
                start=axis.coord.substitute(self.starts) - self._reach(axis, True) * axis.step,
                step=axis.step,
                limit=axis.limit,
            )
            for axis in box.axes
        )
        dtype = box.value.dtype
        offset = Affine(box.offset * dtype.size_bytes)
        tensor = isa.Operand(box.value.name, offset, dtype, tuple(axis.stride for axis in box.axes))
        tile = isa.Operand(self.buffers[box], Affine(), dtype, box.tile_strides(self.tiles))
        if box.indices is None:
            return axes, tensor, tile, None
        loops = ["" if axis.is_window else axis.coord.variables[0] for axis in box.axes]
        gather = isa.Gather(self._operand(box.indices, loops), box.index_stride, box.index_limit)
        return axes, tensor, tile, gather
