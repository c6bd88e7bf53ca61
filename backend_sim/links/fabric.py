"""A topology as one-way links, and the route between any two chips."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from npucc.configs.nvidia_smi import PCIE_PATHS
from npucc.configs.topology import Link, Topology

# No GPU has more NVLinks. If its row adds up to more, each cell is all of them, to a switch.
_MOST_NVLINKS = 18


class Route(NamedTuple):
    links: tuple[int, ...]
    latency_seconds: float

    def then(self, other: "Route") -> "Route":
        return Route(self.links + other.links, self.latency_seconds + other.latency_seconds)


_NO_ROUTE = Route((), 0.0)


class Machine:
    """The links within one machine. As it is, its chips hang on a switch."""

    is_switched = True

    def __init__(self, topology: Topology) -> None:
        self.topology, self.chips = topology, topology.machine_chips
        self.names: list[str] = []
        self.bytes_per_second: list[float] = []
        self._numbers: dict[str, int] = {}
        self._join_chips()
        for nic in range(topology.nic_count):
            self._add_port(f"NIC {nic}", "network", topology.nics.bandwidth_bytes_per_second)

    def _join_chips(self) -> None:
        for chip in range(self.chips):
            self._add_port(f"chip {chip}", "switch", self.topology.link.bandwidth_bytes_per_second)

    def route(self, source: int, target: int) -> Route:
        return self._through("switch", source, target, self.topology.link)

    def other_route(self, source: int, target: int) -> Route:
        """Go the other way round where both are as short."""
        return self.route(source, target)

    def neighbours(self, chip: int) -> Sequence[int]:
        """Return where a ring may go next."""
        return range(self.chips)

    def walk_position(self, chip: int) -> int:
        """Return a chip's place on a walk over all chips that keeps to short routes."""
        return chip

    def cycle_position(self, chip: int) -> int:
        """Give the chip's place on a walk that ends beside its start, where one is known."""
        return self.walk_position(chip)

    def nic_distance(self, chip: int, nic: int) -> int:
        """Measure how far a NIC is. Every chip reaches each one; they are dealt out in turn."""
        return int(chip % self.topology.nic_count != nic)

    def nic_route(self, chip: int, nic: int, is_leaving: bool) -> Route:
        """Return half of the way between two machines."""
        ends = (f"NIC {nic}", "network")[:: 1 if is_leaving else -1]
        return Route((self._link(*ends),), self.topology.nics.latency_seconds / 2)

    def _add(self, source: str, target: str, bytes_per_second: float) -> None:
        self._numbers[f"{source} -> {target}"] = len(self.names)
        self.names.append(f"{source} -> {target}")
        self.bytes_per_second.append(bytes_per_second)

    def _add_port(self, name: str, hub: str, bytes_per_second: float) -> None:
        self._add(name, hub, bytes_per_second)
        self._add(hub, name, bytes_per_second)

    def _link(self, source: str, target: str) -> int:
        return self._numbers[f"{source} -> {target}"]

    def _through(self, hub: str, source: int, target: int, link: Link) -> Route:
        links = self._link(f"chip {source}", hub), self._link(hub, f"chip {target}")
        return Route(links, link.latency_seconds)

    def _direct(self, source: int, target: int) -> Route:
        link = self._link(f"chip {source}", f"chip {target}")
        return Route((link,), self.topology.link.latency_seconds)


