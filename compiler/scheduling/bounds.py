"""What no schedule can beat, from shapes and the chip alone."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from npucc.compiler.scheduling import estimates
from npucc.compiler.scheduling.stage import Stage
from npucc.compiler.scheduling.structure import Structure
from npucc.configs.schema import Config
from npucc.ir.box import Box
from npucc.ir.graph import ARGUMENT, SIZES
from npucc.ir.view import Value

_MASK_SAMPLES = 4096


def array_steps(stage: Stage, config: Config) -> int:
    """Return one array's cycles at rate 1, in the best orientation, padded only to its shape.

    That shape also makes a fold last as long as loading its rows, however few vectors it streams.
    An array that cannot overlap its folds also fills and drains for each.
    """
    batch, m, n, k = estimates.product_shape(stage, dict(stage.op.loops), swapped=False)
    rows, cols = config.array.rows, config.array.cols
    shapes = [(m, n, k), (n, m, k)] if config.array.dataflow == "os" else [(k, n, m), (k, m, n)]

    def fold_steps(streamed: int) -> int:
        if config.array.overlap_loads:
            return max(streamed, rows)
        return streamed + rows + cols - 2 + rows * (config.array.dataflow != "os")

    return batch * min(
        -(-down // rows) * -(-across // cols) * fold_steps(streamed)
        for down, across, streamed in shapes
    )


def unpadded_steps(stage: Stage, config: Config) -> int:
    """Count the array's steps with every processing element busy, which no unit can outrun."""
    return prod(extent for _, extent in stage.op.loops) // (config.array.rows * config.array.cols)


def live_share(structure: Structure) -> float:
    """Return the share of a kernel's points that its mask leaves."""
    return float(_sample(structure)[1].mean())


def live_span(structure: Structure, loop: str) -> float:
    """Return the share of a loop between its first and its last point that the mask leaves."""
    points, is_live = _sample(structure)
    return (np.ptp(points[loop][is_live]) + 1) / structure.extents[loop] if is_live.any() else 0.0


@lru_cache(maxsize=16)
def _sample(structure: Structure) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Draw a fixed sample of a kernel's points, and tell which of them its mask leaves.

    The launch argument is taken to be anywhere along the loop that it bounds.
    """
    random, extents = np.random.default_rng(0), structure.kernel.extents
    points = {loop: random.integers(0, extent, _MASK_SAMPLES) for loop, extent in extents.items()}
    if bounded := argument_loops(structure):
        points[ARGUMENT] = random.integers(0, max(map(extents.__getitem__, bounded)), _MASK_SAMPLES)
    longest = max(extents.values(), default=1)  # a dynamic axis is taken to be full
    points |= {name: np.full(_MASK_SAMPLES, longest) for name in SIZES}
    is_live = np.ones(_MASK_SAMPLES, bool)
    for condition in (each for group in structure.groups for each in group.skippable):
        is_live &= condition.constant + sum(c * points[loop] for loop, c in condition.terms) >= 0
    return points, is_live


def argument_loops(structure: Structure) -> set[str]:
    """Return the loops of which the launch argument decides how much is needed."""
    return {
        group.loops[0]
        for group in structure.groups
        if any(ARGUMENT in condition.variables for condition in group.skippable)
    }


def touched_by_value(stages: Sequence[Stage]) -> dict[Value, int]:
    """Return the bytes of each value that the stages read from outside, or store."""
    made = {stage.output.value for stage in stages}
    most: dict[Value, int] = {}
    for stage in stages:
        reads = [box for box in stage.reads if box.value not in made]
        for box in (*reads, *[stage.output] * stage.is_stored):
            size_bytes = _elements(box, dict(stage.op.loops)) * box.value.dtype.size_bytes
            most[box.value] = max(most.get(box.value, 0), min(size_bytes, box.value.size_bytes))
    return most


def _elements(box: Box, extents: dict[str, int]) -> int:
    def positions(lowest: int, highest: int, step: int, limit: int) -> int:
        return len(range(max(lowest, lowest % step), min(highest + 1, limit), step))

    return prod(
        positions(*axis.coord.bounds(extents), axis.step, axis.limit) + axis.halo
        for axis in box.axes
    )
