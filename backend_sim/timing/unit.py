"""One in-order queue and the engine behind it."""

import numpy as np

from npucc.backend_sim.dram.state import NEVER, NONE, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import LAYER, NEEDS, PC, QUEUE_COUNT
from npucc.backend_sim.timing import compute, dma, log, meeting
from npucc.backend_sim.timing.state import (
    ARRIVED,
    BUSY,
    COMMAND,
    CORE_LOADS,
    DMA_QUEUES,
    IDLE,
    LOAD,
    MATRIX,
    PIPELINE,
    SENT,
    Machine,
)


@jit_inner
def slot_of(slots: np.ndarray, core: int, queue: int, command_number: int) -> Record:
    return slots[core, queue, command_number & (slots.shape[2] - 1)]


@jit_inner
def retire(machine: Machine, core: int, queue: int) -> None:
    """Take back the requests that have returned, and drop the commands that are done."""
    chip, unit = machine.chip[0], machine.units[core, queue]
    while unit["returned"] < unit["sent"]:
        index = dma.request_index(chip, unit, unit["returned"])
        receipt = machine.receipts[index]
        if receipt["returns_at"] > chip["now"]:
            break
        slot = slot_of(machine.slots, core, queue, receipt["command_number"])
        dma.take_back(machine, unit, slot, index)
    while unit["done"] < unit["started"]:
        slot = slot_of(machine.slots, core, queue, unit["done"])
        if slot["open_requests"] or slot["finish"] > chip["now"]:
            break
        if queue == LOAD and not meeting.is_complete(machine, core, slot):
            break
        unit["done"] += 1
        if unit["done"] < unit["started"]:
            dma.become_oldest(chip, slot_of(machine.slots, core, queue, unit["done"]))


@jit_inner
def work(machine: Machine, core: int, queue: int) -> int:
    """Start a command or send a request, if one can go. Returns when to look again."""
    chip, unit = machine.chip[0], machine.units[core, queue]
    now = chip["now"]
    if unit["done"] == unit["dispatched"]:
        unit["activity"] = IDLE
        return NEVER
    awaited = _awaited_queue(machine.units, machine.slots, core, queue)
    if (
        awaited == NONE
        and _has_next(unit)
        and unit["free_at"] <= now
        and _may_start(machine, core, queue)
    ):
        _start(machine, core, queue)
        awaited = _awaited_queue(machine.units, machine.slots, core, queue)
    can_go_on = awaited == NONE and _has_next(unit) and unit["meeting"] != ARRIVED
    if unit["passes_left"]:
        slot = slot_of(machine.slots, core, queue, unit["started"] - 1)
        if unit["free_at"] <= now and dma.has_credit(chip, unit, slot):
            dma.send_request(machine, core, unit, slot)
        can_go_on = dma.has_credit(chip, unit, slot) if unit["passes_left"] else True

    is_dma = queue in DMA_QUEUES
    computing = not is_dma and unit["free_at"] > now
    if computing or (is_dma and unit["done"] < unit["started"]):
        unit["activity"] = BUSY
    else:
        unit["activity"] = PIPELINE if awaited in (NONE, queue) else awaited
    next_start = max(unit["free_at"], now) if can_go_on or computing else NEVER
    return min(next_start, _next_retirement(machine, core, queue))


@jit_inner
def _may_start(machine: Machine, core: int, queue: int) -> bool:
    slot = slot_of(machine.slots, core, queue, machine.units[core, queue]["started"])
    return queue != LOAD or meeting.have_met(machine, core, slot)


@jit_inner
def _has_next(unit: Record) -> bool:
    """Tell whether a command is queued, and no transfer is still being sent."""
    return unit["started"] < unit["dispatched"] and unit["passes_left"] == 0


@jit_inner
def _awaited_queue(units: np.ndarray, slots: np.ndarray, core: int, queue: int) -> int:
    """Return a queue that the next command still waits for, or NONE."""
    unit = units[core, queue]
    if unit["started"] < unit["dispatched"]:
        command = slot_of(slots, core, queue, unit["started"])["command"]
        for other in range(QUEUE_COUNT):
            if units[core, other]["done"] < command[NEEDS + other]:
                return other
    return NONE


@jit_inner
def _start(machine: Machine, core: int, queue: int) -> None:
    chip, unit = machine.chip[0], machine.units[core, queue]
    slot = slot_of(machine.slots, core, queue, unit["started"])
    command = slot["command"]
    slot["counters"] = machine.tasks[machine.cores[core]["task"]]["first_layer"] + command[LAYER]
    operation, counters = machine.operations[command[PC]], machine.counters[slot["counters"]]
    slot["copy_cycles"] = 0
    unit["started"] += 1
    earlier_bytes = counters["scratchpad_bytes"]
    if queue in DMA_QUEUES:
        dma.start(machine, core, unit, slot)
    else:
        site, task = machine.cores[core]["site"], machine.cores[core]["task"]
        busy_cycles, total_cycles = compute.perform(machine.sites[site], operation, slot, counters)
        resource = -1 - CORE_LOADS * site - (queue != MATRIX)
        machine.loads[task, resource] += slot["repeats"] * busy_cycles
        unit["free_at"] = chip["now"] + busy_cycles
        slot["finish"] = chip["now"] + total_cycles
    if counters["scratchpad_bytes"] != earlier_bytes:
        rank = core - machine.tasks[machine.cores[core]["task"]]["first_core"]
        machine.has_worked[slot["counters"], rank] = 1
    if len(machine.log):
        event = log.note(machine, COMMAND, core, slot["counters"], chip["now"], unit["free_at"])
        event["queue"], event["size_bytes"] = queue, counters["scratchpad_bytes"] - earlier_bytes
        event["pc"] = command[PC] - machine.tasks[machine.cores[core]["task"]]["entry_pc"]
        counts_macs = queue not in DMA_QUEUES and operation["mac_dtype"] != NONE
        event["macs"] = counts_macs * compute.count_points(operation, command, compute.ALL_LOOPS)


@jit_inner
def _next_retirement(machine: Machine, core: int, queue: int) -> int:
    unit = machine.units[core, queue]
    time = NEVER
    if unit["returned"] < unit["sent"]:
        oldest = dma.request_index(machine.chip[0], unit, unit["returned"])
        time = machine.receipts[oldest]["returns_at"]
    if unit["done"] < unit["started"]:
        slot = slot_of(machine.slots, core, queue, unit["done"])
        if slot["open_requests"] == 0:
            is_sent = queue == LOAD and slot["meeting"] == SENT
            time = min(
                time,
                unit["shared_done_at"] if is_sent else max(slot["finish"], machine.chip[0]["now"]),
            )
    return time
