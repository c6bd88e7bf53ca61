"""Which layer each cycle is counted towards.

A job is in the lowest layer that any of its cores has yet to finish. Its layers' cycles therefore
sum to its own, even where a later layer's loads start early.
"""

import numpy as np

from npucc.backend_sim.dram.state import NEVER, NONE, Record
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
    job: Record, cores: np.ndarray, units: np.ndarray, counters: np.ndarray, now: int
) -> None:
    """After a core has changed layer, move the job on if it was the last. NEVER is the end."""
    layer, member = NEVER, job["first_core"]
    while member != NONE:
        layer = min(layer, cores[member]["layer"])
        member = cores[member]["next_in_job"]
    if layer == job["layer"]:
        return
    left = counters[job["first_layer"] + job["layer"]]
    member = job["first_core"]
    while member != NONE:
        charge(cores[member], units[member], left, now)
        member = cores[member]["next_in_job"]
    left["start"] = min(left["start"], job["layer_since"])
    left["end"] = now
    left["cycles"] += now - job["layer_since"]
    job["layer"], job["layer_since"] = layer, now
