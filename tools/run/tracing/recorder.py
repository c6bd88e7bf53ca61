"""Hands a simulation's events to the trace and the timeline that were asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npucc.backend_sim.timing.job import Job
from npucc.configs.schema import Config
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.tracing.timeline import Timeline
from npucc.tools.run.tracing.trace import Trace


class Recorder:
    """Keeps what the options ask for. If the jobs `are_chips`, the timeline is the first one's."""

    def __init__(
        self,
        options: SimulationOptions,
        jobs: Sequence[Job],
        config: Config,
        are_chips: bool = False,
    ) -> None:
        self._path, self._timed_jobs = options.trace, 1 if are_chips else len(jobs)
        self.trace = None if options.trace is None else Trace(options, jobs, config, are_chips)
        self._timeline = Timeline(jobs[: self._timed_jobs], config) if options.timeline else None
        self.log = self._log if self.trace or self._timeline else None

    def _log(self, events: np.ndarray, names: Sequence[str]) -> None:
        if self.trace:
            self.trace(events, names)
        if self._timeline:
            self._timeline(events[events["job"] < self._timed_jobs], names)

    def finish(self, cycles: int) -> dict[str, Any] | None:
        """Write the trace, and give the timeline."""
        if self.trace and self._path is not None:
            self.trace.write(self._path)
        return self._timeline.to_dict(cycles) if self._timeline else None
