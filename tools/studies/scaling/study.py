"""One model's training step, timed on more and more chips."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.job import Job
from npucc.configs.schema import Config
from npucc.configs.topology import MAX_RING_CHIPS
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.tools.run.options import Options
from npucc.tools.run.simulation import Result, simulate
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.system import System
from npucc.tools.run.workload import Workload
from npucc.tools.studies.scaling.variation import Iteration
from npucc.tools.workloads.catalogue import DEFAULT_OPTIONS
from npucc.tools.workloads.ir_text.capture import is_ir_file
from npucc.tools.workloads.named import capture_named, default_batch

# As PyTorch's benchmark has them.
MODELS = ("resnet50", "resnet101", "resnext50_32x4d", "resnext101_32x8d")
BATCH = 32
WEIGHT_DECAY = 1e-4

_EVERY_MACHINE_UP_TO = 8


class Timed(NamedTuple):
    iteration: Iteration
    result: Result


def group_sizes(system: System) -> list[int]:
    """List powers of two within a machine; then each number of machines up to 8, and doublings."""
    machine, most = system.topology.machine_chips, system.chips
    if most > MAX_RING_CHIPS:
        raise Error(
            f"The table would need {most:,} chips, and takes at most {MAX_RING_CHIPS:,}. Time one "
            f"size with: npucc run MODEL --train --chips {most}"
        )
    if most > machine and most % machine:
        raise Error(
            f"--chips {most} is no whole number of machines of {machine} chips. Give a multiple."
        )
    doublings = [2**power for power in range(most.bit_length())]
    machines = {*range(1, _EVERY_MACHINE_UP_TO), *doublings}
    sizes = {n for n in doublings if n < machine} | {n * machine for n in machines}
    return [*sorted(size for size in sizes if size < most), most]


def group_label(chips: int, system: System) -> str:
    each = min(chips, system.topology.machine_chips)
    return f"{chips // each}M/{each}G"


def benchmark_step(spec: str, options: Options) -> Workload:
    """Capture one chip's step without weights, with the benchmark's settings as the defaults."""
    if is_ir_file(spec):
        raise Error(f"{spec} is IR, which has no gradients to exchange. Give the PyTorch model.")
    alone: dict[str, Any] = dict.fromkeys(("chips", "topology", "algorithm", "bucket_size"))
    options = replace(options, train=True, weights=False, **alone)
    if options.optimizer in (None, "sgd") and options.weight_decay is None:
        options = replace(options, weight_decay=WEIGHT_DECAY)
    if options.batch is None and default_batch(spec, options) == DEFAULT_OPTIONS["batch"]:
        options = replace(options, batch=BATCH)
    return capture_named(spec, options)


def compiler(config: Config) -> Callable[[Workload], Binary]:
    """Give a compiler that searches a layer's schedule only once, for all steps that have it."""
    choices: dict[Any, Any] = {}
    return lambda step: step.compile(config, choices=choices).binary


def time_step(binary: Binary, system: System, options: SimulationOptions | None = None) -> Timed:
    """Time a step. One binary serves any number of chips, since its collectives are among all."""
    result = simulate(system, [Job(Launch(binary))], options)
    exposed = result.links.last_chip.exposed_cycles if result.links else 0
    pairs = zip(binary.manifest.layers, result.timings[0].layers, strict=True)
    update = sum(counts.cycles for layer, counts in pairs if layer.phase == "update")
    update = max(update - exposed, 0)  # whose layers hold the waits
    cycles = (result.cycles - exposed - update, exposed, update)
    return Timed(Iteration(*(each / system.chip.clock_hz for each in cycles)), result)
