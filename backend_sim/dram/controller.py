"""One channel's controller: which run goes next.

Runs enter a read and a write queue in order. The controller serves one direction at a time, and in
it the oldest run that is ready when the bus is, or else the one that is ready first.
"""

import numpy as np

from npucc.backend_sim.dram import banks
from npucc.backend_sim.dram.state import NEVER, NONE, READ, WRITE, Record
from npucc.backend_sim.jit import jit_inner


@jit_inner
def admit(device: Record, channel: Record, runs: np.ndarray) -> None:
    """Move waiting runs into the queues, each at the time when its first burst finds room."""
    while channel["first_waiting"] != NONE:
        run = runs[channel["first_waiting"]]
        room = device["queue_bursts"] - channel["queued_bursts"][run["direction"]]
        if room <= 0:
            return
        # The runs being served are off the count, but their bursts leave one by one.
        drain_cycles = room * device["group_cycles"]
        one_lane = channel["late_lane_free"] - drain_cycles
        both_lanes = (channel["early_lane_free"] + one_lane) >> 1
        run["ready"] = max(run["ready"], max(one_lane, both_lanes))
        channel["queued_bursts"][run["direction"]] += run["bursts"]
        channel["first_waiting"] = run["next"]


@jit_inner
def serve_next(device: Record, channel: Record, runs: np.ndarray, requests: np.ndarray) -> None:
    """Serve one queued run, or do the refresh or precharge that comes before it."""
    _choose_direction(device, channel, runs[channel["first"]])
    previous, index, start = _choose_run(device, channel, runs)
    if start >= channel["next_refresh"]:
        banks.refresh(device, channel, start)
        return
    run = runs[index]
    request = requests[run["request"]]
    if channel["open_row"][run["bank"]] != run["row"]:
        banks.activate(device, channel, run)
        request["activations"] += 1
    elif not device["protect_row_hits"] and _row_is_lost(device, channel, runs, run, start):
        return
    bursts = run["bursts"]
    if start + (bursts - 1) * device["group_cycles"] >= channel["next_refresh"]:
        bursts = (channel["next_refresh"] - 1 - start) // device["group_cycles"] + 1
    request["finish"] = max(request["finish"], banks.transfer(device, channel, run, start, bursts))
    channel["queued_bursts"][run["direction"]] -= bursts
    channel["owed_bursts"] -= bursts
    request["unserved_bursts"] -= bursts
    if request["unserved_bursts"] == 0:
        mark_finished(device, requests, run["request"])
    run["bursts"] -= bursts
    if run["bursts"] == 0:
        _remove(device, channel, runs, previous, index)


@jit_inner
def _choose_direction(device: Record, channel: Record, oldest: Record) -> None:
    """Choose reads or writes. Turning the bus round is slow, so writes go in batches."""
    if channel["owed_bursts"] > 0:
        return
    reads, writes = channel["queued_bursts"][READ], channel["queued_bursts"][WRITE]
    was_writing = channel["direction"] == WRITE
    enough = device["write_low_bursts"] + 1 if was_writing else device["write_high_bursts"]
    direction = WRITE if reads == 0 or writes >= enough else READ
    is_starving = channel["bus_free"] - oldest["ready"] > device["starvation_cycles"]
    if is_starving and oldest["direction"] != direction:
        direction = oldest["direction"]
        channel["owed_bursts"] = channel["queued_bursts"][direction]
    if direction != channel["direction"]:
        channel["direction"] = direction
        channel["turned_at"] = channel["late_lane_free"] - device["group_cycles"]


@jit_inner
def _choose_run(device: Record, channel: Record, runs: np.ndarray) -> tuple[int, int, int]:
    """Return the run before the chosen one in the list, the chosen one, and when it starts."""
    direction = channel["direction"]
    bus_ready = max(channel["bus_free"], channel["direction_ready"][direction])
    best_previous, best, best_ready = NONE, NONE, NEVER
    previous, index = NONE, channel["first"]
    while index != channel["first_waiting"]:
        run = runs[index]
        if run["direction"] == direction:
            ready = banks.column_ready(device, channel, run)
            if ready <= bus_ready:
                return previous, index, bus_ready
            if ready < best_ready:
                best_previous, best, best_ready = previous, index, ready
        previous, index = index, run["next"]
    return best_previous, best, best_ready


@jit_inner
def _row_is_lost(
    device: Record, channel: Record, runs: np.ndarray, hit: Record, start: int
) -> bool:
    """Close a row if a run that wants another could do so while the hit waits for the bus."""
    index = channel["first"]
    while index != channel["first_waiting"]:
        run = runs[index]
        is_rival = run["bank"] == hit["bank"] and run["row"] != hit["row"]
        if is_rival and run["direction"] == hit["direction"]:
            return banks.precharge_before(device, channel, run, start)
        index = run["next"]
    return False


@jit_inner
def _remove(device: Record, channel: Record, runs: np.ndarray, previous: int, index: int) -> None:
    following = runs[index]["next"]
    if previous == NONE:
        channel["first"] = following
    else:
        runs[previous]["next"] = following
    if following == NONE:
        channel["last"] = previous
    runs[index]["next"] = device["free_run"]
    device["free_run"] = index
    device["queued_runs"] -= 1


@jit_inner
def mark_finished(device: Record, requests: np.ndarray, index: int) -> None:
    """Put a request whose finish time is now known on the list that clients collect from."""
    requests[index]["next"] = NONE
    if device["first_finished"] == NONE:
        device["first_finished"] = index
    else:
        requests[device["last_finished"]]["next"] = index
    device["last_finished"] = index
