"""The load and store engines: they cut transfers into requests, a bounded amount at a time.

Requests go out and are taken back in order. A transfer starts once the one before has sent its
last request, so their latencies overlap.
"""

import math

from npucc.backend_sim.dram import port
from npucc.backend_sim.dram.state import NEVER, NONE, READ, WRITE, Memory, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import ADDRESSES, PC, QUEUE
from npucc.backend_sim.timing import cursor, log, meeting, network, shares
from npucc.backend_sim.timing.state import (
    ALONE,
    DISTRIBUTED,
    DRAM,
    LOAD,
    MET,
    REQUEST,
    SCRATCHPADS,
    SHARED,
    Machine,
)

# On-chip memories are read and written in words, so a transposing transfer is not free.
_WORD_BYTES = 32


@jit_inner
def start(machine: Machine, core: int, unit: Record, slot: Record) -> None:
    """Pay for issuing a transfer and for filling its padding, and aim the cursor."""
    chip, command = machine.chip[0], slot["command"]
    operation, counters = machine.operations[command[PC]], machine.counters[slot["counters"]]
    slot["merging"], repeats = False, slot["repeats"]
    elements, real_elements = cursor.begin(unit, operation, command)
    unit["index_position"] += slot["first_index"]
    tile_elements = elements if command[QUEUE] == LOAD else real_elements
    counters["scratchpad_bytes"] += repeats * tile_elements * operation["tile_element_bytes"]
    counters["issue_cycles"][command[QUEUE]] += repeats * chip["issue_cycles"]
    unit["port_free"] = max(unit["port_free"], chip["now"] + chip["issue_cycles"])
    unit["passes_left"] = 1 + operation["read_first"] if real_elements else 0
    port_bytes = (tile_elements - real_elements) * operation["tile_element_bytes"]
    whole_bytes = real_elements * operation["element_bytes"]
    first, unit["part_left"], slot["meeting"] = 0, NEVER, ALONE
    unit["first_byte"] = unit["address"] - command[ADDRESSES] + operation["offset_bytes"]
    unit["span_bytes"] = cursor.span_bytes(unit)
    if operation["sharers"] > 1:
        first, size_bytes = meeting.part(machine, core, operation, whole_bytes)
        slot["meeting"], slot["part_bytes"], slot["whole_bytes"] = MET, size_bytes, whole_bytes
        unit["meeting"], unit["part_left"], unit["passes_left"] = ALONE, size_bytes, size_bytes > 0
        real_elements = size_bytes // operation["element_bytes"]
        if size_bytes:
            unit["first_byte"] += int(unit["span_bytes"] * (first / whole_bytes))
            unit["span_bytes"] = int(unit["span_bytes"] * (size_bytes / whole_bytes))
            cursor.skip(unit, first)
    if operation["space"] != DRAM and real_elements:
        size_bytes, run_bytes = real_elements * operation["element_bytes"], unit["run_bytes"]
        padding_bytes = size_bytes // run_bytes * max(_WORD_BYTES - run_bytes, 0)
        unit["pass_bytes"] = unit["bytes_left"] = size_bytes + padding_bytes
        moved_bytes = repeats * unit["passes_left"] * size_bytes
        counters["shared_bytes"] += moved_bytes * (operation["space"] == SHARED)
        counters["scratchpad_bytes"] += moved_bytes * (operation["space"] != SHARED)
        unit["other_site"] = owner_site(machine, core, operation, unit["address"])
        if unit["other_site"] == machine.cores[core]["site"]:
            port_bytes += unit["passes_left"] * unit["pass_bytes"]
            unit["passes_left"] = 0
            slot["copy_cycles"] = math.ceil(port_bytes / chip["port_bytes_per_cycle"])
    _use_port(chip, unit, slot, counters, port_bytes)


