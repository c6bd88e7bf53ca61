"""Chooses which iterations of a barrier interval are timed, and how many others each counts for.

An iteration's time depends on its neighbours, which share the queues with it. Its *context* is its
signature with theirs. A stretch of iterations is skipped only if the iteration after it has the
context of its first, so every timed iteration has the neighbours that it would have had. The
skipped iterations are counted, in turn, as repeats of the latest timed ones with their context.
"""

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NEVER, NONE, Record
from npucc.backend_sim.hashing import mix
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import PC, QUEUE_COUNT
from npucc.backend_sim.timing import cursor
from npucc.backend_sim.timing.state import BUSY, STORE, Machine

_FOLLOWING = 2  # iterations whose loads can be under way beside an earlier one
_MOST_PRECEDING = 64
# An iteration is in the context of those that begin within so many times its estimated cycles.
_REACH = 1.5
# The cores of a task must skip so nearly the same time, or they would not contend as they should.
_LEAST_BALANCE = 0.97


@jit_inner
def plan(machine: Machine, task: Record) -> bool:
    """Set the repeats of every core's iterations. Returns whether any are skipped."""
    budget_cycles = NEVER
    for _ in range(2):
        least, most = NEVER, 0
        for rank in range(task["cores"]):
            iterations = machine.iterations[rank][
                : machine.cores[task["first_core"] + rank]["iterations"]
            ]
            if len(iterations):
                if budget_cycles == NEVER:
                    _find_contexts(iterations, machine.contexts)
                skipped = _choose(iterations, machine.fast_forward[0], budget_cycles)
                least, most = min(least, skipped), max(most, skipped)
                if skipped == 0:
                    return False
        if least >= _LEAST_BALANCE * most:
            return True
        budget_cycles = least
    return False


@jit_inner
def _find_contexts(iterations: np.ndarray, table: np.ndarray) -> None:
    """Link the iterations that have the same context, by means of a hash table of the latest."""
    count = len(iterations)
    for slot in range(2 * count):
        table[slot] = NONE
    oldest = between_cycles = 0  # the second is of those after the oldest and before this one
    for number in range(count):
        iteration = iterations[number]
        while oldest < number - 1 and (
            between_cycles >= _REACH * iterations[oldest]["cycles"]
            or number - oldest > _MOST_PRECEDING
        ):
            oldest += 1
            between_cycles -= iterations[oldest]["cycles"]
        context = mix(0, number - oldest)
        for other in range(oldest, min(number + 1 + _FOLLOWING, count)):
            context = mix(context, iterations[other]["signature"])
        slot = context % (2 * count)
        while table[slot] != NONE and iterations[table[slot]]["context"] != context:
            slot = (slot + 1) % (2 * count)
        iteration["context"], iteration["next_alike"] = context, NEVER
        iteration["first_alike"], iteration["occurrence"] = number, 0
        if table[slot] != NONE:
            previous = iterations[table[slot]]
            previous["next_alike"] = number
            iteration["first_alike"] = previous["first_alike"]
            iteration["occurrence"] = previous["occurrence"] + 1
        table[slot] = number
        between_cycles += iteration["cycles"] * (number > 0)


@jit_inner
def _choose(iterations: np.ndarray, limits: Record, budget_cycles: int) -> int:
    """Set one core's repeats. Returns the estimated cycles skipped, which are within the budget."""
    count = len(iterations)
    for number in range(count):
        iterations[number]["repeats"], iterations[number]["last_timed"] = 1, NONE
    number = needed = 0  # `needed` is the next iteration that must be timed
    skipped_cycles = timed_cycles = 0  # in all, and since the last skip
    while number < count:
        needed = max(needed, number)
        while needed < count and _can_skip(iterations, needed, limits):
            needed += 1
        iteration = iterations[number]
        end, cycles = iteration["next_alike"], 0
        if end <= needed and not 0 < timed_cycles < limits["least_timed_cycles"]:
            for other in range(number, end):
                cycles += iterations[other]["cycles"]
        if cycles == 0 or skipped_cycles + cycles > budget_cycles:
            first = iterations[iteration["first_alike"]]
            if (
                first["last_timed"] == NONE
                or iterations[first["last_timed"]]["next_alike"] != number
            ):
                first["first_timed"] = number
            first["last_timed"] = first["next_repeated"] = number
            number, timed_cycles = number + 1, timed_cycles + iteration["cycles"]
            continue
        for other in range(number, end):
            iterations[other]["repeats"] = 0
            first = iterations[iterations[other]["first_alike"]]
            repeated = iterations[first["next_repeated"]]
            repeated["repeats"] += 1
            is_last = first["next_repeated"] == first["last_timed"]
            first["next_repeated"] = first["first_timed"] if is_last else repeated["next_alike"]
        number, skipped_cycles, timed_cycles = end, skipped_cycles + cycles, 0
    return skipped_cycles


@jit_inner
def _can_skip(iterations: np.ndarray, number: int, limits: Record) -> bool:
    iteration = iterations[number]
    first = iterations[iteration["first_alike"]]
    if first["last_timed"] == NONE:
        return False
    last_occurrence = iterations[first["last_timed"]]["occurrence"]
    timed = last_occurrence - iterations[first["first_timed"]]["occurrence"] + 1
    skipped = iteration["occurrence"] - last_occurrence
    is_near = (skipped + 1) * iteration["cycles"] <= limits["most_skipped_cycles"]
    return is_near and timed + skipped <= limits["most_repeats"] * timed


@jit_inner
def follow_plan(machine: Machine, index: int) -> None:
    """Count the command that a core has fetched. If it begins a skipped stretch, go beyond that.

    The WAITs and SIGNALs on the way are left out, so the first command after the stretch waits for
    what the first of the stretch would have waited for.
    """
    core = machine.cores[index]
    iterations = machine.iterations[index - machine.tasks[core["task"]]["first_core"]]
    while core["commands_left"] == 0:
        core["iteration"] += 1
        iteration = iterations[core["iteration"]]
        core["fetched_repeats"] = iteration["repeats"]
        if iteration["repeats"]:
            core["commands_left"] = iteration["commands"]
        for _ in range(0 if iteration["repeats"] else iteration["commands"]):
            command = core["command"]
            cursor.claim_indices(core, machine.operations[command[PC]])
            while sequencer.skim(machine.code, core["sequencer"], command) == sequencer.PAUSED:
                pass
    core["commands_left"] -= 1


@jit_inner
def current_repeats(machine: Machine, index: int) -> int:
    """Return the repeats of a core's oldest unfinished iteration, to which its time belongs.

    A store counts only while nothing else works, since many later iterations can pass beside it.
    """
    oldest, repeats, is_working = NEVER, 1, False
    for queue in range(QUEUE_COUNT):
        is_working |= queue != STORE and machine.units[index, queue]["activity"] == BUSY
    for queue in range(QUEUE_COUNT):
        if queue == STORE and is_working:
            continue
        unit = machine.units[index, queue]
        slot = machine.slots[index, queue, unit["done"] & (machine.slots.shape[2] - 1)]
        if unit["done"] < unit["dispatched"] and slot["iteration"] < oldest:
            oldest, repeats = slot["iteration"], slot["repeats"]
    return repeats
