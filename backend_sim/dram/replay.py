"""A list of reads and writes on a DRAM alone, all of them ready at cycle 0."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from npucc import progress
from npucc.backend_sim.dram import port
from npucc.backend_sim.dram.state import NEVER, READ, WRITE, Memory, new_memory, with_room
from npucc.backend_sim.jit import jit
from npucc.configs.dram import Dram
from npucc.errors import Error

Access = tuple[bool, int, int]
"""Whether it is a write, its byte address, and its size in bytes."""

_FIRST_COMMAND_CYCLE = 1
_STEP_BURSTS = 1024
_STEPS_PER_CALL = 4096


@dataclass(frozen=True)
class Replay:
    """What a trace cost. Bytes on the bus are whole bursts."""

    cycles: int  # of the DRAM's clock, until the last data has moved
    seconds: float
    requested_bytes: int
    read_bytes: int
    write_bytes: int
    row_hits: int  # bursts that needed no activation
    activations: int


def replay(accesses: Iterable[Access] | np.ndarray, dram: Dram) -> Replay:
    """Time the accesses. Each channel takes its own in order, and holds up no other channel."""
    trace = _checked(accesses, dram)
    requested_bytes = int(trace[:, 2].sum())
    memory = new_memory(dram, requests=2, ideal_clock_hz=dram.bus_clock_hz)
    for direction in (READ, WRITE):
        port.open_request(memory.requests[direction], direction, _FIRST_COMMAND_CYCLE)
    position = 0
    with progress.task("Replaying", total=len(trace)) as advance:
        while position < len(trace):
            memory = with_room(memory, _STEP_BURSTS)
            completed = _feed(memory, trace[position:])
            position += completed
            advance(completed)
    bursts, activations = memory.requests["bursts"], int(memory.requests["activations"].sum())
    cycles = int(memory.requests["finish"].max()) if len(trace) else 0
    return Replay(
        cycles=cycles,
        seconds=cycles / dram.bus_clock_hz,
        requested_bytes=requested_bytes,
        read_bytes=int(bursts[READ]) * dram.burst_bytes,
        write_bytes=int(bursts[WRITE]) * dram.burst_bytes,
        row_hits=int(bursts.sum()) - activations,
        activations=activations,
    )


def _checked(accesses: Iterable[Access] | np.ndarray, dram: Dram) -> np.ndarray:
    """Return the accesses as rows of a new array."""
    if dram.model != "banked":
        raise Error("A trace is replayed on the banked model only. Set dram.model to banked.")
    try:
        rows = accesses if isinstance(accesses, np.ndarray) else list(accesses)
        trace = np.array(rows, np.int64, order="C").reshape(len(rows), 3)
    except (OverflowError, TypeError, ValueError):
        raise Error("Each access is (is_write, address, bytes), in 63-bit numbers.") from None
    addresses, sizes = trace[:, 1], trace[:, 2]
    wrong = (addresses < 0) | (sizes < 1) | (addresses > dram.capacity_bytes - sizes)
    if wrong.any():
        number = int(wrong.argmax())
        raise Error(
            f"Access {number + 1} asks for {sizes[number]:,} bytes at {addresses[number]:#x}. "
            f"Ask for at least one byte, within the device's {dram.capacity_bytes:,}."
        )
    return trace


@jit
def _feed(memory: Memory, trace: np.ndarray) -> int:
    """Consume some of the trace, trimming a row that is partly done. Returns the rows completed."""
    step_bytes = _STEP_BURSTS << memory.device[0]["burst_shift"]
    row = 0
    for _ in range(_STEPS_PER_CALL):
        if row == len(trace) or not port.has_room(memory, _STEP_BURSTS):
            break
        address = trace[row, 1]
        size_bytes = min(trace[row, 2], step_bytes - address % step_bytes)
        port.add_range(memory, WRITE if trace[row, 0] else READ, address, size_bytes)
        trace[row, 1] += size_bytes
        trace[row, 2] -= size_bytes
        row += trace[row, 2] == 0
        # More of the trace could still join a queue that is not full, so only full ones choose.
        port.advance(memory, NEVER if row == len(trace) else -1)
    return row