@jit_inner
def owner_site(machine: Machine, core: int, operation: Record, address: int) -> int:
    """Return the site whose scratchpad a transfer's tensor lies in, or NONE."""
    if operation["space"] != SCRATCHPADS:
        return NONE
    task = machine.tasks[machine.cores[core]["task"]]
    rank = min(max(address // task["scratchpad_bytes"], 0), task["cores"] - 1)
    return machine.cores[task["first_core"] + rank]["site"]


@jit_inner
def become_oldest(chip: Record, slot: Record) -> None:
    """Start a copy within the scratchpad, which may read what earlier transfers wrote."""
    slot["finish"] = max(slot["finish"], chip["now"] + slot["copy_cycles"])


@jit_inner
def _use_port(chip: Record, unit: Record, slot: Record, counters: Record, size_bytes: int) -> None:
    """Move bytes at the scratchpad's rate, which spaces the requests and bounds the end."""
    cycles = size_bytes / chip["port_bytes_per_cycle"]
    counters["port_cycles"][slot["command"][QUEUE]] += int(slot["repeats"] * cycles + 0.5)
    unit["port_free"] = max(unit["port_free"], chip["now"]) + cycles
    unit["free_at"] = int(unit["port_free"])
    whole_cycle = math.ceil(unit["port_free"] - port.ROUNDING_SLACK)
    slot["finish"] = NEVER if unit["passes_left"] else whole_cycle


@jit_inner
def has_credit(chip: Record, unit: Record, slot: Record) -> bool:
    """Tell whether the transfer under way may send a request, the scratchpad's rate apart."""
    if slot["merging"] and unit["passes_left"] == 1:
        return slot["open_requests"] == 0
    return unit["bursts_in_flight"] + chip["request_bursts"] <= chip["in_flight_bursts"]


@jit_inner
def send_request(machine: Machine, core: int, unit: Record, slot: Record) -> None:
    """Send the next part of the transfer under way, unless the job's share of DRAM forbids it."""
    chip, command = machine.chip[0], slot["command"]
    operation, counters = machine.operations[command[PC]], machine.counters[slot["counters"]]
    if operation["space"] == DRAM:
        job = machine.jobs[machine.cores[core]["job"]]
        unit["free_at"] = shares.next_turn(machine.jobs, job, chip["now"])
        if unit["free_at"] > chip["now"]:
            return
    index = request_index(chip, unit, unit["sent"])
    receipt = machine.receipts[index]
    is_read = command[QUEUE] == LOAD or unit["passes_left"] == 2
    receipt["direction"] = READ if is_read else WRITE
    receipt["command_number"] = unit["started"] - 1
    receipt["repeats"] = repeats = slot["repeats"]
    receipt["is_dram"] = operation["space"] == DRAM
    if receipt["is_dram"]:
        size_bytes = _send_to_dram(machine, machine.cores[core], unit, operation, index)
        counters["requested_bytes"][receipt["direction"]] += repeats * size_bytes
        counters["network_bytes"] += repeats * receipt["bursts"] << chip["burst_shift"]
    else:
        site = _block_site(machine, core, unit, operation)
        size_bytes = _send_on_chip(machine, unit, receipt, site)
        counters["network_bytes"] += repeats * size_bytes * (site != receipt["site"])
    unit["sent"] += 1
    unit["bursts_in_flight"] += receipt["bursts"]
    slot["open_requests"] += 1
    slot["merging"] = is_read and command[QUEUE] != LOAD
    tile_bytes = size_bytes * operation["tile_element_bytes"] // operation["element_bytes"]
    _use_port(chip, unit, slot, counters, 0 if slot["merging"] else tile_bytes)


@jit_inner
def _block_site(machine: Machine, core: int, unit: Record, operation: Record) -> int:
    """Find where the next request goes. In a distributed tensor that moves along with the box."""
    if operation["space"] != DISTRIBUTED:
        return unit["other_site"]
    task = machine.tasks[machine.cores[core]["task"]]
    done = 1 - unit["bytes_left"] / unit["pass_bytes"]
    block = int(unit["first_byte"] + done * unit["span_bytes"]) // operation["block_bytes"]
    block += unit["sent"] * (operation["gather_limit"] > 0)  # its rows may lie anywhere
    return machine.cores[task["first_core"] + block % task["cores"]]["site"]


@jit_inner
def _send_on_chip(machine: Machine, unit: Record, receipt: Record, site: int) -> int:
    """Send a request to another core or the shared memory. Its time is known at once."""
    chip = machine.chip[0]
    shift = chip["burst_shift"]
    size_bytes = min(unit["bytes_left"], chip["request_bursts"] << shift)
    unit["bytes_left"] -= size_bytes
    if unit["bytes_left"] == 0:
        unit["bytes_left"] = unit["pass_bytes"]
        unit["passes_left"] -= 1
    receipt["bursts"] = ((size_bytes - 1) >> shift) + 1
    if site == receipt["site"]:
        receipt["sent_at"] = chip["now"]
        receipt["returns_at"] = chip["now"] + 1 + 2 * size_bytes // chip["port_bytes_per_cycle"]
        return size_bytes
    network.leave(machine, receipt, size_bytes)
    if site == NONE:
        network.reach_shared(machine, receipt, size_bytes)
    else:
        network.reach_core(machine, receipt, site, size_bytes)
    receipt["returns_at"] = return_time(receipt, float(chip["now"]))
    return size_bytes


@jit_inner
def _send_to_dram(
    machine: Machine, core: Record, unit: Record, operation: Record, index: int
) -> int:
    """Send a request to DRAM, over the network. Returns the bytes asked for."""
    chip, net = machine.chip[0], machine.network[0]
    memory = port.pool(machine.memories, core["pool"])
    device, request, receipt = memory.device[0], memory.requests[index], machine.receipts[index]
    dram_now = math.ceil(chip["now"] / chip["core_cycles_per_dram_cycle"])
    port.open_request(request, receipt["direction"], dram_now)
    size_bytes = _fill(machine, core, unit, operation, memory, index)
    port.send(device, memory.requests, index)

    receipt["bursts"], receipt["returns_at"] = request["bursts"], NEVER
    bus_bytes = request["bursts"] << device["burst_shift"]
    network.leave(machine, receipt, bus_bytes)
    for number in range(0 if net["is_uniform"] else len(memory.channels)):
        channel = memory.channels[number]
        part_bytes = float(channel["added_bursts"] << device["burst_shift"])
        channel["added_bursts"] = 0
        if device["is_ideal"]:
            part_bytes = bus_bytes / len(memory.channels)
        if part_bytes:
            network.reach_site(machine, receipt, channel["site"], part_bytes)
    shares.charge(chip, machine.jobs, machine.jobs[core["job"]], receipt)
    receipt["latency_cycles"] += chip["dram_latency_cycles"]
    return size_bytes


@jit_inner
def return_time(receipt: Record, served_at: float) -> int:
    """Return when a request is back at its core, given when its memory has moved the data."""
    moved_at = max(served_at, receipt["carried_at"])
    return math.ceil(moved_at - port.ROUNDING_SLACK) + receipt["latency_cycles"]


@jit_inner
def _fill(
    machine: Machine, core: Record, unit: Record, operation: Record, memory: Memory, index: int
) -> int:
    """Add runs to a request until it is full or the pass ends. Returns the bytes asked for."""
    request, burst_shift = memory.requests[index], memory.device[0]["burst_shift"]
    chip, job = machine.chip[0], machine.jobs[core["job"]]
    total_bytes = 0
    while request["bursts"] < chip["request_bursts"]:
        address = job["base_address"] + unit["address"] + unit["run_offset"]
        if operation["gather_limit"]:
            address += cursor.gathered_bytes(unit, operation, core, machine.indices)
        room_end = (address >> burst_shift) + chip["request_bursts"] - request["bursts"]
        size_bytes = min(
            unit["run_bytes"] - unit["run_offset"], (room_end << burst_shift) - address
        )
        size_bytes = min(size_bytes, unit["part_left"])
        unit["part_left"] -= size_bytes
        port.add_range(memory, index, address, size_bytes)
        if len(machine.dram_trace):
            row = machine.dram_trace[chip["traced"]]
            row[0], row[1], row[2], row[3] = chip["now"], request["direction"], address, size_bytes
            chip["traced"] += 1
        total_bytes += size_bytes
        if not cursor.move(unit, size_bytes) or unit["part_left"] == 0:
            unit["passes_left"] -= 1
            break
    return total_bytes


@jit_inner
def take_back(machine: Machine, unit: Record, slot: Record, index: int) -> None:
    """Count the unit's oldest request, whose data has arrived, and free its credit."""
    receipt, request = machine.receipts[index], machine.memories.requests[index]
    device, counters = machine.memories.device[0], machine.counters[slot["counters"]]
    unit["returned"] += 1
    unit["bursts_in_flight"] -= receipt["bursts"]
    slot["open_requests"] -= 1
    if not receipt["is_dram"]:
        return
    machine.jobs[machine.cores[receipt["core"]]["job"]]["bursts_in_flight"] -= receipt["bursts"]
    bursts, activations = (
        slot["repeats"] * request["bursts"],
        slot["repeats"] * request["activations"],
    )
    counters["bus_bytes"][request["direction"]] += bursts << device["burst_shift"]
    if len(machine.log):
        sent_at, back_at = receipt["sent_at"], receipt["returns_at"]
        event = log.note(machine, REQUEST, receipt["core"], slot["counters"], sent_at, back_at)
        event["direction"] = request["direction"]
        event["size_bytes"] = request["bursts"] << device["burst_shift"]
    if not device["is_ideal"]:
        counters["activations"] += activations
        counters["row_hits"] += bursts - activations


@jit_inner
def request_index(chip: Record, unit: Record, number: int) -> int:
    """Return where the unit keeps its request of that number."""
    return unit["first_request"] + (number & (chip["ring_requests"] - 1))
