"""Padding and rolling. A constant border is the DMA's fill; others are a few strided copies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from npucc.compiler.frontend.builder import Builder, Region, Unsupported, at, axis_loops, order_like
from npucc.compiler.frontend.ops.registry import ResultType, aten, axis_of, lowers
from npucc.compiler.frontend.scalars import Number
from npucc.ir.affine import Affine
from npucc.ir.view import View

Ints = Sequence[int]


def _widths_before(widths: Ints, rank: int) -> list[int]:
    return [*[0] * (rank - len(widths) // 2), *widths[-2::-2]]


@lowers(aten.constant_pad_nd.default)
def constant_pad(b: Builder, result: ResultType, x: View, widths: Ints, value: Number) -> View:
    if x.size == 0:
        return b.full(result.shape, value, result.dtype)
    loops, before = axis_loops(result.shape), _widths_before(widths, x.rank)
    source = at(x, [Affine.of(loop) - n for loop, n in zip(loops, before, strict=True)], value)
    output = b.new(result.shape, x.dtype, order_like(x))
    return b.generic(loops, lambda element: element, [source], at(output, loops))


def _runs(positions: np.ndarray, start: int = 0) -> Iterator[tuple[int, int, int, int]]:
    """Yield evenly spaced stretches, the longest first: where each starts, and its first, count,
    step.
    """
    if len(positions) > 1:
        steps = np.diff(positions)
        edges = np.flatnonzero(np.diff(steps, prepend=steps[0] + 1, append=steps[-1] + 1))
        longest = np.argmax(np.diff(edges))
        first, last = int(edges[longest]), int(edges[longest + 1])
        yield start + first, int(positions[first]), last - first + 1, int(steps[first])
        yield from _runs(positions[:first], start)
        yield from _runs(positions[last + 1 :], start + last + 1)
    elif len(positions):
        yield start, int(positions[0]), 1, 1


def _rearranged(b: Builder, x: View, shape: Ints, positions: Mapping[int, np.ndarray]) -> View:
    """Return `x` at the given positions along some axes, where those are a few straight runs."""

    def part(runs: Sequence[tuple[int, int, int, int]]) -> Region:
        places, source = {}, x
        for axis, (start, first, count, step) in zip(positions, runs, strict=True):
            places[axis], source = (
                range(start, start + count),
                source.slice(axis, first, count, step),
            )
        return places, source

    parts = map(part, product(*map(_runs, positions.values())))
    return b.assembled(shape, x.dtype, order_like(x), parts)


def border(fold: Callable[[np.ndarray, int], np.ndarray], *operators: Any) -> None:
    """Register paddings, by how they fold a position back into 0..last."""

    @lowers(*(operator.default for operator in operators))
    def lowering(b: Builder, result: ResultType, x: View, widths: Ints) -> View:
        positions = {
            axis: fold(np.arange(result.shape[axis]) - before, x.shape[axis] - 1)
            for axis, before in enumerate(_widths_before(widths, x.rank))
        }
        return _rearranged(b, x, result.shape, positions)


border(
    lambda position, last: last - np.abs(last - np.abs(position)),
    *(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d),
)
border(
    lambda position, last: position.clip(0, last),
    *(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d),
)


@lowers(aten._pad_circular.default)
def circular_pad(b: Builder, result: ResultType, x: View, widths: Ints) -> View:
    """Crop by the negative widths first, and then wrap what is left around."""
    positions = {}
    for axis, before, after in zip(range(x.rank)[::-1], widths[::2], widths[1::2], strict=False):
        kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        if max(before, after) > len(kept):
            raise Unsupported("with more padding than its negative padding leaves")
        positions[axis] = kept.take(np.arange(result.shape[axis]) - max(before, 0), mode="wrap")
    return _rearranged(b, x, result.shape, dict(sorted(positions.items())))


@lowers(aten.roll.default)
def roll(b: Builder, result: ResultType, x: View, shifts: Ints, dims: Ints | None) -> View:
    if not dims or not x.rank:
        x, dims = b.reshape(x, [x.size]), [0]
    positions: dict[int, np.ndarray] = {}
    for shift, dim in zip(shifts, dims, strict=False):
        axis = axis_of(dim, x.rank)
        positions[axis] = np.roll(positions.get(axis, np.arange(x.shape[axis])), shift)
    return b.reshape(_rearranged(b, x, x.shape, positions), result.shape)
