"""Sums over runs of consecutive rows, as in the bags of an embedding."""

import numpy as np
from torch import Tensor

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops.indexing import Picks
from npucc.compiler.frontend.ops.registry import ResultType, lowers, own_operator
from npucc.ir.scalar import Combiner
from npucc.ir.view import View


@own_operator("(Tensor rows, Tensor segments, int count, Tensor? starts) -> Tensor")
def segment_sums(rows: Tensor, segments: Tensor, count: int, starts: Tensor | None) -> Tensor:
    """Add each row to the one of `count` sums that `segments` names, or to none if it is `count`.

    `starts`, if given, says the same in another way: where each segment begins.
    """
    return rows.new_zeros(count + 1, *rows.shape[1:]).index_add(0, segments, rows)[:count]


@lowers(segment_sums)
def sum_segments(
    b: Builder, result: ResultType, rows: View, segments: View, count: int, starts: View | None
) -> View:
    """Reduce segments that are known to be equally long, and scatter any others."""
    known = b.known_integers(starts) if starts and rows.size and count else None
    if known is not None:
        length, left_over = divmod(rows.shape[0], count)
        if not left_over and np.array_equal(known, np.arange(len(known)) * length):
            split = rows.split_axis(0, count)
            sums = b.reduce(Combiner.ADD, lambda row: row, split, axes=[1], dtype=result.dtype)
            return b.cast(sums.select(1, 0), result.dtype)
    zeros = b.full((count + 1, *rows.shape[1:]), 0, result.dtype)
    sums = Picks.slices(b, zeros, 0, segments).write(b, zeros, rows, Combiner.ADD)
    return sums.slice(0, 0, count)
