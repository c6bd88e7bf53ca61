"""Timing jobs on a chip. The compiled loop runs tasks; between its calls, Python schedules them."""

from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from npucc import progress
from npucc.backend_sim.dram.state import with_room
from npucc.backend_sim.links.requests import require_alone
from npucc.backend_sim.timing import loop, state
from npucc.backend_sim.timing.build import new_machine
from npucc.backend_sim.timing.job import Batch, Job, Requests, TimeSlicing, check_jobs
from npucc.backend_sim.timing.layout import Placement, place
from npucc.backend_sim.timing.log import EventLog, drainer
from npucc.backend_sim.timing.results import Timing
from npucc.backend_sim.timing.scheduler import schedule
from npucc.backend_sim.timing.server import Server
from npucc.backend_sim.timing.state import Machine
from npucc.backend_sim.timing.task import Task
from npucc.configs.schema import Config

__all__ = ["Batch", "DramTrace", "EventLog", "Job", "Requests", "TimeSlicing", "Timing", "simulate"]

DramTrace = Callable[[np.ndarray], None]
"""Takes the next DRAM accesses, as rows of (core cycle, is write, address, bytes)."""

# Python looks at the progress display and at Ctrl-C between calls.
_EVENTS_PER_CALL = 20_000


def simulate(
    jobs: Sequence[Job],
    config: Config,
    slicing: TimeSlicing | None = None,
    dram_trace: DramTrace | None = None,
    event_log: EventLog | None = None,
) -> Timing:
    """Run the jobs side by side on one chip. With `slicing` they may share cores."""
    check_jobs(jobs, config, slicing)
    slicing = slicing or TimeSlicing("first_come")
    placements = place(jobs, config, slicing.can_preempt)
    machine = new_machine(placements, config, dram_trace is not None, event_log is not None)
    drain = drainer(placements, event_log) if event_log else None
    tasks, servers = _new_servers(machine, placements, config)
    chip = machine.chip[0]
    most_new_runs = len(state.DMA_QUEUES) * int(chip["request_bursts"])
    until = schedule(servers, slicing, 0)
    reason, shown = state.NEEDS_ROOM, 0.0
    with progress.task("Timing", total=len(servers)) as advance:
        while not all(server.rounds for server in servers):
            if reason == state.NEEDS_ROOM:
                machine = machine._replace(memories=with_room(machine.memories, most_new_runs))
            reason, source = loop.run(machine, _EVENTS_PER_CALL, until)
            if dram_trace and chip["traced"]:
                dram_trace(machine.dram_trace[: chip["traced"]].copy())
                chip["traced"] = 0
            if drain:
                drain(machine)
            if reason == state.CORE_HALTED:
                tasks[machine.cores[source]["task"]].unpause(source)
            if reason == state.TASK_RESTS:
                task, now = tasks[machine.cores[source]["task"]], int(chip["now"])
                if linking := task.linking():
                    require_alone(linking[0], linking[2])
                    task.release(now + config.barrier_cycles)
                else:
                    servers[machine.cores[source]["job"]].go_on(now)
            if reason in (state.TASK_RESTS, state.TIME_REACHED):
                until = schedule(servers, slicing, int(chip["now"]))
            done = sum(server.share_done for server in servers)
            advance(done - shown)
            shown = done
    as_listed = sorted(servers, key=lambda server: server.placement.number)
    return Timing(tuple(server.timing() for server in as_listed), config.clock_hz)


def _new_servers(
    machine: Machine, placements: Sequence[Placement], config: Config
) -> tuple[list[Task], list[Server]]:
    numbers = count()
    by_job = [[Task(machine, next(numbers), t.launch, p) for t in p.tasks] for p in placements]
    servers = [Server(p, t, config.launch_cycles) for p, t in zip(placements, by_job, strict=True)]
    return [task for tasks in by_job for task in tasks], servers
