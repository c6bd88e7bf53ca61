"""The one emitter: a scheduled kernel becomes loops, buffers, transfers and computation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, dropwhile
from math import prod

from npucc.compiler.scheduling.structure import Group, Stage, Structure
from npucc.compiler.tile_passes.window import Window
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.box import Box
from npucc.ir.graph import Kernel
from npucc.ir.isa import Arithmetic
from npucc.ir.schedule import Engine, Nest, Schedule
from npucc.ir.tile import CORE, Alloc, Block, For, Statement

_PART = "part"  # which share of the kernel a core takes


def emit_kernel(kernel: Kernel, schedule: Schedule, cores: int) -> Block:
    """The body of the kernel's function, with no synchronisation and no addresses yet."""
    return _Emitter(Structure(kernel), schedule).emit(cores)


@dataclass(frozen=True)
class _Loop:
    """A nest, as the hardware loop that a core runs over its share of the tiles."""

    nest: Nest
    group: Group
    counter: str
    first: Affine
    stop: Affine
    steps: int  # at most

    @property
    def step_number(self) -> Affine:
        return Affine.of(self.counter) - self.first

    def moves(self, box: Box) -> bool:
        return self.nest.loops[0] in box.loops


class _Emitter:
    def __init__(self, structure: Structure, schedule: Schedule) -> None:
        self._structure, self._schedule = structure, schedule
        self._on_array = [engine is not Engine.VECTOR for engine in schedule.engines]
        self._tiles = structure.extents | dict(schedule.tiles)
        self._starts = dict.fromkeys(structure.extents, Affine())
        self._sizes = {loop: Affine(extent) for loop, extent in structure.extents.items()}
        self._buffers: dict[Box, str] = {}
        self._stored: set[Box] = set()
        self._names = {CORE, _PART, *(v.name for v in structure.kernel.operands)}
        self._names |= {value.name for value in structure.kernel.results}
        self._window = Window(self._tiles, self._starts, self._sizes, self._buffers)

    def emit(self, cores: int) -> Block:
        block: list[Statement] = []
        parts = prod(nest.cores for nest in self._schedule.nests)
        loops, parts_inside = [], parts
        for nest in self._schedule.nests:
            parts_inside //= nest.cores
            loops.append(self._share(nest, parts, parts_inside, block))
        block += self._stages(range(len(self._structure.stages)), [], loops)
        if cores == 1:
            return tuple(block)
        return (For(_PART, Affine.of(CORE), Affine(parts), cores, tuple(block)),)

    def _share(self, nest: Nest, parts: int, parts_inside: int, block: list[Statement]) -> _Loop:
        """Work out which of the nest's tiles are this core's."""
        group = next(group for group in self._structure.groups if nest.loops[0] in group.loops)
        name = "".join(nest.loops)
        tile_count = prod(map(self._tile_count, nest.loops))
        share = self._digit(
            f"{name}_part", Affine.of(_PART), parts, parts_inside, nest.cores, block
        )
        steps, remainder = divmod(tile_count, nest.cores)
        first, stop = share * steps, share * steps + steps
        if remainder:
            cores = Affine(nest.cores)
            first = self._set(f"{name}_first", Arithmetic.DIV, share * tile_count, cores, block)
            stop = self._set(f"{name}_stop", Arithmetic.DIV, (share + 1) * tile_count, cores, block)
        return _Loop(nest, group, self._fresh(name), first, stop, steps + bool(remainder))

    def _stages(
        self, numbers: range, outer: Sequence[_Loop], inner: Sequence[_Loop]
    ) -> list[Statement]:
        """Code for some stages, inside the `outer` loops, with the `inner` ones still to open."""
        block: list[Statement] = []
        number = numbers.start
        while number < numbers.stop:
            loop = next((loop for loop in inner if number in loop.group.scope), None)
            scope = loop.group.scope if loop else range(number, number + 1)
            for inside in scope:
                unopened = [other for other in inner if inside in other.group.scope]
                block += self._hoisted(self._structure.stages[inside], outer, unopened)
            if loop:
                body = self._place_tile(loop)
                body += self._stages(scope, [*outer, loop], [x for x in inner if x is not loop])
                block.append(For(loop.counter, loop.first, loop.stop, 1, tuple(body)))
            else:
                block.append(self._compute(number, outer))
            block += self._finished_stores(scope, outer)
            number = scope.stop
        return block

    def _hoisted(
        self, stage: Stage, outer: Sequence[_Loop], unopened: Sequence[_Loop]
    ) -> Iterator[Statement]:
        """The stage's buffers and loads that no loop further in would change."""
        for box in stage.reads:
            is_due = box in self._structure.loads and box not in self._buffers
            if is_due and not any(loop.moves(box) for loop in unopened):
                yield from self._load(box, outer)
        is_due = all(loop.nest.loops[0] in stage.reduced for loop in unopened)
        if is_due and stage.output not in self._buffers:
            yield self._alloc(stage.output, self._depth(stage.output, outer))

    def _load(self, box: Box, outer: Sequence[_Loop]) -> Iterator[Statement]:
        repeating = list(dropwhile(lambda loop: loop.moves(box) or loop.steps == 1, outer))
        if not repeating or self._structure.loads.index(box) not in self._schedule.retained:
            yield self._alloc(box, self._depth(box, outer))
            yield self._window.load(box)
            return
        # The ring holds a whole round of tiles, so only the first round has to load them.
        yield self._alloc(box, prod(loop.steps for loop in repeating if loop.moves(box)))
        rounds_done = Affine.sum(loop.step_number for loop in repeating if not loop.moves(box))
        yield For(self._fresh("once"), rounds_done, Affine(1), 1, (self._window.load(box),))

    def _depth(self, box: Box, outer: Sequence[_Loop]) -> int:
        if not self._structure.crosses_queues(box, self._on_array):
            return 1
        return min(self._schedule.depth, prod(loop.steps for loop in outer if loop.moves(box)))

    def _alloc(self, box: Box, depth: int) -> Alloc:
        name = self._buffers[box] = self._fresh(f"{box.value.name}_tile")
        return Alloc(
            name, tuple(axis.size(self._tiles) for axis in box.axes), box.value.dtype, depth
        )

    def _compute(self, number: int, outer: Sequence[_Loop]) -> isa.Command:
        stage, engine = self._structure.stages[number], self._schedule.engines[number]
        accumulate = Affine.sum(x.step_number for x in outer if x.nest.loops[0] in stage.reduced)
        if engine is Engine.VECTOR:
            return self._window.vector(stage, accumulate)
        return self._window.matmul(stage, engine is Engine.ARRAY_SWAPPED, accumulate)

    def _finished_stores(self, scope: range, outer: Sequence[_Loop]) -> Iterator[Statement]:
        for stage in (self._structure.stages[number] for number in scope):
            is_finished = not any(loop.nest.loops[0] in stage.reduced for loop in outer)
            if stage.is_stored and is_finished and stage.output not in self._stored:
                self._stored.add(stage.output)
                yield self._window.store(stage)

    def _place_tile(self, loop: _Loop) -> list[Statement]:
        """Turn the loop's counter into each of its loops' start and size."""
        block: list[Statement] = []
        tile_count = tiles_inside = prod(map(self._tile_count, loop.nest.loops))
        for name in loop.nest.loops:
            extent, tile, radix = (
                self._structure.extents[name],
                self._tiles[name],
                self._tile_count(name),
            )
            tiles_inside //= radix
            number = self._digit(
                name, Affine.of(loop.counter), tile_count, tiles_inside, radix, block
            )
            self._starts[name], self._sizes[name] = number * tile, Affine(tile)
            if extent % tile:
                left = Affine(extent) - number * tile
                self._sizes[name] = self._set(
                    f"{name}_size", Arithmetic.MIN, left, Affine(tile), block
                )
        return block

    def _digit(
        self, name: str, number: Affine, limit: int, weight: int, radix: int, block: list[Statement]
    ) -> Affine:
        """number // weight % radix, for a number below `limit`."""
        if radix == 1:
            return Affine()
        if weight > 1:
            number = self._set(name, Arithmetic.DIV, number, Affine(weight), block)
        if weight * radix < limit:
            number = self._set(name, Arithmetic.MOD, number, Affine(radix), block)
        return number

    def _set(
        self, name: str, arithmetic: Arithmetic, left: Affine, right: Affine, block: list[Statement]
    ) -> Affine:
        name = self._fresh(name)
        block.append(isa.Set(name, arithmetic, left, right))
        return Affine.of(name)

    def _tile_count(self, loop: str) -> int:
        return -(-self._structure.extents[loop] // self._tiles[loop])

    def _fresh(self, stem: str) -> str:
        numbered = (f"{stem}_{number}" for number in count(1))
        name = (
            stem if stem not in self._names else next(n for n in numbered if n not in self._names)
        )
        self._names.add(name)
        return name
