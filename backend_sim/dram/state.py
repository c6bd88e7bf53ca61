"""The records the DRAM model works on, and how a config fills them.

Times are in DRAM clock cycles unless a name says otherwise.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from npucc.configs.dram import Dram
from npucc.configs.dram_standard import MAX_BANK_GROUPS, MAX_BANKS_PER_GROUP

# An element of a structured array: numba passes it as one pointer, and numpy as a view.
Record: TypeAlias = Any

NONE = -1
NEVER = 1 << 62
READ, WRITE = 0, 1

MAX_BANKS = MAX_BANK_GROUPS * MAX_BANKS_PER_GROUP
ACTIVATE_WINDOW = 4


def record(names: str, **others: Any) -> np.dtype:
    """Make a record type: each of `names` is an int64, and `others` give a shape or a type."""
    fields: list[Any] = [(name, np.int64) for name in names.split()]
    for name, kind in others.items():
        fields.append((name, np.int64, kind) if isinstance(kind, int | tuple) else (name, kind))
    return np.dtype(fields, align=True)


DEVICE = record(
    "is_ideal burst_shift "
    # The address map. A piece is the most contiguous bytes that are sure to share a row.
    "piece_bytes interleave_shift channels channel_bits channel_shift hash_channels hash_banks "
    "group_shift group_bits bank_shift bank_bits row_shift "
    # The controller.
    "run_bursts queue_bursts protect_row_hits write_high_bursts write_low_bursts "
    "starvation_cycles "
    # Least distances between commands.
    "burst_cycles group_cycles rp rc rtw write_to_read write_to_read_in_group "
    "rrd_s rrd_l faw rfc refi "
    # What changes: the pool of runs, and the list of requests whose time is known.
    "queued_runs free_run unused_run first_finished last_finished",
    rcd=2,  # these three by direction, counted from the column command
    data_cycles=2,
    precharge_cycles=2,
    ideal_cycles_per_byte=np.float64,
    ideal_bus_free=np.float64,
)

CHANNEL = record(
    # A list of runs, oldest first. Those from `first_waiting` on are not yet in the queue.
    "first last first_waiting "
    "direction turned_at owed_bursts bus_free early_lane_free late_lane_free "
    "activate_ready activations next_refresh "
    "site added_bursts",  # the client's: where it lies, and its bursts since it last looked
    queued_bursts=2,
    direction_ready=2,
    recent_activates=ACTIVATE_WINDOW,
    group_ready=2 * MAX_BANK_GROUPS,  # at 2 * group + direction
    group_activate_ready=MAX_BANK_GROUPS,
    open_row=MAX_BANKS,
    bank_activate_ready=MAX_BANKS,
)

# Bursts of one request that share a channel, bank and row.
RUN = record("next request direction group bank row bursts ready")

# What a client waits for: any number of byte ranges that are sent together.
REQUEST = record("next direction sent_at bursts unserved_bursts activations finish")


class Memory(NamedTuple):
    """One DRAM system. `device` has one element."""

    device: np.ndarray
    channels: np.ndarray
    runs: np.ndarray
    requests: np.ndarray


def new_memory(dram: Dram, *, requests: int, ideal_clock_hz: float) -> Memory:
    """Make an idle DRAM. An ideal one has no clock of its own, and counts in `ideal_clock_hz`."""
    device = np.zeros(1, DEVICE)
    settings = _address_map(dram) | _controller(dram) | _command_distances(dram)
    settings["ideal_cycles_per_byte"] = ideal_clock_hz / dram.peak_bytes_per_second
    for name, value in settings.items():
        device[name] = value
    for name in ("free_run", "first_finished", "last_finished"):
        device[name] = NONE
    channels = np.zeros(dram.channels, CHANNEL)
    for name in ("first", "last", "first_waiting", "open_row"):
        channels[name] = NONE
    channels["recent_activates"] = -NEVER
    channels["next_refresh"] = device["refi"]
    return Memory(device, channels, np.empty(0, RUN), np.zeros(requests, REQUEST))


class Memories(NamedTuple):
    """A set of pools of channels, each a `Memory`. They share the numbers of their requests."""

    device: np.ndarray  # [pool]
    channels: np.ndarray  # [pool, channel]
    runs: np.ndarray  # [pool, run]
    requests: np.ndarray


def new_memories(drams: Sequence[Dram], *, requests: int, ideal_clock_hz: float) -> Memories:
    pools = [new_memory(dram, requests=0, ideal_clock_hz=ideal_clock_hz) for dram in drams]
    channels = np.zeros((len(drams), max(dram.channels for dram in drams)), CHANNEL)
    for row, pool in zip(channels, pools, strict=True):
        row[: len(pool.channels)] = pool.channels
    devices = np.concatenate([pool.device for pool in pools], dtype=DEVICE)
    return Memories(devices, channels, np.empty((len(drams), 0), RUN), np.zeros(requests, REQUEST))


OneOrMany = TypeVar("OneOrMany", Memory, Memories)


def with_room(memory: OneOrMany, runs: int) -> OneOrMany:
    """Return the same DRAM, able to take `runs` more."""
    needed, size = int(memory.device["queued_runs"].max()) + runs, memory.runs.shape[-1]
    if needed <= size:
        return memory
    larger = np.empty((*memory.runs.shape[:-1], 4 * needed), RUN)
    larger[..., :size] = memory.runs
    return memory._replace(runs=larger)


def _log2(count: int) -> int:
    return (count - 1).bit_length()


def _address_map(dram: Dram) -> dict[str, Any]:
    """Return the map's bit positions, from the interleave up, without the channel's bits."""
    standard = dram.device
    bits = {
        "column": _log2(standard.row_bytes // dram.interleave_bytes),
        "channel": 0,
        "bank_group": _log2(standard.bank_groups),
        "bank": _log2(standard.banks_per_group),
        "row": 0,
    }
    order = dram.address_map.split("-")
    shift = {name: sum(bits[lower] for lower in order[: order.index(name)]) for name in order}
    return {
        "burst_shift": _log2(dram.burst_bytes),
        "piece_bytes": standard.row_bytes if order[0] == "column" else dram.interleave_bytes,
        "interleave_shift": _log2(dram.interleave_bytes),
        "channels": dram.channels,
        "channel_bits": _log2(dram.channels),
        "channel_shift": shift["channel"],
        "hash_channels": dram.hash_channels,
        "hash_banks": dram.hash_banks,
        "group_shift": shift["bank_group"],
        "group_bits": bits["bank_group"],
        "bank_shift": shift["bank"],
        "bank_bits": bits["bank"],
        "row_shift": shift["row"],
    }


def _controller(dram: Dram) -> dict[str, Any]:
    return {
        "is_ideal": dram.model == "ideal",
        "run_bursts": dram.run_bursts,
        "queue_bursts": dram.queue_bursts,
        "protect_row_hits": dram.protect_row_hits,
        "write_high_bursts": math.ceil(dram.queue_bursts * dram.write_high),
        "write_low_bursts": math.floor(dram.queue_bursts * dram.write_low),
        "starvation_cycles": round(dram.starvation_seconds * dram.bus_clock_hz),
    }


def _command_distances(dram: Dram) -> dict[str, Any]:
    timing, burst_cycles = dram.timing, dram.device.burst_cycles
    write_data_cycles = timing.cwl + burst_cycles
    return {
        "burst_cycles": burst_cycles,
        "group_cycles": 2 * burst_cycles,
        "rcd": (timing.rcd_read, timing.rcd_write),
        "data_cycles": (timing.cl + burst_cycles, write_data_cycles),
        "precharge_cycles": (timing.rtp, write_data_cycles + timing.wr),
        "rp": timing.rp,
        "rc": timing.ras + timing.rp,
        "rtw": timing.rtw,
        "write_to_read": write_data_cycles + timing.wtr_s,
        "write_to_read_in_group": write_data_cycles + timing.wtr_l,
        "rrd_s": timing.rrd_s,
        "rrd_l": timing.rrd_l,
        "faw": timing.faw,
        "rfc": timing.rfc,
        "refi": timing.refi,
    }
