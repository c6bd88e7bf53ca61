"""Timing jobs on a chip."""

from collections.abc import Sequence

from npucc import progress
from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NEVER, with_room
from npucc.backend_sim.timing import loop, state
from npucc.backend_sim.timing.build import new_machine
from npucc.backend_sim.timing.job import Job, check_jobs, label
from npucc.backend_sim.timing.results import JobTiming, Timing, summarise
from npucc.backend_sim.timing.state import Machine
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir import isa

__all__ = ["Job", "Timing", "simulate"]

# Python looks at the progress display and at Ctrl-C between calls.
_EVENTS_PER_CALL = 20_000


def simulate(jobs: Sequence[Job], config: Config) -> Timing:
    """Run the jobs side by side, each on its own cores and all on the one DRAM."""
    check_jobs(jobs, config)
    machine = _run(new_machine(jobs, config), jobs)
    return Timing(tuple(_job_timing(machine, jobs, n) for n in range(len(jobs))), config.clock_hz)


def _run(machine: Machine, jobs: Sequence[Job]) -> Machine:
    most_new_runs = len(state.DMA_QUEUES) * int(machine.chip[0]["request_bursts"])
    reason, layers_shown = state.BUDGET_SPENT, 0
    with progress.task("Timing", total=len(machine.counters)) as advance:
        while reason != state.ALL_QUIET:
            machine = machine._replace(memory=with_room(machine.memory, most_new_runs))
            reason, source = loop.run(machine, _EVENTS_PER_CALL)
            if reason == state.CORE_HALTED:
                _resume(machine, jobs, source)
            layers_done = int((machine.counters["start"] != NEVER).sum())
            advance(layers_done - layers_shown)
            layers_shown = layers_done
    return machine


def _resume(machine: Machine, jobs: Sequence[Job], index: int) -> None:
    """Let a paused core go on, or raise the error that halted it."""
    core = machine.cores[index]
    if core["status"] == state.PAUSED:
        core["status"] = state.FETCHING
        return
    number, pc = int(core["job"]), _pc(machine, jobs, index)
    if core["status"] == state.FAULTED:
        raise sequencer.fault(jobs[number].binary.code, pc)
    raise Error(
        f"The index stream of core {index} of {label(jobs, number)} ends before the gather at "
        f"instruction {pc}. Record it again, by executing this binary."
    )


def _pc(machine: Machine, jobs: Sequence[Job], index: int) -> int:
    """Where a core stands in its own job's code."""
    core = machine.cores[index]
    return int(core["command"][sequencer.PC]) - sum(len(j.binary.code) for j in jobs[: core["job"]])


def _job_timing(machine: Machine, jobs: Sequence[Job], number: int) -> JobTiming:
    job, record = jobs[number], machine.jobs[number]
    if record["layer"] != NEVER:
        raise _deadlock(machine, jobs, number)
    counters = machine.counters[record["first_layer"] :][: len(job.binary.manifest.layers)]
    gathers = any(isinstance(each, isa.Transfer) and each.gather for each in job.binary.code)
    total, layers = summarise(counters, job.start_cycle)
    return JobTiming(job.chip_cores, total, layers, gathers and job.indices is None)


def _deadlock(machine: Machine, jobs: Sequence[Job], number: int) -> Error:
    """A core waits only for its own earlier commands, so only a barrier can hold it for ever."""
    cores = jobs[number].chip_cores
    ended = [core for core in cores if machine.cores[core]["status"] == state.FINISHED]
    waits = "; ".join(
        f"core {core} waits at the BARRIER at instruction {_pc(machine, jobs, core)}"
        for core in cores
        if core not in ended
    )
    return Error(
        f"At cycle {machine.chip[0]['now']:,}, {label(jobs, number)} cannot finish: {waits}, but "
        f"core {', '.join(map(str, ended))} has ended. Every core must pass every BARRIER."
    )
