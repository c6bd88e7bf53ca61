"""Which position of a grid to try next: the new one nearest to what Optuna suggests."""

import heapq
import math
import random
from collections.abc import Callable, Iterator, Mapping
from functools import cache

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from npucc.tools.studies.sweep.grid import Grid, GridAxis, Position, magnitude

MOST_LOOKED_AT = 5000  # positions, in the hunt for one trial


def ordered(grid: Grid) -> Grid:
    """Sort the values of each axis that has sizes, so that neighbours are alike."""
    return Grid(
        tuple(
            GridAxis(axis.keys, tuple(sorted(axis.values, key=lambda v: magnitude(v) or 0)))
            if _has_sizes(axis)
            else axis
            for axis in grid.axes
        )
    )


def _has_sizes(axis: GridAxis) -> bool:
    return None not in map(magnitude, axis.values)


class Proposer:
    """Proposes each position of an ordered grid at most once.

    `excess` says, without a simulation, how far a position is from being allowed; 0 allows it.
    """

    def __init__(self, grid: Grid, excess: Callable[[Position], float], seed: int) -> None:
        self._axes, self._excess, self._random = grid.axes, cache(excess), random.Random(seed)
        self._space: dict[str, BaseDistribution] = {
            str(number): IntDistribution(0, len(axis.values) - 1)
            if _has_sizes(axis)
            else CategoricalDistribution(range(len(axis.values)))
            for number, axis in enumerate(grid.axes)
        }
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        self._trials: dict[Position, optuna.Trial] = {}

    def ask(self) -> Position | None:
        """Give a position to try, or None if no further one is found."""
        suggestion = self._study.ask(self._space)
        self._study.tell(suggestion, state=optuna.trial.TrialState.FAIL)  # the sampler ignores it
        position = self._nearest_new(tuple(suggestion.params[name] for name in self._space))
        if position is not None:
            self._study.enqueue_trial(dict(zip(self._space, position, strict=True)))
            self._trials[position] = self._study.ask(self._space)
        return position

    def tell(
        self, position: Position, objective: float | None, excesses: Mapping[str, float]
    ) -> None:
        """Take a trial's result. One that could not be run has no objective."""
        trial = self._trials[position]
        for name, excess in {**excesses, "runs": float(objective is None)}.items():
            trial.set_constraint(name, excess)
        self._study.tell(trial, math.inf if objective is None else objective)

    def _nearest_new(self, start: Position) -> Position | None:
        """Walk outwards from `start`, and downhill wherever positions are not allowed."""
        seen, frontier = {start}, [(self._excess(start), 0, 0.0, start)]
        while frontier and len(seen) < MOST_LOOKED_AT + len(self._trials):
            excess, steps, _, position = heapq.heappop(frontier)
            if not excess and position not in self._trials:
                return position
            for near in self._neighbours(position):
                if near not in seen:
                    seen.add(near)
                    entry = self._excess(near), steps + 1, self._random.random(), near
                    heapq.heappush(frontier, entry)
        return None

    def _neighbours(self, position: Position) -> Iterator[Position]:
        for number, (axis, at) in enumerate(zip(self._axes, position, strict=True)):
            is_ordered = isinstance(self._space[str(number)], IntDistribution)
            for other in (at - 1, at + 1) if is_ordered else range(len(axis.values)):
                if 0 <= other < len(axis.values):
                    yield (*position[:number], other, *position[number + 1 :])
