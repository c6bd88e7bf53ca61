"""Compiled code: its cache, and the processes that make it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from npucc.backend_sim import sequencer
from npucc.backend_sim.jit import cache
from npucc.errors import Error
from npucc.ir import isa

KERNELS = """
from npucc.backend_sim.jit import jit

@jit
def total(values, factor) -> int:
    return factor * (values[0] + values[1])
"""
# Prints the result, how often it compiled, and whether it imported numba.
CALLER = """
import sys, numpy, kernels
from npucc.backend_sim.jit.native import NativeFunction, compile_in_child

compiled = []
NativeFunction.compile_object = lambda _, *a: compiled.append(1) or compile_in_child(*a)
print(kernels.total(numpy.array([1, 2], sys.argv[1]), 2), len(compiled), "numba" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, beside the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    cache.code_folder.cache_clear()
    yield tmp_path / "cache" / "npucc" / "engine"
    cache.code_folder.cache_clear()


def test_a_damaged_entry_is_compiled_again(folder):
    assert cache.cached("f", lambda: b"first") == cache.cached("f", lambda: b"second") == b"first"
    (path,) = folder.rglob("f.o")
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.cached("f", lambda: b"third") == cache.cached("f", lambda: b"fourth") == b"third"


def test_only_code_that_has_long_been_unused_is_deleted(folder):
    for name, days in (("old", 15), ("recent", 13)):
        (folder / name).mkdir(parents=True)
        os.utime(folder / name, (time.time() - days * 24 * 3600,) * 2)
    own = cache.code_folder()
    assert set(folder.iterdir()) == {folder / "recent", own}


def test_a_cache_that_cannot_be_written_moves_to_a_private_folder(folder, tmp_path, monkeypatch):
    Path("cache").touch()  # no folder can be made in it, even by root
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    private = tmp_path / f"npucc-{os.getuid()}"
    assert cache.code_folder().is_relative_to(private)
    private.chmod(0o777)
    cache.code_folder.cache_clear()
    with pytest.warns(UserWarning, match="compiled on every run"):
        assert [cache.cached("f", lambda c=code: c) for code in (b"a", b"b")] == [b"a", b"b"]


@pytest.mark.long
def test_parallel_runs_compile_once_for_each_type_and_never_import_numba(folder):
    Path("kernels.py").write_text(KERNELS)

    def run(*dtypes):
        commands = ([sys.executable, "-c", CALLER, dtype] for dtype in dtypes)
        runs = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
        return sorted(each.communicate()[0].strip() for each in runs)

    assert run("int64", "int64", "int8") == ["6 0 False", "6 1 False", "6 1 False"]
    assert run("int64", "int8") == ["6 0 False"] * 2
    Path("kernels.py").write_text(KERNELS.replace("factor * (", "factor + 0 + ("))
    assert run("int64") == ["5 1 False"]


@pytest.mark.long
def test_compiling_in_the_background_ends_with_its_parent_and_fills_the_cache(folder):
    script = "from npucc.backend_sim import precompile; precompile.start(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    for is_killed in (True, False):
        with subprocess.Popen([sys.executable, "-u", "-c", script], **pipes) as parent:
            parent.stdout.readline()
            children = psutil.Process(parent.pid).children()
            if is_killed:
                parent.kill()
            _, alive = psutil.wait_procs(children, timeout=3 if is_killed else 300)
            parent.kill()
        assert len(children) == 1
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
        assert cache.holds("npucc.backend_sim.timing.loop.run") != is_killed


@pytest.mark.parametrize("opcode", [len(isa.INSTRUCTIONS), -1])
def test_an_unknown_opcode_is_an_error_and_no_barrier(opcode):
    code = sequencer.tabulate([isa.Barrier(), isa.Return()])
    code.instructions[0, 0] = opcode
    state = np.zeros(sequencer.STATE_WORDS, np.int64)
    rows = np.zeros((2, sequencer.COMMAND_WORDS), np.int64)
    assert sequencer.advance_many(code, state, rows) == (0, sequencer.FAULTED)
    with pytest.raises(Error, match="Instruction 0 has an opcode"):
        raise sequencer.fault(rows[0], 0)
