"""Picks each kernel's schedule by the cost model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from npucc.compiler.scheduling import cost
from npucc.compiler.scheduling.candidates import Tilings, all_tilings, core_splits, loop_orders
from npucc.compiler.scheduling.structure import Stage, Structure, anonymous
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir import cycles
from npucc.ir.graph import Kernel
from npucc.ir.isa import Role
from npucc.ir.schedule import Engine, Nest, Schedule

_MAX_ESTIMATES = 3000  # tilings times core splits; those with the fewest tiles are kept
_MIN_TILINGS = 300
_DEPTHS = (2, 1)  # the first that fits


@dataclass(frozen=True)
class Choice:
    schedule: Schedule | None  # None if nothing fits
    cycles: float
    least_bytes: int  # the scratchpad that the smallest tiling needs


class Scheduler:
    """Searches once for all kernels of the same structure."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._choices: dict[Kernel, Choice] = {}

    def choose(self, kernel: Kernel) -> Choice:
        key, _ = anonymous(replace(kernel, schedule=None))
        if (choice := self._choices.get(key)) is None:
            try:
                choice = self._choices[key] = _search(Structure(key), self._config)
            except Error as error:
                raise Error(f"Cannot run {kernel.location}. {error}") from error
        return choice

    def schedule(self, kernel: Kernel) -> Schedule:
        choice = self.choose(kernel)
        if choice.schedule is None:
            raise Error(
                f"Cannot fit {kernel.location} in the scratchpad: its smallest tiles need "
                f"{choice.least_bytes:,} bytes and {self._config.scratchpad.size_bytes:,} are "
                "available. Raise scratchpad.size."
            )
        return choice.schedule


def _search(structure: Structure, config: Config) -> Choice:
    capacity_bytes = config.scratchpad.size_bytes
    on_array = [_suits_array(stage, structure.extents, config) for stage in structure.stages]
    every_tiling = all_tilings(structure, config)
    splits = core_splits(structure.groups, config.cores)
    for depth in _DEPTHS:
        needed_bytes = np.ravel(cost.footprint_bytes(structure, every_tiling, on_array, depth))
        if len(fitting := np.flatnonzero(needed_bytes <= capacity_bytes)):
            break
    else:
        return Choice(None, np.inf, int(needed_bytes.min()))

    tile_counts = np.ravel(prod(every_tiling.counts))[fitting]
    fewest = np.argsort(np.maximum(tile_counts, config.cores**2 / tile_counts), kind="stable")
    tilings = every_tiling.pick(fitting[fewest[: max(_MAX_ESTIMATES // len(splits), _MIN_TILINGS)]])
    model = cost.CostModel(structure, config, tilings, splits, on_array)
    estimates = {o: model.estimate(o, depth, capacity_bytes) for o in loop_orders(structure.groups)}
    order, estimate = min(estimates.items(), key=lambda item: np.min(item[1].score))

    score = np.atleast_2d(estimate.score)
    split, tiling = best = np.unravel_index(np.argmin(score), score.shape)

    def at_best(values: Any) -> Any:
        return np.broadcast_to(values, score.shape)[best]

    chosen = tilings.pick(tiling)
    sizes = {loop: int(size) for loop, size in chosen.sizes.items()}
    schedule = Schedule(
        tiles=tuple((loop, n) for loop, n in sizes.items() if n < structure.extents[loop]),
        nests=_nests(structure, chosen, order, splits[split]),
        engines=tuple(
            _orientation(stage, sizes, config) if is_on_array else Engine.VECTOR
            for stage, is_on_array in zip(structure.stages, on_array, strict=True)
        ),
        depth=depth,
        retained=tuple(n for n, kept in enumerate(estimate.retained) if at_best(kept)),
    )
    return Choice(schedule, float(at_best(estimate.cycles)), int(needed_bytes.min()))


def _nests(
    structure: Structure, chosen: Tilings, order: Sequence[int], split: np.ndarray
) -> tuple[Nest, ...]:
    nests = []
    # A nest that each core enters once goes outermost, where it keeps no load from being hoisted.
    for g in sorted(order, key=lambda g: chosen.counts[g] > split[g]):
        group = structure.groups[g]
        tiled = tuple(x for x in group.loops if chosen.sizes[x] < structure.extents[x])
        if tiled:
            nests.append(Nest(tiled, int(min(split[g], chosen.counts[g]))))
    return tuple(nests)


def _suits_array(stage: Stage, extents: Mapping[str, int], config: Config) -> bool:
    """Contractions do, but for batched matrix-vector products that the vector unit does sooner."""
    if not stage.op.is_contraction:
        return False
    busy_cycles = min(cost.array_cycles(stage, extents, config, swap)[0] for swap in (False, True))
    roles = {stage.role(loop) for loop in stage.loops}
    if Role.BATCH not in roles or roles >= {Role.M, Role.N}:
        return True
    # Utilization is measured against the arrays' peak, so nothing may outrun that.
    array = config.array
    rate = cycles.array_rate(config, stage.inputs[0].value.dtype)
    macs = prod(extents[loop] for loop in stage.loops)
    peak_cycles = macs / (array.rows * array.cols * array.count * rate)
    return not peak_cycles < cost.vector_cycles(stage, extents, extents, config) < busy_cycles


def _orientation(stage: Stage, sizes: Mapping[str, int], config: Config) -> Engine:
    straight, swapped = (cost.array_cycles(stage, sizes, config, swap) for swap in (False, True))
    return Engine.ARRAY_SWAPPED if swapped[0] < straight[0] else Engine.ARRAY
