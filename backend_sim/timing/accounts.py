"""Which layer each cycle is counted towards.

A task is in the lowest layer that any of its cores has yet to finish. Its layers' cycles therefore
sum to its own, even where a later layer's loads start early.
"""

import numpy as np

from npucc.backend_sim.dram.state import NEVER, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import QUEUE_COUNT
from npucc.backend_sim.timing.state import ACTIVITIES


@jit_inner
def charge(core: Record, units: np.ndarray, counters: Record, now: int) -> None:
    """Count the time since the core was last charged as what each of its units was doing."""
    cycles = now - core["charged_until"]
    core["charged_until"] = now
    for queue in range(QUEUE_COUNT):
        counters["unit_cycles"][queue * ACTIVITIES + units[queue]["activity"]] += cycles


@jit_inner
def follow_layer(
    task: Record, cores: np.ndarray, units: np.ndarray, counters: np.ndarray, now: int
) -> None:
    """After a core has changed layer, move the task on if it was the last. NEVER is the end."""
    first, end = task["first_core"], task["first_core"] + task["cores"]
    layer = NEVER
    for member in range(first, end):
        layer = min(layer, cores[member]["layer"])
    if layer == task["layer"]:
        return
    left = counters[task["first_layer"] + task["layer"]]
    for member in range(first, end):
        charge(cores[member], units[member], left, now)
    left["start"] = min(left["start"], task["layer_since"])
    left["end"] = now
    left["cycles"] += now - task["layer_since"]
    task["layer"], task["layer_since"] = layer, now
