"""What one tile costs: in the scratchpad, on an engine, and to move.

Sizes may be numbers, or arrays with one element for each candidate.
"""

from collections.abc import Iterable, Mapping
from math import log, prod
from typing import Any

import numpy as np

from npucc.compiler.scheduling.stage import Stage
from npucc.configs.schema import Config
from npucc.ir import cycles
from npucc.ir.box import Box
from npucc.ir.graph import Generic
from npucc.ir.isa import Role
from npucc.ir.space import Space
from npucc.ir.tile import SCRATCHPAD_ALIGNMENT_BYTES

_BANKED_EFFICIENCY = 0.9  # refresh and row misses
_LOADED_LATENCY_SECONDS = 400e-9  # of a banked DRAM, for a load behind stores or a refresh
_LINK_EFFICIENCY = 0.8  # the traffic of a kernel is not spread evenly over a grid
_ON_CHIP_WORD_BYTES = 32  # a shorter run costs as much

Sizes = Mapping[str, Any]


def dram_bytes_per_cycle(config: Config) -> float:
    """Return the DRAM bandwidth that a long transfer gets."""
    efficiency = _BANKED_EFFICIENCY if config.dram.model == "banked" else 1
    return efficiency * config.dram.peak_bytes_per_second / config.clock_hz


def dram_latency_cycles(config: Config) -> float:
    seconds = (
        _LOADED_LATENCY_SECONDS if config.dram.model == "banked" else config.dram.latency_seconds
    )
    return (seconds or 0.0) * config.clock_hz


def tile_bytes(box: Box, sizes: Sizes) -> Any:
    return prod(axis.size(sizes) for axis in box.axes) * box.value.dtype.size_bytes


def slot_bytes(box: Box, sizes: Sizes) -> Any:
    return np.ceil(tile_bytes(box, sizes) / SCRATCHPAD_ALIGNMENT_BYTES) * SCRATCHPAD_ALIGNMENT_BYTES


def product_shape(stage: Stage, sizes: Sizes, swapped: bool) -> list[Any]:
    """Return a contraction's batch, M, N and K."""
    return [
        prod(sizes[loop] for loop in stage.loops if stage.role(loop, swapped) is role)
        for role in Role
    ]


def array_cycles(
    stage: Stage, sizes: Sizes, config: Config, swapped: bool, stepped: Iterable[str] = ()
) -> tuple[Any, Any]:
    """Return the busy cycles and the latency of one tile of a contraction."""
    op, array, blocks = stage.op, config.array, 1.0
    if op.nonzero:  # each block that is not zero is a product of its own
        blocks = prod(sizes.get(x, 1) for x in op.nonzero.table_loops) * op.nonzero.typical[0] / 100
        sizes = {**sizes, **dict.fromkeys(op.nonzero.table_loops, 1)}
    batch, m, n, k = product_shape(stage, sizes, swapped)
    dataflow = cycles.DATAFLOWS.index(array.dataflow)
    _, rate, density = cycles.multiplication(config, op.operand_dtype, op.encoding)
    rate, k = rate * array.efficiency, k * density
    if loops := stage.reduced.intersection(stepped):  # as long as a batch of shorter products
        products = prod(sizes[loop] for loop in loops)
        batch, k = batch * products, k / products
    busy, latency = cycles.matmul_cycles(
        batch, m, n, k, array.rows, array.cols, array.count, dataflow, array.overlap_loads, rate
    )
    return busy * blocks, latency


def peak_rate(op: Generic, config: Config) -> float:
    """Return the MACs of a contraction that a PE covers in a cycle, with those that it skips."""
    rate = cycles.multiplication(config, op.operand_dtype, op.encoding).dense_rate
    return rate * 100 / max(op.nonzero.typical[0], 1) if op.nonzero else rate


def is_free(op: Generic, config: Config) -> bool:
    """Say whether an op only expands what the array takes as it is stored."""
    return not op.is_contraction and cycles.is_in_array(config, op.encoding)


def vector_cycles(stage: Stage, sizes: Sizes, extents: Mapping[str, int], config: Config) -> Any:
    points = prod(sizes[loop] for loop in stage.loops)
    if stage.op.unit:
        return np.ceil(points / cycles.unit_rate(config, stage.op.unit))
    if is_free(stage.op, config):
        return 0.0 * points
    layouts = [box.loop_strides(extents) for box in (stage.output, *stage.inputs)]
    strides = [[layout.get(loop, 0) for loop in stage.loops] for layout in layouts]
    slots = cycles.vector_slots(config, stage.op.body, [stage.op.combiner], strides)
    return cycles.vector_cycles(points, slots, config.vector.lanes, config.vector.alus)


