"""Holds layers against their lower bounds, and warns of those that lie far above them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import ceil
from typing import Any

from npucc.compiler.scheduling.estimates import dram_latency_cycles
from npucc.configs.schema import Config
from npucc.ir.cycles import array_rate
from npucc.ir.manifest import Layer
from npucc.quantities import percent

_FAR = 2  # times the bound
_MATTERS = 0.1  # of the run's time
# A layer that keeps one of these busiest has a cause on the chip that the bound does not cover.
_NOT_IN_BOUND = {"network", "shared_memory", "scratchpad"}


def processing_elements(core: Config) -> int:
    return core.array.count * core.array.rows * core.array.cols


def lower_bound_cycles(layers: Sequence[Layer], config: Config, array_efficiency: float = 1) -> int:
    """Return the time that the least work of these layers takes on the busiest resource."""
    arrays = config.per_cycle(processing_elements) / (config.array.rows * config.array.cols)
    steps = sum(n / array_rate(config, d) for each in layers for d, n in each.array_steps.items())
    steps += sum(layer.encoded_array_cycles for layer in layers)
    slots = sum(layer.vector_slots for layer in layers)
    dram_bytes = sum(layer.least_dram_bytes for layer in layers)
    return ceil(
        max(
            steps / (arrays * array_efficiency),
            slots / config.per_cycle(lambda core: core.vector.lanes * core.vector.alus),
            dram_bytes / config.dram.peak_bytes_per_second * config.clock_hz,
        )
    )


def slow_layer_warnings(
    layers: Sequence[Layer], timed: Sequence[Mapping[str, Any]], config: Config, has_links: bool
) -> Iterator[str]:
    """Warn of each kind of layer that matters and takes over twice its bound.

    `timed` has the report's figures for each layer. A layer's repeats in other blocks are one kind.
    """
    knows_vector_work = any(layer.vector_slots for layer in layers)  # old binaries do not
    unjudged = _NOT_IN_BOUND if knows_vector_work else {*_NOT_IN_BOUND, "vector"}
    cycles = [0 if x["bound_by"] in unjudged else _own_cycles(x, config, has_links) for x in timed]
    total_cycles = sum(each["cycles"] for each in timed)
    kinds: dict[tuple[str, str], list[list[int]]] = defaultdict(list)
    for numbers in _far_from_bound(layers, cycles, config):
        slowest = layers[max(numbers, key=cycles.__getitem__)]
        kinds[re.sub(r"\d+", "", _module(slowest)), slowest.source].append(numbers)
    totals = [(sum(cycles[n] for run in runs for n in run), runs) for runs in kinds.values()]
    for taken, runs in sorted(totals, reverse=True):
        if taken < _MATTERS * total_cycles:
            break
        bound = sum(lower_bound_cycles([layers[n] for n in run], config) for run in runs)
        numbers = [number for run in runs for number in run]
        slowest = layers[max(numbers, key=cycles.__getitem__)]
        place = f" ({slowest.source})" if slowest.source else ""
        others = len(numbers) - 1
        takes, its = (f"and {others} more like it take", "their") if others else ("takes", "its")
        yield (
            f"Layer '{slowest.name}'{place} {takes} {taken:,} cycles, "
            f"{percent(taken / total_cycles)} of the run, though {its} lower bound is {bound:,}. "
            "This time may be the compiler's and not the chip's."
        )


def _own_cycles(timed: Mapping[str, Any], config: Config, has_links: bool) -> int:
    """Leave out of a layer's time what its cores may have spent waiting for other chips."""
    waited = timed["units"]["matrix"]["stalled"]["barrier"] // config.cores
    return timed["cycles"] - waited * has_links


def _far_from_bound(
    layers: Sequence[Layer], cycles: Sequence[int], config: Config
) -> Iterator[list[int]]:
    """Find the layers that are too slow, alone or as the kernels that one call was cut into."""
    # No schedule avoids the first load's and the last store's latency, nor filling the array.
    fixed_cycles = config.barrier_cycles + 2 * dram_latency_cycles(config)
    fixed_cycles += 2 * (config.array.rows + config.array.cols)

    def is_far(numbers: Sequence[int]) -> bool:
        chosen = [layers[n] for n in numbers]
        bound = lower_bound_cycles(chosen, config, config.array.efficiency) + fixed_cycles
        bound += config.launch_cycles * (numbers[0] == 0)
        return sum(cycles[n] for n in numbers) > _FAR * bound

    # A layer that was written by hand has no schedule, and its time is not the compiler's.
    compiled = [
        n for n, layer in enumerate(layers) if layer.schedule and not layer.has_variable_work
    ]
    for _, call in groupby(compiled, lambda n: (_module(layers[n]), layers[n].source)):
        numbers = list(call)
        yield from [numbers] if is_far(numbers) else ([n] for n in numbers if is_far([n]))


def _module(layer: Layer) -> str:
    return layer.name.partition("#")[0]
