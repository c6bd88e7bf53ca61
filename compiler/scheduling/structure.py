"""What a kernel allows, whatever the tile sizes: which loops can be tiled, and around what."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from npucc.compiler.scheduling.masks import live_conditions, without_mask
from npucc.compiler.scheduling.online import Online, find_online
from npucc.compiler.scheduling.shared_loads import with_shared_loads
from npucc.compiler.scheduling.stage import Stage
from npucc.ir.affine import Affine
from npucc.ir.box import Box, box_of
from npucc.ir.graph import ARGUMENT, Kernel, Location
from npucc.ir.view import Value


@dataclass(frozen=True)
class Group:
    """A group of loops that every tile treats alike, which are tiled as one.

    The last is fastest.
    """

    loops: tuple[str, ...]
    scope: range  # the stages that run inside it
    is_reduction: bool
    can_split: bool = False  # across cores
    online: Online | None = None  # set if stages inside use a maximum that is still growing
    live: tuple[Affine, ...] = ()  # points where any of these is negative add nothing
    has_table: bool = False  # bounds differ along it, so it goes outermost, one iteration a tile
    uncut: tuple[str, ...] = ()  # its last loops, along which one lookup's index stays the same

    @property
    def skippable(self) -> tuple[Affine, ...]:
        """The conditions of a mask that bound which of its tiles are needed."""
        conditions = self.live if len(self.loops) == 1 else ()
        return tuple(each for each in conditions if self.loops[0] in each.variables)


class Structure:
    def __init__(self, kernel: Kernel, online: bool = True) -> None:
        self.kernel, self._online = kernel, online
        self.extents = {loop: extent for loop, extent in kernel.extents.items() if extent > 1}
        self.bounds = {bound.loop: bound for bound in kernel.bounds if bound.loop}
        self.table_loops = {loop for bound in kernel.bounds for loop in bound.table_loops}
        apart = [Stage.of(op, op.result in kernel.results) for op in kernel.stages]
        self.stages = with_shared_loads(apart)
        self.producers = {stage.output: number for number, stage in enumerate(self.stages)}
        self.readers: dict[Box, list[int]] = {}
        for number, stage in enumerate(self.stages):
            for box in stage.reads:
                self.readers.setdefault(box, []).append(number)
        self.loads = tuple(box for box in self.readers if box not in self.producers)
        # Schedules number the loads as if none were shared, so a shared one has several numbers.
        sources = {
            alone: source
            for each, stage in zip(apart, self.stages, strict=True)
            for alone, source in zip(each.reads, stage.reads, strict=True)
        }
        self.numbered_loads = tuple(box for box in sources.values() if box not in self.producers)

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        """The loops that can be tiled: parallel groups, then reductions from the outside in."""
        boxes = [*self.loads, *self.producers]
        boxes += [box_of(b.table, self.kernel.extents) for b in self.kernel.bounds if b.table]
        # The pages of a ragged sum and the places in a page are cut as one, between pages.
        summed = {loop for stage in self.stages for loop in stage.reduced}
        pages = {box.indices for box in self.loads if box.indices and box.indices.loops & summed}
        pages = {box for box in pages if not box.loops.isdisjoint(self.bounds)}
        alike: dict[tuple[bool, ...], list[str]] = {}
        unit = self.kernel.stages[0].unit
        for loop in list(self.extents)[: len(self.extents) - (unit.whole if unit else 0)]:
            moves = (loop in b.loops and not (b in pages and loop in summed) for b in boxes)
            signature = (*moves, *(loop in s.loops for s in self.stages), self._may_collide(loop))
            alike.setdefault(signature, []).append(loop)
        found = [
            _cut_between(group, pages) for loops in alike.values() if (group := self._group(loops))
        ]
        found.sort(key=lambda group: (not group.has_table, group.is_reduction, -len(group.scope)))
        groups: list[Group] = []
        for group in found:
            if all(self._can_enclose(outer, group) for outer in groups):
                groups.append(group)
        return tuple(groups)

    @cached_property
    def follows_tables(self) -> bool:
        """Whether the loops along which bounds differ can be tiled, as any schedule needs."""
        tiled = {loop for group in self.groups for loop in group.loops}
        return self.table_loops & self.extents.keys() <= tiled

    @cached_property
    def likely_extents(self) -> list[dict[str, int]]:
        """The extents that the bounds are likely to leave, shortest first. A schedule suits all."""
        bounds = self.bounds.values()
        likely = []
        for number in range(max((len(bound.typical) for bound in bounds), default=1) or 1):
            sizes = {
                b.loop: b.typical[min(number, len(b.typical) - 1)] for b in bounds if b.typical
            }
            for bound in (each for each in bounds if each.live_entries):
                sizes |= dict.fromkeys(sorted(bound.table_loops)[:1], bound.live_entries)
            likely.append({n: max(min(sizes.get(n, x), x), 1) for n, x in self.extents.items()})
        return likely

    def _group(self, loops: Sequence[str]) -> Group | None:
        loop = loops[0]
        having = [number for number, stage in enumerate(self.stages) if loop in stage.loops]
        reducing = [self.stages[number] for number in having if loop in self.stages[number].reduced]
        if not reducing:
            # A stage without the loop is just repeated, but a store must not be.
            if any(stage.is_stored and loop not in stage.loops for stage in self.stages):
                return None
            everything = range(len(self.stages))
            group = Group(self._in_memory_order(loops), everything, False)
            can_split = not (self._may_collide(loop) or self.stages[0].in_dram)
            return replace(group, can_split=can_split, has_table=loop in self.table_loops)
        if loop in self.table_loops:
            return None
        scope = range(having[0], having[-1] + 1)
        if len(having) < len(scope):
            return None
        group = Group(self._in_memory_order(loops), scope, is_reduction=True)
        if not any(r in scope for stage in reducing for r in self.readers.get(stage.output, ())):
            if len(scope) == 1:
                return group
            return replace(group, live=live_conditions(self.stages[scope.start : scope.stop], loop))
        online = find_online(self.stages, self.readers, loops, scope) if self._online else None
        return replace(group, online=online, live=online.live) if online else None

    def _may_collide(self, loop: str) -> bool:
        """Return whether only scattered indices keep the writes along `loop` apart."""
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
        boxes = [box for box in (*stored, *self.loads) if box.loops.issuperset(loops)]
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

    @cached_property
    def unmasked(self) -> dict[int, tuple[Group, Stage]]:
        """For each stage that applies a mask, its simpler form for tiles with no masked point."""
        return {
            number: (group, stage)
            for group in self.groups
            # A launch argument masks the few scores of a decoding step, whose time is their loads'.
            if group.skippable and not any(ARGUMENT in each.variables for each in group.skippable)
            for number in group.scope
            if not self.stages[number].op.combiner
            and (stage := without_mask(self.stages[number], group.skippable))
        }

    def crosses_queues(self, box: Box, on_array: Sequence[bool]) -> bool:
        """Return whether one queue fills this tile and another uses it, which is worth a ring."""
        if box not in self.producers or self.stages[self.producers[box]].is_stored:
            return True
        return any(on_array[r] != on_array[self.producers[box]] for r in self.readers.get(box, ()))

    def first_stage_using(self, box: Box) -> int:
        return self.producers[box] if box in self.producers else self.readers[box][0]


def _cut_between(group: Group, pages: Collection[Box]) -> Group:
    paged = tuple(loop for loop in group.loops if any(loop in box.loops for box in pages))
    if not paged:
        return group
    uncut = tuple(loop for loop in group.loops if loop not in paged)
    return replace(group, loops=paged + uncut, uncut=uncut)


def anonymous(kernel: Kernel) -> tuple[Kernel, Mapping[Value, Value]]:
    """Return the kernel without its names and locations, so that equal layers compare equal.

    Also gives each of its values' new names.
    """

    def renamed(prefix: str, values: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
        return ((value, replace(value, name=f"{prefix}{n}")) for n, value in enumerate(values))

    names = dict(renamed("tmp", [op.result for op in kernel.stages]))
    names.update(renamed("in", kernel.operands))
    names.update(renamed("out", kernel.results))
    names.update(renamed("next", [constant for constant, _ in kernel.prefetches]))
    names.update(renamed("next_copy", [copy for _, copy in kernel.prefetches]))
    shared = kernel.renamed(names)
    stages = tuple(replace(op, location=Location()) for op in shared.stages)
    return replace(shared, stages=stages), names
