"""Timing a program again with each main resource doubled."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from npucc import progress
from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.tools.run.program import Program
from npucc.tools.run.simulation import time_binary

Recompile = Callable[[Config], Program]


def what_if(
    program: Program,
    config: Config,
    cycles: int,
    indices: Sequence[np.ndarray] | None,
    recompile: Recompile | None,
) -> list[dict[str, Any]]:
    """A row for each resource, the largest gain first. `cycles` and `indices` are the run's own."""

    def attempt(overrides: dict[str, float]) -> dict[str, Any]:
        chip = load_config(config, overrides)
        binary, streams = program.binary, indices
        if is_new := chip.architecture() != config.architecture():
            if recompile is None:
                raise Error("It needs compiling again, so use `npucc run` on the model.")
            other = recompile(chip)
            binary, streams = other.binary, other.example_indices
        after = time_binary(binary, chip, streams)[0].total.cycles
        return {"cycles": after, "speedup": cycles / after if after else 1.0, "recompiled": is_new}

    rows, changes = [], list(_doublings(config, recompile is not None))
    with progress.task("Doubling resources", len(changes)) as advance, progress.reporting(None):
        for resource, description, overrides in changes:
            row = {"resource": resource, "description": description, "set": overrides}
            try:
                rows.append(row | attempt(overrides) | {"reason": None})
            except Error as error:
                untried = {"cycles": None, "speedup": None, "recompiled": False}
                rows.append(row | untried | {"reason": str(error)})
            advance()
    return sorted(rows, key=lambda row: -(row["speedup"] or 0))


def _doublings(config: Config, can_compile: bool) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Cores and the clock are left out, since each doubles several resources at once."""

    def twice(key: str, value: float) -> dict[str, float]:
        return {key: 2 * value}

    if can_compile:
        yield "matrix", "arrays", twice("array.count", config.array.count)
    else:
        rates = config.array.rates.items()
        yield "matrix", "array rate", {f"array.rates.{dtype}": 2 * rate for dtype, rate in rates}
    yield "vector", "vector ALUs", twice("vector.alus", config.vector.alus)
    if given := config.dram.bandwidth_bytes_per_second:
        yield "dram", "DRAM bandwidth", twice("dram.bandwidth", given)
    else:
        yield "dram", "DRAM bandwidth", twice("dram.channels", config.dram.channels)
    pad, shared = config.scratchpad, config.shared_memory
    yield "scratchpad", "scratchpad size", twice("scratchpad.size", pad.size_bytes)
    yield "port", "scratchpad bandwidth", twice("scratchpad.bytes_per_cycle", pad.bytes_per_cycle)
    yield "in_flight", "DMA bytes in flight", twice("dma.in_flight", config.dma.in_flight_bytes)
    if link := config.network.link_bytes_per_cycle:
        yield "network", "network bandwidth", twice("network.link_bytes_per_cycle", link)
    if shared.size_bytes:
        rate = twice("shared_memory.bytes_per_cycle", shared.bytes_per_cycle)
        yield "shared_memory", "shared memory bandwidth", rate
