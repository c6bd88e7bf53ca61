"""Running a search: rounds of trials, each of which times every model on one chip."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace

from npucc import progress
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.tools.reports.energy import area
from npucc.tools.reports.report import Report
from npucc.tools.studies.search.goal import Goal
from npucc.tools.studies.search.proposer import Proposer, ordered
from npucc.tools.studies.search.report import search_report
from npucc.tools.studies.sweep.grid import Position
from npucc.tools.studies.sweep.plan import Planner, Point, Sweep
from npucc.tools.studies.sweep.pools import Pool
from npucc.tools.studies.sweep.results import row_of
from npucc.tools.studies.sweep.running import PointRunner
from npucc.tools.studies.sweep.saving import RowFiles

MAX_TRIALS = 2000  # the optimiser's time for a trial grows with the trials before it


def run_search(
    sweep: Sweep,
    goal: Goal,
    trials: int,
    pool: AbstractContextManager[Pool],
    row_files: RowFiles,
) -> Report:
    """Try up to `trials` chips. The same seed takes the same path, so saved rows are found."""
    if type(trials) is not int or not 1 <= trials <= MAX_TRIALS:
        raise Error(f"--trials must be a whole number from 1 to {MAX_TRIALS:,}, not {trials!r}.")
    sweep = replace(sweep, grid=ordered(sweep.grid))
    screen = _Screen(planner := Planner(sweep), goal.limits.get("area", math.inf))
    proposer = Proposer(sweep.grid, screen.excess, sweep.options.seed)
    tried: list[list[Point]] = []

    def report(is_complete: bool) -> Report:
        return search_report(sweep, goal, trials, tried, runner.done, runner.host, is_complete)

    with (
        PointRunner(sweep, pool, row_files, lambda: report(False)) as runner,
        progress.task("Searching", trials * len(sweep.models)) as advance,
    ):
        while len(tried) < trials:
            proposed: list[Position] = []
            while len(proposed) < min(_round_size(len(tried)), trials - len(tried)):
                if (position := proposer.ask()) is None:
                    break
                proposed.append(position)
            if not proposed:
                break
            chips = [planner.points_at(position) for position in proposed]
            tried += chips
            runner.run([point for points in chips for point in points], advance)
            for position, points in zip(proposed, chips, strict=True):
                row = goal.judged([row_of(point, runner.done[point.id]) for point in points])
                excesses = goal.excesses(row) if row["status"] == "ok" else {}
                proposer.tell(position, row["objective"], excesses)
        if not tried:
            raise screen.why_none_passed()
        return report(True)


def _round_size(trials_done: int) -> int:
    """Give the trials that run side by side. The number of workers must not change the result."""
    return max(4, trials_done // 10)


class _Screen:
    """Rules out, without a simulation, the chips that are not valid or are too large."""

    def __init__(self, planner: Planner, most_mm2: float) -> None:
        self._planner, self._most_mm2 = planner, most_mm2
        self._least_mm2, self._error = math.inf, Error()

    def excess(self, position: Position) -> float:
        chip = self._planner.chip_at(position)
        if not isinstance(chip, Config):
            self._error = chip
            return math.inf
        self._least_mm2 = min(self._least_mm2, area_mm2 := area(chip)["total_mm2"])
        return max(area_mm2 / self._most_mm2 - 1, 0)

    def why_none_passed(self) -> Error:
        if self._least_mm2 == math.inf:
            return Error(f"No point of the search is a valid chip. One of them: {self._error}")
        return Error(
            f"No chip is within --limit area={self._most_mm2:g}; the smallest has "
            f"{self._least_mm2:,.4g} mm². Raise the limit, or add smaller values to --vary."
        )
