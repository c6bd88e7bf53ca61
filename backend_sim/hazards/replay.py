"""Replays one core's commands on the shadow memory, with a vector clock for each queue."""

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.hazards import shadow, state
from npucc.backend_sim.hazards.state import COUNTS, PITCHES, POSITIONS, Tables
from npucc.backend_sim.jit import jit, jit_inner
from npucc.backend_sim.sequencer import QUEUE_COUNT

# A gather or scatter may touch any row of its table. Where it takes a part of each, only so many
# rows are followed, or a cache that fills the DRAM would be cut into billions of ranges.
MOST_PICKED_ROWS = 4096


@jit
def replay(
    tables: Tables,
    commands: np.ndarray,
    turn: np.ndarray,
    clocks: np.ndarray,
    box: np.ndarray,
    ranges: np.ndarray,
    cursor: np.ndarray,
    findings: np.ndarray,
) -> bool:
    """Replay commands' accesses on the shadow memory.

    False if `ranges` has to grow; it then goes on from the same access when called again.
    `clocks[n, queue]` is what is known to be done once the turn's nth command on that queue is.
    """
    for number in range(turn[state.NEXT_COMMAND], len(commands)):
        command = commands[number]
        pc, layer = command[sequencer.PC], command[sequencer.LAYER]
        first = turn[state.NEXT_ACCESS]
        if first < 0:
            _issue(command, turn, clocks, cursor)
            first = tables.first_access[pc]
        place = layer * turn[state.CORE_COUNT] + turn[state.CORE]
        for row in range(first, tables.first_access[pc + 1]):
            access = tables.accesses[row]
            mode = access[state.MODE]
            if mode == state.READS_IF_ACCUMULATING and not command[sequencer.ACCUMULATE]:
                continue
            cursor[shadow.ACTOR] = place * len(tables.accesses) + row
            cursor[shadow.IS_WRITE] = mode == state.WRITES
            cursor[shadow.MAY_BE_UNWRITTEN] = mode == state.READS_SOME
            cursor[shadow.OWNER] = tables.owners[layer, access[state.LABEL]]
            start = _locate(access, command, tables.tensors, turn, box, cursor, findings)
            is_picked = access[state.ROWS] > MOST_PICKED_ROWS
            if start >= 0 and not _sweep(box, start, is_picked, ranges, cursor, findings):
                turn[state.NEXT_COMMAND], turn[state.NEXT_ACCESS] = number, row
                return False
        turn[state.NEXT_ACCESS] = -1
    return True


@jit_inner
def _issue(command: np.ndarray, turn: np.ndarray, clocks: np.ndarray, cursor: np.ndarray) -> None:
    queue = command[sequencer.QUEUE]
    count = turn[state.ISSUED + queue]
    turn[state.ISSUED + queue] += 1
    turn[state.TICK] += 1
    cursor[shadow.TIME] = turn[state.TICK] * QUEUE_COUNT + queue
    for other in range(QUEUE_COUNT):
        known = cursor[shadow.TIME] if other == queue else clocks[count, queue, other]
        for awaited in range(QUEUE_COUNT):
            needed = command[sequencer.NEEDS + awaited] - turn[state.ISSUED_BEFORE + awaited]
            if needed > 0 and clocks[needed, awaited, other] > known:
                known = clocks[needed, awaited, other]
        clocks[count + 1, queue, other] = cursor[shadow.CLOCK + other] = known


@jit_inner
def _locate(
    access: np.ndarray,
    command: np.ndarray,
    tensors: np.ndarray,
    turn: np.ndarray,
    box: np.ndarray,
    cursor: np.ndarray,
    findings: np.ndarray,
) -> int:
    """Fill in `box` and give its lowest address, or -1 if there is nothing to follow."""
    low, high = _measure(access, command, box)
    if low == high == 0:
        return -1
    scratchpad_bytes, offset = turn[state.SCRATCHPAD_BYTES], access[state.WINDOW]
    if not access[state.IS_FAR]:
        offset += turn[state.CORE] * scratchpad_bytes
    kind, culprit = shadow.OUTSIDE, low if low < 0 else high - 1
    if low >= 0 and high <= access[state.SPACE_BYTES]:
        start, last = offset + int(low), offset + int(high) - 1
        owner, layer = cursor[shadow.OWNER], command[sequencer.LAYER]
        is_tensor = 0 < owner < len(tensors)
        if not is_tensor and not access[state.IS_IN_SCRATCHPAD]:
            cursor[shadow.OWNER] = shadow.ANYONE
        if is_tensor and start < tensors[owner, state.LOW]:
            culprit = low
        elif (is_tensor and last >= tensors[owner, state.HIGH]) or (
            access[state.IS_IN_SCRATCHPAD] and low // scratchpad_bytes < culprit // scratchpad_bytes
        ):
            pass
        elif is_tensor and not (
            tensors[owner, state.FIRST_LAYER] <= layer <= tensors[owner, state.LAST_LAYER]
        ):
            kind, culprit = shadow.NOT_LIVE, low
        elif cursor[shadow.IS_WRITE] and low < access[state.CONSTANT_BYTES]:
            kind, culprit = shadow.READ_ONLY, low
        else:
            return start if high > access[state.CONSTANT_BYTES] else -1
    address = int(culprit) if abs(culprit) < state.WINDOW_BYTES else state.WINDOW_BYTES
    shadow.note(cursor, findings, kind, cursor[shadow.ACTOR], address)
    return -1


