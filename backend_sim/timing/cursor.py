"""The walk of a DMA over its box: contiguous runs of DRAM, without the padding."""

import numpy as np

from npucc.backend_sim.dram.state import Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.sequencer import ADDRESSES, EXTENTS, STARTS
from npucc.backend_sim.timing.compute import ALL_LOOPS, count_points

_EXACT_BYTES = 2.0**49  # above any memory, and a dozen such numbers still add up exactly
_LOW_31_BITS = (1 << 31) - 1
_MIXERS = (0x9E3779B1, 0x85EBCA6B)


@jit_inner
def begin(unit: Record, operation: Record, command: np.ndarray) -> tuple[int, int]:
    """Put the cursor at a transfer's first run.

    Returns how many elements the box has, and how many of them are not padding. The cursor's
    address counts from the job's base, and its index from the box's first.
    """
    unit["axes"] = unit["run_offset"] = unit["index_position"] = 0
    unit["address"] = command[ADDRESSES]
    unit["run_bytes"] = operation["element_bytes"]
    elements, real_elements, indices = 1, 1, 1
    last_axis, is_dense = operation["loops"] - 1, False
    for axis in range(last_axis, -1, -1):
        extent, start = command[EXTENTS + axis], command[STARTS + axis]
        step, stride_bytes = operation["steps"][axis], operation["tensor_strides_bytes"][axis]
        first, count = _inside(extent, start, step, operation["limits"][axis])
        index_stride = indices * (operation["index_loops"] >> axis & 1)
        unit["address"] += (start + step * first) * stride_bytes
        unit["index_position"] += first * index_stride
        if count > 1:
            if real_elements == 1:  # the fastest axis that moves
                tile_strides = operation["tile_strides"]
                is_dense = tile_strides[axis] == 1 or tile_strides[last_axis] == 1
            can_join = is_dense and index_stride == 0
            _add_axis(unit, count, step * stride_bytes, index_stride, can_join)
        elements *= extent
        real_elements *= count
        if index_stride:
            indices *= extent
    return elements, real_elements


@jit_inner
def stays_in_memory(operation: Record, command: np.ndarray) -> bool:
    """Tell whether a transfer stays in its space. Floats are used, since they cannot wrap."""
    low = float(command[ADDRESSES])
    reach = float(max(operation["gather_limit"] - 1, 0)) * operation["gather_stride_bytes"]
    span, is_exact = operation["element_bytes"] + abs(reach), abs(low) < _EXACT_BYTES
    low += min(reach, 0.0)
    for axis in range(operation["loops"]):
        start, step = command[STARTS + axis], operation["steps"][axis]
        first, count = _inside(command[EXTENTS + axis], start, step, operation["limits"][axis])
        if count == 0:
            return True
        stride_bytes = float(operation["tensor_strides_bytes"][axis])
        offset, reach = stride_bytes * (start + step * first), stride_bytes * step * (count - 1)
        low, span = low + offset + min(reach, 0.0), span + abs(reach)
        is_exact = is_exact and abs(offset) < _EXACT_BYTES
    return is_exact and low >= 0 and low + span <= operation["space_bytes"]


@jit_inner
def _inside(extent: int, start: int, step: int, limit: int) -> tuple[int, int]:
    """Find the first position i < extent with 0 <= start + step * i < limit, and how many do."""
    if step == 1:  # the usual case needs no division
        first = max(-start, 0)
        return first, max(min(extent, limit - start) - first, 0)
    if step == 0:
        return 0, extent if 0 <= start < limit else 0
    if step < 0:
        start, step = limit - 1 - start, -step
    first = max(-(start // step), 0)
    return first, max(min(extent, (limit - 1 - start) // step + 1) - first, 0)


@jit_inner
def _add_axis(
    unit: Record, count: int, stride_bytes: int, index_stride: int, can_join: bool
) -> None:
    axis = unit["axes"]
    if axis == 0 and can_join and stride_bytes == unit["run_bytes"]:
        unit["run_bytes"] *= count
        return
    unit["counts"][axis] = count
    unit["positions"][axis] = 0
    unit["strides_bytes"][axis] = stride_bytes
    unit["index_strides"][axis] = index_stride
    unit["axes"] += 1


@jit_inner
def move(unit: Record, size_bytes: int) -> bool:
    """Step over bytes of the current run. At the box's end, rewinds and returns False."""
    unit["run_offset"] += size_bytes
    if unit["run_offset"] < unit["run_bytes"]:
        return True
    unit["run_offset"] = 0
    for axis in range(unit["axes"]):
        has_more = unit["positions"][axis] + 1 < unit["counts"][axis]
        steps = 1 if has_more else -unit["positions"][axis]
        unit["positions"][axis] += steps
        unit["address"] += steps * unit["strides_bytes"][axis]
        unit["index_position"] += steps * unit["index_strides"][axis]
        if has_more:
            return True
    return False


@jit_inner
def skip(unit: Record, size_bytes: int) -> None:
    """Step over so many bytes from the box's start."""
    runs, unit["run_offset"] = size_bytes // unit["run_bytes"], size_bytes % unit["run_bytes"]
    for axis in range(unit["axes"]):
        unit["positions"][axis] = runs % unit["counts"][axis]
        unit["address"] += unit["positions"][axis] * unit["strides_bytes"][axis]
        runs //= unit["counts"][axis]


@jit_inner
def span_bytes(unit: Record) -> int:
    """Give the distance from the box's first byte to its last."""
    total = unit["run_bytes"]
    for axis in range(unit["axes"]):
        total += (unit["counts"][axis] - 1) * unit["strides_bytes"][axis]
    return total


@jit_inner
def claim_indices(core: Record, operation: Record) -> bool:
    """Step over the indices of the core's command, if it has any. Returns False if they run out."""
    if operation["gather_limit"] and count_points(operation, core["command"], ALL_LOOPS):
        core["next_index"] += count_points(operation, core["command"], operation["index_loops"])
    return not core["has_indices"] or core["next_index"] <= core["end_index"]


@jit_inner
def gathered_bytes(unit: Record, operation: Record, core: Record, indices: np.ndarray) -> int:
    """Return what the current index adds to the address. With no stream, spread them evenly."""
    position = unit["index_position"]
    if core["has_indices"]:
        return indices[position] * operation["gather_stride_bytes"]
    mixed = position + 1
    for mixer in _MIXERS:
        mixed = ((mixed ^ (mixed >> 15)) & _LOW_31_BITS) * mixer >> 8
    return mixed % operation["gather_limit"] * operation["gather_stride_bytes"]
