"""An estimate of a kernel's cycles, for thousands of schedules at once.

Arrays have one column for each tiling and, where cores matter, one row for each core split.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling import bounds, estimates
from npucc.compiler.scheduling.candidates import Tilings
from npucc.compiler.scheduling.problem import Problem
from npucc.compiler.scheduling.sharing import FEW_CORES, masked_loops
from npucc.compiler.scheduling.structure import Group
from npucc.ir import cycles
from npucc.ir.box import Box
from npucc.ir.space import Space

# Of two schedules that take about as long, the one that leaves DRAM freer is better.
_TRAFFIC_WEIGHT = 0.1
# With many cores that time is mostly the network's, so the time of DRAM's reads counts apart.
_SHARED_READ_WEIGHT = 0.25
_RAGGED_IMBALANCE = 1.5  # the busiest core's work over the mean, where a table gives the sizes


@dataclass(frozen=True)
class Estimate:
    cycles: np.ndarray
    score: np.ndarray  # what the search minimises
    traffic_cycles: Any
    retained: list[Any]  # for each load, whether its tiles are kept
    sliding: list[Any]
    shared: list[Any]
    terms: dict[str, Any]  # in cycles, to explain the estimate


@dataclass(frozen=True)
class _Reuse:
    """How often a core moves a tile."""

    moves: Any  # with the transfer hoisted out of the inner loops that do not change it
    distinct: Any
    slots_to_retain: Any  # a ring this deep would move each tile once; infinite if none can
    steps_between: Any  # of the inner loops, from one move to the next
    fresh_share: Any  # of each tile, what the one before does not hold


class CostModel:
    """Estimates a kernel at each of its likely extents, and gives the geometric mean."""

    def __init__(self, problem: Problem, tilings: Tilings, splits: np.ndarray) -> None:
        structure = problem.structure
        self._models = [
            _ModelAtExtents(problem, tilings, tilings.within(structure, extents), splits)
            for extents in structure.likely_extents
        ]

    def set_depth(self, depth: int, footprint_bytes: np.ndarray) -> None:
        """Give the rings this many slots, with which the tilings need these bytes."""
        for model in self._models:
            model.set_depth(depth, footprint_bytes)

    def estimate(self, order: Sequence[int]) -> Estimate:
        *others, longest = found = [model.estimate(order) for model in self._models]
        if not others:
            return longest
        means: dict[str, Any] = {
            name: prod(getattr(each, name) ** (1 / len(found)) for each in found)
            for name in ("cycles", "score", "traffic_cycles")
        }
        return replace(longest, **means)


class _ModelAtExtents:
    def __init__(
        self, problem: Problem, capacities: Tilings, tilings: Tilings, splits: np.ndarray
    ) -> None:
        """Work out all that holds at any depth. Call `set_depth` before `estimate`."""
        self._problem, self._capacities, self._tilings = problem, capacities, tilings
        self._reuses: dict[tuple[Sequence[int], bool], dict[Box, _Reuse]] = {}
        structure, config = problem.structure, problem.config
        self._steps, self._is_even, self._shares, self._peaks = [], [], [], []
        active_cores: Any = 1
        in_step: list[Any] = []  # by group, the cores that take their steps together
        masked = (
            masked_loops(structure) if any(map(problem.skipping, structure.groups)) else frozenset()
        )
        for g, group in enumerate(structure.groups):
            count, cores = tilings.counts[g], np.minimum(splits[:, [g]], tilings.counts[g])
            live = self._live_share(group, count)
            # In full tiles: the mean core's share of the group, and the busiest core's.
            work = count * tilings.fullness[g] * live
            self._shares.append(work / cores)
            self._steps.append(np.ceil(count / cores))
            self._peaks.append(np.where(cores > 1, self._steps[g], work))
            self._is_even.append((count % cores == 0) & (live == 1))
            if not structure.bounds.keys().isdisjoint(group.loops):
                self._is_even[g] = self._is_even[g] & (capacities.counts[g] == 1)
            if not group.is_reduction and not masked.isdisjoint(group.loops):
                # Under a causal mask, the last core's tiles have up to twice the mean work.
                unevenness = 1 - abs(2 * bounds.live_share(structure) - 1)
                self._peaks[g] = self._peaks[g] * (1 + unevenness * (1 - 1 / cores))
            if group.has_table:
                self._peaks[g] = np.minimum(self._peaks[g] * _RAGGED_IMBALANCE, count)
            active_cores = active_cores * cores
            in_step.append(
                np.where((count % cores == 0) & masked.isdisjoint(group.loops), cores, 1)
            )

        self._stores = [stage.output for stage in structure.stages if stage.is_stored]
        self._move_cycles = {
            box: estimates.move_cycles(
                box, tilings.sizes, config, active_cores, problem.can_pack(box)
            )
            for box in (*structure.loads, *self._stores)
        }
        self._is_shared: dict[Box, Any] = {}
        self._dram_cycles: dict[Box, Any] = {}  # for one tile on each core
        for box in filter(problem.can_share, structure.loads):
            groups = zip(structure.groups, in_step, strict=True)
            sharers = prod(cores for group, cores in groups if group.loops[0] not in box.loops)
            together = estimates.move_cycles(
                box, tilings.sizes, config, active_cores, problem.can_pack(box), sharers
            )
            self._is_shared[box] = together < self._move_cycles[box]
            self._move_cycles[box] = np.minimum(together, self._move_cycles[box])
            if box.value.space is Space.DRAM and config.cores > FEW_CORES:
                copies = active_cores / np.where(self._is_shared[box], sharers, 1)
                size_bytes = copies * estimates.tile_bytes(box, tilings.sizes)
                self._dram_cycles[box] = size_bytes / estimates.dram_bytes_per_cycle(config)
        for stage in structure.stages:
            if stage.output.indices and stage.op.combiner:  # it reads, waits, and then writes
                one_way = self._move_cycles[stage.output]
                self._move_cycles[stage.output] = 2 * one_way + estimates.dram_latency_cycles(
                    config
                )
        self._slot_bytes = cache(partial(estimates.slot_bytes, sizes=capacities.sizes))
        self._time_stages()

    def set_depth(self, depth: int, footprint_bytes: np.ndarray) -> None:
        self._depth, self._free_bytes = depth, self._problem.capacity_bytes - footprint_bytes
        self._ring_depth = cache(
            partial(self._problem.ring_depth, tilings=self._capacities, depth=depth)
        )

    def _live_share(self, group: Group, count: np.ndarray) -> Any:
        """The share of a masked group's tiles that is visited: the live ones, and their border."""
        if not self._problem.skipping(group):
            return 1.0
        live = bounds.live_share(self._problem.structure)
        return np.clip(live + self._border_share(group), 1 / count, 1)

    def _border_share(self, group: Group) -> Any:
        """Return the share of all points that are masked, but lie in tiles with live ones."""
        extents, sizes = self._problem.structure.extents, self._tilings.sizes
        border = 0.0
        for condition in group.skippable:
            slopes = {loop: abs(slope) for loop, slope in condition.terms if loop in extents}
            across = sum(slope * (sizes[loop] - 1) / 2 for loop, slope in slopes.items())
            if len(slopes) == 2 and set(slopes.values()) == {1}:  # the tiles' edges line up so far
                across = across - (np.gcd(*(np.asarray(sizes[x], int) for x in slopes)) - 1) / 2
            border += across / (slopes[group.loops[0]] * extents[group.loops[0]])
        return border

    def _vector_cycles(self, number: int) -> Any:
        """Return a stage's mean cycles for a tile. Only the tiles on a mask's border apply it."""
        structure, config = self._problem.structure, self._problem.config
        sizes, extents = self._tilings.sizes, structure.extents
        busy = estimates.vector_cycles(structure.stages[number], sizes, extents, config)
        group, unmasked = structure.unmasked.get(number, (None, None))
        if not (group and unmasked and self._problem.skipping(group)):
            return busy
        count = self._tilings.counts[structure.groups.index(group)]
        share = np.minimum(2 * self._border_share(group) / self._live_share(group, count), 1)
        share = np.where(count > 1, share, 1)
        return share * busy + (1 - share) * estimates.vector_cycles(
            unmasked, sizes, extents, config
        )

    def _time_stages(self) -> None:
        problem, sizes = self._problem, self._tilings.sizes
        structure, config = problem.structure, problem.config
        totals: list[Any] = [0.0, 0.0]  # on the vector unit, and on the array
        once: list[Any] = [0.0, 0.0]
        self._early_cycles: Any = 0.0
        self._latency_cycles: Any = estimates.dram_latency_cycles(config)
        for number, stage in enumerate(structure.stages):
            if on_array := problem.on_array[number]:
                busy, latency = problem.array_cycles(stage, sizes, swapped=False)
                busy = np.minimum(busy, problem.array_cycles(stage, sizes, swapped=True)[0])
            else:
                busy = self._vector_cycles(number)
                latency = (stage.op.unit or config.vector).latency_cycles
            boxes = [box for box in (stage.output, *stage.inputs) if box is not stage.in_dram]
            boxes *= not estimates.is_free(stage.op, config)
            operand_bytes = sum(estimates.tile_bytes(box, sizes) for box in boxes)
            busy = np.maximum(
                busy, cycles.port_cycles(operand_bytes, config.scratchpad.bytes_per_cycle)
            )
            runs = prod(
                self._peaks[g] if group.loops[0] in stage.loops else self._steps[g]
                for g, group in enumerate(structure.groups)
                if number in group.scope
            )
            totals[on_array] = totals[on_array] + busy * runs
            if problem.skew and number < problem.skew.first_late:
                self._early_cycles = self._early_cycles + busy * runs
            once[on_array] = once[on_array] + busy
            self._latency_cycles = self._latency_cycles + latency
            for g, group in enumerate(structure.groups):
                if group.online and number in group.online.sums:
                    points = prod(sizes[loop] for loop in stage.output.loops)
                    rescale = cycles.vector_cycles(
                        points, 1, config.vector.lanes, config.vector.alus
                    )
                    totals[0] = totals[0] + rescale * runs * (1 - 1 / self._steps[g])
        self._step_cycles, self._serial_cycles = sum(once), sum(totals)
        self._step_count = prod(np.maximum(peak, 1) for peak in self._peaks)
        self._engine_cycles, self._first_tile_cycles = totals, once

    def _compute_cycles(self, order: Sequence[int]) -> Any:
        """Return the time of the array and the vector unit together, if transfers took none."""
        problem, (vector, array) = self._problem, self._engine_cycles
        if len(list(groupby(problem.on_array))) <= 2:
            return np.maximum(
                vector + self._first_tile_cycles[1], array + self._first_tile_cycles[0]
            )
        # Queues are in order, so work that goes back to an engine keeps it waiting.
        waits = self._latency_cycles - estimates.dram_latency_cycles(problem.config)
        in_turns = self._serial_cycles + self._step_count * waits / 2
        if not problem.skew or self._depth == 1:
            return in_turns
        # Two tiles are under way at once, except as the skewed loop starts and ends.
        steps: Any = 1
        chained: Any = 0.0  # the early stages still take turns if they go back to an engine
        for g in order:
            if problem.skew.spans(group := problem.structure.groups[g]):
                early = problem.on_array[group.scope.start : problem.skew.first_late]
                is_skewed, is_chain = self._steps[g] > 1, len(list(groupby(early))) > 2
                steps = np.where(is_skewed, np.maximum(self._peaks[g], 1), steps)
                chained = np.where(is_skewed, is_chain * self._early_cycles, chained)
        side_by_side = np.maximum(np.maximum(vector, array), np.maximum(in_turns / 2, chained))
        return side_by_side + (in_turns - side_by_side) / steps

    def estimate(self, order: Sequence[int]) -> Estimate:
        problem, structure = self._problem, self._problem.structure
        if (key := (order, self._depth > 1)) not in self._reuses:
            self._reuses[key] = {box: self._reuse(box, order) for box in self._move_cycles}
        reuses = self._reuses[key]
        retained = self._retained(reuses, order)
        traffic = exposed = storing = reading = 0.0
        bursts = []  # cycles of loading, and the share of the kernel's time that they must fit in
        for box, reuse in reuses.items():
            is_retained = retained.get(box, False)
            moves = np.where(is_retained, reuse.distinct, reuse.moves) * reuse.fresh_share
            traffic = traffic + moves * self._move_cycles[box]
            if box in self._dram_cycles:
                reading = reading + moves * self._dram_cycles[box]
            if box in self._stores or box in structure.stages[0].reads:
                # Nothing hides the first loads or the last stores.
                exposed = exposed + self._move_cycles[box]
                moves = np.maximum(moves - 1, 0)
            if box in self._stores:
                storing = storing + moves * self._move_cycles[box]
            else:
                # The load queue is in order, and runs only a ring's depth ahead. So a hoisted tile
                # must come within those steps, and retained tiles within the first round.
                window = np.minimum(max(self._depth - 1, 1) / reuse.steps_between, 1)
                window = window * np.where(is_retained, reuse.distinct / reuse.moves, 1)
                bursts.append(((window < 1) * moves * self._move_cycles[box], window))
        traffic = traffic + problem.prefetch_bytes / estimates.dram_bytes_per_cycle(problem.config)

        steady = traffic - exposed - sum(burst for burst, _ in bursts) + self._step_cycles
        computing = self._compute_cycles(order)
        overlapped = np.maximum(computing, steady)
        spare = overlapped - steady
        # While a store lasts it takes half the bandwidth, which may leave the loads too little.
        loading = np.clip((steady - storing) / np.maximum(overlapped, 1), 0.5, 1)
        overlapped = overlapped + np.minimum(storing * (2 - 1 / loading), spare)
        overlapped = overlapped + sum(np.maximum(b - window * spare, 0) for b, window in bursts)
        overlapped = np.maximum(overlapped, traffic - exposed + self._step_cycles)
        if problem.has_single_results:  # the array waits until its sums have been taken
            is_direct = any(s.is_stored and s.op.is_contraction for s in structure.stages)
            overlapped = overlapped + self._engine_cycles[0] + storing * is_direct
        # A slot is busy from the start of its load to the end of its use.
        in_use = computing if problem.skew and self._depth > 1 else self._serial_cycles
        round_trips = traffic + in_use + self._step_count * self._latency_cycles
        total = np.maximum(exposed + overlapped + self._latency_cycles, round_trips / self._depth)
        return Estimate(
            cycles=total,
            score=total
            + _TRAFFIC_WEIGHT * traffic
            + _SHARED_READ_WEIGHT * reading
            + self._step_count,
            traffic_cycles=traffic,
            terms={
                "array": self._engine_cycles[1],
                "vector": self._engine_cycles[0],
                "both engines": computing,
                "transfers": traffic,
                "steady state": overlapped,
                "first loads and last stores": exposed,
                "latency": self._latency_cycles,
                "slot round trips": round_trips / self._depth,
            },
            retained=[retained.get(box, False) for box in structure.numbered_loads],
            sliding=[reuses[box].fresh_share < 1 for box in structure.numbered_loads],
            shared=[self._is_shared.get(box, False) for box in structure.numbered_loads],
        )

    def _retained(self, reuses: dict[Box, _Reuse], order: Sequence[int]) -> dict[Box, Any]:
        """Spend the spare scratchpad: first on what the outer loop changes, which takes least."""
        problem, retained = self._problem, {}
        if not order or Optimization.RETAIN not in problem.enabled:
            return {}
        outer, free_bytes = problem.structure.groups[order[0]].loops[0], self._free_bytes
        for box in sorted(
            problem.structure.loads, key=lambda b: (outer not in b.loops, b.value.size)
        ):
            if reuses[box].slots_to_retain is np.inf or problem.is_carried(box):
                continue
            more_slots = reuses[box].slots_to_retain - self._ring_depth(box)
            more_bytes = np.maximum(more_slots, 0) * self._slot_bytes(box)
            retained[box] = more_bytes <= free_bytes
            free_bytes = free_bytes - np.where(retained[box], more_bytes, 0)
        return retained

    def _reuse(self, box: Box, order: Sequence[int]) -> _Reuse:
        structure = self._problem.structure
        stage = structure.first_stage_using(box)
        moves: Any = 1.0
        distinct: Any = 1.0
        tiles_inside: Any = 1.0
        fresh_share: Any = 1.0
        slots: Any = np.inf
        is_even: Any = True
        steps_between: Any = 1.0
        is_moved_inside = False
        for g in reversed(order):
            steps, group = self._steps[g], structure.groups[g]
            is_moved = stage in group.scope and group.loops[0] in box.loops
            if not is_moved:
                steps_between = np.where(tiles_inside == 1, steps_between * steps, steps_between)
            if stage not in group.scope:
                continue
            if is_moved:
                if self._depth > 1 and self._problem.can_slide(box) and not group.is_reduction:
                    share = self._fresh_share(box, group, steps)
                    fresh_share = np.where(tiles_inside == 1, share, fresh_share)
                moves, distinct = moves * self._shares[g], distinct * self._shares[g]
                tiles_inside, is_even = tiles_inside * steps, is_even & self._is_even[g]
                is_moved_inside = True
            elif is_moved_inside:
                repeats = (steps > 1) & (tiles_inside > 1)
                # A ring brings tiles back in turn, so it serves one run of repeating loops only.
                is_ring = is_even & ((moves == distinct) | (slots == tiles_inside))
                is_ring = is_ring & (not group.has_table)  # whose first round may be skipped
                slots = np.where(repeats, np.where(is_ring, tiles_inside, np.inf), slots)
                moves = np.where(repeats, moves * steps, moves)
        return _Reuse(moves, distinct, slots, steps_between, fresh_share)

    def _fresh_share(self, box: Box, group: Group, steps: Any) -> Any:
        """The mean share of a tile that is new, as the group's fastest tiled loop advances."""
        sizes, extents = self._tilings.sizes, self._problem.structure.extents
        share: Any = 1.0
        for loop in group.loops:
            count, new = np.ceil(extents[loop] / sizes[loop]), 1.0
            if sliding := box.sliding_axis(loop):
                axis, shift = box.axes[sliding[0]], sliding[1] * sizes[loop]
                follows = 1 - 1 / np.minimum(count, steps)
                new = 1 - follows * np.maximum(1 - shift / axis.size(sizes), 0)
            share = np.where(count > 1, new, share)
        return share
