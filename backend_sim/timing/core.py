"""One core's event: retire, dispatch, start, and meet the task's other cores."""

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NEVER, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import COMMAND_WORDS, LAYER, PC, QUEUE, QUEUE_COUNT
from npucc.backend_sim.timing import accounts, cursor, events, fast_forward, sampling, unit
from npucc.backend_sim.timing.state import (
    BARRIER,
    DMA_QUEUES,
    DRAINING,
    ENDING,
    FAULTED,
    FETCHING,
    FINISHED,
    JOINED,
    LAST_CYCLE,
    OUT_OF_INDICES,
    OUT_OF_MEMORY,
    OUT_OF_TIME,
    PAUSED,
    QUEUE_FULL,
    STOPPED,
    STOPPING,
    Machine,
)


@jit_inner
def step(machine: Machine, index: int) -> None:
    """Do all that the core can do now, and schedule its next event."""
    core, units, now = machine.cores[index], machine.units[index], machine.chip[0]["now"]
    task = machine.tasks[core["task"]]
    accounts.charge(machine, task, index, now)
    for queue in range(QUEUE_COUNT):
        unit.retire(machine, index, queue)
    _dispatch(machine, index)
    next_time = now if core["status"] == PAUSED else NEVER
    for queue in range(QUEUE_COUNT):
        next_time = min(next_time, unit.work(machine, index, queue))
    events.schedule(machine.events, index, next_time)
    if core["is_sampled"]:
        core["repeats"] = sampling.current_repeats(machine, index)

    layer = _oldest_layer(units, machine.slots[index])
    if layer == NEVER:
        layer = _stop(machine, index)
    if layer != core["layer"]:
        core["layer"] = layer
        accounts.follow_layer(machine, task, machine.chip[0]["now"])


@jit_inner
def _dispatch(machine: Machine, index: int) -> None:
    """Run the sequencer until a queue is full or it has to stop. Dispatch takes no time."""
    core = machine.cores[index]
    command = core["command"]
    if machine.chip[0]["now"] > LAST_CYCLE:
        core["status"] = OUT_OF_TIME
    while core["status"] in (FETCHING, QUEUE_FULL):
        if core["status"] == FETCHING:
            reason = sequencer.advance(machine.code, core["sequencer"], command)
            core["status"] = _status_after(reason)
            if core["status"] != QUEUE_FULL:
                return
            if core["is_sampled"]:
                sampling.follow_plan(machine, index)
        if command[LAYER] >= machine.tasks[core["task"]]["stop_layer"]:
            core["status"] = STOPPING
            return
        queue = machine.units[index, command[QUEUE]]
        if queue["dispatched"] - queue["done"] == machine.chip[0]["queue_depth"]:
            return
        slot = unit.slot_of(machine.slots, index, command[QUEUE], queue["dispatched"])
        operation = machine.operations[command[PC]]
        if command[QUEUE] in DMA_QUEUES and not cursor.stays_in_memory(operation, command):
            core["status"] = OUT_OF_MEMORY
            return
        slot["first_index"] = core["next_index"]  # only dispatch is in program order
        if not cursor.claim_indices(core, operation):
            core["status"] = OUT_OF_INDICES
            return
        for word in range(COMMAND_WORDS):
            slot["command"][word] = command[word]
        slot["iteration"] = core["iteration"]
        slot["repeats"] = core["fetched_repeats"] if core["is_sampled"] else 1
        queue["dispatched"] += 1
        core["top_layer"] = max(core["top_layer"], command[LAYER])
        core["status"] = FETCHING


@jit_inner
def _status_after(reason: int) -> int:
    if reason == sequencer.DISPATCHED:
        return QUEUE_FULL  # until room is found for it
    if reason == sequencer.AT_BARRIER:
        return DRAINING
    if reason == sequencer.ENDED:
        return ENDING
    return PAUSED if reason == sequencer.PAUSED else FAULTED


@jit_inner
def _oldest_layer(units: np.ndarray, slots: np.ndarray) -> int:
    """Return the lowest layer at the head of a queue, or NEVER if all are empty."""
    layer = NEVER
    for queue in range(QUEUE_COUNT):
        done = units[queue]["done"]
        if done < units[queue]["dispatched"]:
            layer = min(layer, slots[queue, done & (slots.shape[1] - 1)]["command"][LAYER])
    return layer


@jit_inner
def _stop(machine: Machine, index: int) -> int:
    """Make a core idle if it was waiting for its queues to empty. Returns its layer."""
    core = machine.cores[index]
    task, status = machine.tasks[core["task"]], core["status"]
    if status in (ENDING, STOPPING, DRAINING):
        task["idle_cores"] += 1
        if task["idle_cores"] == task["cores"] and machine.fast_forward[0]["task"] == core["task"]:
            fast_forward.end_interval(machine, task)
    if status == ENDING:
        core["status"] = FINISHED
        return NEVER
    if status == STOPPING:
        core["status"] = STOPPED
    if status == DRAINING:
        core["status"] = JOINED
        for queue in range(QUEUE_COUNT):
            machine.units[index, queue]["activity"] = BARRIER
        if not machine.operations[core["command"][PC]]["uses_links"]:
            _join(machine.chip[0], task, machine.cores, machine.events)
    return core["command"][LAYER]


@jit_inner
def _join(chip: Record, task: Record, cores: np.ndarray, heap: np.ndarray) -> None:
    """Count a core in at a barrier. The last to arrive releases them all."""
    task["joined"] += 1
    if task["joined"] < task["cores"]:
        return
    task["joined"] = task["idle_cores"] = 0
    task["begins_interval"] = True
    for member in range(task["first_core"], task["first_core"] + task["cores"]):
        cores[member]["status"] = FETCHING
        events.schedule(heap, member, chip["now"] + chip["barrier_cycles"])
