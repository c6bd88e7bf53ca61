"""Which cores of a schedule load the same tiles at the same steps, and so can share them."""

from math import prod

from npucc.compiler.scheduling.structure import Structure
from npucc.ir.box import Box
from npucc.ir.isa import MAX_SHARED_DIGITS
from npucc.ir.schedule import Schedule
from npucc.ir.space import Space

FEW_CORES = 2  # with more, the network matters: one core's link would hold all the others up


def can_share(structure: Structure, box: Box) -> bool:
    """Say whether all cores take the same steps, and the tile is not in a core's scratchpad."""
    is_plain = box.indices is None and box.value.space is not Space.SCRATCHPADS
    return is_plain and not structure.kernel.bounds


def sharers(structure: Structure, schedule: Schedule, box: Box) -> tuple[int, ...]:
    """Give `Load.sharers`: the nests that do not move the tile, and that cores divide evenly."""
    tiles, stride, digits = dict(schedule.tiles), 1, list[list[int]]()
    masked = masked_loops(structure) if schedule.skips_masked else frozenset()
    for nest in reversed(schedule.nests):
        count = prod(-(-structure.extents[loop] // tiles[loop]) for loop in nest.loops)
        is_alike = nest.loops[0] not in box.loops and masked.isdisjoint(nest.loops)
        if nest.cores > 1 and is_alike and not count % nest.cores:
            if digits and prod(digits[-1]) == stride:
                digits[-1][1] *= nest.cores
            else:
                digits.append([stride, nest.cores])
        stride *= nest.cores
    kept = digits[:MAX_SHARED_DIGITS] if can_share(structure, box) else []
    return tuple(number for digit in kept for number in digit)


def masked_loops(structure: Structure) -> frozenset[str]:
    """Name the loops whose position decides which tiles a mask leaves out."""
    conditions = (each for group in structure.groups for each in group.skippable)
    return frozenset(loop for condition in conditions for loop in condition.variables)
