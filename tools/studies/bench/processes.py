"""Running one command, and ending everything that it started."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from npucc import files

_GRACE_SECONDS = 1  # between asking processes to end and killing them


def run_process(
    words: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    logs: Sequence[Path],
    timeout_seconds: float | None,
) -> int:
    """Run a command into `logs`, and return its exit status. Raises TimeoutExpired."""
    out, err = logs
    with files.os_errors("write", out), out.open("wb") as stdout, err.open("wb") as stderr:
        try:
            process = subprocess.Popen(
                words,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        except OSError as error:
            raise ValueError(f"cannot start '{words[0]}': {str(error.strerror).lower()}") from None
    try:
        return process.wait(timeout_seconds)
    finally:
        _end_tree(process)


def _end_tree(process: subprocess.Popen[bytes]) -> None:
    """End a process and all its descendants.

    Its group holds the descendants that were orphaned, and its tree those that left it.
    """
    tree = []
    try:
        if process.poll() is None:
            with suppress(psutil.Error):
                tree = psutil.Process(process.pid).children(recursive=True)
            _signal(process, tree, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
    finally:
        _signal(process, tree, signal.SIGKILL)
        process.wait()


def _signal(process: subprocess.Popen[bytes], tree: Sequence[psutil.Process], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
    for descendant in tree:
        with suppress(psutil.Error):
            descendant.send_signal(number)
