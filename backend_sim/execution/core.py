"""What each queue instruction does to memory."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from npucc.backend_sim.execution.halves import convert, store
from npucc.backend_sim.execution.memory import Memories, Memory
from npucc.backend_sim.sequencer import ACCUMULATE, ADDRESSES, EXTENTS, STARTS
from npucc.errors import Error
from npucc.ir import isa, scalar
from npucc.ir.dtypes import DType
from npucc.ir.isa import Role
from npucc.ir.products import skipping_zeros
from npucc.ir.space import Space

MAX_VALUES = 2**30  # that the host holds for one operand or step of one instruction


def _require_room(instruction: isa.Command, extents: Sequence[int]) -> None:
    """Refuse an instruction that the host could not hold.

    Strides of 0 let an instruction be far larger than the memory that it touches.
    """
    values = prod(extents)
    if isinstance(instruction, isa.Matmul):
        sizes = list(zip(extents, instruction.roles, strict=True))
        absent = (Role.M, Role.N, Role.K)
        values = max(prod(size for size, role in sizes if role is not each) for each in absent)
    if values > MAX_VALUES:
        raise Error(f"it works on {values:,} values at once, and the limit is {MAX_VALUES:,}")


def _without_final_casts(vector: isa.Vector) -> scalar.Body:
    """Give the body less the casts from fp32 that storing their results would do again."""
    steps, results = list(vector.body.steps), list(vector.body.results)
    for number, (output, combiner) in enumerate(zip(vector.outputs, vector.combiners, strict=True)):
        step = steps[results[number]]
        is_stored_cast = step.operation == "cast" and step.dtype is output.dtype and not combiner
        if not is_stored_cast or not step.dtype.is_float:
            continue
        source = steps[step.arguments[0]]
        # What is only read or cast may be a tile itself, which another output overwrites first.
        if source.dtype is DType.F32 and source.operation not in ("input", "cast"):
            results[number] = step.arguments[0]
    return scalar.Body(tuple(steps[: max(results, default=-1) + 1]), tuple(results))


class Core:
    """One core's scratchpad, and a count of what it has done."""

    def __init__(self, memories: Memories, number: int) -> None:
        self._memories, self._number = memories, number
        self.macs = 0
        self.zero_macs = 0  # of those, the array's that had a zero, if it heeds them
        self.live_macs: Counter[int] = Counter()  # the others, by layer
        self.requested_bytes = 0  # of DRAM
        self.indices: list[np.ndarray] = []  # of each gather, for the timing engine
        self.loaded_table: list[np.ndarray] = []  # what the sequencer has yet to be given
        self.table = np.empty(0, np.int64)  # its whole stream, once the core has stopped
        self._bodies: dict[int, scalar.Body] = {}  # by the id of their instruction

    @cached_property
    def _scratchpad(self) -> Memory:
        return self._memories.scratchpad(self._number)

    def run(self, instruction: isa.Command, command: Sequence[int]) -> None:
        extents = command[EXTENTS : EXTENTS + len(instruction.operands[0].strides)]
        if 0 in extents:
            return
        if prod(extents) > MAX_VALUES:
            _require_room(instruction, extents)
        addresses = command[ADDRESSES:]
        with np.errstate(all="ignore"):
            match instruction:
                case isa.Load() | isa.Store():
                    self._transfer(instruction, extents, command[STARTS:], addresses)
                    if isinstance(instruction, isa.Load) and instruction.to_table:
                        tile = self._tile(instruction.tile, addresses[1], extents)
                        self.loaded_table.append(np.broadcast_to(tile, extents).astype(np.int64))
                    return
                case isa.Matmul():
                    self._matmul(instruction, extents, addresses, command[ACCUMULATE] != 0)
                case isa.Vector(unit=isa.Unit() as unit):
                    self._custom(instruction, unit, extents, addresses)
                case isa.Vector():
                    starts, accumulate = command[STARTS:], command[ACCUMULATE] != 0
                    self._vector(instruction, extents, starts, addresses, accumulate)
        self.macs += prod(extents) * instruction.counts_macs

    def _tile(
        self, operand: isa.Operand, address: int, extents: Sequence[int], in_dram: bool = False
    ) -> np.ndarray:
        """Return the operand, with size 1 along the loops that do not move it."""
        shape = [e if stride else 1 for e, stride in zip(extents, operand.strides, strict=True)]
        memory = self._memories.holding(Space.DRAM, address) if in_dram else self._scratchpad
        return memory.array(address, operand.dtype.numpy, shape, operand.strides)

    def _custom(
        self, vector: isa.Vector, unit: isa.Unit, extents: Sequence[int], addresses: Sequence[int]
    ) -> None:
        if (function := self._memories.unit_functions.get(unit.name)) is None:
            raise Error(
                f"only a plugin knows what the unit '{unit.name}' computes. Give that one with "
                "--plugin, or only time the binary"
            )
        output, *inputs = (
            self._tile(operand, addresses[n], extents, n == vector.in_dram)
            for n, operand in enumerate(vector.operands)
        )
        pairs = zip(inputs, vector.inputs, strict=True)
        arrays = [np.array(tile, operand.dtype.compute.numpy) for tile, operand in pairs]
        axis = tuple(range(len(extents) - unit.whole, len(extents)))
        result = np.asarray(function(*arrays, axis=axis))
        if result.size != output.size or result.dtype.kind not in "biuf":
            raise Error(
                f"the unit '{unit.name}' gives {result.dtype} of shape {list(result.shape)}, where "
                f"numbers of shape {list(output.shape)} are needed"
            )
        output[...] = result.reshape(output.shape)

    def _transfer(
        self,
        transfer: isa.Load | isa.Store,
        extents: Sequence[int],
        starts: Sequence[int],
        addresses: Sequence[int],
    ) -> None:
        dtype = transfer.tile.dtype
        inside: list[Any] = []
        shape, strides, address = [], [], addresses[0]
        for axis, extent, start, stride in zip(
            transfer.axes, extents, starts, transfer.tensor.strides, strict=False
        ):
            first = min(max(0, -(start // axis.step)), extent)
            stop = max(first, min(extent, -((start - axis.limit) // axis.step)))
            inside.append(slice(first, stop))
            shape.append(stop - first)
            strides.append(stride * axis.step)
            address += (start + first * axis.step) * stride * dtype.size_bytes
        tile = self._scratchpad.array(addresses[1], dtype.numpy, extents, transfer.tile.strides)
        if isinstance(transfer, isa.Load) and shape != list(extents):
            tile[...] = scalar.from_literal(transfer.fill, dtype)
        tile = tile[(*inside, ...)]

        where: tuple[Any, ...] = (...,)
        if transfer.gather:
            # The index becomes an extra axis of the tensor; the axes that pick it go in front.
            indices = self._indices(transfer.gather, addresses[2], extents)
            picking = [axis for axis, s in enumerate(transfer.gather.indices.strides) if s]
            order = picking + [axis for axis in range(len(shape)) if axis not in picking]
            indices = indices.reshape([extents[a] for a in picking])[*(inside[a] for a in picking)]
            where = (indices, *np.indices(np.shape(indices), sparse=True))
            tile = tile.transpose(order)
            shape = [transfer.gather.limit, *(shape[axis] for axis in order)]
            strides = [transfer.gather.stride, *(strides[axis] for axis in order)]

        memory = self._memories.holding(transfer.space, address, isinstance(transfer, isa.Store))
        tensor = memory.array(address, dtype.numpy, shape, strides)
        passes = 1
        if isinstance(transfer, isa.Load):
            tile[...] = tensor[where]
            passes = transfer.group(self._number)[0] == self._number  # sharers fetch it once
        elif transfer.combiner is None:
            tensor[where] = tile
        else:
            passes = 2
            if transfer.gather:
                transfer.combiner.ufunc.at(tensor, where, tile)
            else:
                transfer.combiner.ufunc(tensor, tile, out=tensor)
        self.requested_bytes += passes * tile.nbytes * (transfer.space is Space.DRAM)

    def _indices(self, gather: isa.Gather, address: int, extents: Sequence[int]) -> np.ndarray:
        indices = self._tile(gather.indices, address, extents).astype(np.int64, order="C").ravel()
        outside = indices[(indices < 0) | (indices >= gather.limit)]
        if len(outside):
            raise Error(f"index {outside[0]} is outside 0..{gather.limit - 1}; check the inputs")
        self.indices.append(indices)
        return indices

    def _matmul(
        self, matmul: isa.Matmul, extents: Sequence[int], addresses: Sequence[int], accumulate: bool
    ) -> None:
        loops = {role: [i for i, r in enumerate(matmul.roles) if r is role] for role in Role}

        def grouped(operand: isa.Operand, address: int, *roles: Role) -> np.ndarray:
            order = [loop for role in roles for loop in loops[role]]
            shape, strides = [extents[i] for i in order], [operand.strides[i] for i in order]
            return self._scratchpad.array(address, operand.dtype.numpy, shape, strides)

        batch, m, n, k = (prod(extents[loop] for loop in loops[role]) for role in Role)
        result = grouped(matmul.result, addresses[0], Role.BATCH, Role.M, Role.N)
        lhs = grouped(matmul.lhs, addresses[1], Role.BATCH, Role.M, Role.K).reshape(batch, m, k)
        rhs = grouped(matmul.rhs, addresses[2], Role.BATCH, Role.K, Role.N).reshape(batch, k, n)
        # BLAS has no integers, but float64 holds every sum of narrow integers exactly.
        is_narrow = matmul.lhs.dtype.size_bytes == 1 and not matmul.lhs.dtype.is_float
        through = np.dtype(np.float64) if is_narrow else matmul.result.dtype.numpy
        sides = convert(lhs, through), convert(rhs, through)
        if self._memories.counts_zeros and matmul.counts_macs:
            live = np.count_nonzero(sides[0], 1) * np.count_nonzero(sides[1], 2)
            self.zero_macs += batch * m * n * k - int(live.sum())
        product = np.matmul(*sides) if matmul.counts_macs else skipping_zeros(np.matmul, *sides)
        if is_narrow:
            product = product.astype(np.int64).astype(result.dtype)
        if accumulate:
            result += product.reshape(result.shape)
        else:
            result[...] = product.reshape(result.shape)

    def _vector(
        self,
        vector: isa.Vector,
        extents: Sequence[int],
        starts: Sequence[int],
        addresses: Sequence[int],
        accumulate: bool,
    ) -> None:
        tiles = [
            self._tile(o, a, extents) for o, a in zip(vector.operands, addresses, strict=False)
        ]
        outputs, inputs = tiles[: len(vector.outputs)], tiles[len(vector.outputs) :]
        ramps = [
            scalar.ramp(s, r.slopes, extents) for s, r in zip(starts, vector.ramps, strict=False)
        ]
        if (body := self._bodies.get(id(vector))) is None:
            body = self._bodies[id(vector)] = _without_final_casts(vector)
        results = scalar.evaluate(body, inputs, ramps, convert)
        for tile, combiner, values in zip(outputs, vector.combiners, results, strict=True):
            reduced = tuple(axis for axis, size in enumerate(tile.shape) if size < extents[axis])
            if not combiner and not reduced:
                store(tile, values)
                continue
            values = values if combiner else convert(values, tile.dtype)
            values = np.broadcast_to(values, extents)
            if combiner:
                # Lanes add in a tree. numpy's one long chain would lose far more, so it adds wide.
                is_sum = combiner is scalar.Combiner.ADD and values.dtype == np.float32
                wide = np.float64 if is_sum and reduced else None
                values = combiner.ufunc.reduce(values, reduced, wide, keepdims=True)
                if accumulate:
                    values = combiner.ufunc(values, tile)
            else:  # the last write stands
                values = values[*(slice(-size, None) for size in tile.shape)]
            tile[...] = values
