"""One binary serves every size of its dynamic axes, and sizes that follow from the data."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import npucc
from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.request import Model
from tests.support import TINY, Function, checked_report, randn, run_checked, tiny_chip

FILTERS, WEIGHT = randn(3, 8, 3), randn(3, 5)
BATCH, SEQ = Dim("batch", max=5), Dim("seq", min=3, max=40)


def block():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True).eval()


def attention(x):
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


CASES = {
    "pointwise": lambda x: (x * 2).relu() + x.shape[1],
    "sums": lambda x: (x.sum(1), x.mean((0, 1)), x.amax(1), x.argmax(1), x.softmax(1)),
    "products": lambda x: (x @ x.mT, x.mT @ x),
    "attention": attention,
    "flatten": lambda x: (x.flatten(0, 1).exp(), x.reshape(-1, 4).sum(0), x.flatten(1) + 1),
    "slices": lambda x: (x[:, 1:] + 1, x[:, -1], x[:, -2:] * 2, x[:, ::2] * 3, x[0]),
    "joins": lambda x: (torch.cat([x, x[:, :1], x], 1), torch.cat([x, -x], 2)),
    "ranges": lambda x: x + torch.arange(x.shape[1])[:, None] + x.new_ones(x.shape[1], 1).sum(),
    "windows": lambda x: (F.conv1d(x.mT, FILTERS, None, 2, 1), F.pad(x, (0, 0, 1, 2))),
    "orders": lambda x: (x.cumsum(1), x.sort(1).values, x.topk(2, 1).values),
    "block": block(),
}


def module_of(case):
    return case if isinstance(case, nn.Module) else Function(case)


def dynamic(module, axes):
    return ((axes,),) if isinstance(module, Function) else (axes,)


@pytest.mark.parametrize("name", CASES)
def test_every_size_has_pytorchs_values(name):
    module, config = module_of(CASES[name]), tiny_chip()
    shapes = dynamic(module, {0: Dim.AUTO(max=5), 1: Dim.DYNAMIC(min=3, max=40)})
    model = replace(Model(module, (randn(3, 11, 8),)), dynamic_shapes=shapes)
    workload = capture(model, name, Options())
    checked_report(workload, config)
    program = workload.compile(config)
    for batch, seq in ((1, 5), (5, 40), (2, 17)):
        x = randn(batch, seq, 8)
        with torch.no_grad():
            torch.testing.assert_close(program.run(x), module(x), rtol=1e-4, atol=1e-4)


def test_the_time_follows_the_size():
    program = npucc.compile(block(), (randn(2, 8, 8),), "edge", TINY, dynamic_shapes=({1: SEQ},))
    short, long = (npucc.simulate(program.with_arguments(seq=n)).to_dict() for n in (10, 40))
    fixed = npucc.simulate(npucc.compile(block(), (randn(2, 10, 8),), "edge", TINY)).to_dict()
    assert short["macs"] == fixed["macs"]
    assert 2 * short["cycles"] < long["cycles"]


def test_a_size_beyond_the_capacity_is_refused():
    program = npucc.compile(nn.ReLU(), (randn(3, 2),), "edge", dynamic_shapes=({0: BATCH},))
    with pytest.raises(npucc.Error, match=r"shape \[batch up to 5, 2\]"):
        program.run(randn(6, 2))
    with pytest.raises(npucc.Error, match="'batch' must be from 1 to 5, not 6"):
        program.with_arguments(batch=6)


@pytest.mark.parametrize(
    "function", [lambda x: x.flip(0), lambda x: x.var(0), lambda x: x.roll(1, 0)[1:].median(0)]
)
def test_an_operator_that_would_use_the_capacity_is_refused(function):
    shapes = (({0: Dim.DYNAMIC(max=9)},),)
    with pytest.raises(npucc.Error, match="NPU cannot run"):
        npucc.compile(Function(function), (randn(4, 2),), "edge", dynamic_shapes=shapes)


def test_the_command_line_and_a_saved_program_take_dynamic_axes(cli, tmp_path):
    exported = torch.export.export(block(), (randn(2, 8, 8),), dynamic_shapes=({1: SEQ},))
    torch.export.save(exported, tmp_path / "block.pt2")
    assert cli("compile", "block.pt2", "-c", "edge", "-o", "block.npu").status == 0
    program = npucc.load(tmp_path / "block.npu")
    with torch.no_grad():
        torch.testing.assert_close(program.run(randn(2, 33, 8)), block()(randn(2, 33, 8)))
    flags = ("--no-weights", "--batch", 2, "--dynamic", "batch=1:8")
    assert cli("compile", "resnet18", *flags, "-o", "net.npu").status == 0
    assert "(batch 7," in cli("sim", "net.npu", "--argument", "batch=7").out
    assert "give batch or seq" in cli("run", "resnet18", "--dynamic", "width=8").err


def limited(x):
    chosen = x[x > 0]
    torch._check(chosen.shape[0] <= 20)
    return chosen * 2


def assigned(x):
    y, mask = x.clone(), x > 0
    y[mask] = x[mask].cumsum(0)
    return y


def prefix(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count <= x.shape[0])
    torch._check(count >= 0)
    return x[:count].sum(0) + count


SELECTIONS = {
    "mask": lambda x: x[x > 0] + 1,
    "rows": lambda x: F.linear(x[x[:, 0] > 0], WEIGHT).softmax(-1),
    "reduced": lambda x: (x[x > 0].sum(), (rows := x[x[:, 1] > 0]).mT @ rows),
    "nonzero": lambda x: ((x > 0).nonzero(), x.masked_select(x < 0)),
    "unique": lambda x: x.round().unique(return_inverse=True, return_counts=True),
    "consecutive": lambda x: (x[:, 0] > 0).long().unique_consecutive(return_counts=True),
    "assigned": assigned,
    "prefix": prefix,
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_size_may_follow_from_the_data(name):
    function = SELECTIONS[name]
    run_checked(function, randn(9, 5))
    program = npucc.compile(Function(function), (randn(9, 5),), "edge", TINY)
    for x in (randn(9, 5, seed=1), torch.ones(9, 5), -torch.ones(9, 5)):
        torch.testing.assert_close(program.run(x), function(x))


def test_data_beyond_a_stated_capacity_is_an_error():
    program = npucc.compile(Function(limited), (randn(30) - 1,), "edge")
    assert program.output_tensors[0].shape == (20,)
    with pytest.raises(npucc.Error, match="size of 30 where the capacity is 20"):
        program.run(torch.ones(30))


def test_timing_says_whether_sizes_are_real():
    module, x = Function(SELECTIONS["rows"]), randn(400, 5)
    real = npucc.simulate(npucc.compile(module, (x,), "edge")).to_dict()
    drawn = npucc.simulate(npucc.compile(module, (x,), "edge", weights=False))
    assert (real["bounds"], real["macs"]) == ("real", int((x[:, 0] > 0).sum()) * 15)
    assert (drawn.to_dict()["bounds"], drawn.to_dict()["macs"]) == ("seeded", 200 * 15)
    assert "seeded" in str(drawn)
