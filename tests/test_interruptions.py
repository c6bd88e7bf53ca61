"""Ctrl-C, full disks, parallel runs and read-only folders. Each runs real processes."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

NPUCC = (sys.executable, "-m", "npucc")
ENDLESS = """.config edge
.input x, f32, [8]
.output y, f32, [8]
.tile t, 64
loop r1, 0, 10000000000
  load axes=[(8)], tensor=x:f32[1], tile=t:f32[1]
end
return
"""
# Runs a command line, and makes the file `busy` when the task of the given name begins.
ANNOUNCING = """
import sys
from pathlib import Path
from npucc import progress
from npucc.tools.cli import main

def announced(description, total=None, task=progress.task):
    if description.startswith(sys.argv[1]):
        Path("busy").touch()
    return task(description, total)

progress.task = announced
sys.exit(main(sys.argv[2:]))
"""


def start(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(words, text=True, start_new_session=True, **pipes | options)


def interrupt(process, after_seconds=0.3):
    """Ctrl-C, as a terminal sends it to the whole group. The process has no other way to end."""
    try:
        while not Path("busy").exists() and process.poll() is None:
            time.sleep(0.02)
        time.sleep(after_seconds)
        assert process.poll() is None, process.communicate()
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=30)
    finally:
        process.kill()
    assert (process.returncode, out, err.strip()) == (130, "", "npucc: interrupted")
    assert not list(Path().glob(".npucc-*"))
    _, alive = psutil.wait_procs(children, timeout=2)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


@pytest.fixture
def binary(cli):
    def assemble(text):
        Path("p.s").write_text(text)
        assert cli("as", "p.s", "-o", "p.npu").status == 0

    return assemble


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("Timing", ("--dram-trace", "old.txt")),
        ("Executing", ("--inputs", "in.npz")),
        pytest.param("Checking", ("--check-hazards",), marks=pytest.mark.long),
    ],
)
def test_ctrl_c_stops_a_simulation_and_keeps_old_files(binary, task, options):
    binary(ENDLESS)
    np.savez("in.npz", x=np.zeros(8, np.float32))
    for name in ("old.json", "old.txt"):
        Path(name).write_text("old")
    words = ("sim", "p.npu", "--json", "old.json", *options)
    interrupt(start(sys.executable, "-c", ANNOUNCING, task, *words))
    assert Path("old.json").read_text() == Path("old.txt").read_text() == "old"


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "line"),
    [
        ("Export", "compile resnet50 -o out.npu"),
        ("Schedul", "compile resnet50 --no-weights --autotune -o out.npu"),
        ("Sweep", "sweep resnet50 --vary array.rows=16,32,64,128 -j 2"),
    ],
)
def test_ctrl_c_stops_compiling_and_sweeping(cli, task, line):
    interrupt(start(sys.executable, "-c", ANNOUNCING, task, *line.split()))
    assert not Path("out.npu").exists()


@pytest.mark.long
def test_ctrl_c_stops_the_first_run_while_the_simulator_is_compiled(binary):
    binary(ENDLESS)
    cold = os.environ | {"NUMBA_CACHE_DIR": "cold"}
    interrupt(start(sys.executable, "-c", ANNOUNCING, "Timing", "sim", "p.npu", env=cold), 5)


STUBBORN = """
import ctypes, hashlib, sys, time
from pathlib import Path
from npucc import files
from npucc.tools.cli import main, npucc

def native():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

def swallowed():
    ctypes.CFUNCTYPE(None)(lambda: time.sleep(1000))()
    time.sleep(1000)

def disguised():
    try:
        time.sleep(1000)
    except BaseException:
        raise ImportError from None

@npucc.command()
def work():
    with files.atomic_write("out"):
        Path("busy").touch()
        globals()[sys.argv[1]]()

sys.exit(main(["work"]))
"""


@pytest.mark.parametrize("how", ["native", "swallowed", "disguised"])
def test_ctrl_c_stops_code_that_does_not_listen(cli, how):
    interrupt(start(sys.executable, "-c", STUBBORN, how))
    assert os.listdir() == ["busy"]


def with_room(size_bytes, *words):
    """No file can grow beyond `size_bytes`, as on a disk that is full."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, size_bytes))

    process = start(*words, preexec_fn=limit)
    out, err = process.communicate(timeout=600)
    return process.returncode, out, err


def test_a_full_disk_is_noticed_before_the_work(binary):
    binary(ENDLESS)
    Path("old.json").write_text("old")
    status, _, err = with_room(0, *NPUCC, "sim", "p.npu", "--json", "old.json")
    assert (status, err) == (2, "npucc: error: Cannot write old.json: file too large.\n")
    assert Path("old.json").read_text() == "old"


def test_a_disk_that_fills_later_costs_no_other_result(binary, cli):
    binary(ENDLESS.replace("10000000000", "2"))
    Path("old.html").write_text("old")
    status, out, err = with_room(
        8192, *NPUCC, "sim", "p.npu", "--html", "old.html", "--csv", "a.csv"
    )
    assert status == 2
    assert err.endswith("npucc: error: Cannot write old.html: file too large.\n")
    assert "cycles" in out
    assert sorted(os.listdir()) == ["a.csv", "old.html", "p.npu", "p.s"]
    assert Path("old.html").read_text() == "old"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output_is_an_error():
    with open("/dev/full", "w") as full:
        process = start(*NPUCC, "config", "edge", stdout=full)
    assert process.communicate()[1].endswith("Cannot write the output: no space left on device.\n")
    assert process.returncode == 2


@pytest.mark.long
def test_parallel_runs_leave_one_whole_report(binary):
    binary(ENDLESS.replace("10000000000", "2"))
    runs = [start(*NPUCC, "sim", "p.npu", "--json", "r.json") for _ in range(3)]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [("", 0)] * 3
    assert json.loads(Path("r.json").read_text())["cycles"] > 0
    assert sorted(os.listdir()) == ["p.npu", "p.s", "r.json"]
