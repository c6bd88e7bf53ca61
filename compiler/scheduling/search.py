"""Ranks a kernel's schedules by the cost model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling import estimates
from npucc.compiler.scheduling.candidates import Tilings, all_tilings, core_splits
from npucc.compiler.scheduling.cost import CostModel, Estimate
from npucc.compiler.scheduling.problem import Problem
from npucc.compiler.scheduling.sharing import FEW_CORES, sharers
from npucc.compiler.scheduling.stage import Stage
from npucc.ir.schedule import Engine, Nest, Schedule

_MAX_ESTIMATES = 3000  # tilings times core splits; those with the fewest tiles are kept
_MIN_TILINGS = 300
_PACKED_RUN_BYTES = 2048  # weights that already come in runs this long are left as they are
_DEPTHS = (4, 2)


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    cycles: float
    traffic_cycles: float
    terms: tuple[tuple[str, float], ...] = ()  # of the estimate, if they were asked for


def ranked(problem: Problem, count: int = 1, with_terms: bool = False) -> list[Choice]:
    """Return the best `count` schedules, best first; none if even the smallest tiles do not fit."""
    if not problem.structure.follows_tables:
        return []
    every_tiling = all_tilings(problem.structure, problem.config)
    splits = core_splits(problem.structure.groups, problem.config.cores)
    depths = _DEPTHS if Optimization.DOUBLE_BUFFER in problem.enabled else ()
    best = partial(_best, problem, every_tiling, splits, count, {})
    found = [entry for depth in depths for entry in best(depth)] or list(best(1))
    if depths and _may_gain_by_larger_sums(problem):
        single = replace(problem, has_single_results=True)
        found += _best(single, every_tiling, splits, count, {}, depths[-1])
    found.sort(key=lambda entry: entry[0])
    choices: dict[Schedule, Choice] = {}
    for _, *where in found:
        if len(choices) < count:
            choice = _choice(with_terms, *where)
            choices.setdefault(choice.schedule, choice)
    return list(choices.values())


def _may_gain_by_larger_sums(problem: Problem) -> bool:
    """Say whether many cores share the tiles of a product whose sums overfill their scratchpads."""
    structure, cores = problem.structure, problem.config.cores
    if cores <= FEW_CORES or problem.skew or not any(map(problem.can_share, structure.loads)):
        return False
    sums = (stage.output.value for stage in structure.stages if stage.op.is_contraction)
    return any(4 * value.size_bytes > cores * problem.capacity_bytes for value in sums)


def least_bytes(problem: Problem) -> int:
    return int(np.min(problem.footprint_bytes(all_tilings(problem.structure, problem.config), 1)))


def _best(
    problem: Problem,
    every_tiling: Tilings,
    splits: np.ndarray,
    count: int,
    models: dict[bytes, tuple[Tilings, CostModel]],
    depth: int,
) -> Iterator[tuple[Any, ...]]:
    """Yield, for each loop order, the best schedules' scores and what `_choice` needs for them.

    Depths that consider the same tilings share a cost model through `models`.
    """
    every_count = prod(every_tiling.counts)
    # A loop that moves no tile leaves its axis out of the footprints.
    footprints = np.broadcast_to(
        problem.footprint_bytes(every_tiling, depth), np.shape(every_count)
    )
    needed_bytes = np.ravel(footprints)
    if not len(fitting := np.flatnonzero(needed_bytes <= problem.capacity_bytes)):
        return
    fitting = problem.search_space.allowed(problem, every_tiling, fitting)
    likely = every_tiling.within(problem.structure, problem.structure.likely_extents[-1])
    tile_counts = np.ravel(prod(likely.counts))[fitting]
    crowding = np.maximum(tile_counts, problem.config.cores**2 / tile_counts)
    if problem.skew:  # it needs many steps, which tilings that waste the array must not crowd out
        crowding = crowding * _array_padding(problem, every_tiling.pick(fitting)) ** 4
    fewest = np.argsort(crowding, kind="stable")
    considered = fitting[fewest[: max(_MAX_ESTIMATES // len(splits), _MIN_TILINGS)]]
    if (key := considered.tobytes()) not in models:
        tilings = every_tiling.pick(considered)
        models[key] = tilings, CostModel(problem, tilings, splits)
    tilings, model = models[key]
    model.set_depth(depth, needed_bytes[considered])
    for order in problem.search_space.orders(problem.structure):
        estimate = model.estimate(order)
        score = np.atleast_2d(estimate.score)
        best = [score.argmin()] if count == 1 else np.argsort(score, None, kind="stable")[:count]
        for split, tiling in zip(*np.unravel_index(best, score.shape), strict=True):
            where = estimate, (split, tiling), tilings, splits, order, depth
            yield score[split, tiling], problem, *where


def _array_padding(problem: Problem, tilings: Tilings) -> Any:
    """Return how many times each tiling multiplies the array's work, by cutting below its width."""
    structure, array = problem.structure, problem.config.array
    width, padding = min(array.rows, array.cols), 1.0
    for stage in (
        s for s, on_array in zip(structure.stages, problem.on_array, strict=True) if on_array
    ):
        tile, whole = (
            estimates.product_shape(stage, x, False) for x in (tilings.sizes, structure.extents)
        )
        sides = zip(tile[1:], whole[1:], strict=True)
        padding = np.maximum(
            padding, prod(min(n, width) / np.minimum(size, width) for size, n in sides)
        )
    return padding


