"""`npucc ir`, `npucc opt`, and `.mlir` files as models. The docs' own commands are tested too."""

import json
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "linear_relu.mlir"
MODEL = """
import torch

class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(500, 64)
        self.head = torch.nn.Linear(64, 8)
        self.register_buffer("total", torch.ones(20, 8))

    def forward(self, ids):
        y = self.head(self.embedding(ids))
        self.total += y.detach()
        return y

def model():
    return Counting(), (torch.randint(500, (20,)),)
"""


@pytest.fixture
def report(cli):
    def run(*arguments):
        result = cli("run", *arguments, "--json", "-")
        assert result.status == 0, result.err + result.out
        return json.loads(result.out)

    return run


@pytest.mark.parametrize(("stage", "dtype"), [("graph", "bf16"), ("tile", "fp32")])
def test_a_written_file_keeps_weights_state_and_gathered_addresses(cli, report, stage, dtype):
    Path("m.py").write_text(MODEL)
    model = ("m.py:model", "--dtype", dtype)
    assert cli("ir", *model, "--stage", stage, "-o", "m.mlir").status == 0
    assert cli("opt", "m.mlir", "--generic", "-o", "copy.mlir").status == 0
    from_text = report("copy.mlir")
    assert from_text["cycles"] == report(*model)["cycles"]
    assert from_text["check"]["passed"] if stage == "graph" else from_text["check"] is None
    np.savez("in.npz", np.arange(20))
    for source, name in ((model, "a"), (["copy.mlir"], "b")):
        assert cli("compile", *source, "-o", f"{name}.npu").status == 0
        assert (
            cli("sim", f"{name}.npu", "--inputs", "in.npz", "--outputs", f"{name}.npz").status == 0
        )
    with np.load("a.npz") as a, np.load("b.npz") as b:
        assert len(a.files) == 2 and all(np.array_equal(a[name], b[name]) for name in a.files)


def test_without_its_weights_a_file_is_timed_and_says_so(cli, report):
    Path("m.py").write_text(MODEL)
    Path("m.mlir").write_text(cli("ir", "m.py:model").out)
    result = cli("run", "m.mlir")
    assert "has no weights" in result.err and "not checked" in result.out
    assert (
        report("m.mlir", "--no-weights")["cycles"] == report("m.py:model", "--no-weights")["cycles"]
    )


def test_weights_that_are_missing_or_wrong_are_refused(cli):
    text = EXAMPLE.read_text(encoding="utf-8").replace('npu.input "b"', "npu.constant")
    Path("m.mlir").write_text(
        text.replace("version = 1", 'version = 1, weights = "w.npz"'), "utf-8"
    )
    assert "m.mlir:2:1: Cannot read w.npz" in cli("run", "m.mlir").err
    assert cli("run", "m.mlir", "--no-weights").status == 0
    np.savez("w.npz", c=np.ones(3))
    assert "m.mlir:4:3: w.npz has no array 'b'" in cli("run", "m.mlir").err
    np.savez("w.npz", b=np.ones((256, 64)))
    assert "'b' is float64 of shape [256, 64]" in cli("run", "m.mlir").err
    np.savez("w.npz", b=np.ones((256, 64), np.float32))
    assert "passed" in cli("run", "m.mlir").out


def test_edits_at_the_tile_level_take_effect(cli, report):
    text = cli("ir", EXAMPLE, "--stage", "tile").out
    Path("eager.mlir").write_text(text)
    Path("patient.mlir").write_text(text.replace(", lag = 1", ""))
    assert report("patient.mlir")["cycles"] > report("eager.mlir")["cycles"]
    Path("racy.mlir").write_text(text.replace("npu.wait matrix, counter = load", ""))
    result = cli("run", "racy.mlir")
    assert result.status == 1 and "hazard" in result.out
    for spec in ("synchronize:again=true", "synchronize{again}"):
        assert cli("opt", "racy.mlir", "--pass", spec).out == text


def test_each_pass_layers_dot_and_colour(cli):
    every = cli("ir", EXAMPLE, "--each-pass", "--stage", "isa", "--layer", "lin*").out
    names = [line.split()[-1] for line in every.splitlines() if line.startswith("// -----")]
    assert names[0] == "import" and "lower" in names and names[-1] == "link"
    Path("odd.mlir").write_text(
        EXAMPLE.read_text("utf-8").replace('"linear"', r'"a\"]; x"'), "utf-8"
    )
    assert r'layer0 [label="a\"]; x"]' in cli("ir", "odd.mlir", "--dot").out
    assert "\x1b[" in cli("opt", EXAMPLE, "--color").out
    assert "\x1b[" not in cli("opt", EXAMPLE).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["opt", "--pass", "fuze"], "Did you mean 'fuse'?"),
        (["opt", "--pass", "synchronize"], "Run 'lower' first"),
        (["opt", "--pass", "synchronize:agian=1"], "Its options are again"),
        (["opt", "--pass", "synchronize:again=perhaps"], "valid boolean"),
        (["ir", "--layer", "liner"], "Did you mean 'linear'?"),
        (["ir", "--after", "fuse"], "does not run here"),
        (["ir", "--stage", "isa", "--dot"], "graph and tile stages"),
        (["run", "--batch", "2"], "takes no --batch"),
    ],
)
def test_bad_requests_are_refused(cli, arguments, message):
    result = cli(*arguments, EXAMPLE)
    assert result.status == 2 and message in result.err and not result.out
