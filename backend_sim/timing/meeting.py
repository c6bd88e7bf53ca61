"""Loads that several cores make together. Each fetches a part, and sends it on to the others."""

import math

from npucc.backend_sim.dram.state import NEVER, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import PC
from npucc.backend_sim.timing import events, network
from npucc.backend_sim.timing.state import ALONE, ARRIVED, LOAD, MET, SENT, Machine

_LEAST_PART_BYTES = 256  # a smaller one would waste DRAM bursts


@jit_inner
def member(machine: Machine, core: int, operation: Record, number: int) -> int:
    """Give the core that is so far along in the set of this one."""
    first = machine.tasks[machine.cores[core]["task"]]["first_core"]
    rank, digits = core - first, operation["digits"]
    for at in range(0, len(digits), 2):
        stride, count = digits[at], digits[at + 1]
        if count:
            rank += (number % count - rank // stride % count) * stride
            number //= count
    return first + min(rank, machine.tasks[machine.cores[core]["task"]]["cores"] - 1)


@jit_inner
def part(machine: Machine, core: int, operation: Record, whole_bytes: int) -> tuple[int, int]:
    """Give where this core's part of the tile's bytes starts, and how long it is."""
    rank = core - machine.tasks[machine.cores[core]["task"]]["first_core"]
    position, weight, digits = 0, 1, operation["digits"]
    for at in range(0, len(digits), 2):
        if digits[at + 1]:
            position += rank // digits[at] % digits[at + 1] * weight
            weight *= digits[at + 1]
    size_bytes = -(-whole_bytes // operation["sharers"])
    size_bytes += -size_bytes % _LEAST_PART_BYTES
    first = min(position * size_bytes, whole_bytes)
    return first, min(size_bytes, whole_bytes - first)


@jit_inner
def have_met(machine: Machine, core: int, slot: Record) -> bool:
    """Arrive at the core's next load, and say whether all its sharers have."""
    operation, unit = machine.operations[slot["command"][PC]], machine.units[core, LOAD]
    if operation["sharers"] < 2 or unit["meeting"] == MET:
        return True
    if unit["meeting"] == ALONE:
        unit["meeting"], place = ARRIVED, operation["meeting_place"]
        host = machine.cores[member(machine, core, operation, 0)]
        host["arrived"][place] += 1
        if host["arrived"][place] == operation["sharers"]:
            host["arrived"][place] = 0
            for number in range(operation["sharers"]):
                other = member(machine, core, operation, number)
                machine.units[other, LOAD]["meeting"] = MET
                events.wake_by(machine.events, other, machine.chip[0]["now"])
    return unit["meeting"] == MET


@jit_inner
def is_complete(machine: Machine, core: int, slot: Record) -> bool:
    """Send on the part that the core's oldest load has fetched, and say whether all have come."""
    chip, unit = machine.chip[0], machine.units[core, LOAD]
    if slot["meeting"] == MET:
        operation = machine.operations[slot["command"][PC]]
        slot["meeting"], unit["shared_done_at"], place = SENT, NEVER, operation["meeting_place"]
        host = machine.cores[member(machine, core, operation, 0)]
        written_at = (
            chip["now"] + (slot["whole_bytes"] - slot["part_bytes"]) // chip["port_bytes_per_cycle"]
        )
        arrives_at = max(_send_on(machine, core, slot, operation), written_at)
        host["delivered_at"][place] = max(host["delivered_at"][place], arrives_at)
        host["sent"][place] += 1
        if host["sent"][place] == operation["sharers"]:
            host["sent"][place] = 0
            for number in range(operation["sharers"]):
                other = member(machine, core, operation, number)
                machine.units[other, LOAD]["shared_done_at"] = host["delivered_at"][place]
                events.wake_by(machine.events, other, host["delivered_at"][place])
    return slot["meeting"] == ALONE or unit["shared_done_at"] <= chip["now"]


@jit_inner
def _send_on(machine: Machine, core: int, slot: Record, operation: Record) -> int:
    now, size_bytes, own = machine.chip[0]["now"], slot["part_bytes"], machine.cores[core]
    if size_bytes == 0:
        return now
    trip = machine.receipts[len(machine.receipts) - 1]
    trip["site"], trip["task"], trip["repeats"] = own["site"], own["task"], 1
    network.begin_fan_out(machine, trip, size_bytes)
    for number in range(operation["sharers"]):
        other = member(machine, core, operation, number)
        if other != core:
            is_last = number == operation["sharers"] - 1
            network.fan_out(machine, trip, machine.cores[other]["site"], size_bytes, is_last)
    machine.counters[slot["counters"]]["network_bytes"] += size_bytes * (operation["sharers"] - 1)
    return math.ceil(trip["carried_at"]) + network.fan_out_cycles(
        machine, trip, operation["sharers"]
    )
