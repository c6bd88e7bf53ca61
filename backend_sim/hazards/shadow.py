"""Who last wrote and read each byte, kept as a skip list of address ranges.

Its size follows how finely memory is cut up, never how large it is or how long the program runs:
a write replaces all the ranges under it by one. Row 0 is the head, and row 1 ends every level.
"""

import numpy as np

from npucc.backend_sim.jit import jit, jit_inner
from npucc.backend_sim.sequencer import QUEUE_COUNT

UNWRITTEN = -1  # an owner, as is any buffer's number
ANYONE = 0
HOST = -1  # in place of an actor, which is (layer * cores + core) * ACCESS_COUNT + access

# The words of a range. A stamp is a time and an actor; a time is tick * QUEUE_COUNT + queue.
_START, _OWNER, _WRITE = range(3)
_READS = _WRITE + 2  # the last on each queue
_FOREIGN_READ = _READS + 2 * QUEUE_COUNT  # one by a core whose turn is over
_LINKS = _FOREIGN_READ + 2
_LEVELS = 10
_RANGE_WORDS = _LINKS + _LEVELS

# The words of the cursor: the access being made, and the list's bookkeeping.
TIME, ACTOR, OWNER, IS_WRITE = range(4)
MAY_BE_UNWRITTEN = 4  # a gather spans rows beyond a bound, of which it picks none
BARRIER_TIME = 5  # everything before it is done
TURN_TIME = 6  # what lies between the barrier and this belongs to other cores
CLOCK = 7  # for each of this core's queues, the last time known to be done
ACCESS_COUNT = CLOCK + QUEUE_COUNT
FOUND = ACCESS_COUNT + 1
_USED, _FREE, _PATH = range(FOUND + 1, FOUND + 4)
CURSOR_WORDS = _PATH + _LEVELS

# A finding is its kind, the two actors and an address.
UNORDERED, RACE, STRANGER, EMPTY, OUTSIDE, READ_ONLY, NOT_LIVE = range(7)
FINDING_WORDS = 4


def new_ranges(cursor: np.ndarray) -> np.ndarray:
    ranges = np.zeros((1024, _RANGE_WORDS), np.int64)
    ranges[0, [_START, _OWNER]] = -1, UNWRITTEN
    ranges[0, _LINKS:] = 1
    ranges[1, _START] = np.iinfo(np.int64).max
    cursor[_USED] = 2
    return ranges


@jit
def note(cursor: np.ndarray, findings: np.ndarray, kind: int, other: int, address: int) -> None:
    """Record a finding, once for each pair of operands, whatever their cores and layers."""
    count = cursor[FOUND]
    for row in range(count):
        is_same_actor = (findings[row, 1] - cursor[ACTOR]) % cursor[ACCESS_COUNT] == 0
        is_same_other = (findings[row, 2] - other) % cursor[ACCESS_COUNT] == 0
        if findings[row, 0] == kind and is_same_actor and is_same_other:
            return
    if count < len(findings):
        findings[count, 0], findings[count, 1], findings[count, 2] = kind, cursor[ACTOR], other
        findings[count, 3] = address
        cursor[FOUND] = count + 1


@jit
def touch(
    ranges: np.ndarray, cursor: np.ndarray, findings: np.ndarray, start: int, stop: int
) -> bool:
    """Make the cursor's access to these bytes. False if `ranges` has to grow first."""
    if cursor[_USED] + 2 > len(ranges):
        return False
    first = 0
    for address in (stop, start):
        first = _cut(ranges, cursor, address)
    row = first
    while ranges[row, _START] < stop:
        _judge(ranges, row, cursor, findings)
        following = ranges[row, _LINKS]
        if not cursor[IS_WRITE]:
            _stamp_read(ranges, row, cursor)
        elif row != first:
            _remove(ranges, row, cursor)
        row = following
    if cursor[IS_WRITE]:
        ranges[first, _OWNER] = cursor[OWNER]
        ranges[first, _WRITE], ranges[first, _WRITE + 1] = cursor[TIME], cursor[ACTOR]
        for word in range(_READS, _LINKS):
            ranges[first, word] = 0
    return True


@jit_inner
def _judge(ranges: np.ndarray, row: int, cursor: np.ndarray, findings: np.ndarray) -> None:
    address, owner = ranges[row, _START], ranges[row, _OWNER]
    if not cursor[IS_WRITE]:
        is_named = owner != ANYONE and cursor[OWNER] != ANYONE
        if owner == UNWRITTEN or (is_named and owner != cursor[OWNER]):
            kind = EMPTY if owner == UNWRITTEN else STRANGER
            if not cursor[MAY_BE_UNWRITTEN]:
                note(cursor, findings, kind, ranges[row, _WRITE + 1], address)
            return
    for stamp in range(_WRITE, _LINKS if cursor[IS_WRITE] else _READS, 2):
        time = ranges[row, stamp]
        is_foreign = time < cursor[TURN_TIME]
        if time >= cursor[BARRIER_TIME] and (
            is_foreign or time > cursor[CLOCK + time % QUEUE_COUNT]
        ):
            kind = RACE if is_foreign else UNORDERED
            note(cursor, findings, kind, ranges[row, stamp + 1], address)


@jit_inner
def _stamp_read(ranges: np.ndarray, row: int, cursor: np.ndarray) -> None:
    stamp = _READS + 2 * (cursor[TIME] % QUEUE_COUNT)
    if cursor[BARRIER_TIME] <= ranges[row, stamp] < cursor[TURN_TIME]:
        ranges[row, _FOREIGN_READ] = ranges[row, stamp]
        ranges[row, _FOREIGN_READ + 1] = ranges[row, stamp + 1]
    ranges[row, stamp], ranges[row, stamp + 1] = cursor[TIME], cursor[ACTOR]


@jit_inner
def _cut(ranges: np.ndarray, cursor: np.ndarray, address: int) -> int:
    """Return the range that starts at `address`.

    The path is left at the last one up to it, by level.
    """
    row = 0
    for level in range(_LEVELS - 1, -1, -1):
        while ranges[ranges[row, _LINKS + level], _START] <= address:
            row = ranges[row, _LINKS + level]
        cursor[_PATH + level] = row
    if ranges[row, _START] == address:
        return row
    new = cursor[_FREE]
    if new:
        cursor[_FREE] = ranges[new, _LINKS]
    else:
        new = cursor[_USED]
        cursor[_USED] += 1
    for word in range(_LINKS):
        ranges[new, word] = ranges[row, word]
    ranges[new, _START] = address
    dice = (new * 0x2545F4914F6CDD1D) >> 32
    for level in range(_LEVELS):
        before = cursor[_PATH + level]
        ranges[new, _LINKS + level] = ranges[before, _LINKS + level]
        ranges[before, _LINKS + level] = cursor[_PATH + level] = new
        if dice >> 2 * level & 3:
            break
    return new


@jit_inner
def _remove(ranges: np.ndarray, row: int, cursor: np.ndarray) -> None:
    """Unlink the range that follows the path."""
    for level in range(_LEVELS):
        before = cursor[_PATH + level]
        if ranges[before, _LINKS + level] != row:
            break
        ranges[before, _LINKS + level] = ranges[row, _LINKS + level]
    ranges[row, _LINKS], cursor[_FREE] = cursor[_FREE], row
