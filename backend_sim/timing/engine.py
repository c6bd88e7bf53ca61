"""Times jobs on one chip. The driver runs their tasks, and the scheduler hands out the cores."""

from collections.abc import Sequence

from npucc import progress
from npucc.backend_sim.links.requests import require_alone
from npucc.backend_sim.timing.driver import DramTrace, Driver
from npucc.backend_sim.timing.job import BatchedLaunch, Job, Requests, TimeSlicing, check_jobs
from npucc.backend_sim.timing.layout import place
from npucc.backend_sim.timing.log import EventLog
from npucc.backend_sim.timing.results import Timing
from npucc.backend_sim.timing.scheduler import schedule
from npucc.backend_sim.timing.server import Server
from npucc.configs.schema import Config

__all__ = [
    "BatchedLaunch",
    "DramTrace",
    "EventLog",
    "Job",
    "Requests",
    "TimeSlicing",
    "Timing",
    "simulate",
]


def simulate(
    jobs: Sequence[Job],
    config: Config,
    slicing: TimeSlicing | None = None,
    dram_trace: DramTrace | None = None,
    event_log: EventLog | None = None,
    exact: bool = False,
) -> Timing:
    """Run the jobs side by side on one chip. With `slicing` they may share cores.

    Repeated work is fast-forwarded, unless `exact` is set or events are recorded.
    """
    check_jobs(jobs, config, slicing)
    slicing = slicing or TimeSlicing("first_come")
    placements = place(jobs, config, slicing.can_preempt)
    driver = Driver(placements, config, exact, dram_trace, event_log)
    by_job = zip(placements, driver.tasks_by_job, strict=True)
    servers = [Server(placement, tasks, config.launch_cycles) for placement, tasks in by_job]
    until, shown = schedule(servers, slicing, 0), 0.0
    with progress.task("Timing", total=len(servers)) as advance:
        while not all(server.rounds for server in servers):
            task = driver.run(until)
            if task and (waiting := task.link_instruction()):
                require_alone(waiting[0], waiting[2])
                task.release(driver.now + config.barrier_cycles)
            elif task:
                servers[task.job_number].go_on(driver.now)
            if task or driver.now == until:
                until = schedule(servers, slicing, driver.now)
            done = sum(server.share_done for server in servers)
            advance(done - shown)
            shown = done
    as_listed = sorted(servers, key=lambda server: server.placement.number)
    return Timing(
        tuple(server.timing(config) for server in as_listed), config.clock_hz, driver.has_skipped
    )
