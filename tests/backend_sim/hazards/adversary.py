"""An oracle that shares nothing with the checker: it executes the queues in hostile orders."""

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.execution.core import Core
from npucc.backend_sim.execution.memory import Memories
from npucc.backend_sim.launch import Launch
from npucc.errors import Error
from npucc.ir.isa import Queue


def outputs_with(binary, inputs, eager):
    """Run queue `eager` as far ahead as the waits allow; the rest follows in program order."""
    memories = Memories(binary)
    for tensor, array in zip(binary.manifest.inputs, inputs, strict=True):
        memories.tensor(tensor)[...] = array
    numbers = range(binary.config.cores)
    runs = [_phases(binary, number) for number in numbers]
    for phases in zip(*runs, strict=True):
        for number in numbers[:: -1 if eager % 2 else 1]:
            core = Core(memories, number)
            for command in _reordered(*phases[number], eager):
                core.run(binary.code[command[sequencer.PC]], command)
    return [memories.tensor(tensor).tobytes() for tensor in binary.manifest.outputs]


def goes_wrong(binary, inputs, wanted):
    try:
        return any(outputs_with(binary, inputs, eager) != wanted for eager in Queue)
    except Error:  # an address or an index out of range
        return True


def _phases(binary, core):
    """The commands between barriers, with how many each queue had before them."""
    code, state = sequencer.tabulate(binary.code), np.empty(sequencer.STATE_WORDS, np.int64)
    row, commands, issued = np.zeros(sequencer.COMMAND_WORDS, np.int64), [], [0] * len(Queue)
    sequencer.reset(state, Launch(binary), core)
    while True:
        reason = sequencer.advance(code, state, row)
        if reason == sequencer.DISPATCHED:
            commands.append(row.tolist())
        elif reason != sequencer.PAUSED:
            yield commands, list(issued)
            for command in commands:
                issued[command[sequencer.QUEUE]] += 1
            commands = []
            if reason == sequencer.ENDED:
                return


def _reordered(commands, before, eager):
    queues = [[c for c in commands if c[sequencer.QUEUE] == queue] for queue in Queue]
    done, order = [0] * len(Queue), []

    def finish(queue, count):
        while done[queue] < count:
            command = queues[queue][done[queue]]
            for other in Queue:
                finish(other, command[sequencer.NEEDS + other] - before[other])
            order.append(command)
            done[queue] += 1

    finish(eager, len(queues[eager]))
    seen = [0] * len(Queue)
    for command in commands:
        queue = command[sequencer.QUEUE]
        seen[queue] += 1
        finish(queue, seen[queue])
    return order
