"""A job's share of DRAM: a cap on its rate, and a weight among the jobs on its channels.

Both act where requests are sent. A job's virtual time is the bursts it has sent over its weight.
While DRAM is congested, a job gives way to any busy one whose virtual time is behind its own.
"""

import numpy as np

from npucc.backend_sim.dram.state import Record
from npucc.backend_sim.jit import jit_inner

# How far behind, in requests of the lightest job, a job may fall: being idle earns it no more.
_MOST_CREDIT = 2


@jit_inner
def next_turn(jobs: np.ndarray, job: Record, now: int) -> int:
    """Return `now` if the job may send a request, or else when to ask again."""
    if job["capped_until"] >= now + 1:
        return int(job["capped_until"])
    bursts_in_flight, is_ahead = 0, False
    for number in range(len(jobs) if job["cost_per_burst"] else 0):
        other = jobs[number]
        is_busy = other["bursts_in_flight"] > 0 and other["capped_until"] < now + 1
        if other["pool"] == job["pool"] and is_busy:
            bursts_in_flight += other["bursts_in_flight"]
            is_ahead |= other["virtual_time"] < job["virtual_time"]
    must_wait = is_ahead and bursts_in_flight >= job["congested_bursts"]
    return now + job["retry_cycles"] if must_wait else now


@jit_inner
def charge(chip: Record, jobs: np.ndarray, job: Record, receipt: Record) -> None:
    """Count a request that has been sent. It takes at least its time at the capped rate."""
    bursts = receipt["bursts"]
    job["bursts_in_flight"] += bursts
    capped_cycles = bursts * job["capped_cycles_per_burst"]
    job["capped_until"] = max(job["capped_until"], chip["now"]) + capped_cycles
    receipt["carried_at"] = max(receipt["carried_at"], job["capped_until"])
    for number in range(len(jobs) if job["cost_per_burst"] else 0):
        if jobs[number]["pool"] == job["pool"]:
            earliest = jobs[number]["virtual_time"] - _MOST_CREDIT * chip["request_bursts"]
            job["virtual_time"] = max(job["virtual_time"], earliest)
    job["virtual_time"] += bursts * job["cost_per_burst"]
