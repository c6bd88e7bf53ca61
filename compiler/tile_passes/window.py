"""The queue instructions for one tile, given where the loops stand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from npucc.compiler.scheduling.stage import Stage
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.box import Box, BoxAxis
from npucc.ir.scalar import Body, Step, to_literal
from npucc.ir.space import Space, block_bytes


@dataclass(frozen=True)
class Window:
    """The block of iterations that the current tile covers."""

    tiles: Mapping[str, int]  # a full tile's size, by loop
    numbers: Mapping[str, Affine]  # which tile this is, along each loop
    sizes: Mapping[str, Affine]  # less than a full tile's at a ragged edge
    buffers: Mapping[Box, str]  # the scratchpad buffer that holds each box
    cores: int

    @property
    def starts(self) -> dict[str, Affine]:
        return {loop: number * self.tiles[loop] for loop, number in self.numbers.items()}

    def load(self, box: Box) -> isa.Load:
        return isa.Load(*self._transfer(box), fill=box.fill, **self._place(box))

    def _place(self, box: Box) -> dict[str, Any]:
        value = box.value
        is_cut = value.space is Space.DISTRIBUTED
        return {
            "space": value.space,
            "block_bytes": is_cut * block_bytes(value.size_bytes, self.cores),
        }

    def packed_load(self, box: Box) -> isa.Load:
        """Load from a constant that the `Packer` has laid out tile by tile."""
        load, strides = self.load(box), box.tile_strides(self.tiles)
        tile_number = Affine()
        for axis in box.axes:
            (loop,) = axis.coord.variables
            tile_number = tile_number * -(-axis.limit // self.tiles[loop]) + self.numbers[loop]
        sizes = [axis.size(self.tiles) for axis in box.axes]
        # A ragged inner axis is loaded with its padding, which keeps the tile one run of bytes.
        axes = (
            isa.Axis(
                Affine(size) if number and axis.limit % size else own.extent, Affine(), 1, size
            )
            for number, (axis, own, size) in enumerate(zip(box.axes, load.axes, sizes, strict=True))
        )
        address = tile_number * (prod(sizes) * box.value.dtype.size_bytes)
        tensor = replace(load.tensor, address=address, strides=strides)
        return replace(load, axes=tuple(axes), tensor=tensor)

    def sliding_loads(self, box: Box, loop: str, follows: Affine, before: str) -> list[isa.Load]:
        """Take the overlap from the tile `before` if `follows` is 1, and the rest from DRAM."""
        load, sliding = self.load(box), box.sliding_axis(loop)
        assert sliding is not None
        number, shift = sliding[0], sliding[1] * self.tiles[loop]
        axis, stride_bytes = (
            load.axes[number],
            load.tile.strides[number] * box.value.dtype.size_bytes,
        )
        kept = follows * (box.axes[number].size(self.tiles) - shift)
        overlap = [
            isa.Axis(each.extent, Affine(), 1, window.size(self.tiles))
            for each, window in zip(load.axes, box.axes, strict=True)
        ]
        overlap[number] = replace(overlap[number], extent=kept, start=Affine(shift))
        rest = list(load.axes)
        rest[number] = replace(axis, extent=axis.extent - kept, start=axis.start + kept * axis.step)
        source = replace(load.tile, buffer=before)
        return [
            isa.Load(tuple(overlap), source, load.tile, None, space=Space.SCRATCHPADS),
            replace(load, axes=tuple(rest), tile=replace(load.tile, address=kept * stride_bytes)),
        ]

    def store(self, stage: Stage) -> isa.Store:
        combiner = stage.op.combiner if stage.op.init else None
        return isa.Store(
            *self._transfer(stage.output), combiner=combiner, **self._place(stage.output)
        )

    def matmul(self, stage: Stage, swapped: bool, accumulate: Affine) -> isa.Matmul:
        loops = self.moving_loops(stage)
        lhs, rhs = self._inputs(stage, loops)[:: -1 if swapped else 1]
        return isa.Matmul(
            extents=tuple(self.sizes[loop] for loop in loops),
            roles=tuple(stage.role(loop, swapped) for loop in loops),
            result=self.operand(stage.output, loops),
            lhs=lhs,
            rhs=rhs,
            accumulate=accumulate,
            counts_macs=not (stage.op.is_one_hot or stage.op.is_recomputed),
            encoding=stage.op.encoding,
        )

    def vector(self, stage: Stage, accumulate: Affine) -> isa.Vector:
        op, loops = stage.op, self.moving_loops(stage)
        starts = {loop: Affine() for loop, _ in op.loops} | self.starts
        ramps = (
            isa.Ramp(index.substitute(starts), tuple(dict(index.terms).get(x, 0) for x in loops))
            for index in op.indices
        )
        return isa.Vector(
            extents=tuple(self.sizes[loop] for loop in loops),
            outputs=(self.operand(stage.output, loops),),
            combiners=(op.combiner if stage.reduced else None,),
            inputs=self._inputs(stage, loops),
            ramps=tuple(ramps),
            body=op.body,
            accumulate=accumulate,
            counts_macs=op.is_contraction and not op.is_recomputed,
            encoding=None if op.is_contraction else op.encoding,
            unit=op.unit,
        )

    def fill(self, box: Box, number: float) -> isa.Vector:
        loops = [x for axis in box.axes for x in axis.coord.variables if self.tiles[x] > 1]
        dtype = box.value.dtype.compute
        body = Body((Step("constant", dtype, literal=to_literal(number, dtype)),), (0,))
        extents, output = tuple(self.sizes[loop] for loop in loops), self.operand(box, loops)
        return isa.Vector(extents, (output,), (None,), (), (), body, Affine())

    def moving_loops(self, stage: Stage) -> list[str]:
        return [loop for loop in stage.loops if self.tiles[loop] > 1]

    def operand(self, box: Box, loops: Sequence[str]) -> isa.Operand:
        strides = box.loop_strides(self.tiles)
        # A loop that runs backwards through a window starts from the tile's far end.
        first = Affine.sum(
            self._reach(axis, backwards_only=True) * stride
            for axis, stride in zip(box.axes, box.tile_strides(self.tiles), strict=True)
        )
        dtype = box.value.dtype
        loop_strides = tuple(strides.get(loop, 0) for loop in loops)
        return isa.Operand(self.buffers[box], first * dtype.size_bytes, dtype, loop_strides)

    def _inputs(self, stage: Stage, loops: Sequence[str]) -> tuple[isa.Operand, ...]:
        def operand(box: Box, source: Box) -> isa.Operand:
            if source is stage.in_dram:
                return self._in_dram(box, loops)
            return self.operand(box, loops) if box == source else self._slice(box, source, loops)

        return tuple(map(operand, stage.inputs, stage.sources))

    def _in_dram(self, box: Box, loops: Sequence[str]) -> isa.Operand:
        place = Affine.sum([box.offset, *(axis.coord * axis.stride for axis in box.axes)])
        dtype, strides = box.value.dtype, tuple(dict(place.terms).get(x, 0) for x in loops)
        address = place.substitute(self.starts) * dtype.size_bytes
        return isa.Operand(box.value.name, address, dtype, strides)

    def _slice(self, box: Box, source: Box, loops: Sequence[str]) -> isa.Operand:
        """Return the operand for `box` within a tile that holds all the slices, along its halo."""
        pairs = zip(source.axes, source.tile_strides(self.tiles), strict=True)
        across, tile_stride = next(pair for pair in pairs if pair[0].halo)
        strides = source.loop_strides(self.tiles)
        first = Affine((box.offset - source.offset) // across.stride * tile_stride)
        for axis in (axis for axis in box.axes if axis not in source.axes):
            (loop,) = axis.coord.variables
            strides[loop] = axis.stride // across.stride * tile_stride
            first += self.starts[loop] * strides[loop]
        dtype, loop_strides = box.value.dtype, tuple(strides.get(loop, 0) for loop in loops)
        return isa.Operand(self.buffers[source], first * dtype.size_bytes, dtype, loop_strides)

    def _reach(self, axis: BoxAxis, backwards_only: bool = False) -> Affine:
        """Return how many steps along `axis` the tile's loops can move."""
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
                extent=self._reach(axis) + 1 + axis.halo,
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
        gather = isa.Gather(self.operand(box.indices, loops), box.index_stride, box.index_limit)
        return axes, tensor, tile, gather
