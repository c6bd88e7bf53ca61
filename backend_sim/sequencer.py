"""A core's sequencer: it runs the control instructions and resolves the rest into commands.

The executor and the timing engine both draw their commands from `advance`, so what is timed is
what is executed. A command is a row of integers, holding what only registers could tell; strides,
types and bodies are found in the instruction at its PC. Words that it does not use are stale.

Which addresses a gather touches depends on data, so the executor can record an index stream for
each core: for each LOAD or STORE with a gather, in program order, its indices in row-major order
over the axes along which they have a stride. What control reads of the data is a second stream,
which the cores share: the integers of each LOAD to the table, in program order.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from npucc.backend_sim.hashing import mix
from npucc.backend_sim.jit import jit, jit_inner
from npucc.backend_sim.launch import Launch
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.isa import (
    COUNTER_COUNT,
    MAX_ELEMENTS,
    MAX_ITERATIONS,
    MAX_LAG,
    MAX_LOOPS,
    MAX_MAGNITUDE,
    MAX_NESTING,
    MAX_OPERANDS,
    MAX_POINTS,
)
from npucc.ir.manifest import Manifest

QUEUE_COUNT = len(isa.Queue)

# The words of a command.
PC = 0
LAYER = 1
QUEUE = 2
ACCUMULATE = 3  # MATMUL and VECTOR only
_CAUSE = ACCUMULATE  # of a fault
NEEDS = 4  # for each queue, how many of its commands must be done before this one starts
EXTENTS = NEEDS + QUEUE_COUNT  # for each loop or axis; never negative
STARTS = EXTENTS + MAX_LOOPS  # for each axis or ramp
ADDRESSES = STARTS + MAX_LOOPS  # in bytes, for each of the instruction's `operands`
COMMAND_WORDS = ADDRESSES + MAX_OPERANDS

# Why `advance` returned. PC and LAYER of the command are set in every case.
DISPATCHED = 0
AT_BARRIER = 1  # or at a COLLECTIVE or AWAIT, which the caller carries out
ENDED = 2
PAUSED = 3  # many control instructions went by; call again
FAULTED = 4  # raise `fault(...)`
NEEDS_TABLE = 5  # the stream lacks what a SET reads; `extend_table`, and call again

_CAUSES = (
    "divides by zero. Correct the program",
    f"nests loops and calls over {MAX_NESTING} deep. Nest fewer",
    f"would run more than {MAX_ITERATIONS:,} times. Shorten the loops, or use larger tiles",
    f"covers more than {MAX_POINTS:,} points, or moves more than {MAX_ELEMENTS:,} elements. "
    "Correct its extents",
    "has an axis that starts 2^56 or more from its tensor. Correct the program",
    "has an opcode that this simulator cannot run. Compile the model again with this npucc",
    "reads element {0:,} of the table, which has {1:,}. Load it first, after the last barrier",
    "finds a size of {0:,} where the capacity is {1:,}. Compile the model with a larger one",
    "is in a loop that has not ended after {0:,} rounds. Check its condition",
    "reads data that this launch does not have. Execute the binary first",
)
_BY_ZERO, _TOO_DEEP, _TOO_OFTEN, _TOO_LARGE, _TOO_FAR, _UNKNOWN_OPCODE = range(6)
_NOT_IN_TABLE, _OVER_CAPACITY, _ENDLESS, _NO_DATA = range(6, len(_CAUSES))
_SOUND = -1

_CONTROL_BUDGET = 1 << 16

# The words of a core's state.
_PC, _LAYER, _DEPTH, _SKIMMED = range(4)
_TABLE_START, _TABLE_END, _STREAM_END, _ISSUED = range(4, 8)  # the first three in `Code.table`
_NEEDS = _ISSUED + QUEUE_COUNT  # [waiting queue][awaited queue]
_REGISTERS = _NEEDS + QUEUE_COUNT * QUEUE_COUNT
_FRAMES = _REGISTERS + isa.REGISTER_COUNT  # [depth][PC of the LOOP or CALL, value, stop, runs]
_FRAME_WORDS = 4
# [counter][lag]: commands issued * QUEUE_COUNT + queue
_MARKS = _FRAMES + _FRAME_WORDS * MAX_NESTING
_MARKS_KEPT = MAX_LAG + 1
CONTROL_WORDS = _MARKS  # the first words, which hold all that `skim` changes
STATE_WORDS = _MARKS + COUNTER_COUNT * _MARKS_KEPT
_CUSTOM, _FIRST_SIGNAL = int(isa.Queue.CUSTOM), isa.FIRST_SIGNAL

# The columns of `Code.instructions`; A, B and C hold an instruction's plain numbers.
_OPCODE, _FIRST_TERM, _TERM_COUNT, _A, _B, _C = range(6)
_CONSTANT = -1  # in place of a register in `Code.terms`

_LAST_TRANSFER = isa.OPCODES[isa.Store]
_LAST_COMMAND = isa.OPCODES[isa.Vector]
_BARRIER, _COLLECTIVE, _AWAIT = (isa.OPCODES[k] for k in (isa.Barrier, isa.Collective, isa.Await))
_BREAK = isa.OPCODES[isa.Break]
_SET, _LOOP, _END, _CALL, _RETURN, _SIGNAL, _WAIT, _NEW_LAYER = (
    isa.OPCODES[kind]
    for kind in (
        isa.Set,
        isa.Loop,
        isa.End,
        isa.Call,
        isa.Return,
        isa.Signal,
        isa.Wait,
        isa.Layer,
    )
)
_ARITHMETIC = list(isa.Arithmetic)
_ADD, _MIN, _MAX, _DIV, _MOD, _MUL, _READ, _WITHIN = range(len(_ARITHMETIC))


class Code(NamedTuple):
    """A program's instructions as tables. Jumps are relative, so tables can be joined."""

    instructions: np.ndarray
    terms: np.ndarray  # word of the command, register, coefficient; each word's constant first
    table: np.ndarray  # the stream of the table's integers