class _Grid(Machine):
    """A ring, mesh or torus. Data goes along one dimension after another, the shorter way round."""

    is_switched = False

    def _join_chips(self) -> None:
        topology = self.topology
        odd = {frozenset(e.between): e.bandwidth_bytes_per_second for e in topology.exceptions}
        for chip in range(self.chips):
            for other in self.neighbours(chip):
                speed = odd.get(frozenset((chip, other)), topology.link.bandwidth_bytes_per_second)
                self._add(f"chip {chip}", f"chip {other}", speed)

    def neighbours(self, chip: int) -> Sequence[int]:
        return self.topology.neighbours(chip)[: 1 if self.topology.one_way else None]

    def other_route(self, source: int, target: int) -> Route:
        return self.route(source, target, ties_go_down=True)

    def route(self, source: int, target: int, ties_go_down: bool = False) -> Route:
        route, grid = _NO_ROUTE, self.topology.grid
        for axis, size in enumerate(grid):
            stride = prod(grid[axis + 1 :])
            while (at := source // stride % size) != (goal := target // stride % size):
                goes_up = self.topology.one_way or 2 * ((goal - at) % size) + ties_go_down <= size
                if self.topology.kind == "mesh":
                    goes_up = goal > at
                following = source + ((at + (1 if goes_up else -1)) % size - at) * stride
                route, source = route.then(self._direct(source, following)), following
        return route

    def walk_position(self, chip: int) -> int:
        grid = self.topology.grid
        return _snake_position([int(at) for at in np.unravel_index(chip, grid)], grid)

    def cycle_position(self, chip: int) -> int:
        grid = self.topology.grid
        places = [int(at) for at in np.unravel_index(chip, grid)]
        even = next((axis for axis, size in enumerate(grid) if size % 2 == 0), None)
        if even is None:
            return self.walk_position(chip)
        # A snake does not close in a mesh. This one leaves the first column free for the way back.
        row, rows = places.pop(even), grid[even]
        column = _snake_position(places, grid[:even] + grid[even + 1 :])
        if column == 0:
            return self.chips - row if row else -1
        return _snake_position((row, column - 1), (rows, self.chips // rows - 1))


def _snake_position(places: Sequence[int], grid: Sequence[int]) -> int:
    """Number a grid's points along a walk that turns round at the end of each row."""
    position = 0
    for at, size in zip(places, grid, strict=True):
        position = position * size + (size - 1 - at if position % 2 else at)
    return position


class _Matrix(Machine):
    """A machine of GPUs with NVLinks and a PCIe port each. SYS paths share the sockets' link."""

    def _join_chips(self) -> None:
        topology, paths = self.topology, self.topology.paths
        counts, nvlink = topology.nvlink_counts, topology.link.bandwidth_bytes_per_second
        is_too_many = len(counts) == 1 and max(counts) * (self.chips - 1) > _MOST_NVLINKS
        self.is_switched = is_too_many if topology.nvswitch is None else topology.nvswitch
        for chip in range(self.chips):
            self._add_port(f"chip {chip}", "PCIe", topology.pcie.bandwidth_bytes_per_second)
            if self.is_switched and any(counts):
                self._add_port(f"chip {chip}", "switch", nvlink * max(counts))
            for other in () if self.is_switched else range(self.chips):
                if count := paths.nvlinks(chip, other):
                    self._add(f"chip {chip}", f"chip {other}", nvlink * count)
        self._add_port("socket 0", "socket 1", topology.sockets.bandwidth_bytes_per_second)

    def route(self, source: int, target: int) -> Route:
        paths = self.topology.paths
        if paths.nvlinks(source, target):
            return (super().route if self.is_switched else self._direct)(source, target)
        route = self._through("PCIe", source, target, self.topology.pcie)
        if paths.gpus[source][target] != "SYS":
            return route
        sockets = self._socket(source), self._socket(target)
        return route.then(self._crossing(sockets[0] if len(set(sockets)) > 1 else source > target))

    def nic_distance(self, chip: int, nic: int) -> int:
        row = self.topology.paths.nics[chip]
        return PCIE_PATHS.index(row[nic]) if nic < len(row) else super().nic_distance(chip, nic)

    def nic_route(self, chip: int, nic: int, is_leaving: bool) -> Route:
        port = self._link(*(f"chip {chip}", "PCIe")[:: 1 if is_leaving else -1])
        route = super().nic_route(chip, nic, is_leaving).then(Route((port,), 0.0))
        if PCIE_PATHS[self.nic_distance(chip, nic)] != "SYS":
            return route
        return route.then(self._crossing(self._socket(chip) == is_leaving))

    def _socket(self, chip: int) -> bool:
        """Find a GPU's socket.

        Socket 0 is GPU 0's. An NVLink hides the PCIe path, so the NICs or the order tell.
        """
        paths = self.topology.paths
        if not paths.nvlinks(0, chip):
            return paths.gpus[0][chip] == "SYS"
        if paths.nics[0]:
            return (paths.nics[0][0] == "SYS") != (paths.nics[chip][0] == "SYS")
        return 2 * chip >= self.chips

    def _crossing(self, from_second: bool) -> Route:
        link = self._link(*("socket 0", "socket 1")[:: -1 if from_second else 1])
        return Route((link,), self.topology.sockets.latency_seconds)


class Fabric:
    """The links of all the machines. Their NICs meet on a network that never blocks."""

    def __init__(self, topology: Topology) -> None:
        kind = {"switch": Machine, "matrix": _Matrix}.get(topology.kind, _Grid)
        self.topology, self.machine = topology, kind(topology)
        self.bytes_per_second = np.tile(self.machine.bytes_per_second, topology.machines)

    def route(self, source: int, target: int, lane: int = 0) -> Route:
        """Find the links from one chip to another.

        Between machines, data goes through the NICs of its lane. Within one, a negative lane
        takes the other of two equal ways.
        """
        (here, source), (there, target) = (divmod(r, self.machine.chips) for r in (source, target))
        if here == there:
            find = self.machine.other_route if lane < 0 else self.machine.route
            return self._on(here, find(source, target))
        nic = lane % self.topology.nic_count
        leaving = self._on(here, self.machine.nic_route(source, nic, is_leaving=True))
        return leaving.then(self._on(there, self.machine.nic_route(target, nic, is_leaving=False)))

    def by_machine(self, ranks: Sequence[int]) -> dict[int, tuple[int, ...]]:
        """Group the chips of these ranks by machine, keyed by its first rank."""
        chips: dict[int, list[int]] = {}
        for rank in sorted(ranks):
            chips.setdefault(rank - rank % self.machine.chips, []).append(rank % self.machine.chips)
        return {first: tuple(each) for first, each in chips.items()}

    def link_name(self, link: int) -> str:
        machine, link = divmod(link, len(self.machine.names))
        return f"machine {machine}: " * (self.topology.machines > 1) + self.machine.names[link]

    def _on(self, machine: int, route: Route) -> Route:
        first = machine * len(self.machine.names)
        return Route(tuple(first + link for link in route.links), route.latency_seconds)
