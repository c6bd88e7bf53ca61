"""A schedule's nests as hardware loops: which tiles a core visits, and where each one lies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from npucc.compiler.scheduling.structure import Group, Structure
from npucc.compiler.tile_passes.limits import Limits
from npucc.compiler.tile_passes.names import Block, Names
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.box import Box
from npucc.ir.graph import ARGUMENTS
from npucc.ir.isa import Arithmetic
from npucc.ir.schedule import Nest, Schedule
from npucc.ir.tile import For


@dataclass(frozen=True)
class Loop:
    """A nest, as the loop that a core runs over its share of the tiles."""

    nest: Nest
    group: Group
    counter: str
    first: Affine
    stop: Affine
    steps: int  # at most
    is_uniform: bool  # it always takes that many
    share: Affine  # which of the nest's cores this is
    is_bounded: bool  # then `first` and `stop` are known only as it is opened

    @property
    def step_number(self) -> Affine:
        return Affine.of(self.counter) - self.first

    def moves(self, box: Box) -> bool:
        return self.nest.loops[0] in box.loops


class Grid:
    """Where every loop of the kernel stands, as the hardware loops are opened."""

    def __init__(self, structure: Structure, schedule: Schedule, names: Names) -> None:
        self._structure, self._schedule, self._names = structure, schedule, names
        self.tiles = structure.extents | dict(schedule.tiles)
        self.numbers = dict.fromkeys(structure.extents, Affine())
        self.sizes = {loop: Affine(extent) for loop, extent in structure.extents.items()}
        self.parts = schedule.cores
        self.extents = dict(self.sizes)  # as far as the bounds let each loop run
        self.limits = Limits(structure.kernel, names)
        self._counts = {loop: Affine(self._tile_count([loop])) for loop in structure.extents}
        self._waiting = sorted(structure.kernel.bounds, key=lambda bound: bool(bound.loop))
        self._entered = structure.kernel.extents.keys() - structure.extents.keys()

    def within_bounds(self, inner: Callable[[], Block]) -> Block:
        """Apply the bounds whose tables can now be read. Skip `inner` if one leaves it no work."""
        bound = next((each for each in self._waiting if each.table_loops <= self._entered), None)
        if bound is None:
            return inner()
        self._waiting.remove(bound)
        block: Block = []
        positions = dict.fromkeys(self._entered, Affine()) | self.numbers
        size, loop = self.limits.size(block, bound, positions), bound.loop
        if loop:
            self.extents[loop] = self.sizes[loop] = size
        body, stages = self.within_bounds(inner), self._structure.stages
        is_summed = any(loop in stage.reduced for stage in stages)
        is_optional = not loop or all(loop in s.output.loops for s in stages if s.is_stored)
        if not bound.may_be_empty or is_summed or not is_optional:
            return block + body
        self._names.once_if(block, size, body, self._names.fresh("once"), Affine())
        return block

    def open(self, block: Block, loop: Loop) -> Loop:
        """Return the loop over just the tiles that its bounds and masks leave to this core."""
        if loop.is_bounded:
            define, name = self._names.define, loop.counter
            for each in sorted(self._structure.bounds.keys() & loop.nest.loops):
                tile = self.tiles[each]
                self._counts[each] = define(
                    block, f"{each}_count", Arithmetic.DIV, self.extents[each] + tile - 1, tile
                )
            counts = [self._counts[each] for each in loop.nest.loops]
            first, stop = (
                self._names.product(block, name, [share, *counts])
                for share in (loop.share, loop.share + 1)
            )
            if loop.nest.cores > 1:
                first = define(block, f"{name}_first", Arithmetic.DIV, first, loop.nest.cores)
                stop = define(block, f"{name}_stop", Arithmetic.DIV, stop, loop.nest.cores)
            loop = replace(loop, first=first, stop=stop)
        return self._without_masked(block, loop)

    def share_out(self, block: Block, part: Affine) -> list[Loop]:
        """Work out which tiles of each nest are this core's."""
        loops, parts_inside = [], self.parts
        for nest in self._schedule.nests:
            parts_inside //= nest.cores
            name, tile_count = "".join(nest.loops), self._tile_count(nest.loops)
            share = self._digit(block, f"{name}_part", part, self.parts, parts_inside, nest.cores)
            steps, remainder = divmod(tile_count, nest.cores)
            first, stop = share * steps, share * steps + steps
            is_bounded = not self._structure.bounds.keys().isdisjoint(nest.loops)
            if remainder and not is_bounded:
                first, stop = (
                    self._names.define(
                        block, f"{name}_{end}", Arithmetic.DIV, n * tile_count, nest.cores
                    )
                    for end, n in (("first", share), ("stop", share + 1))
                )
            group = next(g for g in self._structure.groups if nest.loops[0] in g.loops)
            counter = self._names.fresh(name)
            steps, is_uniform = steps + bool(remainder), not (remainder or is_bounded)
            loops.append(
                Loop(nest, group, counter, first, stop, steps, is_uniform, share, is_bounded)
            )
        return loops

    def _without_masked(self, block: Block, loop: Loop) -> Loop:
        """Return the loop over just the tiles that have a live point, or over one if none has."""
        if not self._schedule.skips_masked or not loop.group.skippable:
            return loop
        (name,), define = loop.nest.loops, self._names.define
        tile, first, stop = self.tiles[name], loop.first, loop.stop
        for condition in loop.group.skippable:
            slope = dict(condition.terms)[name]
            # The condition at the corner of tile 0 that is most likely to be live.
            best = Affine.sum(
                [condition.constant, *(self._corner(x, c) for x, c in condition.terms if x != name)]
            ) + max(slope, 0) * (tile - 1)
            margin = define(block, f"{name}_margin", Arithmetic.DIV, best, abs(slope) * tile)
            if slope < 0:
                stop = define(block, f"{name}_stop", Arithmetic.MIN, stop, margin + 1)
            else:
                first = define(block, f"{name}_first", Arithmetic.MAX, first, margin * -1)
        if first != loop.first:
            first = define(block, f"{name}_first", Arithmetic.MIN, first, loop.stop - 1)
            if loop.is_bounded:
                first = define(block, f"{name}_first", Arithmetic.MAX, first, loop.first)
        stop = define(block, f"{name}_stop", Arithmetic.MAX, stop, first + 1)
        if loop.is_bounded:
            stop = define(block, f"{name}_stop", Arithmetic.MIN, stop, loop.stop)
        return replace(loop, first=first, stop=stop, is_uniform=False)

    def masks_any(self, block: Block, conditions: Iterable[Affine]) -> Affine:
        """Define an index that is 1 if the current tile has a masked point, and else 0."""
        shortfall = Affine()
        for negated in (condition * -1 for condition in conditions):
            worst = Affine.sum([negated.constant, *(self._corner(x, c) for x, c in negated.terms)])
            shortfall = self._names.define(block, "shortfall", Arithmetic.MAX, worst, shortfall)
        return self._names.define(block, "is_border", Arithmetic.MIN, shortfall, 1)

    def _corner(self, loop: str, slope: int) -> Affine:
        """Return the greatest value of `slope * loop` in the current tile."""
        if loop in ARGUMENTS:
            return Affine.of(loop) * slope
        if loop not in self.tiles:
            return Affine()
        start = self.numbers[loop] * self.tiles[loop]
        return (start + self.sizes[loop] - 1 if slope > 0 else start) * slope

    def enter(self, loop: Loop) -> Block:
        """Turn the loop's counter into a tile number and size for each of its nest's loops."""
        block: Block = []
        define, counter, names = self._names.define, Affine.of(loop.counter), loop.nest.loops
        for position, name in enumerate(names):
            tile, number = self.tiles[name], counter
            inside = self._names.product(
                block, name, [self._counts[n] for n in names[position + 1 :]]
            )
            if self._counts[name] == Affine(1):
                number = Affine()
            elif inside != Affine(1):
                number = define(block, name, Arithmetic.DIV, number, inside)
            if number.terms and any(self._counts[each] != Affine(1) for each in names[:position]):
                number = define(block, name, Arithmetic.MOD, number, self._counts[name])
            self.numbers[name], self.sizes[name] = number, Affine(tile)
            if tile > 1 and (self.extents[name].terms or self.extents[name].constant % tile):
                left = self.extents[name] - number * tile
                self.sizes[name] = define(block, f"{name}_size", Arithmetic.MIN, left, tile)
        self._entered |= set(names)
        return block

    def _digit(
        self, block: Block, name: str, number: Affine, limit: int, weight: int, radix: int
    ) -> Affine:
        """number // weight % radix, for a number below `limit`."""
        if radix == 1:
            return Affine()
        if weight > 1:
            number = self._names.define(block, name, Arithmetic.DIV, number, weight)
        if weight * radix < limit:
            number = self._names.define(block, name, Arithmetic.MOD, number, radix)
        return number

    def _tile_count(self, loops: Sequence[str]) -> int:
        return prod(-(-self._structure.extents[loop] // self.tiles[loop]) for loop in loops)


def stepping(
    product: isa.Matmul,
    axes: Sequence[int],
    names: Names,
    around: Callable[[isa.Matmul, Mapping[int, str]], Block] = lambda inner, _: [inner],
) -> Block:
    """Take some `axes` out of a product, and put it inside a hardware loop for each.

    `around` is given what is left of the product, and the counter of each axis.
    """
    counters = {number: names.fresh("tap") for number in axes}
    kept = [number for number in range(len(product.extents)) if number not in counters]

    def at_step(operand: isa.Operand) -> isa.Operand:
        offset = Affine.sum(Affine.of(name) * operand.strides[n] for n, name in counters.items())
        return replace(
            operand,
            address=operand.address + offset * operand.dtype.size_bytes,
            strides=tuple(operand.strides[number] for number in kept),
        )

    inner = replace(
        product,
        extents=tuple(product.extents[number] for number in kept),
        roles=tuple(product.roles[number] for number in kept),
        result=at_step(product.result),
        lhs=at_step(product.lhs),
        rhs=at_step(product.rhs),
        accumulate=product.accumulate + Affine.sum(map(Affine.of, counters.values())),
    )
    block = around(inner, counters)
    for number, name in reversed(counters.items()):
        block = [For(name, Affine(), product.extents[number], 1, tuple(block))]
    return block
