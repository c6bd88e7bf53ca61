"""The load and store engines: they cut transfers into DRAM requests, a bounded amount at a time.

Requests go out and are taken back in order. A transfer starts once the one before has sent its
last request, so their DRAM latencies overlap.
"""

import math

import numpy as np

from npucc.backend_sim.dram import port
from npucc.backend_sim.dram.state import NEVER, READ, WRITE, Memory, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import PC, QUEUE
from npucc.backend_sim.timing import cursor
from npucc.backend_sim.timing.state import LOAD, Machine


@jit_inner
def start(chip: Record, unit: Record, operation: Record, slot: Record, counters: Record) -> None:
    """Pay for issuing a transfer and for filling its padding, and aim the cursor."""
    command = slot["command"]
    slot["merging"] = False
    elements, real_elements = cursor.begin(unit, operation, command)
    unit["index_position"] += slot["first_index"]
    tile_elements = elements if command[QUEUE] == LOAD else real_elements
    counters["scratchpad_bytes"] += tile_elements * operation["tile_element_bytes"]
    unit["port_free"] = max(unit["port_free"], chip["now"] + chip["issue_cycles"])
    unit["passes_left"] = 1 + operation["read_first"] if real_elements else 0
    _use_port(chip, unit, slot, (tile_elements - real_elements) * operation["tile_element_bytes"])


@jit_inner
def _use_port(chip: Record, unit: Record, slot: Record, size_bytes: int) -> None:
    """The scratchpad's rate spaces the requests, and bounds when the transfer can end."""
    cycles = size_bytes / chip["port_bytes_per_cycle"]
    unit["port_free"] = max(unit["port_free"], chip["now"]) + cycles
    unit["free_at"] = int(unit["port_free"])
    whole_cycle = math.ceil(unit["port_free"] - port.ROUNDING_SLACK)
    slot["finish"] = NEVER if unit["passes_left"] else whole_cycle


@jit_inner
def has_credit(chip: Record, unit: Record, slot: Record) -> bool:
    """Whether the transfer under way may send a request, the scratchpad's rate apart."""
    if slot["merging"] and unit["passes_left"] == 1:
        return slot["open_requests"] == 0
    return unit["bursts_in_flight"] + chip["request_bursts"] <= chip["in_flight_bursts"]


@jit_inner
def send_request(machine: Machine, core: Record, unit: Record, slot: Record) -> None:
    """Send the next part of the transfer under way."""
    chip, memory, command = machine.chip[0], machine.memory, slot["command"]
    job, operation = machine.jobs[core["job"]], machine.operations[command[PC]]
    index = request_index(chip, unit, unit["sent"])
    is_read = command[QUEUE] == LOAD or unit["passes_left"] == 2
    direction = READ if is_read else WRITE
    dram_now = math.ceil(chip["now"] / chip["core_cycles_per_dram_cycle"])
    port.open_request(memory.requests[index], direction, dram_now)
    size_bytes = _fill(chip, job, core, unit, operation, machine.indices, memory, index)
    port.send(memory.device[0], memory.requests, index)

    machine.receipts[index]["command_number"] = unit["started"] - 1
    machine.receipts[index]["returns_at"] = NEVER
    unit["sent"] += 1
    unit["bursts_in_flight"] += memory.requests[index]["bursts"]
    slot["open_requests"] += 1
    slot["merging"] = direction == READ and command[QUEUE] != LOAD
    tile_bytes = size_bytes * operation["tile_element_bytes"] // operation["element_bytes"]
    _use_port(chip, unit, slot, 0 if slot["merging"] else tile_bytes)
    machine.counters[slot["counters"]]["requested_bytes"][direction] += size_bytes


@jit_inner
def _fill(
    chip: Record,
    job: Record,
    core: Record,
    unit: Record,
    operation: Record,
    indices: np.ndarray,
    memory: Memory,
    index: int,
) -> int:
    """Add runs to a request until it is full or the pass ends. Returns the bytes asked for."""
    request, burst_shift = memory.requests[index], memory.device[0]["burst_shift"]
    total_bytes = 0
    while request["bursts"] < chip["request_bursts"]:
        address = job["base_address"] + unit["address"] + unit["run_offset"]
        if operation["gather_limit"]:
            address += cursor.gathered_bytes(unit, operation, core, indices)
        room_end = (address >> burst_shift) + chip["request_bursts"] - request["bursts"]
        size_bytes = min(
            unit["run_bytes"] - unit["run_offset"], (room_end << burst_shift) - address
        )
        port.add_range(memory, index, address, size_bytes)
        total_bytes += size_bytes
        if not cursor.move(unit, size_bytes):
            unit["passes_left"] -= 1
            break
    return total_bytes


@jit_inner
def take_back(
    device: Record, unit: Record, request: Record, slot: Record, counters: Record
) -> None:
    """Count the unit's oldest request, whose data has arrived, and free its credit."""
    unit["returned"] += 1
    unit["bursts_in_flight"] -= request["bursts"]
    slot["open_requests"] -= 1
    counters["bus_bytes"][request["direction"]] += request["bursts"] << device["burst_shift"]
    if not device["is_ideal"]:
        counters["activations"] += request["activations"]
        counters["row_hits"] += request["bursts"] - request["activations"]


@jit_inner
def request_index(chip: Record, unit: Record, number: int) -> int:
    """Where the unit keeps its request of that number."""
    return unit["first_request"] + (number & (chip["ring_requests"] - 1))
