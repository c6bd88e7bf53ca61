"""Executing, checking and timing one program."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from npucc.backend_sim.execution.executor import Observer
from npucc.backend_sim.hazards.checker import require_no_hazards
from npucc.backend_sim.timing.job import Job
from npucc.compiler.pipeline import PassObserver
from npucc.configs.schema import Config
from npucc.tools.checking.verdicts import Check
from npucc.tools.reports.report import Report
from npucc.tools.reports.run import run_report
from npucc.tools.run.program import Program
from npucc.tools.run.simulation import DramTrace, simulate
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.stopwatch import timed
from npucc.tools.run.workload import Workload
from npucc.tools.studies.what_if import Recompile, what_if


class Checker(Protocol):
    """A checker observes a run, and then judges its outputs or only keeps them."""

    @property
    def observe(self) -> Observer | None: ...

    def judge(self, outputs: Sequence[np.ndarray]) -> Check | None: ...


def time_program(
    program: Program,
    chip: Config,
    inputs: Sequence[np.ndarray] | None = None,
    checker: Checker | None = None,
    *,
    options: SimulationOptions | None = None,
    check_hazards: bool = False,
    dram_trace: DramTrace | None = None,
    doubles_resources: bool = False,
    recompile: Recompile | None = None,
) -> Report:
    """Time one launch of `program`. Given inputs, execute it first, and time that very launch."""
    program.binary.check_runs_on(chip)
    seconds, sections = dict(program.host_seconds), dict[str, Any]()
    follows_data = program.launch.loads_tables  # then only an execution says what there is to check
    if check_hazards and not follows_data:
        sections["hazards"] = require_no_hazards(program.launch.on_inputs(inputs or ())).to_dict()
    if inputs is not None:
        with timed("execute", seconds):
            execution = program.execute(inputs, checker.observe if checker else None)
        check = checker.judge(execution.outputs) if checker else None
        sections |= {"check": check and check.to_dict(), "accuracy": check and check.accuracy}
    with timed("simulate", seconds):
        launch = program.example_launch if inputs is None else execution.launch
        system = replace(program.system, chip=chip)
        result = simulate(system, [Job(launch)], options, dram_trace=dram_trace)
    if check_hazards and follows_data:
        sections["hazards"] = require_no_hazards(launch).to_dict()
    if doubles_resources:
        sections["what_if"] = what_if(result, options or SimulationOptions(), recompile)
    return run_report(result, seconds, **sections)


def run_workload(
    workload: Workload,
    chip: Config,
    options: SimulationOptions,
    doubles_resources: bool,
    check_hazards: bool,
    observe: PassObserver | None = None,
) -> Report:
    """Compile a workload, check it on its example inputs, and time that run."""
    program = workload.compile(chip, observe)
    return time_program(
        *(program, chip, workload.example_inputs, workload.value_check(program)),
        options=options,
        check_hazards=check_hazards,
        doubles_resources=doubles_resources,
        recompile=workload.compile,
    )
