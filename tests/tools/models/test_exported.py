"""`.pt2` files, and calls with keyword and nested inputs."""

import json
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn

import npucc
from tests.support import randn

Pair = namedtuple("Pair", "first second")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 3), nn.BatchNorm1d(3)

    def forward(self, batch, *, shift, scale=1.0, extra=None):
        y = self.norm(self.linear(batch["x"] + batch["more"][1])) * scale + shift
        return {
            "y": y + torch.arange(3, device=y.device),
            "parts": [y.relu(), batch["more"][0] * 2],
        }


def call(seed=0, device="cpu"):
    x, a, b, shift = (
        randn(*s, seed=seed + n).to(device) for n, s in enumerate([(2, 4)] * 3 + [(3,)])
    )
    return ({"x": x, "more": [a, b]},), {"shift": shift, "scale": 0.5, "extra": None}


def test_keyword_and_nested_inputs_also_after_loading(tmp_path):
    model, (args, kwargs) = Nested().eval(), call()
    program = npucc.compile(model, args, "edge", example_kwargs=kwargs)
    program.save(tmp_path / "p.npu")
    (batch,), kwargs = call(seed=7)
    backwards = lambda items: dict(reversed(items.items()))  # noqa: E731
    for each in (program, npucc.load(tmp_path / "p.npu")):
        got = each.run(backwards(batch), **backwards(kwargs))
        torch.testing.assert_close(got, model(batch, **kwargs))
        with pytest.raises(npucc.Error, match=r"compiled for 0\.5 as kwargs\['scale'\]"):
            each.run(batch, **kwargs | {"scale": 2.0})
        with pytest.raises(npucc.Error, match="keys"):
            each.run(batch)


def test_named_tuples_go_in_and_come_out():
    class Swap(nn.Module):
        def forward(self, pair):
            return Pair(pair.second + 1, pair.first * 2)

    pair = Pair(randn(3), randn(4))
    got = npucc.compile(Swap(), (pair,), "edge").run(pair)
    assert isinstance(got, Pair)
    torch.testing.assert_close(got, Swap()(pair))


def save(device="cpu", with_example=True):
    exported = torch.export.export(Nested().eval().to(device), *call(device=device))
    if not with_example:
        exported.example_inputs = None
    torch.export.save(exported, "model.pt2")


def report(cli, *options):
    outcome = cli("run", "model.pt2", "-c", "edge", "--json", "-", *options)
    assert (outcome.status, outcome.err) == (0, "")
    return json.loads(outcome.out)


def test_a_pt2_file_runs_and_keeps_its_layer_names(cli):
    save()
    real = report(cli)
    assert real["check"]["passed"] and real["macs"] == 24
    assert "linear" in [layer["name"] for layer in real["layers"]]
    assert report(cli, "--no-weights")["cycles"] == real["cycles"]
    for dtype in ("bf16", "int8"):
        cast = report(cli, "--dtype", dtype)
        assert cast["check"]["passed"] and list(cast["accumulators"]) == [dtype]


def test_a_pt2_file_from_the_meta_device_is_timed(cli):
    save("meta")
    timed = report(cli)
    assert timed["check"] is None and timed["macs"] == 24


def test_a_pt2_file_without_an_example_can_only_be_timed(cli):
    save(with_example=False)
    assert "holds no example inputs" in cli("run", "model.pt2").err
    assert report(cli, "--no-weights")["macs"] == 24


def test_bad_pt2_files_are_refused(cli):
    Path("text.pt2").write_text("no archive")
    torch.save({}, "weights.pt2")
    for arguments, message in (
        (["missing.pt2"], "Cannot read missing.pt2"),
        (["text.pt2"], "not a .pt2 archive"),
        (["weights.pt2"], "Loading weights.pt2 failed"),
        (["text.pt2", "--batch", 2], "takes no --batch"),
    ):
        outcome = cli("run", *arguments)
        assert outcome.status == 2 and message in outcome.err and outcome.err.count("\n") == 1
