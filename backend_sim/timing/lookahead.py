"""Reads a core's commands up to its next barrier without timing them, and sums them up.

The commands are cut into iterations. One begins where the program jumps back to a LOAD after other
work, which in a tiled kernel is the next tile. Two iterations with the same signature have like
instructions with the same extents and waits, so they do the same work at other addresses.
"""

from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NONE, Record
from npucc.backend_sim.hashing import mix
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import EXTENTS, LAYER, PC, QUEUE
from npucc.backend_sim.timing import compute, cursor, dma
from npucc.backend_sim.timing.state import DMA_QUEUES, DRAM, LOAD, MATRIX, Machine

# How a scan ends, unless it is with the sequencer's AT_BARRIER or ENDED.
OUT_OF_ROOM, UNSUITABLE = -1, -2

_MOST_COMMANDS = 2**27  # some seconds' worth, in which Python cannot look at Ctrl-C
_COMMANDS_PER_PAUSE = 2**14
_LONGEST_BODY = 256  # commands, after which any jump back begins an iteration


@jit_inner
def scan(machine: Machine, index: int, rank: int, bodies_per_iteration: int) -> int:
    """Move a core's sequencer to its next barrier, and list the iterations on the way.

    The core's commands join the signature of the interval. An interval is UNSUITABLE if it has
    several layers, is too long, or has an error, which timing its events will then report.
    """
    core, interval = machine.cores[index], machine.fast_forward[0]
    command, capacity = core["command"], machine.iterations.shape[1]
    iteration = machine.iterations[rank, 0]
    core["iterations"] = core["estimated_cycles"] = 0
    commands = body_commands = bodies = 0
    highest_pc, has_other_work = NONE, False
    while commands < _MOST_COMMANDS:
        reason = sequencer.skim(machine.code, core["sequencer"], command)
        if reason == sequencer.PAUSED:
            commands += _COMMANDS_PER_PAUSE
            continue
        if interval["layer"] == NONE:
            interval["layer"] = command[LAYER]
        if reason >= sequencer.FAULTED or command[LAYER] != interval["layer"]:
            break
        if reason != sequencer.DISPATCHED:
            interval["signature"] = mix(interval["signature"], reason)
            return reason
        is_load = command[QUEUE] == LOAD
        may_end = (is_load and has_other_work) or body_commands >= _LONGEST_BODY
        if core["iterations"] == 0 or (may_end and command[PC] <= highest_pc):
            if sequencer.planned_trips(core["sequencer"]) > _MOST_COMMANDS:
                break
            if bodies % bodies_per_iteration == 0:
                if core["iterations"] == capacity:
                    return OUT_OF_ROOM
                iteration = machine.iterations[rank, core["iterations"]]
                iteration["signature"] = iteration["commands"] = iteration["cycles"] = 0
                iteration["matrix_cycles"] = iteration["vector_cycles"] = 0
                iteration["transfer_cycles"] = 0
                core["iterations"] += 1
            bodies += 1
            body_commands, highest_pc, has_other_work = 0, NONE, False
        if not _add_command(machine, index, iteration):
            break
        commands += 1
        body_commands += 1
        highest_pc = max(highest_pc, command[PC])
        has_other_work |= not is_load
    return UNSUITABLE


@jit_inner
def _add_command(machine: Machine, index: int, iteration: Record) -> bool:
    """Add the core's command to an iteration. Returns False if it is in error."""
    chip, core, interval = machine.chip[0], machine.cores[index], machine.fast_forward[0]
    command = core["command"]
    operation = machine.operations[command[PC]]
    signature = mix(operation["signature"], sequencer.skimmed_signature(core["sequencer"]))
    for loop in range(operation["loops"]):
        signature = mix(signature, command[EXTENTS + loop])
    if command[QUEUE] in DMA_QUEUES:
        first_index = core["next_index"]
        if not cursor.stays_in_memory(operation, command):
            return False
        if not cursor.claim_indices(core, operation):
            return False
        for position in range(first_index, core["next_index"] if core["has_indices"] else 0):
            interval["signature"] = mix(interval["signature"], machine.indices[position])
        signature = mix(signature, _add_transfer(machine, index, operation, iteration))
    else:
        busy_cycles = int(compute.cost(machine.sites[core["site"]], operation, command)[0])
        iteration["matrix_cycles"] += busy_cycles * (command[QUEUE] == MATRIX)
        iteration["vector_cycles"] += busy_cycles * (command[QUEUE] != MATRIX)
    iteration["signature"] = mix(iteration["signature"], signature)
    iteration["commands"] += 1
    interval["signature"] = mix(interval["signature"], signature)
    computing = max(iteration["matrix_cycles"], iteration["vector_cycles"])
    cycles = max(max(computing, iteration["transfer_cycles"]), chip["dram_latency_cycles"] + 1)
    core["estimated_cycles"] += cycles - iteration["cycles"]
    iteration["cycles"] = cycles
    # Below this bound no sum of cycles can overflow.
    return core["estimated_cycles"] < 2**44


@jit_inner
def _add_transfer(machine: Machine, index: int, operation: Record, iteration: Record) -> int:
    """Estimate a transfer's time. Returns a hash of what its extents do not tell."""
    chip, core, interval = machine.chip[0], machine.cores[index], machine.fast_forward[0]
    unit = machine.units[index, LOAD]  # it is idle, so its cursor is free
    real_elements = cursor.begin(unit, operation, core["command"])[1]
    burst_bytes = 1 << chip["burst_shift"]
    runs = real_elements * operation["element_bytes"] // unit["run_bytes"]
    size_bytes = runs * max(unit["run_bytes"], burst_bytes) * (1 + operation["read_first"])
    cycles_per_byte = interval["on_chip_cycles_per_byte"]
    if operation["space"] == DRAM:
        shared = interval["dram_cycles_per_byte"] * machine.tasks[core["task"]]["cores"]
        cycles_per_byte = max(cycles_per_byte, shared)
    iteration["transfer_cycles"] += chip["issue_cycles"] + int(size_bytes * cycles_per_byte)
    interval["signature"] = mix(interval["signature"], unit["address"] & (burst_bytes - 1))
    owner = dma.owner_site(machine, index, operation, unit["address"])
    if operation["block_bytes"]:
        offset_bytes = unit["address"] - core["command"][sequencer.ADDRESSES]
        interval["signature"] = mix(interval["signature"], offset_bytes)
    interval["has_meetings"] |= operation["sharers"] > 1
    return mix(mix(mix(0, real_elements), unit["run_bytes"]), owner)
