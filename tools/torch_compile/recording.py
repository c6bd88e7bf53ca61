"""Adding up the time of everything that `torch.compile` runs on the simulated chip."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from typing import Any

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.job import Job
from npucc.backend_sim.timing.results import Counts, JobTiming
from npucc.errors import Error
from npucc.tools.reports.report import Report
from npucc.tools.reports.run import run_report
from npucc.tools.run.program import Program
from npucc.tools.run.simulation import Result, simulate
from npucc.tools.run.stopwatch import PHASES, HostSeconds, timed
from npucc.tools.run.system import System

# Not a context variable: autograd may run a backward graph on another thread.
_OPEN: list["Recording"] = []


class Recording:
    """The graphs that ran inside `with npucc.record() as recording:`."""

    def __init__(self) -> None:
        self._runs: list[tuple[Program, JobTiming]] = []
        self._seconds: list[HostSeconds] = []

    def report(self) -> Report:
        """Report on all of them as run back to back. `graphs` gives each one's share."""
        calls = Counter(program for program, _ in self._runs)
        if not calls:
            raise Error(
                "Nothing ran on the simulated chip. Call what torch.compile(module, "
                'backend="npucc") returns inside the `with npucc.record()` block.'
            )
        first, *others = (program.binary for program in calls)
        if any(other.config != first.config for other in others):
            raise Error("The recorded graphs ran on different chips. Record each chip apart.")
        manifests = [program.binary.manifest for program, _ in self._runs]
        sizes = ("dram_bytes", "constant_bytes", "scratchpad_bytes", "shared_bytes")
        manifest = first.manifest.model_copy(
            update={"layers": tuple(layer for each in manifests for layer in each.layers)}
            | {size: max(getattr(each, size) for each in manifests) for size in sizes}
        )
        timing = _back_to_back([timing for _, timing in self._runs])
        parts = [*self._seconds, *(program.host_seconds for program in calls)]
        seconds = {phase: sum(part.get(phase, 0.0) for part in parts) for phase in PHASES}
        graphs = [
            {"calls": count, "cycles": sum(t.total.cycles for p, t in self._runs if p is program)}
            for program, count in calls.items()
        ]
        jobs = [Job(Launch(replace(first, manifest=manifest)))]
        return run_report(Result(System(first.config), jobs, [timing]), seconds, graphs=graphs)


@contextmanager
def record() -> Iterator[Recording]:
    """Time each graph that `torch.compile(..., backend="npucc")` runs in this block."""
    recording = Recording()
    _OPEN.append(recording)
    try:
        yield recording
    finally:
        _OPEN.remove(recording)


def note_run(program: Program, launch: Launch, seconds: HostSeconds) -> None:
    """Time a run that was just executed, if anyone is recording."""
    if not _OPEN:
        return
    with timed("simulate", seconds):
        (timing,) = simulate(program.system, [Job(launch)]).timings
        assert isinstance(timing, JobTiming)
    for recording in _OPEN:
        recording._runs.append((program, timing))
        recording._seconds.append(seconds)


def _back_to_back(timings: Sequence[JobTiming]) -> JobTiming:
    layers: list[Counts] = []
    now = 0
    for timing in timings:
        layers += (
            replace(layer, start_cycle=now + layer.start_cycle, end_cycle=now + layer.end_cycle)
            for layer in timing.layers
        )
        now += timing.total.end_cycle
    total = reduce(_sum, (timing.total for timing in timings))
    return replace(timings[0], total=total, layers=tuple(layers))


def _sum(first: Any, second: Any) -> Any:
    """Add two counters, or two records or tables of them."""
    if is_dataclass(first):
        names = [field.name for field in fields(first)]
        return type(first)(*(_sum(getattr(first, n), getattr(second, n)) for n in names))  # type: ignore[misc]
    if isinstance(first, Mapping):
        return {key: _sum(first.get(key, 0), second.get(key, 0)) for key in {**first, **second}}
    return first + second
