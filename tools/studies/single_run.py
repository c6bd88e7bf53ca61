"""Executing, checking and timing one program."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from npucc.backend_sim.hazards.checker import require_no_hazards
from npucc.backend_sim.timing.engine import DramTrace
from npucc.configs.schema import Config
from npucc.tools.checking.compare import Check, Fault
from npucc.tools.checking.watching import Watcher
from npucc.tools.reports.run import Report, run_report
from npucc.tools.run.program import Program
from npucc.tools.run.simulation import time_binary
from npucc.tools.run.stopwatch import timed
from npucc.tools.run.tracing.settings import Tracing
from npucc.tools.studies.what_if import Recompile, what_if

# Judges a program's outputs and watched values, or returns None if it only keeps them.
Checker = Callable[[list[np.ndarray], dict[str, np.ndarray]], Check | None]


def time_program(
    program: Program,
    config: Config,
    inputs: Sequence[np.ndarray] | None = None,
    checker: Checker | None = None,
    *,
    check_hazards: bool = False,
    locate_fault: Callable[[Program, Check], Fault | None] | None = None,
    dram_trace: DramTrace | None = None,
    tracing: Tracing | None = None,
    doubles_resources: bool = False,
    recompile: Recompile | None = None,
) -> Report:
    """Time `program`. Given inputs, execute it first, and time its gathers from their values."""
    program.binary.check_runs_on(config)
    binary = program.binary if inputs is None else program.binary.launched_on(inputs)
    hazards = require_no_hazards(binary) if check_hazards else None
    seconds, check = dict(program.host_seconds), None
    if inputs is not None:
        watcher = Watcher(program.binary.manifest, program.watched)
        with timed("execute", seconds):
            execution = program.execute(inputs, watcher)
        check = checker(execution.outputs, watcher.arrays) if checker else None
        if check and not check.passed and locate_fault:
            check = replace(check, fault=locate_fault(program, check))
    with timed("simulate", seconds):
        indices = program.example_indices if inputs is None else execution.index_streams
        timing, timeline = time_binary(binary, config, indices, tracing, dram_trace)
    cycles = timing.total.cycles
    gains = what_if(program, config, cycles, indices, recompile) if doubles_resources else None
    manifest = binary.manifest
    return run_report(manifest, config, timing, check, seconds, hazards, gains, timeline)