def code_of(launch: Launch) -> Code:
    """Lay out a launch's code, with its stream."""
    return tabulate(launch.binary.code)._replace(table=launch.table)


def tabulate(instructions: Sequence[isa.Instruction]) -> Code:
    """Lay out well-formed code for `advance`."""
    rows: list[list[int]] = []
    terms: list[tuple[int, int, int]] = []
    open_loops: list[int] = []
    for pc, instruction in enumerate(instructions):
        first_term = len(terms)
        for word, field in _fields(instruction):
            terms.append((word, _CONSTANT, field.constant))
            terms.extend((word, isa.register_number(name), c) for name, c in field.terms)
        numbers = [*_numbers(instruction, pc), 0, 0, 0][:3]
        rows.append([isa.OPCODES[type(instruction)], first_term, len(terms) - first_term, *numbers])
        if isinstance(instruction, isa.Loop):
            open_loops.append(pc)
        elif isinstance(instruction, isa.End):
            loop_pc = open_loops.pop()
            rows[loop_pc][_C] = pc - loop_pc
    for pc, fan_out in _fan_outs(instructions).items():
        rows[pc][_B] = fan_out
    return Code(
        np.array(rows, np.int64), np.array(terms, np.int64).reshape(-1, 3), np.empty(0, np.int64)
    )


def extend_table(code: Code, state: np.ndarray, integers: np.ndarray) -> Code:
    """Append to the stream of a core whose code has no other program's."""
    known = int(state[_STREAM_END])
    state[_STREAM_END] = end = known + len(integers)
    if end > len(code.table):
        code = code._replace(table=np.resize(code.table, 2 * end))
    code.table[known:end] = integers
    return code


def table_stream(code: Code, state: np.ndarray) -> np.ndarray:
    """Return all that `extend_table` has appended."""
    return code.table[: state[_STREAM_END]]


def _fan_outs(instructions: Sequence[isa.Instruction]) -> dict[int, int]:
    """Find what each CALL counts as towards MAX_ITERATIONS.

    Functions that call each other many times multiply the work as nested loops do.
    """
    functions = [0, *accumulate(isinstance(each, isa.Return) for each in instructions)]
    calls = {pc: each.target for pc, each in enumerate(instructions) if isinstance(each, isa.Call)}
    callers = {functions[pc] for pc in calls}
    nesting = Counter(functions[pc] for pc, target in calls.items() if functions[target] in callers)
    return {pc: max(nesting[functions[pc]], 1) for pc in calls}


