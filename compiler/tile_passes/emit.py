"""The one emitter: a scheduled kernel becomes loops, buffers, transfers and computation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile
from math import inf, prod

from npucc.compiler.scheduling.division import Piece
from npucc.compiler.scheduling.online import Online
from npucc.compiler.scheduling.sharing import sharers
from npucc.compiler.scheduling.skew import Skew
from npucc.compiler.scheduling.stage import Stage
from npucc.compiler.scheduling.structure import Structure
from npucc.compiler.tile_passes.allocate import place_tiles
from npucc.compiler.tile_passes.loops import Grid, Loop, stepping
from npucc.compiler.tile_passes.names import PART, Block, Names
from npucc.compiler.tile_passes.rescale import Rescaler
from npucc.compiler.tile_passes.window import Window
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.box import Box
from npucc.ir.graph import Kernel
from npucc.ir.isa import Arithmetic
from npucc.ir.schedule import Engine, Schedule
from npucc.ir.tile import CORE, Alloc, For, Statement, commands

_PREFETCH_GRANULE_BYTES = 1024
Loops = Sequence[Loop]


def emit_kernel(kernel: Kernel, schedule: Schedule, cores: int) -> tuple[Statement, ...]:
    """Return the body of the kernel's function, with no synchronisation and no addresses yet."""
    names = Names(value.name for value in kernel.parameters)
    return _Emitter(Structure(kernel), schedule, cores, names).emit(PART, Affine.of(CORE), cores)


def emit_pieces(
    pieces: Sequence[Piece], parameters: Sequence[str], cores: int
) -> tuple[Statement, ...]:
    """Return the body of a function in which each piece has cores of its own.

    The tiles are placed, since the pieces' addresses would otherwise be kept apart.
    """
    names, body = Names(parameters), list[Statement]()
    for piece in pieces:
        assert piece.kernel.schedule
        number = Affine.of(CORE) + cores - piece.cores.start  # so other cores come beyond the last
        own = names.define(body, "own", Arithmetic.MOD, number, cores)
        emitter = _Emitter(Structure(piece.kernel), piece.kernel.schedule, cores, names)
        body += place_tiles(emitter.emit(names.fresh(PART), own, cores))
    return tuple(body)


def _takes_every_step(loop: Loop) -> bool:
    """Tell whether the loop is around the first stage, and no mask can shorten it."""
    return 0 in loop.group.scope and not (loop.group.online or loop.group.live)


