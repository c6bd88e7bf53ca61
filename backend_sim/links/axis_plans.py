"""Collectives along axes of a mesh, as phases that each go along one dimension of the network.

A group is a grid of *spans*, each of which lies within one dimension. A reduce-scatter goes round
the rings of one span after another, in both directions, and an all-gather goes back. To use all the
links of a torus at once, the data is divided into lanes, each of which begins with another span.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from npucc.backend_sim.links.fabric import Fabric
from npucc.backend_sim.links.requests import CollectiveCall
from npucc.backend_sim.links.wiring import CollectiveStep, Pair, Wiring
from npucc.ir.isa import Pattern
from npucc.ir.manifest import Mesh


class _Span(NamedTuple):
    stride: int  # in ranks
    size: int


class Phase(NamedTuple):
    wiring: Wiring
    shares: np.ndarray  # of the collective's elements, for each message
    starts: np.ndarray  # likewise; they only spread the messages over the tensor's addresses


class AxisPlanner:
    def __init__(self, fabric: Fabric) -> None:
        self._fabric, self._phases = fabric, cache(self._plan)

    def phases(self, request: CollectiveCall, ranks: tuple[int, ...]) -> list[tuple[Phase, bool]]:
        """Plan for whole groups. Each phase comes with whether its targets add what arrives."""
        pattern = request.instruction.pattern
        spans = tuple(self._spans(request.mesh, request.instruction.axes))
        phases = self._phases(spans, ranks, pattern is Pattern.ALL_TO_ALL)
        adding = [(phase, True) for phase in phases if pattern.reduces]
        return adding + [(x, False) for x in phases[::-1] if pattern is not Pattern.REDUCE_SCATTER]

    def steps(self, request: CollectiveCall, ranks: tuple[int, ...]) -> Iterator[CollectiveStep]:
        for (wiring, shares, starts), adds in self.phases(request, ranks):
            sizes = np.ceil(np.round(shares * request.elements, 6)).astype(np.int64)
            firsts = np.minimum(
                (starts * request.elements).astype(np.int64), request.elements - sizes
            )
            yield CollectiveStep(wiring, firsts, firsts + sizes, adds)

    def _spans(self, mesh: Mesh, axes: Sequence[int]) -> Iterator[_Span]:
        """Cut each run of axes where it passes from one dimension of the network to the next."""
        grid, runs = self._fabric.topology.grid, list[list[int]]()
        edges = sorted({prod(grid[number:]) for number in range(len(grid))})
        for number in reversed(axes):
            low, high = mesh.stride(number), mesh.stride(number) * mesh.axes[number].size
            if runs and runs[-1][1] == low:
                low = runs.pop()[0]
            runs.append([low, high])
        for low, high in runs:
            inner = (edge for edge in edges if low < edge < high and not edge % low + high % edge)
            yield from (_Span(a, b // a) for a, b in pairwise([low, *inner, high]) if b > a)

    def _plan(self, spans: tuple[_Span, ...], ranks: tuple[int, ...], swaps: bool) -> list[Phase]:
        near = [span for span in spans if span.stride * span.size <= self._fabric.machine.chips]
        far = [span for span in spans if span not in near]
        turns = 1 if self._fabric.machine.is_switched else max(len(near), 1)
        lanes = [[*near[turn:], *near[:turn], *far] for turn in range(turns)]
        phases = []
        for number in range(len(spans)):
            rows: list[tuple[Pair, float, int]] = []
            for lane in lanes:
                held = 1 / turns / (1 if swaps else prod(span.size for span in lane[:number]))
                messages = self._swaps if swaps else self._round
                rows += [(p, held * share, n) for p, share, n in messages(lane[number], ranks)]
            pairs, shares, rounds = zip(*rows, strict=True)
            used, starts = dict.fromkeys(ranks, 0.0), []
            for (source, _, _), share in zip(pairs, shares, strict=True):
                starts.append(used[source])
                used[source] += share
            phases.append(
                Phase(Wiring(self._fabric, pairs, rounds), np.array(shares), np.array(starts))
            )
        return phases

    def _round(self, span: _Span, ranks: Sequence[int]) -> Iterator[tuple[Pair, float, int]]:
        """Give a ring's messages. One that does not close is folded, so that no hop is long."""
        stride, size = span
        order, ways = list(range(size)), (1,) if self._fabric.topology.one_way else (1, -1)
        if self._hops((size - 1) * stride, 0) > self._hops(0, stride):
            order = order[::2] + order[1::2][::-1]
        share, places = (size - 1) / size / len(ways), np.argsort(order).tolist()
        for rank in ranks:
            at = rank // stride % size
            for way in ways:
                target = rank + (order[(places[at] + way) % size] - at) * stride
                yield (rank, target, rank % self._fabric.machine.chips), share, size - 1

    def _swaps(self, span: _Span, ranks: Sequence[int]) -> Iterator[tuple[Pair, float, int]]:
        """Give a message from each chip to each other. One to the opposite chip goes both ways."""
        (stride, size), chips = span, self._fabric.machine.chips
        for rank in ranks:
            at = rank // stride % size
            for other in (each for each in range(size) if each != at):
                target, lanes = rank + (other - at) * stride, [rank % chips]
                lanes += [lanes[0] - chips] * (2 * abs(other - at) == size and stride < chips)
                yield from (((rank, target, lane), 1 / size / len(lanes), 1) for lane in lanes)

    def _hops(self, source: int, target: int) -> int:
        return len(self._fabric.route(source, target).links)
