"""An estimate of a kernel's cycles, for thousands of schedules at once.

Arrays have one column for each tiling and, where cores matter, one row for each core split.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from npucc.compiler.scheduling.candidates import Tilings
from npucc.compiler.scheduling.structure import Stage, Structure
from npucc.configs.schema import Config
from npucc.ir import cycles
from npucc.ir.box import Box
from npucc.ir.isa import Role
from npucc.ir.tile import SCRATCHPAD_ALIGNMENT_BYTES

_DRAM_LATENCY_SECONDS = 100e-9
_BANKED_EFFICIENCY = 0.9  # refresh and row misses
# Of two schedules that take about as long, the one that leaves DRAM freer is better.
_TRAFFIC_WEIGHT = 0.05


def tile_bytes(box: Box, sizes: Mapping[str, Any]) -> Any:
    return prod(axis.size(sizes) for axis in box.axes) * box.value.dtype.size_bytes


def slot_bytes(box: Box, sizes: Mapping[str, Any]) -> Any:
    return np.ceil(tile_bytes(box, sizes) / SCRATCHPAD_ALIGNMENT_BYTES) * SCRATCHPAD_ALIGNMENT_BYTES


def ring_depth(
    structure: Structure, box: Box, counts: Sequence[Any], on_array: Sequence[bool], depth: int
) -> Any:
    """Slots for `box`: one, unless it is filled more than once while another queue uses it."""
    if not structure.crosses_queues(box, on_array):
        return 1
    fills = prod(
        n for g, n in zip(structure.groups, counts, strict=True) if g.loops[0] in box.loops
    )
    return np.minimum(fills, depth)


def footprint_bytes(
    structure: Structure, tilings: Tilings, on_array: Sequence[bool], depth: int
) -> Any:
    """The scratchpad that each tiling needs at most, with nothing retained."""
    return sum(
        slot_bytes(box, tilings.sizes) * ring_depth(structure, box, tilings.counts, on_array, depth)
        for box in (*structure.loads, *structure.producers)
    )


def array_cycles(
    stage: Stage, sizes: Mapping[str, Any], config: Config, swapped: bool
) -> tuple[Any, Any]:
    """Busy cycles and latency of one tile of a contraction."""
    batch, m, n, k = (
        prod(sizes[loop] for loop in stage.loops if stage.role(loop, swapped) is role)
        for role in Role
    )
    array = config.array
    dataflow = cycles.DATAFLOWS.index(array.dataflow)
    rate = cycles.array_rate(config, stage.inputs[0].value.dtype)
    return cycles.matmul_cycles(
        batch, m, n, k, array.rows, array.cols, array.count, dataflow, array.overlap_loads, rate
    )


def vector_cycles(
    stage: Stage, sizes: Mapping[str, Any], extents: Mapping[str, int], config: Config
) -> Any:
    layouts = [box.loop_strides(extents) for box in (stage.output, *stage.inputs)]
    strides = [[layout.get(loop, 0) for loop in stage.loops] for layout in layouts]
    slots = cycles.vector_slots(config, stage.op.body, [stage.op.combiner], strides)
    points = prod(sizes[loop] for loop in stage.loops)
    return cycles.vector_cycles(points, slots, config.vector.lanes, config.vector.alus)


def bus_bytes(box: Box, sizes: Mapping[str, Any], config: Config) -> Any:
    """What moving one tile costs the DRAM, in bytes: short runs waste bursts and rows."""
    elements: Any = 1
    run: Any = 1
    dense_stride = 1
    is_contiguous: Any = True
    for axis in reversed(box.axes):
        size = np.minimum(axis.size(sizes), -(-axis.limit // axis.step))
        is_contiguous = is_contiguous & (axis.stride * axis.step == dense_stride)
        elements, run = elements * size, np.where(is_contiguous, run * size, run)
        is_contiguous = is_contiguous & (size == axis.limit)
        dense_stride *= axis.limit
    burst_bytes = config.dram.burst_bytes
    bursts = np.ceil(run * box.value.dtype.size_bytes / burst_bytes)
    return elements / run * (bursts + (config.dram.model == "banked")) * burst_bytes


@dataclass(frozen=True)
class Estimate:
    cycles: np.ndarray
    score: np.ndarray  # what the search minimises
    retained: list[Any]  # for each load, whether its tiles are kept


@dataclass(frozen=True)
class _Reuse:
    """How often a core moves a tile."""

    moves: Any  # with the transfer hoisted out of the inner loops that do not change it
    distinct: Any
    slots_to_retain: Any  # a ring this deep would move each tile once; infinite if none can
    is_up_front: Any  # the outermost loop does not change it


class CostModel:
    def __init__(
        self,
        structure: Structure,
        config: Config,
        tilings: Tilings,
        splits: np.ndarray,
        on_array: Sequence[bool],
    ) -> None:
        self._structure, self._config, self._tilings = structure, config, tilings
        self._on_array = on_array
        cores = [np.minimum(splits[:, [g]], count) for g, count in enumerate(tilings.counts)]
        self._steps = [np.ceil(count / n) for count, n in zip(tilings.counts, cores, strict=True)]
        self._is_even = [count % n == 0 for count, n in zip(tilings.counts, cores, strict=True)]
        # In full tiles: the mean core's share of each group, and the busiest core's.
        work = [count * full for count, full in zip(tilings.counts, tilings.fullness, strict=True)]
        self._shares = [whole / n for whole, n in zip(work, cores, strict=True)]
        self._peaks = [
            np.where(n > 1, s, w) for n, s, w in zip(cores, self._steps, work, strict=True)
        ]

        bytes_per_cycle = config.dram.peak_bytes_per_second / config.clock_hz
        bytes_per_cycle *= _BANKED_EFFICIENCY if config.dram.model == "banked" else 1
        core_bytes_per_cycle = np.minimum(
            bytes_per_cycle / prod(cores), config.scratchpad.bytes_per_cycle
        )
        self._stores = [stage.output for stage in structure.stages if stage.is_stored]
        self._move_cycles = {
            box: np.maximum(
                bus_bytes(box, tilings.sizes, config) / core_bytes_per_cycle,
                config.dma.issue_cycles,
            )
            for box in (*structure.loads, *self._stores)
        }
        self._time_stages()

    def _time_stages(self) -> None:
        structure, config, sizes = self._structure, self._config, self._tilings.sizes
        totals: list[Any] = [0.0, 0.0]  # on the vector unit, and on the array
        once: list[Any] = [0.0, 0.0]
        self._latency_cycles: Any = _DRAM_LATENCY_SECONDS * config.clock_hz
        for number, (stage, on_array) in enumerate(
            zip(structure.stages, self._on_array, strict=True)
        ):
            if on_array:
                busy, latency = array_cycles(stage, sizes, config, swapped=False)
                busy = np.minimum(busy, array_cycles(stage, sizes, config, swapped=True)[0])
            else:
                busy = vector_cycles(stage, sizes, structure.extents, config)
                latency = config.vector.latency_cycles
            operand_bytes = sum(tile_bytes(box, sizes) for box in (stage.output, *stage.inputs))
            busy = np.maximum(
                busy, cycles.port_cycles(operand_bytes, config.scratchpad.bytes_per_cycle)
            )
            runs = prod(
                self._peaks[g] if group.loops[0] in stage.loops else self._steps[g]
                for g, group in enumerate(structure.groups)
                if number in group.scope
            )
            totals[on_array] = totals[on_array] + busy * runs
            once[on_array] = once[on_array] + busy
            self._latency_cycles = self._latency_cycles + latency
        self._step_cycles, self._serial_cycles = sum(once), sum(totals)
        self._step_count = prod(self._steps)
        if len(list(groupby(self._on_array))) > 2:
            # Queues are in order, so work that goes back to an engine keeps it waiting.
            self._compute_cycles = self._serial_cycles + self._step_count * self._latency_cycles
        else:
            self._compute_cycles = np.maximum(totals[0] + once[1], totals[1] + once[0])

    def estimate(self, order: Sequence[int], depth: int, capacity_bytes: int) -> Estimate:
        structure, tilings = self._structure, self._tilings
        free_bytes = capacity_bytes - footprint_bytes(structure, tilings, self._on_array, depth)
        fits = free_bytes >= 0
        reuses = {box: self._reuse(box, order) for box in self._move_cycles}
        retained: dict[Box, Any] = dict.fromkeys(self._stores, False)
        # Retain first what the outer loop changes, which takes the fewest slots.
        outer = structure.groups[order[0]].loops[0] if order else ""
        for box in sorted(
            structure.loads, key=lambda b: (outer not in b.loops, b.value.size_bytes)
        ):
            slots = ring_depth(structure, box, tilings.counts, self._on_array, depth)
            more_bytes = np.maximum(reuses[box].slots_to_retain - slots, 0) * slot_bytes(
                box, tilings.sizes
            )
            retained[box] = more_bytes <= free_bytes
            free_bytes = free_bytes - np.where(retained[box], more_bytes, 0)

        traffic = up_front = exposed = 0.0
        for box, reuse in reuses.items():
            moves = np.where(retained[box], reuse.distinct, reuse.moves)
            traffic = traffic + moves * self._move_cycles[box]
            if box in self._stores or box in structure.stages[0].reads:
                # Nothing hides the first loads or the last stores.
                exposed = exposed + np.minimum(moves, 1) * self._move_cycles[box]
                moves = np.maximum(moves - 1, 0)
            up_front = (
                up_front + (retained[box] & reuse.is_up_front) * moves * self._move_cycles[box]
            )

        passes: Any = 1  # of the outermost loop that repeats
        for g in reversed(order):
            passes = np.where(self._steps[g] > 1, self._steps[g], passes)
        steady = traffic - up_front - exposed + self._step_cycles
        first_pass = np.maximum(self._compute_cycles, up_front * passes + steady)
        overlapped = (first_pass + (passes - 1) * np.maximum(self._compute_cycles, steady)) / passes
        # A slot is busy from the start of its load to the end of its use.
        round_trips = traffic + self._serial_cycles + self._step_count * self._latency_cycles
        total = np.maximum(exposed + overlapped + self._latency_cycles, round_trips / depth)
        total = np.where(fits, total, np.inf)
        score = total + _TRAFFIC_WEIGHT * traffic + self._step_count
        return Estimate(total, score, [retained[box] for box in structure.loads])

    def _reuse(self, box: Box, order: Sequence[int]) -> _Reuse:
        groups, stage = self._structure.groups, self._structure.first_stage_using(box)
        moves: Any = 1.0
        distinct: Any = 1.0
        tiles_inside: Any = 1.0
        slots: Any = np.inf
        is_even: Any = True
        is_up_front: Any = False
        for g in reversed(order):
            steps = self._steps[g]
            if stage not in groups[g].scope:
                continue
            if groups[g].loops[0] in box.loops:
                moves, distinct = moves * self._shares[g], distinct * self._shares[g]
                tiles_inside, is_even = tiles_inside * steps, is_even & self._is_even[g]
                is_up_front = is_up_front & (steps == 1)
                continue
            repeats = (steps > 1) & (tiles_inside > 1)
            # A ring brings tiles back in turn, so it serves one run of repeating loops only.
            is_ring = is_even & ((moves == distinct) | (slots == tiles_inside))
            slots = np.where(repeats, np.where(is_ring, tiles_inside, np.inf), slots)
            moves = np.where(repeats, moves * steps, moves)
            is_up_front = is_up_front | repeats
        return _Reuse(moves, distinct, slots, is_up_front)
