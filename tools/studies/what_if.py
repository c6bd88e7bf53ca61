"""Timing a program again with each main resource doubled."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from npucc import progress
from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.tools.run.program import Program
from npucc.tools.run.simulation import Result, simulate
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.system import System

Recompile = Callable[[Config], Program]


def what_if(
    run: Result, options: SimulationOptions, recompile: Recompile | None
) -> list[dict[str, Any]]:
    """Time the run's own launch with each resource doubled, and list the largest gain first."""
    config, (job,) = run.system.chip, run.jobs

    def attempt(overrides: dict[str, float]) -> dict[str, Any]:
        chip, launch = load_config(config, overrides), job.launch
        if is_new := chip.architecture() != config.architecture():
            if recompile is None:
                raise Error("It needs compiling again, so use `npucc run` on the model.")
            other = recompile(chip)
            launch = other.launched(
                replace(launch, binary=other.binary, indices=None)
            ).example_launch
        system, jobs = replace(run.system, chip=chip), [replace(job, launch=launch)]
        after = simulate(system, jobs, options.without_records()).cycles
        return {
            "cycles": after,
            "speedup": run.cycles / after if after else 1.0,
            "recompiled": is_new,
        }

    rows, changes = [], list(_doublings(run.system, recompile is not None))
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


def _doublings(system: System, can_compile: bool) -> Iterator[tuple[str, str, dict[str, float]]]:
    """List the changes to try. Cores and the clock would each double several resources at once."""

    def twice(key: str, value: float) -> dict[str, float]:
        return {key: 2 * value}

    config = system.chip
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
    if system.chips > 1 and system.named_topology is None:
        speed = twice("links.bandwidth", config.links.bandwidth_bytes_per_second)
        yield "links", "bandwidth between chips", speed
