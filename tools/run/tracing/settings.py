"""What is to be kept of a simulation's course, and simulating so. Importing this needs no numba."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from npucc import files
from npucc.errors import Error

if TYPE_CHECKING:
    import numpy as np

    from npucc.backend_sim.timing.engine import DramTrace, Job, TimeSlicing, Timing
    from npucc.configs.schema import Config

DEFAULT_MAX_SLICES = 200_000


@dataclass(frozen=True)
class Tracing:
    path: files.PathLike | None = None  # of a trace for Perfetto; the next three shape it
    window: str | None = None
    layers: tuple[str, ...] = ()
    max_slices: int = DEFAULT_MAX_SLICES
    timeline: bool = False  # whether the report gets one

    def __post_init__(self) -> None:
        is_shaped = self.window is not None or self.layers or self.max_slices != DEFAULT_MAX_SLICES
        if is_shaped and self.path is None:
            raise Error("A window, layers and a limit shape a trace. Give --trace FILE too.")
        self._window_ends(1.0)

    def window_cycles(self, clock_hz: float) -> tuple[int, int | None]:
        start, end = (x if x is None else round(x) for x in self._window_ends(clock_hz))
        if end is not None and end <= (start or 0):
            raise Error(f"--trace-window {self.window} holds no cycle. Make it end later.")
        return min(start or 0, 2**60), end

    def _window_ends(self, clock_hz: float) -> list[float | None]:
        from npucc.configs.units import DURATION

        def cycles(text: str) -> float | None:
            if whole := re.fullmatch(r"(\d[\d_]*) *(cycles?)?", text, re.ASCII):
                return int(whole[1].replace("_", ""))
            if text and (text.startswith("-") or not text[-1].isalpha()):
                raise ValueError(f"'{text}' is no whole number of cycles and no time from 0 on")
            return DURATION.parse(text) * clock_hz if text else None

        try:
            if len(ends := (":" if self.window is None else self.window).split(":")) != 2:
                raise ValueError("it needs one colon")
            return [cycles(text.strip()) for text in ends]
        except ValueError as error:
            raise Error(
                f"--trace-window {self.window}: {error}. Write START:END, as in 10us:25us, "
                "5000:9000 (cycles) or 1ms: (to the end)."
            ) from None


def simulate_traced(
    jobs: Sequence["Job"],
    config: "Config",
    tracing: Tracing | None,
    slicing: "TimeSlicing | None" = None,
    dram_trace: "DramTrace | None" = None,
) -> tuple["Timing", dict[str, Any] | None]:
    """Time the jobs and write their trace. Also returns the report's timeline, if one is wanted."""
    from npucc.backend_sim.timing.engine import simulate

    recorder = Recorder(tracing, jobs, config)
    timing = simulate(jobs, config, slicing, dram_trace, recorder.log)
    return timing, recorder.finish(timing.cycles)


class Recorder:
    """Keeps what `tracing` asks for. If the jobs `are_chips`, the timeline is the first one's."""

    def __init__(
        self,
        tracing: Tracing | None,
        jobs: Sequence["Job"],
        config: "Config",
        are_chips: bool = False,
    ) -> None:
        from npucc.tools.run.tracing.timeline import Timeline
        from npucc.tools.run.tracing.trace import Trace

        tracing = tracing or Tracing()
        self._path, self._timed_jobs = tracing.path, 1 if are_chips else len(jobs)
        self.trace = None if tracing.path is None else Trace(tracing, jobs, config, are_chips)
        self._timeline = Timeline(jobs[: self._timed_jobs], config) if tracing.timeline else None
        self.log = self._log if self.trace or self._timeline else None

    def _log(self, events: "np.ndarray", names: Sequence[str]) -> None:
        if self.trace:
            self.trace(events, names)
        if self._timeline:
            self._timeline(events[events["job"] < self._timed_jobs], names)

    def finish(self, cycles: int) -> dict[str, Any] | None:
        """Write the trace, and give the timeline."""
        if self.trace and self._path is not None:
            self.trace.write(self._path)
        return self._timeline.to_dict(cycles) if self._timeline else None
