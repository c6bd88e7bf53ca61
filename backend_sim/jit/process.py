"""Starts the processes that compile. Each ends when its parent does, however the parent ends."""

import os
import subprocess
import sys
import threading
from typing import Any

from npucc.errors import Error

# The parent holds the other end of a pipe that nobody writes to. Its end closes it.
_BOOTSTRAP = """
import importlib, os, sys, threading
_, module, pipe, *sys.path[:] = sys.argv
threading.Thread(target=lambda: (os.read(int(pipe), 1), os._exit(1)), daemon=True).start()
importlib.import_module(module).main()
sys.stdout.flush()
os._exit(0)
"""


def run(module: str, request: bytes) -> bytes:
    """Run a module's `main` on `request` as its standard input, and return its output."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    child, lifeline = _start(module, **pipes)
    with child:
        try:
            output, errors = child.communicate(request)
        finally:
            child.kill()
            os.close(lifeline)
    if child.returncode < 0:
        raise Error(
            f"The process that compiles the simulator was ended by signal {-child.returncode}. "
            "Check that 1 GB of memory is free, and try again."
        )
    if child.returncode:
        raise RuntimeError(f"Compiling the simulator failed:\n{errors.decode(errors='replace')}")
    return output


def run_in_background(module: str) -> None:
    """Run a module's `main` without waiting for it. Whether it succeeds is not looked at."""
    nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    child, lifeline = _start(module, **nowhere)

    def reap() -> None:
        child.wait()
        os.close(lifeline)

    threading.Thread(target=reap, daemon=True).start()


def _start(module: str, **streams: Any) -> tuple["subprocess.Popen[bytes]", int]:
    """Start a child in a session of its own, so that Ctrl-C reaches only the parent."""
    watched, lifeline = os.pipe()
    command = [sys.executable, "-c", _BOOTSTRAP, module, str(watched), *map(str, sys.path)]
    try:
        child = subprocess.Popen(command, pass_fds=[watched], start_new_session=True, **streams)
    except BaseException:
        os.close(lifeline)
        raise
    finally:
        os.close(watched)
    return child, lifeline
