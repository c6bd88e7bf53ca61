"""Progress of long work. Library code announces it; nothing shows unless a reporter is set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[float], None]
"""Called with the amount of work done since the last call."""

Reporter = Callable[[str, float | None], AbstractContextManager[Advance]]
"""Shows one task, given its description and its total (None if unknown), while it is entered."""

_reporter: ContextVar[Reporter | None] = ContextVar("npucc_progress_reporter", default=None)


@contextmanager
def task(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Announce long work: `with task("Timing", total=n) as advance:`, then `advance(amount=1)`."""
    reporter = _reporter.get()
    with reporter(description, total) if reporter else nullcontext() as report:

        def advance(amount: float = 1) -> None:
            if report is not None:
                report(amount)

        yield advance


@contextmanager
def reporting(reporter: Reporter | None) -> Iterator[None]:
    """Send the tasks begun in this block to `reporter`; None silences them."""
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)
