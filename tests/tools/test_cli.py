import json
import subprocess
import sys

import numpy as np
import pytest

import npucc
from npucc.configs.load import load_config, preset_names

GEMM = "gemm:24x40x16"


def without_host(text):
    return json.loads(text) | {"host": None}


def test_run_shows_time_traffic_values_and_layers(cli):
    outcome = cli("run", GEMM)
    assert outcome.status == 0
    for word in ("µs", "cycles", "15.4 k MACs", "GB/s", "passed", "tolerance", "matmul"):
        assert word in outcome.out


def test_json_on_standard_output_holds_nothing_else(cli, tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\n"
        "def model(batch=2):\n"
        "    print('chatter')\n"
        "    return torch.nn.Linear(4, 4), (torch.ones(batch, 4),)\n"
    )
    outcome = cli("run", "m.py:model", "--batch", 3, "--json", "-")
    report = json.loads(outcome.out)
    assert "chatter" in outcome.err
    assert (report["macs"], report["options"]["batch"]) == (48, 3)
    assert set(report["host"]) == {
        f"{p}_seconds" for p in ("export", "compile", "execute", "simulate")
    }
    assert load_config(report["config"]) == load_config("tpuv3-core")


def test_sim_of_a_binary_agrees_with_run_with_or_without_weights(cli):
    run = without_host(cli("run", GEMM, "-c", "edge", "--json", "-").out)
    assert cli("compile", GEMM, "-c", "edge", "-o", "g.npu").status == 0
    assert without_host(cli("sim", "g.npu", "--json", "-").out) == run | {"check": None}
    weightless = json.loads(cli("run", GEMM, "-c", "edge", "--no-weights", "--json", "-").out)
    assert (weightless["cycles"], weightless["check"]) == (run["cycles"], None)


def test_sim_executes_saves_and_checks(cli):
    cli("compile", GEMM, "-o", "g.npu")
    a, b = np.ones((24, 40), np.float32), np.full((40, 16), 2, np.float32)
    np.savez("in.npz", a, b)
    np.savez("right.npz", a @ b)
    np.savez("wrong.npz", output0=a @ b + 1)
    assert cli("sim", "g.npu", "--inputs", "in.npz", "--outputs", "out.npz").status == 0
    assert (np.load("out.npz")["output0"] == 80).all()
    assert cli("sim", "g.npu", "--inputs", "in.npz", "--expect", "right.npz").status == 0
    assert cli("sim", "g.npu", "--inputs", "in.npz", "--expect", "wrong.npz").status == 1


def test_timing_keys_may_change_after_compiling(cli):
    cli("compile", "gemm:256x256x256", "-o", "g.npu", "--no-weights")
    fast, slow = (
        json.loads(cli("sim", "g.npu", "--set", f"dram.channels={n}", "--json", "-").out)["cycles"]
        for n in (16, 1)
    )
    assert slow > 3 * fast


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "resnet81"), "resnet18"),
        (("run", GEMM, "--batch", 2), "takes no --batch"),
        (("run", GEMM, "--set", "array.row=4"), "Did you mean"),
        (("run", GEMM, "--set", "array.rates.fp32=null"), "cannot multiply fp32"),
        (("run", GEMM, "--json", "no/such/r.json"), "does not exist"),
        (("sim", "missing.npu"), "Cannot read missing.npu"),
        (("sim", "g.npu", "-c", "edge"), "array.rows is 32, not 128"),
        (("sim", "g.npu", "--expect", "in.npz"), "--inputs"),
        (("sim", "g.npu", "--inputs", "g.npu"), "g.npu"),
        (("sim", "g.npu", "--inputs", "one.npz"), "no array for input"),
        (("sim", "g.npu", "--inputs", "in.npz"), "must be float32 of shape [24, 40]"),
        (("sim", "in.npz"), "not a sound .npu binary"),
    ],
)
def test_bad_input_gets_one_message(cli, gemm_binary, tmp_path, arguments, message):
    (tmp_path / "g.npu").write_bytes(gemm_binary)
    np.savez("in.npz", np.ones(3), np.ones(3))
    np.savez("one.npz", np.ones(3))
    outcome = cli(*arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.fixture(scope="module")
def gemm_binary(tmp_path_factory):
    from npucc.tools.cli import main

    path = tmp_path_factory.mktemp("binary") / "g.npu"
    assert main(["compile", GEMM, "-o", str(path)]) == 0
    return path.read_bytes()


@pytest.mark.parametrize("name", preset_names())
def test_a_printed_config_loads_again(cli, tmp_path, name):
    (tmp_path / "chip.yaml").write_text(cli("config", name, "--set", "cores=3").out)
    assert load_config(tmp_path / "chip.yaml") == load_config(name, {"cores": 3})


@pytest.mark.parametrize(
    ("what", "entry"),
    [("models", "bert-base"), ("configs", "edge"), ("ops", "aten.linear"), ("passes", "fuse")],
)
def test_list(cli, what, entry):
    assert entry in cli("list", what).out


def test_help_and_sim_do_not_import_torch(gemm_binary, tmp_path):
    (tmp_path / "g.npu").write_bytes(gemm_binary)
    script = (
        "import sys, npucc\n"
        "from npucc.tools.cli import main\n"
        "assert main(['--help']) == 0\n"
        "assert not {'torch', 'numba', 'numpy'} & set(sys.modules)\n"
        "assert main(['sim', 'g.npu']) == 0\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)


def test_version(cli):
    assert npucc.__version__ in cli("--version").out
