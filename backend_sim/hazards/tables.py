"""What each instruction touches, and whose memory that is, as tables for compiled code.

All memories share one range of addresses here: each space has a window of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npucc.backend_sim.hazards import state
from npucc.backend_sim.hazards.shadow import ANYONE
from npucc.ir import isa
from npucc.ir.binary import Binary
from npucc.ir.manifest import Allocation, Layer, Tensor
from npucc.ir.space import Space


def window(space: Space) -> int:
    return list(Space).index(space) * state.WINDOW_BYTES


@dataclass(frozen=True)
class Access:
    """One instruction's reading or writing of one of its operands."""

    pc: int
    instruction: isa.Command
    position: int  # in the instruction's `operands`
    mode: int

    @property
    def operand(self) -> isa.Operand:
        return self.instruction.operands[self.position]

    @property
    def is_write(self) -> bool:
        return self.mode == state.WRITES

    @property
    def far_space(self) -> Space | None:
        """The space of a transfer's tensor; None for what is in the core's own scratchpad."""
        if isinstance(self.instruction, isa.Transfer) and self.position == 0:
            return self.instruction.space
        return None


class Actor(NamedTuple):
    access: Access
    core: int
    layer: int


class Survey:
    """A binary's accesses and buffers. Owner n is allocation n - 1; tiles come after those."""

    def __init__(self, binary: Binary) -> None:
        self.manifest, self.config = binary.manifest, binary.config
        self.accesses = [
            Access(pc, instruction, position, mode)
            for pc, instruction in enumerate(binary.code)
            if isinstance(instruction, isa.Command)
            for position, mode in _uses(instruction)
        ]
        labels = dict.fromkeys(access.operand.buffer for access in self.accesses)
        self._labels = {label: number for number, label in enumerate(labels)}
        self._tensors = {a.name: n for n, a in enumerate(self.manifest.allocations, 1)}
        rows = [self._row(access) for access in self.accesses]
        pcs = [access.pc for access in self.accesses]
        self.tables = state.Tables(
            first_access=np.searchsorted(pcs, range(len(binary.code) + 1)).astype(np.int64),
            accesses=np.array(rows, np.int64).reshape(-1, state.ACCESS_WORDS),
            owners=np.array(
                [self._owners(*each) for each in enumerate(self.manifest.layers)], np.int64
            ).reshape(len(self.manifest.layers), len(labels)),
            tensors=self._tensor_rows(),
        )

    def actor(self, number: int) -> Actor:
        rest, access = divmod(number, len(self.accesses))
        layer, core = divmod(rest, self.config.cores)
        return Actor(self.accesses[access], core, layer)

    def allocation(self, actor: Actor) -> Allocation | None:
        """Return the tensor that an access means, unless it means a tile."""
        owner = self.tables.owners[actor.layer, self._labels[actor.access.operand.buffer]]
        allocations = self.manifest.allocations
        return allocations[owner - 1] if 0 < owner <= len(allocations) else None

    def port_owner(self, port: Tensor, is_input: bool) -> int:
        """Return the allocation that holds an input when the program starts, or an output at its
        end.
        """
        there = [
            each
            for each in self.manifest.allocations
            if (each.space, each.address) == (Space.DRAM, port.address) and each.size_bytes
        ]
        there.sort(key=lambda each: each.first_layer if is_input else -each.last_layer)
        return self._tensors[there[0].name] if there else ANYONE

    def named_owner(self, name: str) -> int:
        return self._tensors.get(name, ANYONE)

    def space_bytes(self, space: Space | None) -> int:
        scratchpad_bytes = self.config.scratchpad.size_bytes
        return {
            None: scratchpad_bytes,
            Space.DRAM: self.manifest.dram_bytes,
            Space.SCRATCHPADS: scratchpad_bytes * self.config.cores,
            Space.DISTRIBUTED: scratchpad_bytes * self.config.cores,
            Space.SHARED: self.manifest.shared_bytes,
        }[space]

    def _owners(self, number: int, layer: Layer) -> list[int]:
        # A layer that says what its labels stand for keeps the others to itself, as tiles.
        tensors = self._tensors
        first_tile = len(self.manifest.allocations) + 1
        if layer.tensors:
            tensors = {label: tensors.get(name, ANYONE) for label, name in layer.tensors.items()}
            first_tile += (number + 1) * len(self._labels)
        return [
            tensors.get(label, first_tile + position) if label else ANYONE
            for label, position in self._labels.items()
        ]

    def _tensor_rows(self) -> np.ndarray:
        spans: dict[str, tuple[int, int, int, int]] = {}
        for each in self.manifest.allocations:  # a tensor in pieces has several of one name
            start = window(each.space) + _bounded(each.address)
            span = start, start + _bounded(each.size_bytes), each.first_layer, each.last_layer
            old = spans.get(each.name, span)
            low, high, first, last = zip(old, span, strict=True)
            spans[each.name] = min(low), max(high), _bounded(min(first)), _bounded(max(last))
        rows = [(0, 0, 0, 0), *(spans[each.name] for each in self.manifest.allocations)]
        return np.array(rows, np.int64)

    @cached_property
    def _has_bounds(self) -> bool:
        return any(layer.has_variable_work for layer in self.manifest.layers)

    def _row(self, access: Access) -> list[int]:
        instruction, operand, space = access.instruction, access.operand, access.far_space
        size_bytes, rank = operand.dtype.size_bytes, len(operand.strides)
        row = [0] * state.ACCESS_WORDS
        row[state.MODE], row[state.POSITION], row[state.RANK] = access.mode, access.position, rank
        row[state.LABEL], row[state.ELEMENT_BYTES] = self._labels[operand.buffer], size_bytes
        row[state.WINDOW] = window(space or Space.SCRATCHPADS)
        row[state.SPACE_BYTES] = _bounded(self.space_bytes(space))
        row[state.IS_FAR], row[state.ROWS] = space is not None, 1
        row[state.IS_IN_SCRATCHPAD] = space in (None, Space.SCRATCHPADS)
        if space is Space.DRAM:
            row[state.CONSTANT_BYTES] = _bounded(self.manifest.constant_bytes)
        row[state.STRIDES : state.STRIDES + rank] = (
            _bounded(stride * size_bytes) for stride in operand.strides
        )
        if isinstance(instruction, isa.Transfer):
            # Padding is not in the tensor, and a STORE does not read it from its tile.
            row[state.IS_CLIPPED] = access.position <= isinstance(instruction, isa.Store)
            row[state.STEPS : state.STEPS + rank] = (axis.step for axis in instruction.axes)
            row[state.LIMITS : state.LIMITS + rank] = (axis.limit for axis in instruction.axes)
            if instruction.gather and space:  # without data, it may touch any row
                row[state.ROWS] = instruction.gather.limit
                if access.mode == state.READS and self._has_bounds:
                    row[state.MODE] = state.READS_SOME
                row[state.ROW_STRIDE] = _bounded(instruction.gather.stride * size_bytes)
        return row


def _uses(command: isa.Command) -> Iterator[tuple[int, int]]:
    """Yield the position and mode of each access, reads first."""
    match command:
        case isa.Load():
            written, merged = [1], []
        case isa.Store():
            written, merged = [0], [(0, state.READS)] if command.combiner else []
        case isa.Matmul():
            written, merged = [0], [(0, state.READS_IF_ACCUMULATING)]
        case isa.Vector():
            written = list(range(len(command.outputs)))
            merged = [(n, state.READS_IF_ACCUMULATING) for n in written if command.combiners[n]]
    # What a unit reads in DRAM is a constant, which nothing can write.
    unread = [*written, command.in_dram] if isinstance(command, isa.Vector) else written
    yield from ((n, state.READS) for n in range(len(command.operands)) if n not in unread)
    yield from merged
    yield from ((n, state.WRITES) for n in written)


def _bounded(number: int) -> int:
    """Clamp a number far beyond any memory, yet so that sums cannot overflow."""
    limit = state.WINDOW_BYTES // 4
    return max(-limit, min(number, limit))
