"""Running a sweep: one export for each model and its options, one compilation for each chip."""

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
from npucc.tools.run.cache import codec
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.workload import Workload
from npucc.tools.studies.sweep import work
from npucc.tools.studies.sweep.capturing import CaptureKey, capture_all, capture_key
from npucc.tools.studies.sweep.plan import Point, Sweep, points_of
from npucc.tools.studies.sweep.pools import Pool
from npucc.tools.studies.sweep.results import Outcome, sweep_report
from npucc.tools.workloads.stored import storable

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
        sources = capture_all(left, sweep.models, worked)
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


def _outcomes(
    points: Sequence[Point],
    sources: Mapping[CaptureKey, Workload | Error],
    pool: Pool,
    counts: dict[str, int],
    simulation: SimulationOptions,
) -> Iterator[tuple[Point, Outcome]]:
    """Give each point as it finishes. Timing goes before compiling, so few binaries are held."""
    groups: dict[tuple[CaptureKey, Config], list[Point]] = defaultdict(list)
    for point in points:
        try:
            source, chip = sources[capture_key(point)], point.compiled_for
            if isinstance(chip, Error):
                raise chip
            if isinstance(source, Error):
                raise source
            if source.verifier:
                source.verifier.before(chip)
            groups[capture_key(point), chip].append(point)
        except Error as error:
            yield point, error
    counts["compilations"] = len(groups)
    packed = {k: codec.encode(storable(v)) for k, v in sources.items() if isinstance(v, Workload)}
    # A task is a call, and the points that wait for it.
    waiting: deque[tuple[Callable[[], Any], list[Point]]] = deque(
        (partial(work.compile_workload, packed[key], chip, group[0].options.topology), group)
        for (key, chip), group in groups.items()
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
