"""The records the timing engine works on. Times are in core cycles."""

from typing import NamedTuple

import numpy as np

from npucc.backend_sim.dram.state import Memories, record
from npucc.backend_sim.sequencer import COMMAND_WORDS, CONTROL_WORDS, QUEUE_COUNT, STATE_WORDS, Code
from npucc.ir.dtypes import DType
from npucc.ir.formats import Format
from npucc.ir.isa import MAX_LOOPS, MAX_OPERANDS, MAX_SHARED_DIGITS, Queue, Role
from npucc.ir.space import Space

LOAD, MATRIX, VECTOR, STORE, CUSTOM = map(int, Queue)
DMA_QUEUES = (LOAD, STORE)
MAC_KINDS: tuple[DType | Format, ...] = (*DType, *Format)
ROLES = tuple(Role)
SPACES = tuple(Space)
DRAM, SCRATCHPADS, SHARED, DISTRIBUTED = range(len(SPACES))
MEETING_PLACES = 64  # more than the shared loads of any one function

# How far a shared load has come: all its cores have reached it; this one has sent its part on.
ALONE, ARRIVED, MET, SENT = range(4)

# What a unit is doing. Below QUEUE_COUNT, its next command waits for that queue.
PIPELINE, BARRIER, BUSY, IDLE = range(QUEUE_COUNT, QUEUE_COUNT + 4)
ACTIVITIES = IDLE + 1

# The status of a core. It is DRAINING, ENDING or STOPPING while its queues empty at a barrier, at
# the end, or before a layer that it may not begin. Then it is idle: JOINED, FINISHED or STOPPED.
FETCHING, QUEUE_FULL, DRAINING, JOINED, ENDING, FINISHED, STOPPING, STOPPED = range(8)
# These need Python: many control instructions in a row, a fault, an index stream that is too short,
# a transfer that leaves its memory, a time beyond LAST_CYCLE.
PAUSED, FAULTED, OUT_OF_INDICES, OUT_OF_MEMORY, OUT_OF_TIME = range(8, 13)
LAST_CYCLE = 2**52  # floats hold every cycle up to it

# Why the loop returned to Python.
TIME_REACHED, BUDGET_SPENT, NEEDS_ROOM, CORE_HALTED, TASK_IDLE = range(5)

CHIP = record(
    "port_bytes_per_cycle "
    "queue_depth barrier_cycles issue_cycles in_flight_bursts request_bursts ring_requests "
    "burst_shift dram_latency_cycles dram_period_cycles most_logged "
    # What changes.
    "now traced logged",
    core_cycles_per_dram_cycle=np.float64,
)

# The units of the core at one site. Their cycles are its own, each so many of the chip's.
SITE = record(
    "rows cols arrays dataflow overlap_loads lanes alus vector_latency_cycles port_bytes_per_cycle",
    chip_cycles=np.float64,
)
CORE_LOADS = 2  # its arrays' and its vector unit's

NETWORK = record(
    "is_mesh is_torus has_multicast height visit "  # a torus is a mesh too
    "is_uniform sites chiplet_sites chiplets width "  # uniform: all sites are equally near
    "hop_cycles chiplet_hop_cycles shared_latency_cycles",
    cycles_per_byte=np.float64,
    chiplet_cycles_per_byte=np.float64,
    shared_cycles_per_byte=np.float64,
)

LINK = record("visit", free_at=np.float64)

# What does not depend on registers in a LOAD, STORE, MATMUL or VECTOR.
OPERATION = record(
    "signature "  # a hash of the queue and the other fields
    "loops operands mac_dtype operations_per_point space space_bytes "
    "element_bytes tile_element_bytes read_first index_loops gather_stride_bytes gather_limit "
    "is_expansion latency_cycles block_bytes offset_bytes sharers meeting_place "
    "uses_links",  # a COLLECTIVE or AWAIT, after which Python lets the cores go on
    rate=np.float64,  # MACs per PE and cycle, or a custom unit's points per cycle
    density=np.float64,  # the share of a product's terms that are multiplied
    point_femtojoules=np.float64,
    slots_per_point=np.float64,
    digits=2 * MAX_SHARED_DIGITS,  # of a shared load
    role_loops=len(ROLES),  # these two have a bit for each loop
    operand_loops=MAX_OPERANDS,
    operand_bytes=MAX_OPERANDS,
    steps=MAX_LOOPS,
    limits=MAX_LOOPS,
    tensor_strides_bytes=MAX_LOOPS,
    tile_strides=MAX_LOOPS,
)

# A job's place in DRAM, and its share of it.
JOB = record(
    "pool base_address bursts_in_flight congested_bursts retry_cycles",
    cost_per_burst=np.float64,  # 0 if no job of the pool has a weight
    virtual_time=np.float64,
    capped_cycles_per_burst=np.float64,
    capped_until=np.float64,
)

# One binary on a job's cores.
TASK = record(
    "entry_pc first_core cores first_layer layer layer_since stop_layer idle_cores joined "
    "scratchpad_bytes table_start "
    "begins_interval"  # whether its cores are about to start, or to leave a barrier
)

