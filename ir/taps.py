"""Finds the taps of a convolution: the summed loops that move its window."""

from collections.abc import Iterable

from npucc.ir.box import box_of
from npucc.ir.graph import Generic


def tap_loops(ops: Iterable[Generic]) -> tuple[str, ...]:
    """Return the taps of those contractions among `ops` that sum over channels too."""
    found: set[str] = set()
    for op in (op for op in ops if op.is_contraction):
        extents = dict(op.loops)
        summed = {loop for loop in extents if extents[loop] > 1} - box_of(op.output, extents).loops
        axes = (axis for each in op.inputs for axis in box_of(each, extents).in_whole_runs().axes)
        taps = summed & {loop for axis in axes if axis.is_window for loop in axis.coord.variables}
        if taps < summed:
            found |= taps
    return tuple(sorted(found))
