"""Where a command's words go: results to standard output, everything else to standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from npucc import files, progress
from npucc.errors import Error
from npucc.tools.cli import EXIT_CHECK_FAILED, messages
from npucc.tools.cli.messages import plain_warnings
from npucc.tools.reports.terminal import plain_text

if TYPE_CHECKING:
    from npucc.tools.cli.reporting import Destinations
    from npucc.tools.reports.report import Report


@contextmanager
def working() -> Iterator[None]:
    """Show progress on a terminal, and keep what a model prints out of standard output."""
    # The stream is fixed now, since parts of the work redirect sys.stderr.
    console = Console(file=sys.stderr)
    display = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    with (
        display,
        progress.reporting(partial(_task, display)),
        redirect_stdout(sys.stderr),
        plain_warnings(),
    ):
        yield


@contextmanager
def _task(display: Progress, description: str, total: float | None) -> Iterator[progress.Advance]:
    task = display.add_task(description, total=total)
    try:
        yield partial(display.advance, task)
    finally:
        display.remove_task(task)


def show(renderable: RenderableType) -> None:
    if sys.stdout.isatty() and not isinstance(renderable, str):
        Console().print(renderable)
    else:
        print(plain_text(renderable))


def write(path: str, text: str) -> None:
    """Write to a file, or to standard output if `path` is -."""
    if path == "-":
        sys.stdout.write(text)
    else:
        files.write_text(path, text)


def deliver(report: "Report", destinations: "Destinations", shows_summary: bool = True) -> int:
    """Write and show a report, and return the exit status."""
    report = report.with_warnings(messages.shown)
    forms = (
        (destinations.json, report.to_json),
        (destinations.csv, report.to_csv),
        (destinations.html, report.to_html),
    )
    # After long work, one file that cannot be written must not cost the others.
    failures = []
    for path, form in forms:
        try:
            if path:
                write(path, form())
        except Error as error:
            failures.append(str(error))
    if shows_summary and all(path != "-" for path, _ in forms):
        show(report.summary())
    sys.stdout.flush()
    for warning in report.warnings:
        messages.show_warning(warning)
    if failures:
        raise Error("\n".join(failures))
    return 0 if report.passed else EXIT_CHECK_FAILED
