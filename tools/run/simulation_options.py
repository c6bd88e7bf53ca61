"""The options of a simulation. Importing this needs no numba."""

import re
from dataclasses import dataclass

from npucc.errors import Error
from npucc.files import PathLike
from npucc.tools.run.options import Concern, option

DEFAULT_TRACE_SLICES = 200_000


@dataclass(frozen=True, kw_only=True)
class TimingOptions(Concern):
    """How launches are timed. All the simulations that a study compares share these."""

    exact: bool = option("Simulate every event, and skip no steady state.", False)


@dataclass(frozen=True, kw_only=True)
class SimulationOptions(TimingOptions):
    """How launches are timed, and what is recorded of their course."""

    trace: PathLike | None = option("Write a timeline that Perfetto opens.")
    trace_window: str | None = option(
        "Trace only these cycles, or times: 1ms:2ms.", metavar="START:END"
    )
    trace_layers: tuple[str, ...] = option(
        "Trace only these layers, such as layer4 or '*.conv1'; repeatable.", (), metavar="PATTERN"
    )
    trace_limit: int = option(
        f"End the trace after so many slices.  [default: {DEFAULT_TRACE_SLICES}]",
        DEFAULT_TRACE_SLICES,
        limits=(1, 10**12),
    )
    timeline: bool = option("Give the report a timeline, for its page.", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        is_limited = self.trace_limit != DEFAULT_TRACE_SLICES
        if self.trace is None and (
            self.trace_window is not None or self.trace_layers or is_limited
        ):
            raise Error("A window, layers and a limit shape a trace. Give --trace FILE too.")
        self._window_ends(1.0)

    def without_records(self) -> "SimulationOptions":
        """Give the options for a simulation that is only compared with this one."""
        return SimulationOptions(**self.of(TimingOptions))

    def window_cycles(self, clock_hz: float) -> tuple[int, int | None]:
        start, end = (x if x is None else round(x) for x in self._window_ends(clock_hz))
        if end is not None and end <= (start or 0):
            raise Error(f"--trace-window {self.trace_window} holds no cycle. Make it end later.")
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
            if (
                len(ends := (":" if self.trace_window is None else self.trace_window).split(":"))
                != 2
            ):
                raise ValueError("it needs one colon")
            return [cycles(text.strip()) for text in ends]
        except ValueError as error:
            raise Error(
                f"--trace-window {self.trace_window}: {error}. Write START:END, as in 10us:25us, "
                "5000:9000 (cycles) or 1ms: (to the end)."
            ) from None
