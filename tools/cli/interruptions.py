"""Ending promptly and cleanly on Ctrl-C, `kill` or a closed terminal.

A signal normally becomes an exception, and the work unwinds. But Python handles none while it is in
a long native call, and a compiler's callbacks swallow exceptions, so a thread stands by to end the
process.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from npucc import files

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)
_SECONDS_TO_NOTICE = 1
_SECONDS_TO_UNWIND = 5
_MESSAGE = "npucc: interrupted"
_SHOW_CURSOR = "\x1b[?25h\n"

# A signal to a forked child is not one to this process.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


class Interrupted(BaseException):
    """The work has unwound after a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(_MESSAGE)
        self.exit_status = 128 + number


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise Interrupted after a signal, whatever a library in the block turned it into."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    watch = _Watch()
    try:
        with watch.standing_by():
            yield
    finally:
        if watch.number:
            raise Interrupted(watch.number)


class _Watch:
    def __init__(self) -> None:
        self.number, self._process = 0, os.getpid()
        self._signals = [n for n in _SIGNALS if signal.getsignal(n) in _DEFAULTS]  # mind `nohup`
        self._is_unwinding = False
        self._ended = threading.Event()
        self._earlier_hook = sys.unraisablehook

    @contextmanager
    def standing_by(self) -> Iterator[None]:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        with ExitStack() as undo:
            undo.callback(self._ended.set)
            undo.callback(os.close, writer)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            undo.callback(setattr, sys, "unraisablehook", self._earlier_hook)
            sys.unraisablehook = self._swallowed
            threading.Thread(target=self._end_if_stuck, args=[reader], daemon=True).start()
            for number in self._signals:
                undo.callback(signal.signal, number, signal.signal(number, self._unwind))
            yield

    def _unwind(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # a model's own code has forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # A second signal must not break off the cleaning up; the thread sees that it ends.
        if not self._is_unwinding:
            self.number, self._is_unwinding = number, True
            raise _Unwind

    def _swallowed(self, unraisable: Any) -> None:
        if unraisable.exc_type is _Unwind:
            self._is_unwinding = False
        elif not self.number:
            self._earlier_hook(unraisable)

    def _end_if_stuck(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as numbers:
            arrivals = iter(lambda: numbers.read(1), b"")
            number = next((byte[0] for byte in arrivals if byte[0] in self._signals), None)
            if number is None or self._ended.wait(_SECONDS_TO_NOTICE):
                return
            if self._is_unwinding and self._ended.wait(_SECONDS_TO_UNWIND):
                return
        files.discard_unfinished()
        with suppress(OSError):
            os.write(2, f"{_SHOW_CURSOR * os.isatty(2)}{_MESSAGE}\n".encode())
        os._exit(128 + number)


class _Unwind(BaseException):
    """Unwinds the work after a signal.

    Unlike KeyboardInterrupt, no library takes it for a request to do something else.
    """
