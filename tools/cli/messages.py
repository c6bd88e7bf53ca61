"""How warnings reach the terminal, and from there the report."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

shown: list[str] = []  # by the command that is running


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning as one line on standard error."""
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        yield


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Show a warning, unless this command has shown it already."""
    if str(message) not in shown:
        shown.append(str(message))
        printable = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(message))
        print(f"npucc: warning: {''.join(printable)}", file=sys.stderr)