def _choice(
    with_terms: bool,
    problem: Problem,
    estimate: Estimate,
    index: tuple[int, int],
    tilings: Tilings,
    splits: np.ndarray,
    order: Sequence[int],
    depth: int,
) -> Choice:
    def picked(values: Any) -> Any:
        return np.broadcast_to(values, np.atleast_2d(estimate.score).shape)[index]

    structure, chosen = problem.structure, tilings.pick(index[1])
    sizes = {loop: int(size) for loop, size in chosen.sizes.items()}
    tiles = {loop: size for loop, size in sizes.items() if size < structure.extents[loop]}
    cores = [int(min(n, count)) for n, count in zip(splits[index[0]], chosen.counts, strict=True)]
    # A nest that each core enters once goes outermost, where it keeps no load from being hoisted.
    nests = [
        Nest(tuple(loop for loop in structure.groups[g].loops if loop in tiles), cores[g])
        for g in sorted(
            order, key=lambda g: (not structure.groups[g].has_table, chosen.counts[g] > cores[g])
        )
    ]
    repeated = [
        g for g, n, count in zip(structure.groups, cores, chosen.counts, strict=True) if count > n
    ]
    schedule = Schedule(
        tiles=tuple(tiles.items()),
        nests=tuple(nest for nest in nests if nest.loops),
        engines=tuple(
            _orientation(stage, sizes, problem) if on_array else Engine.VECTOR
            for stage, on_array in zip(structure.stages, problem.on_array, strict=True)
        ),
        depth=depth if tiles else 1,
        retained=tuple(n for n, is_kept in enumerate(estimate.retained) if picked(is_kept)),
        packed=tuple(
            number
            for number, box in enumerate(structure.numbered_loads)
            if problem.can_pack(box)
            and estimates.run_bytes(box, sizes)
            < min(_PACKED_RUN_BYTES, estimates.tile_bytes(box, sizes))
        ),
        sliding=tuple(n for n, slides in enumerate(estimate.sliding) if picked(slides)),
        skips_masked=any(problem.skipping(g) and g.loops[0] in tiles for g in structure.groups),
        stepped=problem.stepped,
        has_single_results=problem.has_single_results,
        is_skewed=depth > 1 and any(problem.skew.spans(g) for g in repeated if problem.skew),
    )
    loads = zip(structure.numbered_loads, estimate.shared, strict=True)
    shared = (
        n for n, (box, x) in enumerate(loads) if picked(x) and sharers(structure, schedule, box)
    )
    schedule = replace(schedule, shared=tuple(shared))
    terms = tuple((name, float(picked(x))) for name, x in estimate.terms.items() if with_terms)
    return Choice(
        schedule, float(picked(estimate.cycles)), float(picked(estimate.traffic_cycles)), terms
    )


def _orientation(stage: Stage, sizes: Mapping[str, int], problem: Problem) -> Engine:
    likely = problem.structure.likely_extents
    tiles = [{loop: min(size, extents[loop]) for loop, size in sizes.items()} for extents in likely]
    straight, swapped = (
        prod(problem.array_cycles(stage, tile, swap)[0] for tile in tiles) for swap in (False, True)
    )
    return Engine.ARRAY_SWAPPED if swapped < straight else Engine.ARRAY
