"""Spares the events of work that has been timed before, one barrier interval at a time.

An interval begins and ends with empty queues. While its task has the chip to itself, its time
depends only on its commands, and a little on their addresses and on when DRAM is refreshed. So an
interval whose signature has been timed is replayed from those samples, and of any other only some
iterations are timed (see `sampling`). Whatever runs beside another task is timed event by event.
"""

import math

from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NEVER, NONE, Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import CONTROL_WORDS, QUEUE_COUNT
from npucc.backend_sim.timing import accounts, events, lookahead, sampling
from npucc.backend_sim.timing.state import ACTIVITIES, BARRIER, DRAINING, ENDING, Machine

# A refresh may or may not fall into a sample. On that account, repeating one sample may shift the
# time so far, and its interval's time, by at most these shares.
_RUN_TOLERANCE, _INTERVAL_TOLERANCE = 0.003, 0.05
_SHARE_OF_RUN = 1 / 96  # of the time so far, that one timed iteration may count for
_COARSENING = 8  # by which iterations are lengthened when there are too many to list


@jit_inner
def begin_interval(machine: Machine, number: int, until: int) -> None:
    """Replay the interval that a task is about to begin, or else prepare to time it."""
    interval, task, now = machine.fast_forward[0], machine.tasks[number], machine.chip[0]["now"]
    if task["stop_layer"] != NEVER or not _is_alone(machine, number):
        return
    first, end = task["first_core"], task["first_core"] + task["cores"]
    for index in range(first, end):
        _save_position(machine.cores[index])
    interval["has_meetings"] = False
    reason = _scan(machine, task)
    estimated_cycles = 0
    for index in range(first, end):
        estimated_cycles = max(estimated_cycles, machine.cores[index]["estimated_cycles"])
    is_sampled = False
    if reason != lookahead.UNSUITABLE and estimated_cycles:
        for index in range(first, end):
            machine.cores[index]["layer"] = interval["layer"]
        accounts.follow_layer(machine, task, now)
        accounts.charge_all(machine, task, now)
        if _replay(machine, task, DRAINING if reason == sequencer.AT_BARRIER else ENDING, until):
            return
        interval["task"], interval["start_cycle"] = number, now
        row = task["first_layer"] + task["layer"]
        for word in range(machine.counter_words.shape[1]):
            machine.sample_words[interval["samples"], word] = machine.counter_words[row, word]
        for each in range(machine.loads.shape[1]):
            machine.sample_loads[interval["samples"], each] = machine.loads[number, each]
        # How long the skipped iterations take is known only afterwards, so nothing may be due.
        # Cores that load together cannot skip apart.
        if until == NEVER and not interval["has_meetings"]:
            run_cycles = interval["covered_cycles"] + estimated_cycles
            most_shift = min(_RUN_TOLERANCE * run_cycles, _INTERVAL_TOLERANCE * estimated_cycles)
            interval["most_repeats"] = int(most_shift / interval["noise_cycles"])
            interval["most_skipped_cycles"] = int(_SHARE_OF_RUN * run_cycles)
            is_sampled = sampling.plan(machine, task)
    for index in range(first, end):
        core = machine.cores[index]
        _restore_position(core)
        core["iteration"], core["commands_left"] = NONE, 0
        core["is_sampled"] = is_sampled and core["iterations"] > 0


@jit_inner
def end_interval(machine: Machine, task: Record) -> None:
    """Add the time of the skipped iterations once all cores are idle, and keep the sample."""
    chip, interval = machine.chip[0], machine.fast_forward[0]
    interval["task"] = NONE
    accounts.charge_all(machine, task, chip["now"])
    accounts.charge_links(machine, task)
    _add_skipped_time(machine, task)
    cycles = chip["now"] - interval["start_cycle"]
    interval["covered_cycles"] += cycles
    number, row = interval["samples"], task["first_layer"] + task["layer"]
    if number == len(machine.samples) - 1:  # the last is only for counters at an interval's start
        return
    interval["samples"] += 1
    words = machine.sample_words[number]
    for word in range(len(words)):
        words[word] = machine.counter_words[row, word] - words[word]
    loads = machine.loads[machine.cores[task["first_core"]]["task"]]
    before = machine.sample_loads[number]
    for each in range(len(loads)):
        before[each] = loads[each] - before[each]
    known, sample = _look_up(machine), machine.samples[number]
    sample["cycles"], sample["layer_row"], sample["next"] = cycles, row, number
    if known["samples"]:
        previous = machine.samples[known["last_used"]]
        sample["next"], previous["next"] = previous["next"], number
    known["signature"], known["last_used"] = interval["signature"], number
    known["samples"] += 1


@jit_inner
def _is_alone(machine: Machine, number: int) -> bool:
    for other in range(len(machine.tasks)):
        if other != number and machine.tasks[other]["idle_cores"] < machine.tasks[other]["cores"]:
            return False
    return True


