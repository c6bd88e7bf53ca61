"""Running a sweep: one export for each model and its options, one compilation for each chip."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from time import monotonic
from typing import Any

from npucc import progress
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.tools.reports.report import Report
from npucc.tools.run.cache import codec
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.workload import Workload
from npucc.tools.studies.serving.options import Serving
from npucc.tools.studies.serving.requests import Request
from npucc.tools.studies.serving.study import Arrivals
from npucc.tools.studies.sweep import work
from npucc.tools.studies.sweep.capturing import CaptureKey, capture_all, capture_key
from npucc.tools.studies.sweep.plan import Point, Sweep, points_of
from npucc.tools.studies.sweep.pools import Pool
from npucc.tools.studies.sweep.results import Outcome, sweep_report
from npucc.tools.studies.sweep.saving import RowFiles
from npucc.tools.workloads.stored import storable

# Saving rewrites every row, so a long sweep spaces the saves by this many times what one takes.
_WORK_PER_SAVE = 20


def run_sweep(
    sweep: Sweep,
    pool: AbstractContextManager[Pool],
    row_files: RowFiles,
) -> Report:
    """Run the points that the files do not hold yet."""
    points = points_of(sweep)

    def report() -> Report:
        return sweep_report(sweep, points, runner.done, runner.host)

    with PointRunner(sweep, pool, row_files, report) as runner:
        with progress.task("Sweeping", len(points)) as advance:
            runner.run(points, advance)
        return report()


class PointRunner(ExitStack):
    """Runs points on a pool, which it starts once one needs it. It saves as they finish."""

    def __init__(
        self,
        sweep: Sweep,
        pool: AbstractContextManager[Pool],
        row_files: RowFiles,
        report: Callable[[], Report],
    ) -> None:
        super().__init__()
        self.done: dict[str, Outcome] = {}  # by the id of the point
        self.host = {"resumed": 0, "exports": 0, "compilations": 0}
        self._sweep, self._pool, self._earlier = sweep, pool, row_files.earlier()
        self._save = lambda: row_files.save(report())
        self._sources: dict[CaptureKey, Workload | Error] = {}
        self._good_models: set[str] = set()
        self._next_save = 0.0

    @cached_property
    def _workers(self) -> Pool:
        return self.enter_context(self._pool)

    def run(self, points: Sequence[Point], advance: progress.Advance) -> None:
        new = {point.id: point for point in points if point.id not in self.done}
        for point in new.values():
            if (outcome := self._earlier.get(point.id)) is not None:
                self.done[point.id] = outcome
                self.host["resumed"] += 1
                self._good_models |= {point.model} if isinstance(outcome, Mapping) else set()
        left = [point for point in new.values() if point.id not in self.done]
        advance(len(points) - len(left))
        if not left:
            return
        workers, simulation = self._workers, self._sweep.simulation
        self._capture([point for point in left if capture_key(point) not in self._sources])
        try:
            with progress.reporting(None):
                for point, outcome in _outcomes(
                    left, self._sources, workers, self.host, simulation
                ):
                    self.done[point.id] = outcome
                    advance(1)
                    if (now := monotonic()) >= self._next_save:
                        self._save()
                        self._next_save = now + _WORK_PER_SAVE * (monotonic() - now)
        except BaseException:
            if len(self.done) > self.host["resumed"]:
                self._save()
            raise

    def _capture(self, points: Sequence[Point]) -> None:
        sources = capture_all(points, self._sweep.models, self._good_models)
        self._sources |= sources
        self._good_models |= {key[0] for key, each in sources.items() if isinstance(each, Workload)}
        self.host["exports"] += len(sources)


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
    counts["compilations"] += len(groups)
    needed = {key: source for key, _ in groups if isinstance(source := sources[key], Workload)}
    packed = {key: codec.encode(storable(source)) for key, source in needed.items()}
    files_read: dict[int | None, Sequence[Request] | None] = {}  # workers have no user's files

    def loads(point: Point) -> Arrivals:
        serving = point.serving or Serving()
        if serving.num_prompts not in files_read:
            files_read[serving.num_prompts] = Arrivals.of(serving, 0, is_held=True).held
        return Arrivals(serving, point.options.seed, files_read[serving.num_prompts])

    # A task is a call, and the points that wait for it.
    waiting: deque[tuple[Callable[[], Any], list[Point]]] = deque()
    for (key, chip), group in groups.items():
        task = packed[key], chip, group[0].options.topology
        if not group[0].serving:
            waiting.append((partial(work.compile_workload, *task), group))
        for point in (each for each in group if each.serving):
            arrivals = loads(point)
            waiting.append((partial(work.serve, *task, arrivals, simulation.exact), [point]))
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
