"""Running a sweep: one export for each model and its options, one compilation for each chip."""

import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from functools import partial
from time import monotonic
from typing import Any

from npucc import progress
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.tools.reports.report import Report
from npucc.tools.run.options import Options
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.studies.sweep import work
from npucc.tools.studies.sweep.plan import Point, Sweep, points_of
from npucc.tools.studies.sweep.pools import Pool
from npucc.tools.studies.sweep.results import Outcome, sweep_report
from npucc.tools.workloads.named import capture_named

Sources = Mapping[tuple[str, Options], bytes | Error]


# Saving rewrites every row, so a long sweep spaces the saves by this many times what one takes.
_WORK_PER_SAVE = 20


def run_sweep(
    sweep: Sweep,
    pool: AbstractContextManager[Pool],
    earlier: Mapping[str, Outcome],
    save: Callable[[Report], None],
) -> Report:
    """Run the points that are not in `earlier`. `save` gets the rows so far as they finish."""
    points = points_of(sweep)
    done = {point.id: earlier[point.id] for point in points if point.id in earlier}
    left = list({point.id: point for point in points if point.id not in done}.values())
    host = {"resumed": len(done), "exports": 0, "compilations": 0}
    if not left:
        return sweep_report(sweep, points, done, host)
    with pool as workers:
        worked = {p.model for p in points if isinstance(done.get(p.id), Mapping)}
        sources = _export(left, worked)
        host["exports"], next_save = len(sources), 0.0
        try:
            with progress.task("Sweeping", len(left)) as advance, progress.reporting(None):
                for point, outcome in _outcomes(left, sources, workers, host, sweep.simulation):
                    done[point.id] = outcome
                    advance()
                    if (now := monotonic()) >= next_save:
                        save(sweep_report(sweep, points, done, host))
                        next_save = now + _WORK_PER_SAVE * (monotonic() - now)
        except BaseException:
            if len(done) > host["resumed"]:
                save(sweep_report(sweep, points, done, host))
            raise
    return sweep_report(sweep, points, done, host)


def _export(points: Sequence[Point], known_good: set[str]) -> Sources:
    """A model that fails with all its options is a mistake, unless it is `known_good`."""
    sources: dict[tuple[str, Options], bytes | Error] = {}
    for model, options in dict.fromkeys((p.model, p.options) for p in points):
        try:
            sources[model, options] = pickle.dumps(capture_named(model, options).without_values())
        except Error as error:
            sources[model, options] = error
    good = known_good | {model for (model, _), each in sources.items() if isinstance(each, bytes)}
    for (model, _), source in sources.items():
        if isinstance(source, Error) and model not in good:
            raise source
    return sources


def _outcomes(
    points: Sequence[Point],
    sources: Sources,
    pool: Pool,
    counts: dict[str, int],
    simulation: SimulationOptions,
) -> Iterator[tuple[Point, Outcome]]:
    """Each point as it finishes. Timing goes before compiling, so that few binaries are held."""
    groups: dict[tuple[bytes, Config], list[Point]] = defaultdict(list)
    for point in points:
        source = sources[point.model, point.options]
        if isinstance(point.compiled_for, Error):
            yield point, point.compiled_for
        elif isinstance(source, Error):
            yield point, source
        else:
            groups[source, point.compiled_for].append(point)
    counts["compilations"] = len(groups)
    # A task is a call, and the points that wait for it.
    waiting: deque[tuple[Callable[[], Any], list[Point]]] = deque(
        (partial(work.compile_workload, source, chip), group)
        for (source, chip), group in groups.items()
    )
    running: dict[Future, list[Point]] = {}
    while waiting or running:
        most = max(2 * pool.width(), 1)
        while waiting and len(running) < most:
            call, group = waiting.popleft()
            running[pool.executor.submit(call)] = group
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            group, result = running.pop(future), future.result()
            if isinstance(result, bytes):
                timings = [
                    (partial(work.time_binary, result, p.chip, simulation), [p])
                    for p in group
                    if isinstance(p.chip, Config)
                ]
                waiting.extendleft(reversed(timings))
            else:
                yield from ((point, result) for point in group)