def run_bytes(box: Box, sizes: Sizes) -> Any:
    """Return how much of a tile lies in one piece in its tensor."""
    run: Any = 1
    is_contiguous: Any = True
    dense_stride = 1
    for axis in reversed(box.axes):
        if axis.stride * axis.step != dense_stride:
            break
        size = np.minimum(axis.size(sizes), axis.limit)
        run = np.where(is_contiguous, run * size, run)
        is_contiguous = is_contiguous & (size == axis.limit)
        dense_stride *= axis.limit
    return run * box.value.dtype.size_bytes


def _channel_share(box: Box, sizes: Sizes, config: Config) -> Any:
    """Estimate the share of the DRAM's channels that a gather uses.

    A gather keeps going to the few channels that hold a small table, or its commonest rows.
    The indices are not known yet. By Zipf's law, the commonest of n makes up about 1 / ln(2n).
    """
    if not box.indices or config.dram.model != "banked":
        return 1

    def stripes(elements: Any) -> Any:
        return np.ceil(elements * box.value.dtype.size_bytes / config.dram.interleave_bytes)

    row = 1 + sum((axis.size(sizes) - 1) * abs(axis.stride) for axis in box.axes)
    table = stripes(row + (box.index_limit - 1) * abs(box.index_stride))
    in_use = np.minimum(table, stripes(row) * max(log(2 * box.index_limit), 1))
    return np.minimum(in_use / config.dram.channels, 1)


def network_bytes_per_cycle(config: Config) -> float:
    """Return what all cores can fetch from all over the chip. Half of it crosses the middle."""
    network, link_rate = config.network, config.network.link_bytes_per_cycle or np.inf
    if network.topology == "crossbar":
        return link_rate * config.cores
    across = min(network.grid(config.cores)) * (2 if network.topology == "torus" else 1)
    return link_rate * min(_LINK_EFFICIENCY * 4 * across, config.cores)


def meeting_cycles(config: Config, sharers: Any) -> Any:
    """Return the latency that loading a tile together adds."""
    is_grid = config.network.topology != "crossbar"
    hops = np.minimum(sharers, 2 * np.sqrt(config.cores)) if is_grid else np.log2(sharers)
    return config.network.latency_cycles * (hops * (1 if config.network.multicast else 3) + 2)


def move_cycles(
    box: Box, sizes: Sizes, config: Config, cores: Any, is_packed: bool, sharers: Any = 1
) -> Any:
    """Return the time for which one tile holds its queue, while `cores` cores each move one.

    So many of them as `sharers` says fetch the same tile between them.
    """
    cores = cores / sharers
    inside = (np.minimum(axis.size(sizes), -(-axis.limit // axis.step)) for axis in box.axes)
    size_bytes = prod(inside) * box.value.dtype.size_bytes
    if box.value.space is not Space.DRAM:
        size_bytes = size_bytes * np.maximum(_ON_CHIP_WORD_BYTES / run_bytes(box, sizes), 1)
    link_rate = config.network.link_bytes_per_cycle or np.inf
    if box.value.space is Space.DRAM:
        # A run takes whole bursts, and in a banked DRAM a short one wastes about one more.
        run, burst_bytes = (
            size_bytes if is_packed else run_bytes(box, sizes),
            config.dram.burst_bytes,
        )
        bursts = np.ceil(run / burst_bytes) + (config.dram.model == "banked")
        size_bytes = size_bytes / run * bursts * burst_bytes
        reached = dram_bytes_per_cycle(config) * _channel_share(box, sizes, config)
        rate = np.minimum(reached / cores, link_rate)
    elif box.value.space is Space.SHARED:
        rate = np.minimum(config.shared_memory.bytes_per_cycle / cores, link_rate)
    elif box.value.space is Space.DISTRIBUTED:
        rate = link_rate
    else:  # every core but its owner reaches it through the owner's link
        rate = link_rate / np.maximum(cores - 1, 1) if config.cores > 1 else np.inf
    rate = np.minimum(rate, config.scratchpad.bytes_per_cycle)
    rate = np.minimum(rate, network_bytes_per_cycle(config) / cores)
    meeting = np.where(sharers > 1, meeting_cycles(config, sharers), 0)
    return np.maximum(size_bytes / rate + meeting, config.dma.issue_cycles)
