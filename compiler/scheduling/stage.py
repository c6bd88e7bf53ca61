"""One op of a kernel, with its accesses in normal form."""

from dataclasses import dataclass
from functools import cached_property

from npucc.ir.box import Box, box_of
from npucc.ir.graph import Generic
from npucc.ir.isa import Role


@dataclass(frozen=True)
class Stage:
    op: Generic
    loops: tuple[str, ...]  # those longer than 1
    inputs: tuple[Box, ...]
    output: Box
    is_stored: bool
    sources: tuple[Box, ...]  # for each input, its own tile or one of which it is a slice

    @staticmethod
    def of(op: Generic, is_stored: bool) -> "Stage":
        extents = dict(op.loops)
        loops = tuple(loop for loop, extent in op.loops if extent > 1)
        inputs = tuple(box_of(access, extents) for access in op.inputs)
        inputs = inputs if op.unit else tuple(box.in_whole_runs() for box in inputs)
        return Stage(op, loops, inputs, box_of(op.output, extents), is_stored, inputs)

    @cached_property
    def reduced(self) -> frozenset[str]:
        return frozenset(self.loops) - self.output.loops

    @cached_property
    def reads(self) -> tuple[Box, ...]:
        """The tiles that it needs, indices ahead of what they look up."""
        indices = [box.indices for box in (*self.inputs, self.output) if box.indices]
        return (*indices, *(box for box in self.sources if box is not self.in_dram))

    @property
    def in_dram(self) -> Box | None:
        """The input that a unit reads where it lies."""
        unit = self.op.unit
        return self.sources[unit.in_dram] if unit and unit.in_dram is not None else None

    def role(self, loop: str, swapped: bool = False) -> Role:
        """Return what `loop` is to this contraction."""
        lhs, rhs = self.inputs[::-1] if swapped else self.inputs
        if loop in self.reduced:
            return Role.K
        if loop not in rhs.loops:
            return Role.M
        return Role.BATCH if loop in lhs.loops else Role.N