# A task's state on the chip's core number `site`. Tasks that take turns there each have their own.
CORE = record(
    "job task pool site status layer top_layer charged_until "
    "has_indices first_index next_index end_index "  # its part of `Machine.indices`
    # What looking ahead to the next barrier found, and where it started from.
    "iterations estimated_cycles saved_index "
    # If only some iterations are timed: the one being fetched, and the repeats of the oldest.
    "is_sampled iteration commands_left fetched_repeats repeats skipped_cycles",
    # Of the shared loads whose first core this is: how many cores have arrived, how many have sent
    # their parts, and when the last part gets there.
    arrived=MEETING_PLACES,
    sent=MEETING_PLACES,
    delivered_at=MEETING_PLACES,
    saved_sequencer=CONTROL_WORDS,
    sequencer=STATE_WORDS,
    command=COMMAND_WORDS,  # the last that the sequencer gave
)

# A queue and the engine behind it. Commands are counted from the task's launch.
UNIT = record(
    "dispatched started done free_at activity "
    # DMA only: a ring of requests, and the walk over the transfer that started last.
    "first_request sent returned bursts_in_flight passes_left "
    "axes address run_bytes run_offset index_position "
    "other_site pass_bytes bytes_left first_byte span_bytes "  # of one that stays on the chip
    "meeting part_left shared_done_at",  # of a shared load
    port_free=np.float64,
    counts=MAX_LOOPS,  # these four by axis, the fastest first
    positions=MAX_LOOPS,
    strides_bytes=MAX_LOOPS,
    index_strides=MAX_LOOPS,
)

# A command holds its place in the queue until it is done. `merging` marks a STORE with a combiner
# that has sent reads and no write yet. A copy within the scratchpad takes `copy_cycles` once it is
# the oldest command. Its work is counted `repeats` times.
SLOT = record(
    "counters first_index finish open_requests merging copy_cycles iteration repeats "
    "meeting part_bytes whole_bytes",
    command=COMMAND_WORDS,
)

# A request, and its trip over the network. One to DRAM has the same number there.
RECEIPT = record(
    "core task site command_number repeats direction is_dram bursts "
    "sent_at latency_cycles returns_at",
    carried_at=np.float64,  # when its last link is done with it
)

COUNTERS = record(
    "start end cycles vector_operations scratchpad_bytes shared_bytes network_bytes "
    "row_hits activations expansion_cycles unit_femtojoules "
    "link_cycles shared_memory_cycles",  # for which the busiest link, and that memory, were held
    port_cycles=QUEUE_COUNT,  # for which a unit went at the scratchpad's rate
    issue_cycles=QUEUE_COUNT,
    macs=len(MAC_KINDS),
    requested_bytes=2,  # these two by direction
    bus_bytes=2,
    unit_cycles=QUEUE_COUNT * ACTIVITIES,
)

# The settings of fast-forwarding, and the barrier interval that is being timed as a sample.
FAST_FORWARD = record(
    "has_meetings is_enabled covered_cycles skips samples task layer signature start_cycle "
    # How many iterations a timed one may count for, how long the skipped ones may take before the
    # next is timed, and how long the timed ones must take between two skips.
    "most_repeats most_skipped_cycles least_timed_cycles",
    noise_cycles=np.float64,  # by which two samples of the same work may differ
    dram_cycles_per_byte=np.float64,
    on_chip_cycles_per_byte=np.float64,
)

# A stretch of a core's commands; see `lookahead` and `sampling`. Its cycles are estimates. It is
# skipped if `repeats` is 0. The first with a context keeps the latest run of timed ones.
ITERATION = record(
    "signature commands matrix_cycles vector_cycles transfer_cycles cycles "
    "context first_alike next_alike occurrence repeats first_timed last_timed next_repeated"
)

# A signature of intervals, and its samples, which form a ring.
KNOWN_INTERVAL = record("signature samples replays last_used")
SAMPLE = record("cycles layer_row next")

# What the log holds. `layer` is a row of `Machine.counters`.
#   SPAN     a core's units did `activities`, and the time went to `layer`
#   COMMAND  the one at `pc` held `queue`, did `macs`, and moved `size_bytes` of the scratchpad
#   REQUEST  `size_bytes` crossed the DRAM's bus in `direction`
SPAN, COMMAND, REQUEST = range(3)
EVENT = record(
    "kind start end job site layer queue pc macs size_bytes direction", activities=QUEUE_COUNT
)


class Machine(NamedTuple):
    """A chip and the jobs on it. `chip`, `network` and `fast_forward` have one element.

    The lengths of rings are powers of two.
    """

    chip: np.ndarray
    sites: np.ndarray
    code: Code
    operations: np.ndarray  # by PC
    indices: np.ndarray
    jobs: np.ndarray
    tasks: np.ndarray
    cores: np.ndarray
    units: np.ndarray  # [core, queue]
    slots: np.ndarray  # [core, queue, ring position]
    receipts: np.ndarray
    counters: np.ndarray  # each task's layers in turn
    counter_words: np.ndarray  # the same memory, as [layer, word]
    has_worked: np.ndarray  # [layer, core of the task]
    events: np.ndarray
    network: np.ndarray
    links: np.ndarray
    link_cycles: np.ndarray  # [task, link]: its use of the link in its current layer
    loads: np.ndarray  # [task, resource]: busy cycles of each link, and from the end, of each core
    memories: Memories
    fast_forward: np.ndarray
    iterations: np.ndarray  # [core of the task, iteration]
    contexts: np.ndarray  # room for a hash table of one core's iterations
    known_intervals: np.ndarray  # a hash table
    samples: np.ndarray
    sample_words: np.ndarray  # [sample, word]: what it added to its layer's counters
    sample_loads: np.ndarray  # [sample, resource]: likewise, to its task's loads
    dram_trace: np.ndarray  # rows for `driver.DramTrace`; empty if none is wanted
    log: np.ndarray  # likewise, for `log.EventLog`
