"""The one way to time launches on a system. Nothing else in the tools calls the timing engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from npucc.backend_sim.links.fabric import Fabric
from npucc.backend_sim.timing import cluster, engine
from npucc.backend_sim.timing.chip import ChipTiming
from npucc.backend_sim.timing.job import Job, TimeSlicing
from npucc.backend_sim.timing.log import EventLog
from npucc.backend_sim.timing.pipeline import pipelined
from npucc.backend_sim.timing.pod import simulate_pod
from npucc.backend_sim.timing.results import JobTiming
from npucc.configs.topology import MAX_RING_CHIPS
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.ir.isa import Collective
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.system import System
from npucc.tools.run.tracing.alignment import Alignment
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
    is_fast_forwarded: bool = False  # whether the events of any work were skipped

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
    """Time jobs side by side on a chip, or one job on every chip of a system with links.

    Recording a trace or a timeline changes no figure of the result.
    """
    options, simulated = options or SimulationOptions(), jobs
    if system.has_links:
        if dram_trace:
            raise Error("--dram-trace is for one chip. Compile the model without --chips.")
        options = _without_events(options, jobs[0].binary)
        by_rank = _jobs_by_rank(system, jobs)
        simulated = by_rank[: cluster.simulated_chips(by_rank)]
    recorder = Recorder(options, simulated, system.chip, are_chips=system.has_links)
    time = partial(_time, system, jobs, slicing)
    log: EventLog | None = recorder.log
    if options.exact or not (log or dram_trace):
        result = time(options.exact, log, dram_trace)
    else:
        result = time(exact=False)
        if result.is_fast_forwarded:
            alignment = Alignment(_milestones(time(exact=True)), _milestones(result))
            log = log and alignment.of_events(log)
            dram_trace = dram_trace and alignment.of_accesses(dram_trace)
        time(True, log, dram_trace)
    if recorder.trace and result.links:
        recorder.trace.add_links(result.links)
    return replace(result, timeline=recorder.finish(_milestones(result)[-1]))


def _time(
    system: System,
    jobs: Sequence[Job],
    slicing: TimeSlicing | None,
    exact: bool,
    log: EventLog | None = None,
    dram_trace: DramTrace | None = None,
) -> Result:
    if not system.has_links:
        timing = engine.simulate(jobs, system.chip, slicing, dram_trace, log, exact)
        return Result(system, jobs, timing.jobs, is_fast_forwarded=timing.is_fast_forwarded)
    by_rank, topology = _jobs_by_rank(system, jobs), system.topology
    binary = jobs[0].binary
    if binary.has_layout and not exact and _goes_along_axes(binary):
        links = simulate_pod(by_rank, system.chip, Fabric(topology))
    elif len(by_rank) > MAX_RING_CHIPS:
        raise Error(
            f"At most {MAX_RING_CHIPS:,} chips can be simulated event by event, not "
            f"{len(by_rank):,}. Give a layout with --parallel, without --exact or --trace."
        )
    else:
        links = cluster.simulate_chips(
            by_rank, system.chip, topology, system.algorithm, event_log=log, exact=exact
        )
    if binary.manifest.tasks:
        links = pipelined(links, binary, system.chip, Fabric(topology))
    is_fast_forwarded = any(chip.is_fast_forwarded for chip in links.chips)
    return Result(system, jobs, [links.last_chip], links, is_fast_forwarded=is_fast_forwarded)


def _goes_along_axes(binary: Binary) -> bool:
    """Say whether all collectives do. Those of assembly that a user wrote may not."""
    collectives = (each for each in binary.code if isinstance(each, Collective))
    return all(each.axes or each.pattern.is_with_host for each in collectives)


def _without_events(options: SimulationOptions, binary: Binary) -> SimulationOptions:
    """Leave a page's timeline out where it would take a simulation of every event."""
    if binary.manifest.tasks and options.trace:
        raise Error("A pipeline has no --trace. Trace the model without pp and --micro-batches.")
    has_none = binary.manifest.tasks or (binary.has_layout and not options.exact)
    return replace(options, timeline=False) if has_none else options


def _jobs_by_rank(system: System, jobs: Sequence[Job]) -> list[Job]:
    """Give the job of each chip, or with a pipeline of each chip of one stage."""
    (job,) = jobs
    pipeline = job.binary.manifest.mesh.pipeline
    launches = job.launch.of_chips(system.chips // (pipeline.stages if pipeline else 1))
    alike = {launch: replace(job, launch=launch) for launch in launches}
    return [alike[launch] for launch in launches]


def _milestones(result: Result) -> list[int]:
    """List the cycles at which a run starts, ends each layer of a lone request, and ends."""
    (job, *others), end = result.jobs, max(each.total.end_cycle for each in result.timings)
    is_lone = not others and len(job.requests.arrival_cycles) == 1
    layer_ends = (layer.end_cycle for layer in result.timings[0].layers if is_lone)
    return [0, *sorted(layer_ends), end]
