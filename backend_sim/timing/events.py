"""The event heap. Each source has one next time; the earliest goes first, then the lowest id.

It is a tournament: node 1 is the root, the leaves are the sources, and each node holds the better
of its two children. A time can so be moved either way in place, and the heap never grows.
"""

import numpy as np

from npucc.backend_sim.dram.state import NEVER, record
from npucc.backend_sim.jit import jit_inner

_NODE = record("time source")


def new_events(sources: int) -> np.ndarray:
    """Return a heap in which no source is due."""
    leaves = 1 << (sources - 1).bit_length()
    nodes = np.zeros(2 * leaves, _NODE)
    nodes["time"], nodes["source"][leaves:] = NEVER, range(leaves)
    return nodes


@jit_inner
def earliest(events: np.ndarray) -> tuple[int, int]:
    """Return the time and source of the next event."""
    return events[1]["time"], events[1]["source"]


@jit_inner
def schedule(events: np.ndarray, source: int, time: int) -> None:
    node = (len(events) >> 1) + source
    events[node]["time"] = time
    while node > 1:
        left, right = events[node & ~1], events[node | 1]
        winner = left if left["time"] <= right["time"] else right
        node >>= 1
        events[node]["time"] = winner["time"]
        events[node]["source"] = winner["source"]


@jit_inner
def wake_by(events: np.ndarray, source: int, time: int) -> None:
    """Bring a source's event forward to `time`, unless it is sooner already."""
    if time < events[(len(events) >> 1) + source]["time"]:
        schedule(events, source, time)
