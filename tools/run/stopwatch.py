"""Wall time on the host, by phase."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

HostSeconds = dict[str, float]
PHASES = ("export", "compile", "execute", "simulate")


@contextmanager
def timed(phase: str, seconds: HostSeconds) -> Iterator[None]:
    """Add the time that the block takes to `seconds[phase]`."""
    start = perf_counter()
    yield
    seconds[phase] = seconds.get(phase, 0.0) + perf_counter() - start
