"""What a kernel allows, whatever the tile sizes: which loops can be tiled, and around what."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from npucc.ir.box import Box, box_of
from npucc.ir.graph import Generic, Kernel, Location
from npucc.ir.isa import Role
from npucc.ir.view import Value


@dataclass(frozen=True)
class Stage:
    op: Generic
    loops: tuple[str, ...]  # those longer than 1
    inputs: tuple[Box, ...]
    output: Box
    is_stored: bool

    @cached_property
    def reduced(self) -> frozenset[str]:
        return frozenset(self.loops) - self.output.loops

    @cached_property
    def reads(self) -> tuple[Box, ...]:
        """The tiles that it needs, indices ahead of what they look up."""
        indices = [box.indices for box in (*self.inputs, self.output) if box.indices]
        return (*indices, *self.inputs)

    def role(self, loop: str, swapped: bool = False) -> Role:
        """What `loop` is to this contraction."""
        lhs, rhs = self.inputs[::-1] if swapped else self.inputs
        if loop in self.reduced:
            return Role.K
        if loop not in rhs.loops:
            return Role.M
        return Role.BATCH if loop in lhs.loops else Role.N


@dataclass(frozen=True)
class Group:
    """Loops that every tile treats alike, so that they can be tiled as one. The last is fastest."""

    loops: tuple[str, ...]
    scope: range  # the stages that run inside it
    is_reduction: bool
    can_split: bool = False  # across cores


class Structure:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.extents = {loop: extent for loop, extent in kernel.extents.items() if extent > 1}
        self.stages = tuple(_stage(op, kernel.results) for op in kernel.stages)
        self.producers = {stage.output: number for number, stage in enumerate(self.stages)}
        self.readers: dict[Box, list[int]] = {}
        for number, stage in enumerate(self.stages):
            for box in stage.reads:
                self.readers.setdefault(box, []).append(number)
        self.loads = tuple(box for box in self.readers if box not in self.producers)

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        """The loops that can be tiled: parallel groups, then reductions from the outside in."""
        boxes = (*self.loads, *self.producers)
        alike: dict[tuple[bool, ...], list[str]] = {}
        for loop in self.extents:
            signature = (*(loop in b.loops for b in boxes), *(loop in s.loops for s in self.stages))
            signature += (self._may_collide(loop),)
            alike.setdefault(signature, []).append(loop)
        found = [group for loops in alike.values() if (group := self._group(loops))]
        found.sort(key=lambda group: (group.is_reduction, -len(group.scope)))
        groups: list[Group] = []
        for group in found:
            if all(self._can_enclose(outer, group) for outer in groups):
                groups.append(group)
        return tuple(groups)

    def _group(self, loops: Sequence[str]) -> Group | None:
        loop = loops[0]
        having = [number for number, stage in enumerate(self.stages) if loop in stage.loops]
        reducing = [self.stages[number] for number in having if loop in self.stages[number].reduced]
        if not reducing:
            # A stage without the loop is just repeated, but a store must not be.
            if any(stage.is_stored and loop not in stage.loops for stage in self.stages):
                return None
            everything = range(len(self.stages))
            return Group(
                self._in_memory_order(loops), everything, False, not self._may_collide(loop)
            )
        scope = range(having[0], having[-1] + 1)
        reads_unfinished = any(
            reader in scope for stage in reducing for reader in self.readers.get(stage.output, ())
        )
        if reads_unfinished or len(having) < len(scope):
            return None
        return Group(self._in_memory_order(loops), scope, True)

    def _may_collide(self, loop: str) -> bool:
        """Whether only scattered indices keep the writes along `loop` apart."""
        axes = (axis for stage in self.stages for axis in stage.output.axes)
        return any(not axis.stride and loop in axis.coord.variables for axis in axes)

    def _can_enclose(self, outer: Group, inner: Group) -> bool:
        shared = [self.stages[number] for number in inner.scope if number in outer.scope]
        if 0 < len(shared) < len(inner.scope):
            return False
        # A sum that is kept across `outer` must not be cut into tiles by `inner`.
        return not any(
            outer.loops[0] in s.reduced and inner.loops[0] not in s.reduced for s in shared
        )

    def _in_memory_order(self, loops: Sequence[str]) -> tuple[str, ...]:
        stored = [stage.output for stage in self.stages if stage.is_stored]
        boxes = [box for box in (*stored, *self.loads) if loops[0] in box.loops]
        if not boxes:
            return tuple(loops)
        strides = boxes[0].loop_strides(self.extents)
        # The taps of a window go innermost, where they are cut last: whole, they share its tile.
        is_reduction = any(loops[0] in stage.reduced for stage in self.stages)
        taps = {
            loop
            for axis in boxes[0].axes
            if axis.is_window and is_reduction
            for loop in axis.coord.variables
        }
        return tuple(sorted(loops, key=lambda loop: (loop in taps, -abs(strides[loop]))))

    def crosses_queues(self, box: Box, on_array: Sequence[bool]) -> bool:
        """Whether one queue fills this tile and another uses it, so that it is worth a ring."""
        if box not in self.producers or self.stages[self.producers[box]].is_stored:
            return True
        return any(on_array[r] != on_array[self.producers[box]] for r in self.readers.get(box, ()))

    def first_stage_using(self, box: Box) -> int:
        return self.producers[box] if box in self.producers else self.readers[box][0]


def _stage(op: Generic, results: Sequence[Value]) -> Stage:
    extents = dict(op.loops)
    return Stage(
        op,
        loops=tuple(loop for loop, extent in op.loops if extent > 1),
        inputs=tuple(box_of(access, extents) for access in op.inputs),
        output=box_of(op.output, extents),
        is_stored=op.result in results,
    )


def anonymous(kernel: Kernel) -> tuple[Kernel, Mapping[Value, Value]]:
    """The kernel without its names and locations, so that equal layers compare equal.

    Also gives each of its values' new names.
    """

    def renamed(prefix: str, values: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
        return ((value, replace(value, name=f"{prefix}{n}")) for n, value in enumerate(values))

    names = dict(renamed("tmp", [op.result for op in kernel.stages]))
    names.update(renamed("in", kernel.operands))
    names.update(renamed("out", kernel.results))
    stages = tuple(replace(op.rewrite({}, names), location=Location()) for op in kernel.stages)
    return Kernel(stages, tuple(names[value] for value in kernel.results), kernel.schedule), names
