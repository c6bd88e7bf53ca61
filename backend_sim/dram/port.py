"""What a client of the DRAM calls.

A client opens a request, adds byte ranges to it and sends it. While runs are queued it calls
`advance` as its time passes, and `take_finished` to learn when each request's data will have moved.
"""

import math

import numpy as np

from npucc.backend_sim.dram import controller
from npucc.backend_sim.dram.address import locate
from npucc.backend_sim.dram.state import NONE, Memories, Memory, Record
from npucc.backend_sim.jit import jit_inner

# Keeps the rounding error of a sum of floats from adding a cycle.
ROUNDING_SLACK = 1e-6


@jit_inner
def pool(memories: Memories, number: int) -> Memory:
    device = memories.device[number : number + 1]
    channels = memories.channels[number][: device[0]["channels"]]
    return Memory(device, channels, memories.runs[number], memories.requests)


@jit_inner
def has_room(memory: Memory, bursts: int) -> bool:
    """Tell whether so many bursts can be added. If not, Python must call `with_room`."""
    return memory.device[0]["queued_runs"] + bursts <= len(memory.runs)


@jit_inner
def open_request(request: Record, direction: int, now: int) -> None:
    request["direction"] = direction
    request["sent_at"] = now
    request["finish"] = now
    request["bursts"] = 0
    request["unserved_bursts"] = 0
    request["activations"] = 0


@jit_inner
def add_range(memory: Memory, index: int, address: int, size_bytes: int) -> None:
    """Add every burst that the bytes touch to an open request."""
    device, request = memory.device[0], memory.requests[index]
    shift = device["burst_shift"]
    burst, end = address >> shift, ((address + size_bytes - 1) >> shift) + 1
    request["bursts"] += end - burst
    if device["is_ideal"]:
        return
    request["unserved_bursts"] += end - burst
    piece_bursts = device["piece_bytes"] >> shift
    while burst < end:
        rest_of_piece = piece_bursts - (burst & (piece_bursts - 1))
        bursts = min(min(end - burst, rest_of_piece), device["run_bursts"])
        _enqueue(device, memory.channels, memory.runs, request, index, burst << shift, bursts)
        burst += bursts


@jit_inner
def _enqueue(
    device: Record,
    channels: np.ndarray,
    runs: np.ndarray,
    request: Record,
    request_index: int,
    address: int,
    bursts: int,
) -> None:
    """Lengthen the channel's newest run if these bursts continue it, or else start another."""
    channel_index, group, bank, row = locate(device, address)
    channel = channels[channel_index]
    channel["added_bursts"] += bursts
    if channel["first_waiting"] != NONE:
        last = runs[channel["last"]]
        continues = last["row"] == row and last["bank"] == bank and last["request"] == request_index
        if continues and last["bursts"] + bursts <= device["run_bursts"]:
            last["bursts"] += bursts
            return
    run = runs[_append(device, channel, runs)]
    run["request"] = request_index
    run["direction"] = request["direction"]
    run["ready"] = request["sent_at"]
    run["group"] = group
    run["bank"] = bank
    run["row"] = row
    run["bursts"] = bursts


@jit_inner
def _append(device: Record, channel: Record, runs: np.ndarray) -> int:
    """Link a run from the pool to the end of a channel's list."""
    index = device["free_run"]
    if index == NONE:
        index = device["unused_run"]
        device["unused_run"] += 1
    else:
        device["free_run"] = runs[index]["next"]
    device["queued_runs"] += 1
    runs[index]["next"] = NONE
    if channel["last"] == NONE:
        channel["first"] = index
    else:
        runs[channel["last"]]["next"] = index
    channel["last"] = index
    if channel["first_waiting"] == NONE:
        channel["first_waiting"] = index
    return index


@jit_inner
def send(device: Record, requests: np.ndarray, index: int) -> None:
    """Close a request that has at least one range. An ideal DRAM finishes it on the spot."""
    if device["is_ideal"]:
        request = requests[index]
        cycles = (request["bursts"] << device["burst_shift"]) * device["ideal_cycles_per_byte"]
        device["ideal_bus_free"] = max(device["ideal_bus_free"], request["sent_at"]) + cycles
        request["finish"] = math.ceil(device["ideal_bus_free"] - ROUNDING_SLACK)
        controller.mark_finished(device, requests, index)


@jit_inner
def advance(memory: Memory, now: int) -> None:
    """Make every choice that falls due by `now`.

    A queue with runs waiting behind it cannot be changed by later arrivals, so it may choose early.
    """
    device = memory.device[0]
    for index in range(len(memory.channels)):
        channel = memory.channels[index]
        while channel["first"] != NONE:
            controller.admit(device, channel, memory.runs)
            if channel["bus_free"] > now and channel["first_waiting"] == NONE:
                break
            controller.serve_next(device, channel, memory.runs, memory.requests)


@jit_inner
def take_finished(device: Record, requests: np.ndarray) -> int:
    """Take the next request whose `finish` is known. `first_finished` must not be NONE."""
    index = device["first_finished"]
    device["first_finished"] = requests[index]["next"]
    return index
