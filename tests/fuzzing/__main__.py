"""Fuzz the readers of files: `python -m tests.fuzzing [--inputs N] [--seed S] [TARGET ...]`.

An input must be read, or refused with npucc.Error, in a few seconds and under a memory cap. Any
other is a find, which is kept in --keep. With NUMBA_BOUNDSCHECK=1, compiled code checks indices.
"""

import argparse
import faulthandler
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import chdir
from pathlib import Path
from random import Random
from time import process_time

from npucc import Error
from tests.fuzzing.targets import TARGETS, CutOff, run, sound_binaries

MEMORY_CAP_BYTES = 4 * 2**30
SLOW_SECONDS = 5


def cut_off(*_):
    raise CutOff


def attempt(read, path):
    """`read`, `refused`, or else what went wrong and where."""
    start = process_time()
    try:
        read(path)
        outcome = "read"
    except Error:
        outcome = "refused"
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = [f for f in frames if "site-packages" not in f.filename or "npucc" in f.filename][
            -1
        ]
        return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}", str(error)
    return ("slow" if process_time() - start > SLOW_SECONDS else outcome), ""


def fuzz(name, inputs, seed, keep):
    """How many inputs had each outcome."""
    outcomes, start = Counter(), process_time()
    for number in range(inputs):
        path, data, read = TARGETS[name](Random(f"{name} {seed} {number}"))
        Path(path).write_bytes(data)
        faulthandler.dump_traceback_later(120, exit=True)  # native code ignores other timers
        outcome, message = attempt(read, path)
        outcomes[outcome] += 1
        if outcome not in ("read", "refused") and outcomes[outcome] == 1:
            print(f"{name} input {number}: {outcome}: {message[:300]}", flush=True)
            if keep:
                (keep / f"{seed}-{number}-{path}").write_bytes(data)
    counts = f"{outcomes['read']:>8} read{outcomes['refused']:>8} refused"
    print(f"{name:<10}{counts}{process_time() - start:>8.1f} s", flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--inputs", type=int, default=2000, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=lambda name: Path(name).resolve(), help="a folder for finds")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    signal.signal(signal.SIGVTALRM, cut_off)
    for binary in sound_binaries():
        run(binary, seconds=0)  # with no limit, since it may have to compile the simulator
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in arguments.targets or TARGETS:
            outcomes += fuzz(name, arguments.inputs, arguments.seed, arguments.keep)
    finds = outcomes.total() - outcomes["read"] - outcomes["refused"]
    print(f"{outcomes.total()} inputs, {finds} finds")
    return bool(finds)


sys.exit(main())
