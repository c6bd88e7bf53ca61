"""The layout of the tables that the checker's compiled code works on."""

from typing import NamedTuple

import numpy as np

from npucc.backend_sim.sequencer import QUEUE_COUNT
from npucc.ir.isa import MAX_LOOPS

WINDOW_BYTES = 1 << 52  # float64 holds every address within a window exactly

READS, READS_IF_ACCUMULATING, WRITES, READS_SOME = range(4)

# The words of an access. Strides are in bytes; ROWS and ROW_STRIDE describe a gather.
MODE, POSITION, RANK, LABEL, ELEMENT_BYTES, WINDOW, SPACE_BYTES, CONSTANT_BYTES = range(8)
IS_FAR, IS_IN_SCRATCHPAD, IS_CLIPPED, ROWS, ROW_STRIDE, STRIDES = range(8, 14)
STEPS = STRIDES + MAX_LOOPS
LIMITS = STEPS + MAX_LOOPS
ACCESS_WORDS = LIMITS + MAX_LOOPS

# The words of a tensor.
LOW, HIGH, FIRST_LAYER, LAST_LAYER = range(4)

# The words of a turn: one core's run from one barrier to the next.
CORE, CORE_COUNT, SCRATCHPAD_BYTES, TICK, NEXT_COMMAND, NEXT_ACCESS, ISSUED = range(7)
ISSUED_BEFORE = ISSUED + QUEUE_COUNT  # for each queue, its commands in the core's earlier turns
TURN_WORDS = ISSUED_BEFORE + QUEUE_COUNT

# The rows of a box, which has a column for the bytes of an element, each loop, and a gather.
COUNTS, PITCHES, POSITIONS = range(3)
BOX_SHAPE = (3, MAX_LOOPS + 2)


class Tables(NamedTuple):
    first_access: np.ndarray  # by PC
    accesses: np.ndarray
    owners: np.ndarray  # by layer and label
    tensors: np.ndarray  # by owner
