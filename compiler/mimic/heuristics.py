"""Puts heuristics into a compilation, by changing its pipeline and its search space."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from npucc.compiler.context import Context
from npucc.compiler.mimic.multi_pass import FuseInPasses
from npucc.compiler.mimic.switches import Heuristic
from npucc.compiler.mimic.whole_tensors import WholeTensors
from npucc.compiler.optimizations import Switch
from npucc.compiler.pipeline import PASSES
from npucc.compiler.scheduling import estimates
from npucc.compiler.scheduling.candidates import Tilings
from npucc.compiler.scheduling.problem import Problem, SearchSpace
from npucc.compiler.scheduling.structure import Structure
from npucc.ir.graph import Kernel
from npucc.ir.isa import Role
from npucc.ir.taps import tap_loops


def with_heuristics(context: Context) -> Context:
    """Return the context in which the heuristics that it enables take effect."""
    enabled, pipeline = context.enabled, context.pipeline or PASSES
    if enabled.isdisjoint(Heuristic):
        return context
    if Heuristic.MULTI_PASS in enabled:
        pipeline = pipeline.replacing("fuse", FuseInPasses())
    if Heuristic.WHOLE_TENSORS in enabled:
        pipeline = pipeline.insert_after("bufferize", WholeTensors())
    space = _NarrowedSpace(enabled.intersection(Heuristic))
    return replace(context, pipeline=pipeline, search_space=space)


@dataclass(frozen=True)
class _NarrowedSpace(SearchSpace):
    enabled: frozenset[Switch]

    def stepped_loops(self, kernel: Kernel) -> tuple[str, ...]:
        return tap_loops(kernel.stages) if Heuristic.PER_TAP in self.enabled else ()

    def allowed(self, problem: Problem, tilings: Tilings, fitting: np.ndarray) -> np.ndarray:
        if Heuristic.ROW_TILES in self.enabled:
            fitting = _in_row_tiles(problem, tilings, fitting)
        if Heuristic.SMALL_TILES in self.enabled:
            fitting = _in_small_tiles(problem, tilings, fitting)
        if Heuristic.ROWS_FIRST in self.enabled:
            fitting = _with_most_rows(problem, tilings, fitting)
        return fitting

    def orders(self, structure: Structure) -> Iterable[tuple[int, ...]]:
        """With rows first, a tile of columns goes over all the rows."""
        orders, groups = list(super().orders(structure)), structure.groups
        rows = _loops(structure, Role.M) if Heuristic.ROWS_FIRST in self.enabled else []
        last = sum(not group.is_reduction for group in groups) - 1
        return [
            order for order in orders if rows and groups[order[last]].loops[0] in rows
        ] or orders


def _loops(structure: Structure, role: Role) -> list[str]:
    """Give the loops with a role in a kernel's only product."""
    products = [stage for stage in structure.stages if stage.op.is_contraction]
    loops = products[0].loops if len(products) == 1 else ()
    return [loop for loop in loops if products[0].role(loop) is role]


def _with_most_rows(problem: Problem, tilings: Tilings, fitting: np.ndarray) -> np.ndarray:
    """Keep the tilings with the most rows that fill the array's columns and the input's requests.

    A product that is one tile anyway keeps them all.
    """
    structure, sizes, config = problem.structure, tilings.pick(fitting).sizes, problem.config
    if all(box.value.size_bytes <= config.xla.tile_size_bytes for box in structure.loads):
        return fitting
    rows, columns = (prod(sizes[x] for x in _loops(structure, role)) for role in (Role.M, Role.N))
    width = min(config.array.cols, prod(structure.extents[x] for x in _loops(structure, Role.N)))
    is_full, row_loops = columns >= width, _loops(structure, Role.M)
    for box in (box for box in structure.loads if not box.loops.isdisjoint(row_loops)):
        request_bytes = min(config.dram.burst_bytes, estimates.run_bytes(box, structure.extents))
        is_full = is_full & (estimates.run_bytes(box, sizes) >= request_bytes)
    rows = np.broadcast_to(rows * is_full, fitting.shape)
    return fitting[rows == rows.max()]


def _in_row_tiles(problem: Problem, tilings: Tilings, fitting: np.ndarray) -> np.ndarray:
    """Cut a group's rows to the array's height, and its sums too, so that no weight is kept."""
    structure, sizes = problem.structure, tilings.pick(fitting).sizes
    grouped = [bound.loop for bound in structure.kernel.bounds if bound.live_entries]
    if not (grouped and (summed := _loops(structure, Role.K))):
        return fitting
    is_kept = prod(sizes[loop] for loop in summed) < prod(structure.extents[x] for x in summed)
    for loop in grouped:
        is_kept = is_kept & (sizes[loop] <= problem.config.array.rows)
    return fitting[np.broadcast_to(is_kept, fitting.shape)] if np.any(is_kept) else fitting


def _in_small_tiles(problem: Problem, tilings: Tilings, fitting: np.ndarray) -> np.ndarray:
    """Keep the tilings within `xla.tile_size`, or else those that come closest."""
    boxes = (*problem.structure.loads, *problem.structure.producers)
    sizes = tilings.pick(fitting).sizes
    tile_bytes = np.broadcast_arrays(*(estimates.tile_bytes(box, sizes) for box in boxes))
    largest = np.atleast_1d(np.max(tile_bytes, axis=0))
    return fitting[largest <= max(problem.config.xla.tile_size_bytes, largest.min())]
