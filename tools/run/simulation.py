"""Timing a binary where its options put it: on one chip, or on several and their links."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npucc.backend_sim.timing.cluster import ClusterTiming, simulate_chips, simulated_chips
from npucc.backend_sim.timing.engine import DramTrace, Job
from npucc.backend_sim.timing.results import JobTiming
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.tools.run.system import Cluster
from npucc.tools.run.tracing.settings import Recorder, Tracing, simulate_traced


def time_binary(
    binary: Binary,
    config: Config,
    indices: Sequence[np.ndarray] | None = None,
    tracing: Tracing | None = None,
    dram_trace: DramTrace | None = None,
) -> tuple[JobTiming | ClusterTiming, dict[str, Any] | None]:
    """Also the report's timeline, if one is wanted. `indices` are one chip's, or each one's."""
    cluster = Cluster.of(binary.manifest.origin.options)
    if cluster is None:
        job = Job(binary, indices=indices)
        timing, timeline = simulate_traced([job], config, tracing, dram_trace=dram_trace)
        return timing.jobs[0], timeline
    if dram_trace:
        raise Error("--dram-trace is for one chip. Compile the model without --chips.")
    jobs = _jobs(binary, cluster.chips, indices)
    recorder = Recorder(tracing, jobs[: simulated_chips(jobs)], config, are_chips=True)
    chips = simulate_chips(jobs, config, cluster.topology, cluster.algorithm, True, recorder.log)
    if recorder.trace:
        recorder.trace.add_links(chips)
    return chips, recorder.finish(chips.cycles)


def _jobs(binary: Binary, chips: int, indices: Sequence[np.ndarray] | None) -> list[Job]:
    """Chips that gather from the same places as the first have the very same job."""
    cores = binary.config.cores
    if indices is None or len(indices) == cores:
        return [Job(binary, indices=indices)] * chips
    own = [indices[rank * cores :][:cores] for rank in range(chips)]
    first = Job(binary, indices=own[0])
    return [
        first if all(map(np.array_equal, x, own[0])) else replace(first, indices=x) for x in own
    ]
