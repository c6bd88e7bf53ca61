"""Which layer each cycle is counted towards.

A task is in the lowest layer that any of its cores has yet to finish. Its layers' cycles therefore
sum to its own, even where a later layer's loads start early.
"""

from npucc.backend_sim.dram.state import NEVER, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import QUEUE_COUNT
from npucc.backend_sim.timing import log
from npucc.backend_sim.timing.network import SHARED_PORT
from npucc.backend_sim.timing.state import ACTIVITIES, SPAN, Machine


@jit_inner
def charge(machine: Machine, task: Record, index: int, now: int) -> None:
    """Count the time since a core was last charged as what each of its units was doing."""
    core, units, layer = machine.cores[index], machine.units[index], _row(task)
    cycles = now - core["charged_until"]
    core["charged_until"] = now
    core["skipped_cycles"] += (core["repeats"] - 1) * cycles
    for queue in range(QUEUE_COUNT):
        position = queue * ACTIVITIES + units[queue]["activity"]
        machine.counters[layer]["unit_cycles"][position] += core["repeats"] * cycles
    if len(machine.log) and cycles:
        event = log.note(machine, SPAN, index, layer, now - cycles, now)
        for queue in range(QUEUE_COUNT):
            event["activities"][queue] = units[queue]["activity"]


@jit_inner
def charge_all(machine: Machine, task: Record, now: int) -> None:
    for index in range(task["first_core"], task["first_core"] + task["cores"]):
        charge(machine, task, index, now)


@jit_inner
def charge_links(machine: Machine, task: Record) -> None:
    """Count how long the task has held its busiest link, and the shared memory, in this layer."""
    held = machine.link_cycles[machine.cores[task["first_core"]]["task"]]
    counters, most_cycles = machine.counters[_row(task)], 0.0
    counters["shared_memory_cycles"] += int(held[SHARED_PORT])
    held[SHARED_PORT] = 0
    for link in range(len(held)):
        most_cycles, held[link] = max(most_cycles, held[link]), 0
    counters["link_cycles"] += int(most_cycles)


@jit_inner
def _row(task: Record) -> int:
    return task["first_layer"] + task["layer"]


@jit_inner
def follow_layer(machine: Machine, task: Record, now: int) -> None:
    """Move the task on if the core that changed layer was the last. NEVER is the end."""
    first, end = task["first_core"], task["first_core"] + task["cores"]
    layer = NEVER
    for member in range(first, end):
        layer = min(layer, machine.cores[member]["layer"])
    if layer == task["layer"]:
        return
    charge_all(machine, task, now)
    charge_links(machine, task)
    left = machine.counters[_row(task)]
    left["start"] = min(left["start"], task["layer_since"])
    left["end"] = now
    left["cycles"] += now - task["layer_since"]
    task["layer"], task["layer_since"] = layer, now
