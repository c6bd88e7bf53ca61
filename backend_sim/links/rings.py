"""Finding rings: cycles through a group of chips that together use as many fast links as can be."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from npucc.backend_sim.links.fabric import Fabric, Machine

_MAX_RINGS = 16
_SEARCH_STEPS = 20_000
_LEAST_SHARE = 0.25  # of the first ring's speed; a slower one is not worth its latency
_MOST_CUTS = 16  # places at which a ring is tried open


class Ring(NamedTuple):
    order: tuple[int, ...]
    weight: float  # its share of the data, against the other rings'


def find_rings(fabric: Fabric, ranks: Sequence[int]) -> list[Ring]:
    """Find the rings that a group's collectives go round.

    Over several machines, ring i goes through each in turn, by NIC i.
    """
    machines = fabric.by_machine(ranks)
    rings_within = cache(lambda chips: machine_rings(fabric.machine, chips))
    if len(machines) == 1:
        ((first, chips),) = machines.items()
        return [Ring(tuple(first + c for c in r.order), r.weight) for r in rings_within(chips)]
    nics = fabric.topology.nic_count
    lanes = -(-max(len(rings_within(chips)) for chips in machines.values()) // nics) * nics
    paths = {c: _open(fabric.machine, rings_within(c), lanes) for c in set(machines.values())}
    return [
        Ring(tuple(first + c for first, chips in machines.items() for c in paths[chips][lane]), 1)
        for lane in range(lanes)
    ]


def machine_rings(machine: Machine, chips: Sequence[int]) -> list[Ring]:
    """Take the fastest ring that fits in what earlier ones leave of the links, until none does."""
    walk = tuple(sorted(chips, key=machine.walk_position))
    free, rings = list(machine.bytes_per_second), list[Ring]()
    while len(chips) > 1 and len(rings) < _MAX_RINGS:
        least = rings[0].weight * _LEAST_SHARE if rings else 0
        known = [ring.order[::-1] for ring in rings[-1:]] + [walk]
        speeds = sorted({speed for speed in free if speed > 0 and speed >= least}, reverse=True)
        found = (
            Ring(order, speed)
            for speed in speeds
            for order in _cycles(machine, known, [int(each / speed + 1e-9) for each in free])
        )
        if (ring := next(found, None)) is None:
            break
        rings.append(ring)
        for link in _links(machine, (*ring.order, ring.order[0])):
            free[link] -= ring.weight
    return rings or [Ring(walk, 1)]


def _links(machine: Machine, path: Sequence[int]) -> list[int]:
    return [link for a, b in pairwise(path) for link in machine.route(a, b).links]


def _cycles(
    machine: Machine, known: Sequence[tuple[int, ...]], room: list[int]
) -> Iterator[tuple[int, ...]]:
    """Yield cycles from neighbour to neighbour that use no link more often than it has `room`."""

    def fits(order: tuple[int, ...]) -> bool:
        closed = (*order, order[0])
        is_near = all(b in machine.neighbours(a) for a, b in pairwise(closed))
        return is_near and all(n <= room[at] for at, n in Counter(_links(machine, closed)).items())

    yield from filter(fits, known)
    hops: dict[int, dict[int, tuple[int, ...]]] = {}
    members = set(known[0])
    for chip in known[-1]:
        others = (other for other in machine.neighbours(chip) if other in members and other != chip)
        routes = ((other, machine.route(chip, other).links) for other in others)
        hops[chip] = {other: links for other, links in routes if all(room[n] for n in links)}
        if not hops[chip]:
            return
    yield from _search(hops, room.copy())
    # The search gives up in a large mesh.
    yield from filter(fits, [tuple(sorted(members, key=machine.cycle_position))])


def _search(
    hops: dict[int, dict[int, tuple[int, ...]]], room: list[int]
) -> Iterator[tuple[int, ...]]:
    """Search depth first, going on to the chip with the fewest ways out (Warnsdorff's rule)."""
    path = [next(iter(hops))]
    unvisited = set(hops) - set(path)

    def choices() -> Iterator[int]:
        wanted = unvisited or path[:1]
        free = (
            c for c, links in hops[path[-1]].items() if c in wanted and all(room[n] for n in links)
        )
        return iter(sorted(free, key=lambda chip: len(unvisited.intersection(hops[chip]))))

    stack = [choices()]
    for _ in range(_SEARCH_STEPS):
        chip = next(stack[-1], None)
        if chip == path[0]:
            yield tuple(path)
        elif chip is not None:
            for link in hops[path[-1]][chip]:
                room[link] -= 1
            path.append(chip)
            unvisited.remove(chip)
            can_close = any(path[0] in hops[other] for other in unvisited or (chip,))
            stack.append(choices() if can_close else iter(()))
        elif len(path) == 1:
            return
        else:
            stack.pop()
            unvisited.add(chip := path.pop())
            for link in hops[path[-1]][chip]:
                room[link] += 1


def _open(machine: Machine, rings: Sequence[Ring], lanes: int) -> list[tuple[int, ...]]:
    """Cut each lane's ring open where the busiest links, those to its NIC too, get least."""
    seconds_per_byte = 1 / np.array(machine.bytes_per_second)
    load, paths = np.zeros(len(seconds_per_byte)), []

    def loaded(path: tuple[int, ...], nic: int) -> np.ndarray:
        ends = machine.nic_route(path[0], nic, False).then(machine.nic_route(path[-1], nic, True))
        counts = np.bincount([*_links(machine, path), *ends.links], minlength=len(load))
        return load + counts * seconds_per_byte

    def badness(path: tuple[int, ...], nic: int) -> tuple[list[float], int]:
        distance = machine.nic_distance(path[0], nic) + machine.nic_distance(path[-1], nic)
        return sorted(loaded(path, nic).round(18).tolist(), reverse=True), distance

    cuts = [r.order[at:] + r.order[:at] for r in rings for at in range(len(r.order))[:_MOST_CUTS]]
    for lane in range(lanes):
        nic = lane % machine.topology.nic_count
        paths.append(min(cuts, key=lambda path, nic=nic: badness(path, nic)))  # type: ignore[misc]
        load = loaded(paths[-1], nic)
    return paths