def join(codes: Sequence[Code]) -> tuple[Code, list[int]]:
    """Join several programs into one, and return the PC at which each starts."""
    entries = np.cumsum([0, *(len(code.instructions) for code in codes)]).tolist()
    instructions = np.concatenate([code.instructions for code in codes])
    for code, later in zip(codes, entries[1:], strict=True):
        instructions[later:, _FIRST_TERM] += len(code.terms)
    terms, table = (np.concatenate(parts) for parts in list(zip(*codes, strict=True))[1:])
    return Code(instructions, terms, table), entries[:-1]


def _fields(instruction: isa.Instruction) -> Iterator[tuple[int, Affine]]:
    match instruction:
        case isa.Set(left=first, right=second) | isa.Loop(start=first, stop=second):
            yield from enumerate((first, second), STARTS)
        case isa.Break(stays):
            yield STARTS, stays
        case isa.Load() | isa.Store() | isa.Matmul() | isa.Vector():
            yield from enumerate(instruction.extents, EXTENTS)
            yield from enumerate((operand.address for operand in instruction.operands), ADDRESSES)
            if not isinstance(instruction, isa.Matmul):
                yield from enumerate(instruction.starts, STARTS)
            if not isinstance(instruction, isa.Transfer):
                yield ACCUMULATE, instruction.accumulate


def _numbers(instruction: isa.Instruction, pc: int) -> tuple[int, ...]:
    match instruction:
        case isa.Load() | isa.Store() | isa.Matmul() | isa.Vector():
            to_table = isinstance(instruction, isa.Load) and instruction.to_table
            return instruction.queue, len(instruction.extents), to_table
        case isa.Set(target, arithmetic):
            return isa.register_number(target), _ARITHMETIC.index(arithmetic)
        case isa.Loop(counter, step=step):
            return isa.register_number(counter), step
        case isa.Call(target):
            return (target - pc,)
        case isa.Signal(counter, queue):
            return queue, counter
        case isa.Wait(queue, counter, lag):
            return queue, counter, lag
        case isa.Layer(number):
            return (number,)
    return ()


def fault(command: np.ndarray, pc: int, manifest: Manifest | None = None) -> Error:
    """Return the error for a FAULTED command, which is instruction `pc` of its binary."""
    cause = _CAUSES[command[_CAUSE]].format(*command[STARTS : STARTS + 2])
    if manifest is None or command[_CAUSE] not in (_OVER_CAPACITY, _ENDLESS):
        return Error(f"Instruction {pc} {cause}.")
    layer = manifest.layers[command[LAYER]]
    return Error(f"Layer '{layer.name}'{f' ({layer.source})' * bool(layer.source)} {cause}.")


def registers(state: np.ndarray) -> np.ndarray:
    """Return a core's registers, by number."""
    return state[_REGISTERS:_FRAMES]


def reset(
    state: np.ndarray, launch: Launch, core: int, pc: int | None = None, table_start: int = 0
) -> None:
    """Make `state` that of the launch's core number `core`, about to run from `pc` or its entry.

    The launch's stream lies in the code's from `table_start` on.
    """
    state[:] = 0
    state[_TABLE_START] = state[_TABLE_END] = table_start
    state[_STREAM_END] = table_start + len(launch.table)
    state[_PC], state[_REGISTERS] = launch.entry_pc if pc is None else pc, core
    for argument in launch.binary.manifest.arguments:
        state[_REGISTERS + argument.register_number] = launch.argument_values[argument.name]


@jit
def advance(code: Code, state: np.ndarray, command: np.ndarray) -> int:
    """Run until there is something for the caller to do, and describe it in `command`."""
    return _advance(code, state, command, False)


@jit_inner
def skim(code: Code, state: np.ndarray, command: np.ndarray) -> int:
    """Advance as if the commands, WAITs and SIGNALs on the way were never issued.

    The command's NEEDS stay as they were.
    """
    state[_SKIMMED] = 0
    return _advance(code, state, command, True)


@jit_inner
def skimmed_signature(state: np.ndarray) -> int:
    """Return a hash of the WAITs and SIGNALs that the last `skim` left out."""
    return state[_SKIMMED]


@jit_inner
def planned_trips(state: np.ndarray) -> int:
    """Multiply the trip counts of the loops that are open."""
    return state[_FRAMES + _FRAME_WORDS * state[_DEPTH] - 1] if state[_DEPTH] else 1


