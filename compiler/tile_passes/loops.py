"""A schedule's nests as hardware loops: which tiles a core visits, and where each one lies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod

from npucc.compiler.scheduling.structure import Group, Structure
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.box import Box
from npucc.ir.graph import ARGUMENT
from npucc.ir.isa import Arithmetic
from npucc.ir.schedule import Nest, Schedule
from npucc.ir.tile import CORE, For, Statement

Block = list[Statement]
PART = "part"  # which share of the kernel a core takes


class Names:
    """Hands out a function's names, and defines index values."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {CORE, ARGUMENT, PART, *taken}

    def fresh(self, stem: str) -> str:
        numbered = (f"{stem}_{number}" for number in count(1))
        name = (
            stem if stem not in self._taken else next(n for n in numbered if n not in self._taken)
        )
        self._taken.add(name)
        return name

    def define(
        self, block: Block, stem: str, arithmetic: Arithmetic, left: Affine, right: Affine | int
    ) -> Affine:
        name = self.fresh(stem)
        block.append(isa.Set(name, arithmetic, left, Affine.of(right)))
        return Affine.of(name)

    def if_zero(self, number: Affine, body: Iterable[Statement]) -> For:
        """Run `body` only if `number`, which is never negative, is 0."""
        return For(self.fresh("once"), number, Affine(1), 1, tuple(body))

    def once_if(
        self, block: Block, count: Affine, body: Block, counter: str, value: Affine
    ) -> None:
        """Add a loop that runs `body` once, with `counter` at `value`, if `count` is positive."""
        runs = self.define(block, "runs", Arithmetic.MIN, count, 1)
        block.append(For(counter, value, value + runs, 1, tuple(body)))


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
        self.parts = prod(nest.cores for nest in schedule.nests)

    def share_out(self, block: Block) -> list[Loop]:
        """Work out which tiles of each nest are this core's."""
        loops, parts_inside = [], self.parts
        for nest in self._schedule.nests:
            parts_inside //= nest.cores
            name, tile_count = "".join(nest.loops), self._tile_count(nest.loops)
            share = self._digit(
                block, f"{name}_part", Affine.of(PART), self.parts, parts_inside, nest.cores
            )
            steps, remainder = divmod(tile_count, nest.cores)
            first, stop = share * steps, share * steps + steps
            if remainder:
                first, stop = (
                    self._names.define(
                        block, f"{name}_{end}", Arithmetic.DIV, n * tile_count, nest.cores
                    )
                    for end, n in (("first", share), ("stop", share + 1))
                )
            group = next(g for g in self._structure.groups if nest.loops[0] in g.loops)
            counter = self._names.fresh(name)
            loops.append(
                Loop(nest, group, counter, first, stop, steps + bool(remainder), not remainder)
            )
        return loops

    def without_masked(self, block: Block, loop: Loop) -> Loop:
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
        stop = define(block, f"{name}_stop", Arithmetic.MAX, stop, first + 1)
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
        if loop == ARGUMENT:
            return Affine.of(ARGUMENT) * slope
        if loop not in self.tiles:
            return Affine()
        start = self.numbers[loop] * self.tiles[loop]
        return (start + self.sizes[loop] - 1 if slope > 0 else start) * slope

    def enter(self, loop: Loop) -> Block:
        """Turn the loop's counter into a tile number and size for each of its nest's loops."""
        block: Block = []
        tile_count = tiles_inside = self._tile_count(loop.nest.loops)
        for name in loop.nest.loops:
            extent, tile, radix = (
                self._structure.extents[name],
                self.tiles[name],
                self._tile_count([name]),
            )
            tiles_inside //= radix
            number = self._digit(
                block, name, Affine.of(loop.counter), tile_count, tiles_inside, radix
            )
            self.numbers[name], self.sizes[name] = number, Affine(tile)
            if extent % tile:
                left = Affine(extent) - number * tile
                self.sizes[name] = self._names.define(
                    block, f"{name}_size", Arithmetic.MIN, left, tile
                )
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


def stepping(product: isa.Matmul, axes: Sequence[int], names: Names) -> Statement:
    """Take some summed `axes` out of a product, and put it inside a hardware loop for each."""
    if not axes:
        return product
    counters = {number: names.fresh("tap") for number in axes}
    kept = [number for number in range(len(product.extents)) if number not in counters]

    def at_step(operand: isa.Operand) -> isa.Operand:
        offset = Affine.sum(Affine.of(name) * operand.strides[n] for n, name in counters.items())
        return replace(
            operand,
            address=operand.address + offset * operand.dtype.size_bytes,
            strides=tuple(operand.strides[number] for number in kept),
        )

    statement: Statement = replace(
        product,
        extents=tuple(product.extents[number] for number in kept),
        roles=tuple(product.roles[number] for number in kept),
        result=at_step(product.result),
        lhs=at_step(product.lhs),
        rhs=at_step(product.rhs),
        accumulate=product.accumulate + Affine.sum(map(Affine.of, counters.values())),
    )
    for number, name in reversed(counters.items()):
        statement = For(name, Affine(), product.extents[number], 1, (statement,))
    return statement
