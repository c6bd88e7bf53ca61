"""Moves the events of an exact run onto the time line of the fast-forwarded one.

Skipped work has no events, so traces are recorded in a second, exact run. Its times are stretched
so that each layer begins and ends where the report says.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npucc.backend_sim.timing.driver import DramTrace
from npucc.backend_sim.timing.log import EventLog
from npucc.backend_sim.timing.state import SPAN


@dataclass(frozen=True)
class Alignment:
    """A piecewise linear map, through pairs of cycles at which the two runs are equally far."""

    exact_cycles: Sequence[int]
    reported_cycles: Sequence[int]

    def of_events(self, log: EventLog) -> EventLog:
        def aligned(events: np.ndarray, names: Sequence[str]) -> None:
            took_time, is_span = events["end"] > events["start"], events["kind"] == SPAN
            events["start"], events["end"] = self._map(events["start"]), self._map(events["end"])
            # An event may shrink to nothing. A command or request keeps a cycle; a span is dropped.
            has_vanished = took_time & (events["end"] == events["start"])
            events["start"][has_vanished] -= 1
            log(events[~(has_vanished & is_span)], names)

        return aligned

    def of_accesses(self, trace: DramTrace) -> DramTrace:
        def aligned(accesses: np.ndarray) -> None:
            accesses[:, 0] = self._map(accesses[:, 0])
            trace(accesses)

        return aligned

    def _map(self, cycles: np.ndarray) -> np.ndarray:
        return np.rint(np.interp(cycles, self.exact_cycles, self.reported_cycles))
