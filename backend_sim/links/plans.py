"""A collective as steps of messages. The executor and the timing engine follow the same steps.

A message carries a run of the row's elements from one chip to the same place on another. A chip
goes on to its next step when all that it sends and receives in this one has arrived.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple, get_args

import numpy as np

from npucc.backend_sim.links.axis_plans import AxisPlanner
from npucc.backend_sim.links.fabric import Fabric
from npucc.backend_sim.links.requests import CollectiveCall, name_ranks
from npucc.backend_sim.links.rings import Ring, find_rings
from npucc.backend_sim.links.wiring import CollectiveStep, Wiring
from npucc.errors import Error, suggestion
from npucc.ir.isa import Pattern

Algorithm = Literal["ring", "tree", "hierarchical"]
ALGORITHMS = get_args(Algorithm)

# Trees and chains pass their data on in pieces, so that all their levels work at once.
_PIECE_BYTES = 256 * 1024
_MAX_PIECES = 64


class Planner:
    def __init__(self, fabric: Fabric, algorithm: str = "ring") -> None:
        if algorithm not in ALGORITHMS:
            raise Error(
                f"There is no algorithm '{algorithm}'.{suggestion(algorithm, ALGORITHMS)} "
                f"Use one of {', '.join(ALGORITHMS)}."
            )
        self.fabric, self._algorithm = fabric, algorithm
        self.along_axes = AxisPlanner(fabric)
        self.rings = cache(lambda group: find_rings(fabric, group))
        self._wiring = cache(lambda pairs: Wiring(fabric, pairs))

    def steps(self, request: CollectiveCall, group: tuple[int, ...]) -> Iterator[CollectiveStep]:
        """Plan the steps of a collective.

        Reduce-scatter and all-gather always go round rings; broadcast along them or a tree.
        """
        pattern, elements = request.instruction.pattern, request.elements
        if len(group) == 1 or elements == 0:
            return
        if request.instruction.axes:
            yield from self.along_axes.steps(request, group)
            return
        is_whole = pattern in (Pattern.ALL_REDUCE, Pattern.BROADCAST)
        if pattern is Pattern.BROADCAST or (is_whole and self._algorithm == "tree"):
            yield from self._tree(request, group)
        elif is_whole and self._algorithm == "hierarchical":
            yield from self._hierarchical(elements, group)
        else:
            lanes = self._lanes(group, 0, elements)
            if pattern is not Pattern.ALL_GATHER:
                yield from self._round(lanes, adds=True)
            if pattern is not Pattern.REDUCE_SCATTER:
                yield from self._round(lanes, adds=False)

    def _lanes(self, group: tuple[int, ...], first: int, end: int) -> list["_Lane"]:
        """Return each chip's part of the elements, divided among the group's rings."""
        rings, bounds = self.rings(group), _split(first, end, [1] * len(group))
        cuts = _split(bounds[:-1, None], bounds[1:, None], [ring.weight for ring in rings])
        places = {rank: place for place, rank in enumerate(group)}
        owned = [cuts[[places[rank] for rank in ring.order]] for ring in rings]
        return [
            _Lane(ring.order, number, parts[:, number], parts[:, number + 1])
            for number, (ring, parts) in enumerate(zip(rings, owned, strict=True))
        ]

    def _round(self, lanes: Sequence["_Lane"], adds: bool) -> Iterator[CollectiveStep]:
        """Go once round rings of one length, adding up each part at its owner or spreading it."""
        count = len(lanes[0].order)
        if count == 1:
            return
        pairs = ((o[at], o[(at + 1) % count], n) for o, n, _, _ in lanes for at in range(count))
        wiring = self._wiring(tuple(pairs))
        firsts, ends = np.array([x.firsts for x in lanes]), np.array([x.ends for x in lanes])
        for step in range(count - 1):
            owners = (np.arange(count) - step - adds) % count
            yield CollectiveStep(wiring, firsts[:, owners].ravel(), ends[:, owners].ravel(), adds)

    def _hierarchical(self, elements: int, group: tuple[int, ...]) -> Iterator[CollectiveStep]:
        """Plan a reduce-scatter in each machine, an all-reduce across them, and an all-gather."""
        machines = self.fabric.by_machine(group)
        if len(set(machines.values())) > 1:
            raise Error(
                "The hierarchical algorithm needs the same chips of each machine, which "
                f"{name_ranks(group)} are not. Use whole machines, or the ring algorithm."
            )
        chips = next(iter(machines.values()))
        within = [
            lane._replace(order=tuple(first + chip for chip in lane.order))
            for lane in self._lanes(chips, 0, elements)
            for first in machines
        ]
        across, bounds = [], _split(0, elements, [1] * len(chips))
        for chip, first, end, nics in zip(
            chips, bounds, bounds[1:], self._nics(chips), strict=False
        ):
            shares = _split(first, end, [1] * len(nics))
            for nic, low, high in zip(nics, shares, shares[1:], strict=False):
                parts = _split(low, high, [1] * len(machines))
                across.append(_Lane(tuple(m + chip for m in machines), nic, parts[:-1], parts[1:]))
        for lanes, adds in ((within, True), (across, True), (across, False), (within, False)):
            yield from self._round(lanes, adds)

    def _nics(self, chips: Sequence[int]) -> list[list[int]]:
        """Return each chip's NICs: the nearest of those that are least used."""
        uses, distance = [0] * self.fabric.topology.nic_count, self.fabric.machine.nic_distance
        dealt: list[list[int]] = [[] for _ in chips]
        for _ in range(max(len(uses) // len(chips), 1)):
            for chip, own in zip(chips, dealt, strict=True):
                share = -(-len(chips) // len(uses))
                *_, nic = min((n // share, distance(chip, at), n, at) for at, n in enumerate(uses))
                own.append(nic)
                uses[nic] += 1
        return dealt

    def _tree(self, request: CollectiveCall, group: tuple[int, ...]) -> Iterator[CollectiveStep]:
        """Plan a collective along trees.

        Pieces are added on the way up to a root, and go down. Rings give the trees or chains.
        """
        rings, is_broadcast = self.rings(group), request.instruction.pattern is Pattern.BROADCAST
        if is_broadcast:
            rings = [Ring(_turned(r.order, r.order.index(group[0])), r.weight) for r in rings]
        else:  # turned by one, a tree's leaves become its inner nodes
            rings = [Ring(_turned(r.order, by), r.weight) for r in rings for by in (0, 1)]
        edges = _binary_edges if self._algorithm == "tree" else _chain_edges
        copies = 1 if is_broadcast else 2
        rows = [
            (parent, child, tree // copies, tree, depth)
            for tree, ring in enumerate(rings)
            for parent, child, depth in edges(ring.order)
        ]
        trees, depths = np.array(rows)[:, 3:].T
        pieces = min(max(request.size_bytes // len(rings) // _PIECE_BYTES, 1), _MAX_PIECES)
        shares = _split(0, request.elements, [ring.weight for ring in rings])
        cuts = _split(shares[:-1, None], shares[1:, None], [1] * pieces)
        for adds in (False,) if is_broadcast else (True, False):
            wiring = self._wiring(tuple((c, p, n) if adds else (p, c, n) for p, c, n, _, _ in rows))
            delays = depths.max() - depths if adds else depths
            for step in range(depths.max() + pieces):
                first, end = (np.clip(step - delays + more, 0, pieces) for more in (0, 1))
                yield CollectiveStep(wiring, cuts[trees, first], cuts[trees, end], adds)


class _Lane(NamedTuple):
    order: tuple[int, ...]
    number: int
    firsts: np.ndarray  # the elements that each chip, in the ring's order, owns in this lane
    ends: np.ndarray


def _split(first: int | np.ndarray, end: int | np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Return bounds that divide the elements by weight, along the last axis."""
    if len(set(weights)) == 1:
        return first + np.arange(len(weights) + 1) * (end - first) // len(weights)
    sums = np.cumsum([0, *weights])
    return first + (sums / sums[-1] * (end - first)).astype(np.int64)


def _turned(order: tuple[int, ...], by: int) -> tuple[int, ...]:
    return order[by:] + order[:by]


def _chain_edges(order: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Yield each edge of a chain: parent, child and the parent's depth."""
    return ((order[at], order[at + 1], at) for at in range(len(order) - 1))


def _binary_edges(order: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Put the first chip over a balanced tree of the others, with neighbours in each subtree."""

    def below(parent: int, chips: Sequence[int], depth: int) -> Iterator[tuple[int, int, int]]:
        if chips:
            middle = (1 << len(chips).bit_length() - 1) - 1
            yield parent, chips[middle], depth
            yield from below(chips[middle], chips[:middle], depth + 1)
            yield from below(chips[middle], chips[middle + 1 :], depth + 1)

    return below(order[0], order[1:], 0)
