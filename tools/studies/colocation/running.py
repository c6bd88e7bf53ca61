"""Timing a scenario's tenants together, and each alone."""

import math
from contextlib import chdir
from dataclasses import replace
from typing import Any

from npucc.backend_sim.timing.job import Job, TimeSlicing, check_jobs
from npucc.backend_sim.timing.layout import place
from npucc.backend_sim.timing.results import JobTiming
from npucc.tools.run.plugins.extensions import Waiting
from npucc.tools.run.plugins.loading import label_of
from npucc.tools.run.simulation import simulate
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.stopwatch import HostSeconds, timed
from npucc.tools.run.system import System
from npucc.tools.studies.colocation.report import (
    COLOCATION,
    AloneAndShared,
    ColocationReport,
    colocation_report,
)
from npucc.tools.studies.colocation.scenario import Scenario, errors_at
from npucc.tools.studies.colocation.tenants import prepare
from npucc.tools.studies.colocation.values import check_together

# A slowdown so near to 1 could be the error of fast-forwarding, and is timed again exactly.
_TOO_CLOSE_TO_CALL = 0.05


def colocate(
    scenario: Scenario,
    weights: bool = True,
    options: SimulationOptions | None = None,
    cache: bool = True,
) -> ColocationReport:
    """Time a scenario, and check its values if it has `weights`. A trace is of the shared run."""
    file, chip, other = scenario.file, scenario.config, scenario.alone
    seconds: HostSeconds = {}
    tenants, jobs = [], []
    for number, tenant in enumerate(file.tenants):
        with timed("compile", seconds), errors_at(scenario.document, "tenants", number):
            with chdir(scenario.folder):
                tenants.append(prepare(scenario, number, weights, cache))
            jobs.append(replace(tenants[-1].shared, channels=tenant.channels))
            check_jobs(jobs[-1:], chip, None)
            check_jobs([tenants[-1].alone], other or chip, None)
    slicing = _slicing(scenario)
    with errors_at(scenario.document, "tenants"):
        placements = place(jobs, chip, slicing.can_preempt)
    with timed("execute", seconds):
        checks = check_together(tenants, placements)

    def timed_with(options: SimulationOptions) -> dict[str, Any]:
        with timed("simulate", seconds):
            together = simulate(System(chip), jobs, options, slicing=slicing)
            outcomes, is_fast_forwarded = [], together.is_fast_forwarded
            for number, (prepared, shared) in enumerate(
                zip(tenants, together.timings, strict=True)
            ):
                assert isinstance(shared, JobTiming)
                job = prepared.alone if other else replace(prepared.alone, channels=shared.channels)
                result = simulate(System(other or chip), [job], options.without_records())
                (alone,) = result.timings
                assert isinstance(alone, JobTiming)
                outcomes.append(AloneAndShared(prepared, alone, shared, checks.get(number)))
                is_fast_forwarded |= result.is_fast_forwarded
        report = colocation_report(scenario, outcomes, seconds, together.timeline)
        plugins = list(map(label_of, scenario.plugins))
        return report.to_dict() | {"fast_forwarded": is_fast_forwarded, "plugins": plugins}

    options = options or SimulationOptions()
    data = timed_with(options)
    margin = min(abs(tenant["slowdown"] - 1) for tenant in data["tenants"])
    if data["fast_forwarded"] and len(jobs) > 1 and margin < _TOO_CLOSE_TO_CALL:
        data = timed_with(replace(options, exact=True))
    return ColocationReport(data, COLOCATION)


def _slicing(scenario: Scenario) -> TimeSlicing:
    file, policy, clock_hz = scenario.file, scenario.policy, scenario.config.clock_hz
    if policy is None:
        name: Any = file.time_slicing or "first_come"
        return TimeSlicing(name, round((file.quantum or 0) * clock_hz))

    def rank(job: Job, now: int, arrival: int, queued: int) -> Any:
        deadline = math.inf if job.deadline_cycles is None else arrival + job.deadline_cycles
        times = now / clock_hz, arrival / clock_hz, deadline / clock_hz
        return policy.rank(Waiting(job.name, *times, job.priority, queued))

    return TimeSlicing("priority" if policy.preempts else "first_come", rank=rank)