@jit_inner
def _measure(access: np.ndarray, command: np.ndarray, box: np.ndarray) -> tuple[float, float]:
    """Return the bounds of an access, as floats so that wild ones cannot wrap around into range."""
    low = float(command[sequencer.ADDRESSES + access[state.POSITION]])
    span, rank = float(access[state.ELEMENT_BYTES]), access[state.RANK]
    box[COUNTS, 0], box[PITCHES, 0] = access[state.ELEMENT_BYTES], 1
    for axis in range(box.shape[1] - 1):
        count, stride = access[state.ROWS] if axis == rank else 1, float(access[state.ROW_STRIDE])
        if axis < rank:
            count, stride = command[sequencer.EXTENTS + axis], float(access[state.STRIDES + axis])
        if axis < rank and access[state.IS_CLIPPED]:
            start, step = command[sequencer.STARTS + axis], access[state.STEPS + axis]
            skipped = -(start // step) if start < 0 else 0
            inside = -((start - access[state.LIMITS + axis]) // step)
            count = (count if count < inside else inside) - skipped
            low += stride * (start + skipped * step if access[state.IS_FAR] else skipped)
            stride *= step if access[state.IS_FAR] else 1
        if count <= 0:
            return 0.0, 0.0
        box[COUNTS, axis + 1], box[PITCHES, axis + 1] = count if stride else 1, int(abs(stride))
        span += (count - 1) * abs(stride)
        low += (count - 1) * stride if stride < 0 else 0.0
    return low, low + span


@jit_inner
def _sweep(
    box: np.ndarray,
    start: int,
    is_picked: bool,
    ranges: np.ndarray,
    cursor: np.ndarray,
    findings: np.ndarray,
) -> bool:
    """Touch each run of adjacent bytes."""
    rank = _simplify(box)
    if is_picked and rank > 1 and box[COUNTS, rank - 1] > MOST_PICKED_ROWS:
        box[COUNTS, rank - 1] = MOST_PICKED_ROWS
    while shadow.touch(ranges, cursor, findings, start, start + box[COUNTS, 0]):
        axis = 1
        while axis < rank and box[POSITIONS, axis] == box[COUNTS, axis] - 1:
            start -= box[POSITIONS, axis] * box[PITCHES, axis]
            box[POSITIONS, axis] = 0
            axis += 1
        if axis == rank:
            return True
        box[POSITIONS, axis] += 1
        start += box[PITCHES, axis]
    return False


@jit_inner
def _simplify(box: np.ndarray) -> int:
    """Cover the same bytes with the fewest axes, shortest pitch first; gives how many."""
    rank = 1
    while True:
        best = 0
        for axis in range(rank, box.shape[1]):
            if box[COUNTS, axis] > 1 and (not best or box[PITCHES, axis] < box[PITCHES, best]):
                best = axis
        if not best:
            return rank
        count, pitch = box[COUNTS, best], box[PITCHES, best]
        box[COUNTS, best], box[PITCHES, best] = box[COUNTS, rank], box[PITCHES, rank]
        box[COUNTS, rank] = 1
        inner_count, inner_pitch = box[COUNTS, rank - 1], box[PITCHES, rank - 1]
        if pitch % inner_pitch == 0 and pitch <= inner_count * inner_pitch:
            box[COUNTS, rank - 1] += (count - 1) * (pitch // inner_pitch)
        else:
            box[COUNTS, rank], box[PITCHES, rank], box[POSITIONS, rank] = count, pitch, 0
            rank += 1
