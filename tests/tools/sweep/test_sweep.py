import csv
import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from npucc.tools.studies.sweep import work

GRID = ("--vary", "array.rows=16,32", "--vary", "clock=1GHz,1.5GHz,2GHz")
SMALL = ("sweep", "gemm:96x64x80", "-c", "edge", "-j", "1")


def swept(cli, *arguments):
    result = cli(*arguments, "--json", "-")
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_it_exports_once_and_may_compile_only_for_each_architecture(cli):
    report = swept(cli, *SMALL, *GRID, "--reuse-binaries")
    assert "--reuse-binaries" in report["warnings"][0] and not report["recompile"]
    assert report["host"] == {"resumed": 0, "exports": 1, "compilations": 2}
    assert [(row["array.rows"], row["clock"]) for row in report["rows"]] == [
        (rows, clock) for rows in ("16", "32") for clock in ("1GHz", "1.5GHz", "2GHz")
    ]
    narrow, wide = ([row["seconds"] for row in report["rows"][n : n + 3]] for n in (0, 3))
    assert narrow[0] > narrow[1] > narrow[2] and narrow[0] > wide[0] > wide[1] > wide[2]


@pytest.mark.parametrize(
    ("model", "varied"),
    [
        ("gemm:512x768x768 --dtype=int8", "scratchpad.size=64KiB,512KiB dram.channels=1"),
        ("gemm:96x64x80 --recompile --exact", "array.rows=8,32 clock=2GHz"),
        (
            "loss.py:f --train --chips=2 --set=topology.link.latency=0s",
            "links.bandwidth=1GB/s,9GB/s",
        ),
        pytest.param(
            "bert-base --dtype=int8",
            "scratchpad.size=512KiB,2MiB dram.channels=1",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_row_equals_a_separate_run(cli, model, varied):
    Path("loss.py").write_text(
        "import torch\n"
        "class Loss(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x).sum()\n"
        "def f(): return Loss(64, 64), (torch.ones(2, 64),)"
    )
    model, keys = [*model.split(), "-c", "edge"], [v.partition("=")[0] for v in varied.split()]
    report = swept(cli, "sweep", *model, "-j1", *(f"--vary={each}" for each in varied.split()))
    assert len({row["cycles"] for row in report["rows"]}) == 2 and not report["warnings"]
    for row in report["rows"]:
        settings = [f"--set={key}={row[key]}" for key in keys]
        plain = [word for word in model if word != "--recompile"]
        alone = swept(cli, "run", *plain, "--no-weights", *settings)
        assert row["cycles"] == alone["cycles"]
        assert row["total_joules"] == alone["energy"]["total_joules"]


def test_an_option_goes_to_the_models_that_take_it(cli):
    Path("m.py").write_text(
        "import torch\ndef f(seq=1): return torch.nn.Linear(8, 8), (torch.ones(seq, 8),)"
    )
    for models in (["gemm:8x8x8", "m.py:f"], ["m.py:f", "gemm:8x8x8"]):
        report = swept(cli, "sweep", *models, "--seq=3", "--vary=cores=1", "-j1")
        assert {row["macs"] for row in report["rows"]} == {8**3, 3 * 64}
        assert report["warnings"] == ["gemm:8x8x8 takes no --seq, and runs without."]
    result = cli(*SMALL, "gemm:8x8x8", "--seq=3", "--vary=cores=1")
    assert result.status == 2 and "takes no --seq. Leave" in result.err


def test_models_options_and_configs_vary(cli):
    Path("m.py").write_text(
        "import torch\ndef f(batch=1): return torch.nn.Linear(8, 8), (torch.ones(batch, 8),)"
    )
    varied = ("--vary=batch=1,4", "--vary=config=edge,gemmini")
    rows = swept(cli, "sweep", "m.py:f", "-j1", *varied)["rows"]
    assert [row["macs"] for row in rows] == [64, None, 256, None]
    assert "cannot multiply fp32" in rows[1]["reason"]
    rows = swept(cli, *SMALL, "gemm:8x8x8", "--vary=dtype=fp32,BF16")["rows"]
    assert [row["dram_bytes"] for row in rows[2:]] == [768, 384]


def test_an_infeasible_point_is_a_row_with_its_reason(cli):
    varied = ("--vary=dram.capacity=2KiB,1GiB", "--vary=array.rows=0,8")
    rows = swept(cli, *SMALL, *varied)["rows"]
    assert [row["status"] for row in rows] == ["infeasible"] * 3 + ["ok"]
    assert "at least 1" in rows[0]["reason"] and "bytes of DRAM" in rows[1]["reason"]


def test_a_sample_is_seeded_and_its_rows_are_the_grids(cli):
    grid = swept(cli, *SMALL, *GRID)["rows"]
    one, again = (swept(cli, *SMALL, *GRID, "--sample=3")["rows"] for _ in range(2))
    other = swept(cli, *SMALL, *GRID, "--sample=3", "--seed=1")["rows"]
    assert one == again and len(one) == 3 and all(row in grid for row in one)
    assert [row["cycles"] for row in one] != [row["cycles"] for row in other]


@pytest.mark.parametrize("output", ["--json", "--csv"])
def test_an_interrupted_sweep_resumes(cli, monkeypatch, output):
    cli(*SMALL, *GRID, output, "whole")
    real, calls = work.time_binary, []

    def interrupted_once(*arguments):
        calls.append(arguments)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(work, "time_binary", interrupted_once)
    assert cli(*SMALL, *GRID, output, "part").status == 130
    assert "Kept 4 earlier" in cli(*SMALL, *GRID, output, "part").err
    assert len(calls) == 7
    whole, part = (Path(name).read_text().partition('"host"')[0] for name in ("whole", "part"))
    assert whole == part
    assert "Kept" not in cli(*SMALL, *GRID, "--set=queue_depth=2", output, "part").err


def test_csv_has_the_json_rows(cli):
    cli(*SMALL, *GRID, "--json", "r.json", "--csv", "r.csv")
    rows = json.loads(Path("r.json").read_text())["rows"]
    as_text = [{key: "" if v is None else str(v) for key, v in row.items()} for row in rows]
    assert list(csv.DictReader(Path("r.csv").read_text().splitlines())) == as_text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--vary array.row=1,2", "Did you mean 'rows'"),
        ("--vary array.rows", "expected KEY=A,B,C"),
        ("--vary array=1", "is a section"),
        ("--vary clock=1GHz,fast", "'fast' does not suit it"),
        ("--vary batch=0,1", "whole number"),
        ("--vary cores=1 --vary Cores=2", "given twice"),
        ("--vary cores=1,2 --set cores=1", "both set and varied"),
        ("--vary dram.bandwidth=1GB/s,2GB/s", "has no effect"),
        ("--vary cores=1 --recompile --reuse-binaries", "opposites"),
        ("--vary cores=1 resnet19", "resnet19"),
        ("--vary cores=1 --csv notes.txt", "--fresh"),
    ],
)
def test_bad_input(cli, arguments, words):
    Path("notes.txt").write_text("mine\nalone\n")
    result = cli(*SMALL, *arguments.split())
    assert result.status == 2 and words in result.err
    assert Path("notes.txt").read_text() == "mine\nalone\n"


def test_processes_give_the_same_rows(cli):
    assert swept(cli, *SMALL, *GRID, "-j2")["rows"] == swept(cli, *SMALL, *GRID)["rows"]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.long
def test_dask_gives_the_same_rows_though_a_worker_is_stopped(cli):
    distributed = pytest.importorskip("distributed")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    clocks = ",".join(f"{megahertz}MHz" for megahertz in range(500, 2000, 100))
    sweep = (
        "sweep",
        "gemm:512x512x512",
        "--vary=array.rows=32,64,96,128",
        f"--vary=clock={clocks}",
    )
    wanted = swept(cli, *sweep, "-j1")["rows"]
    with ExitStack() as stack:

        def start(*arguments):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-m", *arguments]))
            stack.callback(process.kill)
            return process

        local = ("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0")
        start("dask", "scheduler", f"--port={port}", *local)
        workers = [
            start("dask", "worker", address, "--nthreads=1", "--no-nanny", *local) for _ in range(2)
        ]
        client = stack.enter_context(distributed.Client(address, timeout=300))
        client.wait_for_workers(2, timeout=300)
        assert swept(cli, *sweep, "--scheduler", address)["rows"] == wanted
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

        driver = start("npucc", *sweep, "--scheduler", address, "--json", "r.json")
        wait_until(Path("r.json").exists)
        workers[0].send_signal(signal.SIGKILL)
        assert not json.loads(Path("r.json").read_text())["complete"]
        assert driver.wait(300) == 0
    assert json.loads(Path("r.json").read_text())["rows"] == wanted
