"""One model's training step, timed on more and more chips."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from npucc.backend_sim.timing.cluster import ClusterTiming, simulate_chips
from npucc.backend_sim.timing.engine import Job, simulate
from npucc.backend_sim.timing.results import Counts
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.tools.run.options import Options
from npucc.tools.run.system import Cluster
from npucc.tools.studies.scaling.variation import Iteration
from npucc.tools.workloads.capture import Capture, capture_named
from npucc.tools.workloads.catalogue import DEFAULT_OPTIONS
from npucc.tools.workloads.ir_text.capture import is_ir_file
from npucc.tools.workloads.models.resolve import load_model

# As PyTorch's benchmark has them.
MODELS = ("resnet50", "resnet101", "resnext50_32x4d", "resnext101_32x8d")
BATCH = 32
WEIGHT_DECAY = 1e-4

_EVERY_MACHINE_UP_TO = 8


class Timed(NamedTuple):
    iteration: Iteration
    total: Counts
    cluster: ClusterTiming | None = None


def group_sizes(cluster: Cluster) -> list[int]:
    """Powers of two within a machine; then each number of machines up to 8, and doublings."""
    machine, most = cluster.topology.machine_chips, cluster.chips
    if most > machine and most % machine:
        raise Error(
            f"--chips {most} is no whole number of machines of {machine} chips. Give a multiple."
        )
    doublings = [2**power for power in range(most.bit_length())]
    machines = {*range(1, _EVERY_MACHINE_UP_TO), *doublings}
    sizes = {n for n in doublings if n < machine} | {n * machine for n in machines}
    return [*sorted(size for size in sizes if size < most), most]


def group_label(chips: int, cluster: Cluster) -> str:
    each = min(chips, cluster.topology.machine_chips)
    return f"{chips // each}M/{each}G"


def benchmark_step(spec: str, options: Options) -> Capture:
    """The step of one chip without weights, with the benchmark's settings where none are given."""
    if is_ir_file(spec):
        raise Error(f"{spec} is IR, which has no gradients to exchange. Give the PyTorch model.")
    alone: dict[str, Any] = dict.fromkeys(("chips", "topology", "algorithm", "bucket_size"))
    options = replace(options, train=True, weights=False, **alone)
    if options.optimizer in (None, "sgd") and options.weight_decay is None:
        options = replace(options, weight_decay=WEIGHT_DECAY)
    if options.batch is None:
        own = load_model(spec, seq=options.seq, seed=options.seed, weights=False).options
        if own.get("batch") == DEFAULT_OPTIONS["batch"]:
            options = replace(options, batch=BATCH)
    step = capture_named(spec, options)
    assert isinstance(step, Capture)
    return step


def compiler(config: Config) -> Callable[[Capture], Binary]:
    """It searches the schedule of a layer only once, for all the steps that have it."""
    choices: dict[Any, Any] = {}
    return lambda step: step.compile(config, choices=choices).binary


def time_alone(binary: Binary, config: Config) -> Timed:
    (job,) = simulate([Job(binary)], config).jobs
    return Timed(_iteration(binary, job.total, job.layers, 0, config), job.total)


def time_together(binary: Binary, config: Config, cluster: Cluster) -> Timed:
    """One binary serves any number of chips, since its collectives are among all of them."""
    jobs = [Job(binary)] * cluster.chips
    timing = simulate_chips(jobs, config, cluster.topology, cluster.algorithm)
    chip = timing.last_chip
    iteration = _iteration(binary, chip.total, chip.layers, chip.exposed_cycles, config)
    return Timed(iteration, chip.total, timing)


def _iteration(
    binary: Binary, total: Counts, layers: tuple[Counts, ...], exposed: int, config: Config
) -> Iteration:
    pairs = zip(binary.manifest.layers, layers, strict=True)
    update = sum(counts.cycles for layer, counts in pairs if layer.phase == "update")
    update = max(update - exposed, 0)  # whose layers hold the waits
    cycles = (total.cycles - exposed - update, exposed, update)
    return Iteration(*(each / config.clock_hz for each in cycles))