@jit_inner
def _scan(machine: Machine, task: Record) -> int:
    """Move all cores to the end of the interval. Returns how it ends, or UNSUITABLE."""
    interval, first = machine.fast_forward[0], task["first_core"]
    dram_cap = machine.jobs[machine.cores[first]["job"]]["capped_cycles_per_burst"]
    bodies_per_iteration, rank, first_reason = 1, 0, 0
    while rank < task["cores"]:
        if rank == 0:
            interval["signature"], interval["layer"] = int(dram_cap * 2**20), NONE
            interval["signature"] += machine.cores[first]["site"]  # other cores may be unlike
        _restore_position(machine.cores[first + rank])
        reason = lookahead.scan(machine, first + rank, rank, bodies_per_iteration)
        if reason == lookahead.OUT_OF_ROOM:
            bodies_per_iteration, rank = _COARSENING * bodies_per_iteration, 0
        elif reason == lookahead.UNSUITABLE or (rank and reason != first_reason):
            return lookahead.UNSUITABLE
        else:
            first_reason, rank = reason, rank + 1
    return first_reason


@jit_inner
def _save_position(core: Record) -> None:
    core["saved_index"] = core["next_index"]
    for word in range(CONTROL_WORDS):
        core["saved_sequencer"][word] = core["sequencer"][word]


@jit_inner
def _restore_position(core: Record) -> None:
    core["next_index"] = core["saved_index"]
    for word in range(CONTROL_WORDS):
        core["sequencer"][word] = core["saved_sequencer"][word]


@jit_inner
def _look_up(machine: Machine) -> Record:
    """Find the hash table's entry for the interval's signature, or the free one for it."""
    table, signature = machine.known_intervals, machine.fast_forward[0]["signature"]
    slot = signature % len(table)
    while table[slot]["samples"] and table[slot]["signature"] != signature:
        slot = (slot + 1) % len(table)
    return table[slot]


@jit_inner
def _replay(machine: Machine, task: Record, status: int, until: int) -> bool:
    """Take the interval's time and counts from its next sample, if it has enough samples."""
    interval, known = machine.fast_forward[0], _look_up(machine)
    if known["samples"] == 0:
        return False
    number = machine.samples[known["last_used"]]["next"]
    sample = machine.samples[number]
    end_cycle = machine.chip[0]["now"] + sample["cycles"]
    shift = (known["replays"] + 1) * interval["noise_cycles"] / math.sqrt(known["samples"])
    wants_more = shift > _RUN_TOLERANCE * interval["covered_cycles"]
    can_keep_more = interval["samples"] < len(machine.samples) - 1
    if end_cycle >= until or (wants_more and can_keep_more):
        return False
    known["replays"] += 1
    known["last_used"] = number
    interval["covered_cycles"] += sample["cycles"]
    interval["skips"] += 1
    row = task["first_layer"] + task["layer"]
    for word in range(machine.counter_words.shape[1]):
        machine.counter_words[row, word] += machine.sample_words[number, word]
    loads = machine.loads[machine.cores[task["first_core"]]["task"]]
    for each in range(len(loads)):
        loads[each] += machine.sample_loads[number, each]
    for rank in range(task["cores"]):
        core = machine.cores[task["first_core"] + rank]
        core["status"], core["charged_until"] = status, end_cycle
        core["top_layer"] = max(core["top_layer"], task["layer"])
        machine.has_worked[row, rank] |= machine.has_worked[sample["layer_row"], rank]
        events.schedule(machine.events, task["first_core"] + rank, end_cycle)
    return True


@jit_inner
def _add_skipped_time(machine: Machine, task: Record) -> None:
    """Move the clock on by the mean of the time that the working cores have skipped."""
    chip, first, end = machine.chip[0], task["first_core"], task["first_core"] + task["cores"]
    total_cycles = working = 0
    for index in range(first, end):
        total_cycles += machine.cores[index]["skipped_cycles"]
        working += machine.cores[index]["is_sampled"]
    if working == 0:
        return
    cycles = (total_cycles + working - 1) // working
    chip["now"] += cycles
    machine.fast_forward[0]["skips"] += 1
    for index in range(first, end):
        core = machine.cores[index]
        core["charged_until"] = chip["now"]
        core["skipped_cycles"] = core["is_sampled"] = 0
    unit_cycles = machine.counters[task["first_layer"] + task["layer"]]["unit_cycles"]
    for queue in range(QUEUE_COUNT):
        unit_cycles[queue * ACTIVITIES + BARRIER] += cycles * task["cores"] - total_cycles
    # DRAM has nothing queued, and its next look at the queues would lie in the past.
    events.schedule(machine.events, len(machine.cores) + machine.cores[first]["pool"], NEVER)
