"""The tilings, loop orders and core splits that the search considers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

import numpy as np

from npucc.compiler.scheduling.structure import Group, Structure
from npucc.configs.schema import Config

_MAX_TILINGS = 40_000  # before those that do not fit are dropped
_VECTOR_GRANULE = 32  # elements; keeps the rows of a tile in whole DRAM bursts


@dataclass(frozen=True)
class Tilings:
    """A batch of tilings: each array has one element for each."""

    sizes: dict[str, Any]  # tile size by loop; a plain int for a loop that cannot be tiled
    counts: list[np.ndarray]  # tiles, for each group
    fullness: list[np.ndarray]  # the mean tile's share of a full one's work, for each group

    def pick(self, index: Any) -> "Tilings":
        """Return some of the tilings, from arrays that broadcast against each other."""
        shape = np.broadcast_shapes(*(count.shape for count in self.counts))
        where = np.unravel_index(index, shape) if shape else ()

        def picked(values: Any) -> Any:
            if not isinstance(values, np.ndarray):
                return values
            if values.ndim == len(shape) and values.size > 1:  # quicker than broadcasting
                return values[
                    tuple(w if n > 1 else 0 for w, n in zip(where, values.shape, strict=True))
                ]
            return np.broadcast_to(values, shape)[where]

        return Tilings(
            {loop: picked(size) for loop, size in self.sizes.items()},
            [picked(count) for count in self.counts],
            [picked(fullness) for fullness in self.fullness],
        )

    def within(self, structure: Structure, extents: Mapping[str, int]) -> "Tilings":
        """Return the same tiles over loops that stop early, at these extents."""
        if extents == structure.extents:
            return self
        sizes = {loop: np.minimum(size, extents[loop]) for loop, size in self.sizes.items()}
        short = Tilings(sizes, list(self.counts), list(self.fullness))
        for number, group in enumerate(structure.groups):
            if any(extents[loop] < structure.extents[loop] for loop in group.loops):
                exact = [extents[loop] / sizes[loop] for loop in group.loops]
                short.counts[number] = np.prod(np.ceil(exact), axis=0)
                short.fullness[number] = np.prod(exact, axis=0) / short.counts[number]
        return short


def all_tilings(structure: Structure, config: Config) -> Tilings:
    """Return every combination of the groups' ladders, each group along an axis of its own."""
    ladders = [_ladder(structure, group, config) for group in structure.groups]
    while prod(map(len, ladders)) > _MAX_TILINGS and len(longest := max(ladders, key=len)) > 2:
        longest[1:-1] = longest[2:-1:2]
    tilings = Tilings(dict(structure.extents), [], [])
    for axis, (group, ladder) in enumerate(zip(structure.groups, ladders, strict=True)):
        shape = [-1 if other == axis else 1 for other in range(len(ladders))]
        *sizes, fullness = (
            np.array(column, float).reshape(shape) for column in zip(*ladder, strict=True)
        )
        tilings.sizes.update(zip(group.loops, sizes, strict=True))
        counts = [np.ceil(structure.extents[loop] / tilings.sizes[loop]) for loop in group.loops]
        tilings.counts.append(np.prod(counts, axis=0))
        tilings.fullness.append(fullness)
    return tilings


def _ladder(structure: Structure, group: Group, config: Config) -> list[tuple[float, ...]]:
    """Tile sizes (and fullness) from whole down to 1: slower loops are cut to 1 before faster."""
    extents = [structure.extents[loop] for loop in group.loops]
    on_array = any(s.op.is_contraction and group.loops[0] in s.loops for s in structure.stages)
    widths = {config.array.rows, config.array.cols} if on_array else {_VECTOR_GRANULE}
    if group.has_table:
        return [(*[1] * len(extents), 1.0)]
    ladder: list[tuple[float, ...]] = [(*extents, 1.0)]
    for position, extent in enumerate(extents[: len(extents) - len(group.uncut)]):
        faster = extents[position + 1 :]
        granules = [width // gcd(width, prod(faster)) for width in widths]
        for size, fullness in _cuts(extent, granules, config.cores):
            ladder.append((*[1] * position, size, *faster, fullness))
    return ladder


def _cuts(extent: int, granules: Sequence[int], cores: int) -> list[tuple[int, float]]:
    """Return sizes below `extent` that cut it evenly, in whole granules if they are that large."""
    powers = [2**power for power in range(extent.bit_length() + 1)]
    counts = {factor * power for factor in (1, 3, cores) for power in powers}
    cuts = {}
    for granule in granules:
        sizes = {-(-extent // count) for count in counts} | {granule}
        for size in sizes:
            unit = granule if size >= granule else 1
            size += -size % unit
            if size < extent:
                cuts[size] = (extent + -extent % unit) / (extent + -extent % size)
    return sorted(cuts.items(), reverse=True)


def loop_orders(groups: Sequence[Group]) -> Iterator[tuple[int, ...]]:
    """List orders with each parallel group innermost in turn, and the reductions inside."""
    tables = range(sum(group.has_table for group in groups))
    parallel = range(len(tables), sum(not group.is_reduction for group in groups))
    reductions = range(parallel.stop, len(groups))
    for innermost in reversed(parallel):
        yield (*tables, *(n for n in parallel if n != innermost), innermost, *reductions)
    if not parallel:
        yield (*tables, *reductions)


def core_splits(groups: Sequence[Group], cores: int) -> np.ndarray:
    """Return one row for each way to give a factor of the cores to each divisible group."""
    columns = [number for number, group in enumerate(groups) if group.can_split]

    def splits(count: int, available: int) -> list[tuple[int, ...]]:
        if count <= 1:
            return [(available,) * count]
        factors = [f for f in range(1, available + 1) if available % f == 0 or f & (f - 1) == 0]
        return [(f, *rest) for f in factors for rest in splits(count - 1, available // f)]

    rows = splits(len(columns), cores)
    table = np.ones((len(rows), len(groups)))
    table[:, columns] = rows
    return table
