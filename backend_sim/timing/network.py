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
SHARED_PORT, _FIRST_SITE_LINK = range(2)
_EAST, _WEST, _SOUTH, _NORTH = range(2, 6)  # after the core's own two, by direction
_SITE_LINKS = 6


def new_network(config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Return the network's record, in an array of one, and its idle links."""
    settings = config.network
    chiplet_sites = math.ceil(config.cores / settings.chiplets)
    sites = chiplet_sites * settings.chiplets
    network = np.zeros(1, NETWORK)
    for name, value in {
        "is_mesh": settings.topology == "mesh",
        "is_uniform": settings.topology == "crossbar" and settings.chiplets == 1,
        "sites": sites,
        "chiplet_sites": chiplet_sites,
        "chiplets": settings.chiplets,
        "width": min(n for n in range(1, sites + 1) if sites % n == 0 and n * n >= sites),
        "hop_cycles": settings.latency_cycles,
        "chiplet_hop_cycles": settings.chiplet_latency_cycles,
        "shared_latency_cycles": config.shared_memory.latency_cycles,
        "cycles_per_byte": 1 / (settings.link_bytes_per_cycle or math.inf),
        "chiplet_cycles_per_byte": 1
        / (settings.chiplet_bytes_per_cycle or settings.link_bytes_per_cycle or math.inf),
        "shared_cycles_per_byte": 1 / config.shared_memory.bytes_per_cycle,
    }.items():
        network[name] = value
    return network, np.zeros(_FIRST_SITE_LINK + sites * _SITE_LINKS + settings.chiplets**2, LINK)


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
    width = network["width"]
    if at % width < goal % width:
        return _site_link(at, _EAST), at + 1
    if at % width > goal % width:
        return _site_link(at, _WEST), at - 1
    if at < goal:
        return _site_link(at, _SOUTH), at + width
    return _site_link(at, _NORTH), at - width


@jit_inner
def _site_link(site: int, which: int) -> int:
    return _FIRST_SITE_LINK + site * _SITE_LINKS + which


@jit_inner
def _occupy(machine: Machine, number: int, trip: Record, cycles: float) -> None:
    link = machine.links[number]
    machine.link_cycles[trip["task"], number] += trip["repeats"] * cycles
    link["free_at"] = max(link["free_at"], trip["sent_at"]) + cycles
    trip["carried_at"] = max(trip["carried_at"], link["free_at"])