@jit_inner
def _advance(code: Code, state: np.ndarray, command: np.ndarray, is_skimming: bool) -> int:
    table = code.instructions
    for _ in range(_CONTROL_BUDGET):
        pc = state[_PC]
        opcode = table[pc, _OPCODE]
        a, b, c = table[pc, _A], table[pc, _B], table[pc, _C]
        command[PC] = pc
        command[LAYER] = state[_LAYER]
        _resolve(code.terms, table[pc, _FIRST_TERM], table[pc, _TERM_COUNT], state, command)
        state[_PC] = pc + 1
        if 0 <= opcode <= _LAST_COMMAND:
            cause = _size_fault(command, b, opcode <= _LAST_TRANSFER)
            if cause != _SOUND:
                return _faulted(command, cause)
            command[QUEUE] = a
            for loop in range(b):
                command[EXTENTS + loop] = max(command[EXTENTS + loop], 0)
            if not is_skimming:
                _issue(state, command, a)
            if c:
                _load_table(state, command, b, is_skimming)
            return DISPATCHED
        if opcode == _SET:
            left, right = command[STARTS], command[STARTS + 1]
            if b == _READ:
                position = state[_TABLE_START] + left + right
                if not state[_TABLE_START] <= position < state[_TABLE_END]:
                    command[STARTS] = left + right
                    command[STARTS + 1] = state[_TABLE_END] - state[_TABLE_START]
                    return _faulted(command, _NOT_IN_TABLE)
                if position >= state[_STREAM_END]:
                    state[_PC], command[_CAUSE] = pc, _NO_DATA
                    return NEEDS_TABLE
                left = code.table[position]
            elif b == _WITHIN and left > right:
                return _faulted(command, _OVER_CAPACITY)
            elif _DIV <= b <= _MOD and right == 0:
                return _faulted(command, _BY_ZERO)
            state[_REGISTERS + a] = _calculate(b, left, right)
        elif opcode == _BREAK:
            frame = _FRAMES + _FRAME_WORDS * (state[_DEPTH] - 1)
            loop_pc = state[frame]
            if command[STARTS] <= 0:
                state[_DEPTH] -= 1
                state[_PC] = loop_pc + table[loop_pc, _C] + 1
            elif state[frame + 1] + table[loop_pc, _B] >= state[frame + 2]:
                command[STARTS] = state[frame + 1]
                return _faulted(command, _ENDLESS)
        elif is_skimming and opcode in (_WAIT, _SIGNAL):
            state[_SKIMMED] = mix(state[_SKIMMED], opcode + (a << 8) + (b << 16) + (c << 32))
        elif opcode == _WAIT:
            _wait(state, a, b, c)
        elif opcode == _SIGNAL:
            _signal(state, a, b)
        elif opcode == _END:
            _end_iteration(table, state)
        elif opcode == _LOOP and command[STARTS] >= command[STARTS + 1]:
            state[_PC] = pc + c + 1
        elif opcode == _LOOP:
            state[_REGISTERS + a] = command[STARTS]
            cause = _push_frame(state, pc, command[STARTS], command[STARTS + 1], b)
            if cause != _SOUND:
                return _faulted(command, cause)
        elif opcode == _CALL:
            state[_PC] = pc + a
            cause = _push_frame(state, pc, 0, b, 1)
            if cause != _SOUND:
                return _faulted(command, cause)
        elif opcode == _RETURN:
            if state[_DEPTH] == 0:
                state[_PC] = pc
                return ENDED
            state[_DEPTH] -= 1
            state[_PC] = state[_FRAMES + _FRAME_WORDS * state[_DEPTH]] + 1
        elif opcode == _NEW_LAYER:
            state[_LAYER] = a
        elif opcode in (_BARRIER, _COLLECTIVE, _AWAIT):
            state[_TABLE_START] = state[_TABLE_END]
            return AT_BARRIER
        else:
            return _faulted(command, _UNKNOWN_OPCODE)
    return PAUSED


@jit
def advance_many(code: Code, state: np.ndarray, commands: np.ndarray) -> tuple[int, int]:
    """Fill rows of `commands`; returns how many, and why it stopped (described in the next row)."""
    for count in range(len(commands) - 1):
        reason = advance(code, state, commands[count])
        if reason != DISPATCHED:
            return count, reason
    return len(commands) - 1, PAUSED