class _Emitter:
    def __init__(self, structure: Structure, schedule: Schedule, cores: int, names: Names) -> None:
        self._structure, self._schedule = structure, schedule
        self._on_array = [engine is not Engine.VECTOR for engine in schedule.engines]
        self._names = names
        self._grid = grid = Grid(structure, schedule, self._names)
        self._buffers: dict[Box, str] = {}
        self._stored: set[Box] = set()
        self._window = Window(grid.tiles, grid.numbers, grid.sizes, self._buffers, cores)
        self._pacing: Loops | None = ()
        self._skew = Skew.of(structure, self._on_array) if schedule.is_skewed else None
        self._skewed_loop: Loop | None = None
        self._late_rescaling: Block = []  # of an online softmax, for the sums of the late stages

    def emit(self, part: str, core: Affine, cores: int) -> tuple[Statement, ...]:
        block: Block = []
        loops = self._grid.share_out(block, Affine.of(part))
        is_bounded = bool(self._structure.kernel.bounds)  # then no step is sure to be taken
        self._pacing = None if is_bounded else list(takewhile(_takes_every_step, loops))
        spanning = [loop for loop in loops if self._skew and self._skew.spans(loop.group)]
        self._skewed_loop = spanning[-1] if spanning and spanning[-1].steps > 1 else None
        every_stage = range(len(self._structure.stages))
        block += self._grid.within_bounds(lambda: self._stages(every_stage, [], loops))
        if is_bounded:
            block += self._prefetches()
        if cores > 1:
            block = [For(part, core, Affine(self._grid.parts), cores, tuple(block))]
        return (*self._grid.limits.table_loads(), *block)

    def _stages(self, numbers: range, outer: Loops, inner: Loops) -> Block:
        """Return code for some stages, inside the `outer` loops, with the `inner` ones still to
        open.
        """
        block: Block = []
        number = numbers.start
        while number < numbers.stop:
            loop = next((loop for loop in inner if number in loop.group.scope), None)
            scope = loop.group.scope if loop else range(number, number + 1)
            for inside in scope:
                unopened = [other for other in inner if inside in other.group.scope]
                block += self._hoisted(self._structure.stages[inside], outer, unopened)
            if loop:
                rest = [other for other in inner if other is not loop]
                emit_loop = self._skewed if loop is self._skewed_loop else self._plain
                block.append(emit_loop(self._grid.open(block, loop), outer, rest))
            else:
                block += self._compute(number, outer)
            block += self._finished_stores(scope, outer)
            number = scope.stop
        if numbers.start == 0 and list(outer) == self._pacing:
            block += self._prefetches()
        return block

    def _plain(self, loop: Loop, outer: Loops, inner: Loops) -> For:
        body = self._grid.enter(loop)
        body += self._grid.within_bounds(
            lambda: self._stages(loop.group.scope, [*outer, loop], inner)
        )
        return For(loop.counter, loop.first, loop.stop, 1, tuple(body))

    def _skewed(self, loop: Loop, outer: Loops, inner: Loops) -> For:
        """Emit a loop of one step more, in which the late stages work on the step before."""
        assert self._skew is not None
        names, scope, first_late = self._names, loop.group.scope, self._skew.first_late
        step = Affine.of(loop.counter)
        early, late = (replace(loop, counter=names.fresh(loop.counter)) for _ in range(2))
        self._pacing = self._pacing and [early if each == loop else each for each in self._pacing]
        early_body = self._grid.enter(early)
        early_body += self._stages(range(scope.start, first_late), [*outer, early], inner)
        body = self._carry(early_body)
        late_body = self._grid.enter(late)
        late_body += self._stages(range(first_late, scope.stop), [*outer, late], inner)
        names.once_if(body, loop.stop - step, early_body, early.counter, step)
        names.once_if(body, loop.step_number, late_body, late.counter, step - 1)
        if self._late_rescaling:
            both = names.define(body, "both", Arithmetic.MIN, loop.stop - step, loop.step_number)
            names.once_if(body, both, self._late_rescaling, names.fresh("once"), Affine())
        return For(loop.counter, loop.first, loop.stop + 1, 1, tuple(body))

    def _carry(self, early_body: Block) -> Block:
        """Take out the buffers that outlive the early stages. Later code reads the slot before."""
        assert self._skew is not None
        carried = {self._buffers[box]: box for box in self._skew.carried if box in self._buffers}
        rescaled = {each.buffer for x in commands(self._late_rescaling) for each in x.operands}
        taken: Block = []
        for alloc in [each for each in early_body if isinstance(each, Alloc)]:
            if box := carried.get(alloc.name):
                self._buffers[box] = self._names.fresh(f"{box.value.name}_before")
                depth = max(alloc.depth + (box in self._structure.loads), 2)
                taken.append(replace(alloc, depth=depth, previous=self._buffers[box]))
            elif alloc.name in rescaled:
                taken.append(alloc)
            else:
                continue
            early_body.remove(alloc)
        return taken

    def _hoisted(self, stage: Stage, outer: Loops, unopened: Loops) -> Iterator[Statement]:
        """Yield the stage's buffers and loads that no loop further in would change."""
        for box in stage.reads:
            is_due = box in self._structure.loads and box not in self._buffers
            if is_due and not any(x.moves(box) or self._is_ragged(box, x) for x in unopened):
                yield from self._load(box, outer)
        is_due = all(loop.nest.loops[0] in stage.reduced for loop in unopened)
        if is_due and stage.output not in self._buffers:
            yield self._alloc(stage.output, self._depth(stage.output, outer))
            yield from self._if_nothing_to_merge(stage)

    def _is_ragged(self, box: Box, loop: Loop) -> bool:
        """Tell whether the tile's size changes along a loop, by a table."""
        bounds = (self._structure.bounds.get(name) for name in box.loops)
        return any(bound and bound.table_loops & {*loop.nest.loops} for bound in bounds)

    def _if_nothing_to_merge(self, stage: Stage) -> Block:
        """Give a reduction its combiner's identity where a bound leaves it no terms."""
        bounds, combiner = self._structure.bounds, stage.op.combiner
        loops = [x for x in sorted(stage.reduced) if x in bounds and bounds[x].may_be_empty]
        if not (loops and combiner):
            return []
        block: Block = []
        terms = self._names.product(block, "terms", [self._grid.extents[x] for x in loops])
        fill = self._window.fill(stage.output, combiner.identity(stage.output.value.dtype))
        return [*block, self._names.if_zero(terms, [fill])]

    def _load(self, box: Box, outer: Loops) -> Block:
        number, schedule = self._structure.numbered_loads.index(box), self._schedule
        # The loops from the first one that brings the same tiles round again.
        rounds = list(dropwhile(lambda loop: loop.moves(box) or loop.steps == 1, outer))
        ring = list(dropwhile(lambda loop: not loop.moves(box), rounds))
        is_ring = all(loop.moves(box) and loop.is_uniform for loop in ring)
        is_ring &= not any(loop.group.has_table for loop in rounds)  # it may skip the first round
        is_retained = number in schedule.retained and ring and is_ring
        slots = prod(loop.steps for loop in ring) if is_retained else self._depth(box, outer)
        alloc = self._alloc(box, slots)
        loads: Block = []
        if number in schedule.packed:
            loads.append(self._window.packed_load(box))
        elif number in schedule.sliding and slots > 1 and self._overlaps(box, outer[-1]):
            alloc = replace(alloc, previous=self._names.fresh(f"{box.value.name}_before"))
            self._slide(loads, box, outer[-1], alloc.previous)
        else:
            loads.append(self._window.load(box))
        if number in schedule.shared:
            assert isinstance(loads[-1], isa.Load)
            loads[-1] = replace(loads[-1], sharers=sharers(self._structure, schedule, box))
        if not is_retained:
            return [alloc, *loads]
        # The ring holds a whole round of tiles, so only the first round has to load them.
        rounds_done = Affine.sum(loop.step_number for loop in rounds if not loop.moves(box))
        return [alloc, self._names.if_zero(rounds_done, loads)]

    def _overlaps(self, box: Box, loop: Loop) -> bool:
        """Return whether each of the loop's tiles begins with a fixed part of the one before."""
        name, tiles = loop.nest.loops[-1], self._grid.tiles
        if (
            loop.group.is_reduction
            or loop.group.has_table
            or not (sliding := box.sliding_axis(name))
        ):
            return False
        axis = box.axes[sliding[0]]
        is_ragged = any(self._grid.sizes[x].terms for x in axis.coord.variables if x != name)
        return not is_ragged and sliding[1] * tiles[name] < axis.size(tiles)

    def _slide(self, block: Block, box: Box, loop: Loop, before: str) -> None:
        name, define = loop.nest.loops[-1], self._names.define
        follows = define(block, "follows", Arithmetic.MIN, loop.step_number, 1)
        if len(loop.nest.loops) > 1:
            follows = define(block, "follows", Arithmetic.MIN, follows, self._grid.numbers[name])
        block += self._window.sliding_loads(box, name, follows, before)

    def _depth(self, box: Box, outer: Loops) -> int:
        is_single = self._schedule.has_single_results and box in self._structure.producers
        if is_single or not self._structure.crosses_queues(box, self._on_array):
            return 1
        return min(self._schedule.depth, prod(loop.steps for loop in outer if loop.moves(box)))

    def _alloc(self, box: Box, depth: int) -> Alloc:
        name = self._buffers[box] = self._names.fresh(f"{box.value.name}_tile")
        shape = tuple(axis.size(self._grid.tiles) for axis in box.axes)
        return Alloc(name, shape, box.value.dtype, depth)

    def _compute(self, number: int, outer: Loops) -> Block:
        stage, engine = self._structure.stages[number], self._schedule.engines[number]
        steps_done = Affine.sum(x.step_number for x in outer if x.nest.loops[0] in stage.reduced)
        if engine is not Engine.VECTOR:
            product = self._window.matmul(stage, engine is Engine.ARRAY_SWAPPED, steps_done)
            loops, stepped = self._window.moving_loops(stage), self._schedule.stepped
            if stage.op.nonzero:
                return self._skipping_zeros(stage, product, steps_done)
            axes = [n for n, loop in enumerate(loops) if loop in stepped and loop in stage.reduced]
            return stepping(product, axes, self._names)
        for online in (loop.group.online for loop in outer):
            if online and online.peak == number:
                return self._running_maximum(stage, online, steps_done)
        command = self._window.vector(stage, steps_done)
        if not self._schedule.skips_masked or number not in self._structure.unmasked:
            return [command]
        block: Block = []
        group, unmasked = self._structure.unmasked[number]
        is_border = self._grid.masks_any(block, group.skippable)
        block.append(self._names.if_zero(is_border, [self._window.vector(unmasked, steps_done)]))
        return [*block, self._names.if_zero(Affine(1) - is_border, [command])]

    def _skipping_zeros(self, stage: Stage, product: isa.Matmul, steps_done: Affine) -> Block:
        """Multiply block by block, and only where the op's table is not 0."""
        bound, loops = stage.op.nonzero, self._window.moving_loops(stage)
        assert bound is not None

        def guarded(block_product: isa.Matmul, counters: Mapping[int, str]) -> Block:
            block: Block = []
            places = dict.fromkeys(bound.table_loops, Affine()) | self._window.starts
            places |= {loops[n]: places[loops[n]] + Affine.of(x) for n, x in counters.items()}
            is_live = self._grid.limits.size(block, bound, places)
            always_adding: Block = [replace(block_product, accumulate=Affine(1))]
            self._names.once_if(block, is_live, always_adding, self._names.fresh("once"), Affine())
            return block

        axes = [number for number, loop in enumerate(loops) if loop in bound.table_loops]
        start = self._names.if_zero(steps_done, [self._window.fill(stage.output, 0)])
        return [start, *stepping(product, axes, self._names, guarded)]

    def _running_maximum(self, stage: Stage, online: Online, steps_done: Affine) -> Block:
        shape = tuple(axis.size(self._grid.tiles) for axis in stage.output.axes)
        factor = Alloc(self._names.fresh("factor"), shape, stage.output.value.dtype)
        rescaler = Rescaler(self._window, stage.output, factor.name)
        is_skewed = self._skewed_loop and self._skewed_loop.group.online is online
        first_late = self._skew.first_late if self._skew and is_skewed else inf
        first_late = first_late if online.peak < first_late else inf  # else all is in one step
        sums = {number: self._structure.stages[number].output for number in online.sums}
        # A late sum is corrected only once the step before has been added to it.
        self._late_rescaling += [rescaler.correct(sums[n]) for n in sums if n >= first_late]
        corrections = [
            rescaler.factor(),
            *(rescaler.correct(sums[n]) for n in sums if n < first_late),
        ]
        block: Block = [factor, self._names.if_zero(steps_done, [rescaler.start()])]
        block += [rescaler.remember(), self._window.vector(stage, accumulate=Affine(1))]
        is_later = self._names.define(block, "is_later", Arithmetic.MIN, steps_done, 1)
        return [*block, self._names.if_zero(Affine(1) - is_later, corrections)]

    def _finished_stores(self, scope: range, outer: Loops) -> Iterator[Statement]:
        for stage in (self._structure.stages[number] for number in scope):
            is_finished = not any(loop.nest.loops[0] in stage.reduced for loop in outer)
            if stage.is_stored and is_finished and stage.output not in self._stored:
                self._stored.add(stage.output)
                yield self._window.store(stage)

    def _prefetches(self) -> Iterator[Statement]:
        """Have the first core copy a slice of each prefetched constant after each step's loads."""
        step, steps = Affine(), 1
        for loop in self._pacing or ():
            fewest = loop.steps - (not loop.is_uniform)  # which is the first core's share
            step, steps = step * fewest + loop.step_number, steps * fewest
        for constant, copy in self._structure.kernel.prefetches:
            dtype, length = constant.dtype, -(-constant.size // steps)
            length += -length % (_PREFETCH_GRANULE_BYTES // dtype.size_bytes)
            block: Block = []
            left = Affine(constant.size) - step * length
            extent = self._names.define(block, "slice", Arithmetic.MIN, left, length)
            axis = isa.Axis(extent, step * length, 1, constant.size)
            source = isa.Operand(constant.name, Affine(), dtype, (1,))
            target = isa.Operand(copy.name, step * (length * dtype.size_bytes), dtype, (1,))
            block.append(isa.Load((axis,), source, target, None))
            yield self._names.if_zero(Affine.of(CORE), block)
