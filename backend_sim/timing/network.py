"""The on-chip network: which links a request's data crosses, and when they have carried it.

The chip is a set of sites, each with a core, a share of the DRAM channels and a share of the shared
memory. A link serves requests in the order they were sent. Data streams through all the links of
its route, and through the memory at its end, at the same time, so the slowest of them decides.
"""

import math

import numpy as np

from npucc.backend_sim.dram.state import READ, WRITE, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.timing.state import LINK, NETWORK, Machine
from npucc.configs.schema import Config

# `links` holds the shared memory's port, each site's links, and then those between crossbars.
SHARED_PORT, FIRST_SITE_LINK = range(2)
_EAST, _WEST, _SOUTH, _NORTH = range(2, 6)  # after the core's own two, by direction
SITE_LINKS = 6


def new_network(config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Return the network's record, in an array of one, and its idle links."""
    settings = config.network
    height, width = settings.grid(config.cores)
    sites, chiplet_sites = height * width, height * width // settings.chiplets
    network = np.zeros(1, NETWORK)
    for name, value in {
        "is_mesh": settings.topology != "crossbar",
        "is_torus": settings.topology == "torus",
        "has_multicast": settings.multicast,
        "is_uniform": settings.topology == "crossbar" and settings.chiplets == 1,
        "sites": sites,
        "chiplet_sites": chiplet_sites,
        "chiplets": settings.chiplets,
        "width": width,
        "height": height,
        "hop_cycles": settings.latency_cycles,
        "chiplet_hop_cycles": settings.chiplet_latency_cycles,
        "shared_latency_cycles": config.shared_memory.latency_cycles,
        "cycles_per_byte": 1 / (settings.link_bytes_per_cycle or math.inf),
        "chiplet_cycles_per_byte": 1
        / (settings.chiplet_bytes_per_cycle or settings.link_bytes_per_cycle or math.inf),
        "shared_cycles_per_byte": 1 / config.shared_memory.bytes_per_cycle,
    }.items():
        network[name] = value
    return network, np.zeros(FIRST_SITE_LINK + sites * SITE_LINKS + settings.chiplets**2, LINK)


@jit_inner
def leave(machine: Machine, trip: Record, size_bytes: int) -> None:
    """Start the trip of a request over its core's own link. Its `site` and `direction` are set."""
    network = machine.network[0]
    trip["sent_at"] = trip["carried_at"] = machine.chip[0]["now"]
    trip["latency_cycles"] = 2 * network["hop_cycles"]
    link = _site_link(trip["site"], trip["direction"])
    _occupy(machine, link, trip, size_bytes * network["cycles_per_byte"])


@jit_inner
def reach_core(machine: Machine, trip: Record, core: int, size_bytes: int) -> None:
    """Go on to another core's scratchpad."""
    reach_site(machine, trip, core, float(size_bytes))
    link = _site_link(core, WRITE if trip["direction"] == READ else READ)
    _occupy(machine, link, trip, size_bytes * machine.network[0]["cycles_per_byte"])


@jit_inner
def reach_shared(machine: Machine, trip: Record, size_bytes: int) -> None:
    """Go on to the shared memory, whose addresses are interleaved over all sites."""
    network = machine.network[0]
    for site in range(0 if network["is_uniform"] else network["sites"]):
        reach_site(machine, trip, site, size_bytes / network["sites"])
    _occupy(machine, SHARED_PORT, trip, size_bytes * network["shared_cycles_per_byte"])
    trip["latency_cycles"] += network["shared_latency_cycles"]


@jit_inner
def reach_site(machine: Machine, trip: Record, site: int, size_bytes: float) -> None:
    """Carry some of a request's data between its core's site and another."""
    network = machine.network[0]
    at, goal = (site, trip["site"]) if trip["direction"] == READ else (trip["site"], site)
    one_way_cycles = network["hop_cycles"]
    while at != goal:
        link, following = _next_hop(network, at, goal)
        if at // network["chiplet_sites"] != following // network["chiplet_sites"]:
            _occupy(machine, link, trip, size_bytes * network["chiplet_cycles_per_byte"])
            one_way_cycles += network["chiplet_hop_cycles"]
        elif network["is_mesh"]:
            _occupy(machine, link, trip, size_bytes * network["cycles_per_byte"])
            one_way_cycles += network["hop_cycles"]
        at = following
    trip["latency_cycles"] = max(trip["latency_cycles"], 2 * one_way_cycles)


@jit_inner
def _next_hop(network: Record, at: int, goal: int) -> tuple[int, int]:
    """Return a link towards `goal`, and the site it leads to. A mesh goes along the row first."""
    if not network["is_mesh"]:
        chiplet_sites = network["chiplet_sites"]
        pair = at // chiplet_sites * network["chiplets"] + goal // chiplet_sites
        return _site_link(network["sites"], pair), goal
    width, height = network["width"], network["height"]
    row, column = at // width, at % width
    if column != goal % width:
        way = _way(network, column, goal % width, width)
        return _site_link(at, _EAST if way > 0 else _WEST), row * width + (column + way) % width
    way = _way(network, row, goal // width, height)
    return _site_link(at, _SOUTH if way > 0 else _NORTH), (row + way) % height * width + column


@jit_inner
def _way(network: Record, at: int, goal: int, size: int) -> int:
    """Give 1 or -1. A torus goes the shorter way round, and at a tie the way that a mesh would."""
    way = 1 if goal > at else -1
    return -way if network["is_torus"] and 2 * abs(goal - at) > size else way


@jit_inner
def begin_fan_out(machine: Machine, trip: Record, size_bytes: int) -> None:
    """Start sending the same bytes from the trip's site to several cores."""
    trip["direction"] = WRITE
    leave(machine, trip, size_bytes)
    trip["latency_cycles"] = 0  # it counts the hops of the longest route
    machine.network[0]["visit"] += 1


@jit_inner
def fan_out(machine: Machine, trip: Record, site: int, size_bytes: int, is_last: bool) -> None:
    """Reach one more core, over the links that do not carry the bytes already.

    Without multicast, each core but the last sends them out again.
    """
    network, source = machine.network[0], trip["site"]
    cycles = size_bytes * network["cycles_per_byte"]
    _occupy(machine, _site_link(site, READ), trip, cycles)
    if not (network["has_multicast"] or is_last):
        _occupy(machine, _site_link(site, WRITE), trip, cycles)
    width, at = network["width"], site
    if network["is_mesh"]:
        hops = _distance(network, source % width, site % width, width)
        hops += _distance(network, source // width, site // width, network["height"])
        trip["latency_cycles"] = max(trip["latency_cycles"], hops)
    while at != source:  # backwards, since the routes share their beginnings
        before = source
        if network["is_mesh"] and at // width != source // width:
            way = _way(network, source // width, site // width, network["height"])
            before = (at // width - way) % network["height"] * width + at % width
        elif network["is_mesh"]:
            way = _way(network, source % width, site % width, width)
            before = at - at % width + (at % width - way) % width
        link = _next_hop(network, before, at)[0]
        crosses = before // network["chiplet_sites"] != at // network["chiplet_sites"]
        if machine.links[link]["visit"] == network["visit"] or not (crosses or network["is_mesh"]):
            return
        machine.links[link]["visit"] = network["visit"]
        _occupy(
            machine,
            link,
            trip,
            size_bytes * network["chiplet_cycles_per_byte"] if crosses else cycles,
        )
        at = before


@jit_inner
def fan_out_cycles(machine: Machine, trip: Record, cores: int) -> int:
    """Give the latency to the farthest core. Forwarding enters and leaves a core at each hop."""
    network = machine.network[0]
    hops = trip["latency_cycles"]
    if not network["has_multicast"]:
        hops = 3 * hops if network["is_mesh"] else 2 * math.ceil(math.log2(cores)) - 2
    return (hops + 2) * network["hop_cycles"] + (network["chiplets"] > 1) * network[
        "chiplet_hop_cycles"
    ]


@jit_inner
def _distance(network: Record, at: int, goal: int, size: int) -> int:
    steps = abs(goal - at)
    return min(steps, size - steps) if network["is_torus"] else steps


@jit_inner
def _site_link(site: int, which: int) -> int:
    return FIRST_SITE_LINK + site * SITE_LINKS + which


@jit_inner
def _occupy(machine: Machine, number: int, trip: Record, cycles: float) -> None:
    link = machine.links[number]
    machine.link_cycles[trip["task"], number] += trip["repeats"] * cycles
    machine.loads[trip["task"], number] += trip["repeats"] * cycles
    link["free_at"] = max(link["free_at"], trip["sent_at"]) + cycles
    trip["carried_at"] = max(trip["carried_at"], link["free_at"])