@jit_inner
def _resolve(
    terms: np.ndarray, first: int, count: int, state: np.ndarray, command: np.ndarray
) -> None:
    for term in range(first, first + count):
        word, register, coefficient = terms[term, 0], terms[term, 1], terms[term, 2]
        if register == _CONSTANT:
            command[word] = coefficient
        else:
            command[word] += coefficient * state[_REGISTERS + register]


@jit_inner
def _size_fault(command: np.ndarray, loop_count: int, is_transfer: bool) -> int:
    """Check the limits within which no count or position of a command can overflow."""
    points = 1.0
    for loop in range(loop_count):
        points *= max(command[EXTENTS + loop], 0)
        if is_transfer and not -MAX_MAGNITUDE < command[STARTS + loop] < MAX_MAGNITUDE:
            return _TOO_FAR
    return _TOO_LARGE if points > (MAX_ELEMENTS if is_transfer else MAX_POINTS) else _SOUND


@jit_inner
def _faulted(command: np.ndarray, cause: int) -> int:
    command[_CAUSE] = cause
    return FAULTED


@jit_inner
def _issue(state: np.ndarray, command: np.ndarray, queue: int) -> None:
    for awaited in range(QUEUE_COUNT):
        command[NEEDS + awaited] = state[_NEEDS + queue * QUEUE_COUNT + awaited]
    state[_ISSUED + queue] += 1


@jit_inner
def _load_table(state: np.ndarray, command: np.ndarray, axes: int, is_skimming: bool) -> None:
    count = 1
    for axis in range(axes):
        count *= command[EXTENTS + axis]
    state[_TABLE_END] += count
    for queue in range(0 if is_skimming else QUEUE_COUNT):
        _wait(state, queue, command[QUEUE], 0)


@jit_inner
def _calculate(arithmetic: int, left: int, right: int) -> int:
    if arithmetic == _ADD:
        return left + right
    if arithmetic == _MIN:
        return min(left, right)
    if arithmetic == _MAX:
        return max(left, right)
    if arithmetic == _DIV:
        return left // right
    if arithmetic == _MOD:
        return left % right
    return left * right if arithmetic == _MUL else left


@jit_inner
def _signal(state: np.ndarray, queue: int, counter: int) -> None:
    newest = _MARKS + counter * _MARKS_KEPT
    for lag in range(MAX_LAG, 0, -1):
        state[newest + lag] = state[newest + lag - 1]
    state[newest] = state[_ISSUED + queue] * QUEUE_COUNT + queue


@jit_inner
def _wait(state: np.ndarray, queue: int, counter: int, lag: int) -> None:
    if counter < _FIRST_SIGNAL or counter == COUNTER_COUNT:
        awaited = min(counter, _CUSTOM)
        needed = state[_ISSUED + awaited] - lag
    else:
        mark = state[_MARKS + counter * _MARKS_KEPT + lag]
        awaited, needed = mark % QUEUE_COUNT, mark // QUEUE_COUNT
    word = _NEEDS + queue * QUEUE_COUNT + awaited
    state[word] = max(state[word], needed)


@jit_inner
def _push_frame(state: np.ndarray, pc: int, value: int, stop: int, step: int) -> int:
    if state[_DEPTH] == MAX_NESTING:
        return _TOO_DEEP
    frame = _FRAMES + _FRAME_WORDS * state[_DEPTH]
    runs = max(np.ceil((float(stop) - float(value)) / step), 1.0)
    if state[_DEPTH]:
        runs *= state[frame - 1]
    if runs > MAX_ITERATIONS:
        return _TOO_OFTEN
    state[frame + 3] = int(runs)
    state[frame], state[frame + 1], state[frame + 2] = pc, value, stop
    state[_DEPTH] += 1
    return _SOUND


@jit_inner
def _end_iteration(table: np.ndarray, state: np.ndarray) -> None:
    # The frame keeps its own count, so a loop ends whatever its body does to the register.
    frame = _FRAMES + _FRAME_WORDS * (state[_DEPTH] - 1)
    loop_pc = state[frame]
    value = state[frame + 1] + table[loop_pc, _B]
    if state[frame + 1] < value < state[frame + 2]:
        state[frame + 1] = value
        state[_REGISTERS + table[loop_pc, _A]] = value
        state[_PC] = loop_pc + 1
    else:
        state[_DEPTH] -= 1
