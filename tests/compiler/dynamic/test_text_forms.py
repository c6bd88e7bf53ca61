"""Bounds, while loops and draws survive the IR's text, the assembly and the binary."""

import json

import pytest

MODEL = """
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        y = torch.while_loop(lambda y: y.abs().sum() > 1, lambda y: (y / 2,), (x.sum(0),))[0]
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), x[x > 0].sum()
def build(batch=3):
    return Net(), (torch.randn(batch, 5),)
"""


@pytest.mark.parametrize("stage", ["graph", "tile", "isa"])
def test_a_program_from_text_takes_the_same_cycles(stage, cli, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    model = ("net.py:build", "-c", "edge", "--dynamic", "batch=1:6", "--no-weights")
    assert cli("compile", *model, "-o", "direct.npu").status == 0
    if stage == "isa":
        (tmp_path / "net.s").write_text(cli("dump", "direct.npu").out)
        outcome = cli("as", "net.s", "-o", "again.npu")
    else:
        assert cli("ir", *model, "--stage", stage, "-o", "net.mlir").status == 0
        outcome = cli("compile", "net.mlir", "-c", "edge", "--no-weights", "-o", "again.npu")
    assert outcome.status == 0, outcome.err
    direct, again = (
        json.loads(cli("sim", name, "--argument", "batch=5", "--json", "-").out)
        for name in ("direct.npu", "again.npu")
    )
    assert (again["cycles"], again["bounds"]) == (direct["cycles"], "seeded")
