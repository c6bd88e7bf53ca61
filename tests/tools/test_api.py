from collections import namedtuple

import pytest
import torch

import npucc
from tests.support import Function, randn

Pair = namedtuple("Pair", "first second")


def test_compile_run_simulate_save_load(tmp_path):
    layer, x = torch.nn.Linear(12, 7), randn(5, 12)
    program = npucc.compile(layer, (x,), config="edge", overrides={"cores": 2})
    other = randn(5, 12, seed=1)
    torch.testing.assert_close(program.run(other), layer(other))
    report = npucc.simulate(program)
    assert report.to_dict()["config"]["cores"] == 2
    assert f"{report.cycles:,} cycles" in str(report)

    program.save(tmp_path / "m.npu")
    loaded = npucc.load(tmp_path / "m.npu")
    assert torch.equal(loaded.run(other), program.run(other))
    assert npucc.simulate(loaded).cycles == report.cycles


def test_a_program_keeps_the_weights_it_was_compiled_with():
    layer, x = torch.nn.Linear(4, 4), randn(2, 4)
    program, before = npucc.compile(layer, (x,), "edge"), layer(x)
    layer.weight.data.zero_()
    torch.testing.assert_close(program.run(x), before)


def test_outputs_are_nested_as_the_module_returns_them(tmp_path):
    module = Function(lambda x: {"pair": Pair(x + 1, [x * 2, None]), "same": x})
    x = randn(3)
    program = npucc.compile(module, (x,), "edge")
    assert isinstance(program.run(x)["pair"], Pair)
    program.save(tmp_path / "m.npu")
    for result in (program.run(x), npucc.load(tmp_path / "m.npu").run(x)):
        assert torch.equal(result["pair"][1][0], x * 2)
        assert result["pair"][1][1] is None
        assert torch.equal(result["same"], x)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_without_weights_it_can_be_timed_but_not_executed(device):
    layer, x = torch.nn.Linear(8, 8, device=device), torch.ones(2, 8, device=device)
    program = npucc.compile(layer, (x,), weights=device == "meta")
    assert npucc.simulate(program).to_dict()["macs"] == 128
    with pytest.raises(npucc.Error, match="without weights"):
        program.run(torch.ones(2, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: npucc.compile(torch.nn.ReLU(), torch.ones(2)), r"write \(x,\)"),
        (lambda p: npucc.compile("resnet18", ()), "torch.nn.Module"),
        (lambda p: npucc.compile(torch.nn.ReLU(), (torch.ones(2),), dtype="bf17"), "bf16"),
        (lambda p: npucc.compile(torch.nn.Linear(3, 3), (torch.ones(2),)), "cannot export"),
        (lambda p: npucc.simulate("m.npu"), "npucc.load"),
        (lambda p: p.run(torch.ones(3)), r"shape \[2\]"),
        (lambda p: p.run(torch.ones(2), torch.ones(2)), "1 item"),
        (lambda p: p.run(torch.ones(2, dtype=torch.int64)), "must be float32"),
    ],
)
def test_mistakes_raise_npucc_errors(relu, call, message):
    with pytest.raises(npucc.Error, match=message):
        call(relu)


@pytest.fixture(scope="module")
def relu():
    return npucc.compile(torch.nn.ReLU(), (torch.ones(2),), "edge")
