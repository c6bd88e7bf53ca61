"""The one way to time launches on a system. Nothing else in the tools calls the timing engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from npucc.backend_sim.timing import cluster, engine
from npucc.backend_sim.timing.chip import ChipTiming
from npucc.backend_sim.timing.job import Job, TimeSlicing
from npucc.backend_sim.timing.results import JobTiming
from npucc.errors import Error
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.system import System
from npucc.tools.run.tracing.recorder import Recorder

DramTrace = engine.DramTrace


@dataclass(frozen=True)
class Result:
    """What a simulation found. A report is drawn from it."""

    system: System
    jobs: Sequence[Job]
    timings: Sequence[JobTiming | ChipTiming]  # by job; of several chips, the one that ends last
    links: cluster.ClusterTiming | None = None  # if the system has them
    timeline: dict[str, Any] | None = None  # if the options ask for one

    @property
    def cycles(self) -> int:
        """The cycles for which the first job held its cores."""
        return self.timings[0].total.cycles


def simulate(
    system: System,
    jobs: Sequence[Job],
    options: SimulationOptions | None = None,
    *,
    slicing: TimeSlicing | None = None,
    dram_trace: DramTrace | None = None,
) -> Result:
    """Time jobs side by side on a chip, or one job on every chip of a system with links."""
    options, chip = options or SimulationOptions(), system.chip
    if not system.has_links:
        recorder = Recorder(options, jobs, chip)
        timing = engine.simulate(jobs, chip, slicing, dram_trace, recorder.log)
        return Result(system, jobs, timing.jobs, None, recorder.finish(timing.cycles))
    if dram_trace:
        raise Error("--dram-trace is for one chip. Compile the model without --chips.")
    (job,) = jobs
    launches = job.launch.of_chips(system.chips)
    alike = {launch: replace(job, launch=launch) for launch in launches}
    by_rank = [alike[launch] for launch in launches]
    simulated = by_rank[: cluster.simulated_chips(by_rank)]
    recorder = Recorder(options, simulated, chip, are_chips=True)
    links = cluster.simulate_chips(
        by_rank, chip, system.topology, system.algorithm, event_log=recorder.log
    )
    if recorder.trace:
        recorder.trace.add_links(links)
    return Result(system, jobs, [links.last_chip], links, recorder.finish(links.cycles))
