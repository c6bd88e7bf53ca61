import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npucc
from tests.support import randn


@pytest.fixture
def compiled():
    """`torch.compile` with what the entry point names, however old the installed metadata are."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    backend = resolve_name(project["entry-points"]["torch_dynamo_backends"]["npucc"])
    torch.compiler.reset()
    torch.manual_seed(0)

    def compile(model, dynamic=None, **options):
        options = {"config": "edge"} | options
        return torch.compile(model, backend=backend, dynamic=dynamic, options=options)

    return compile


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.heads = nn.Linear(6, 5), nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 2)])

    def forward(self, x):
        x = self.stem(x)
        if x.sum() > 0:
            return self.heads[0](x.relu())
        return self.heads[1](x)


def test_the_report_sums_the_graphs_on_both_sides_of_a_break(compiled):
    model, x = Branching(), 10 * randn(4, 6)
    run = compiled(model, overrides={"cores": 2})
    with torch.no_grad():
        run(x)
        with npucc.record() as recording:
            for each in (x, -x):
                torch.testing.assert_close(run(each), model(each))
        run(x)
    report = recording.report().to_dict()
    assert report["macs"] == 4 * (2 * 30 + 15 + 10)
    assert sorted(graph["calls"] for graph in report["graphs"]) == [1, 1, 2]
    assert report["cycles"] == sum(graph["cycles"] for graph in report["graphs"])
    assert {"stem", "heads.0", "heads.1"} <= {layer["name"] for layer in report["layers"]}
    starts = [layer["start_cycle"] for layer in report["layers"]]
    assert starts == sorted(starts) and report["config"]["cores"] == 2
    assert "torch.compile on edge" in str(recording.report())


@pytest.mark.parametrize("dynamic", [None, False])
def test_every_shape_runs_on_the_chip(compiled, dynamic):
    def function(x, weight):
        return x @ weight / x.shape[0]

    run, weight = compiled(function, dynamic), randn(3, 2)
    with npucc.record() as recording:
        for rows in (*range(1, 12), 5):
            torch.testing.assert_close(
                run(randn(rows, 3), weight), function(randn(rows, 3), weight)
            )
    report = recording.report().to_dict()
    assert (report["macs"], len(report["graphs"])) == (6 * (66 + 5), 11)


def test_gradients_and_later_changes_to_weights(compiled):
    model, x = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)), randn(4, 6)
    run, parameters = compiled(model), list(model.parameters())
    for _ in range(2):
        with npucc.record() as recording:
            got = torch.autograd.grad(run(x).square().sum(), parameters)
        torch.testing.assert_close(got, torch.autograd.grad(model(x).square().sum(), parameters))
        assert recording.report().to_dict()["macs"] == 4 * (2 * 30 + 3 * 15)
        parameters[0].data += 1


def test_attention_forward_and_backward(compiled):
    def function(x):
        heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return mixed.transpose(1, 2).reshape(x.shape).square().sum()

    x = randn(2, 5, 8).requires_grad_()
    got, want = (torch.autograd.grad(each(x), x) for each in (compiled(function), function))
    torch.testing.assert_close(got, want)


def test_inputs_change_in_place_and_constants_are_kept(compiled):
    def function(x):
        x.mul_(2)
        return x.t() + torch.tensor([1.0, 2.0]), x[0]

    ours, theirs = randn(2, 3), randn(2, 3)
    torch.testing.assert_close(compiled(function)(ours), function(theirs))
    assert torch.equal(ours, theirs)


def test_errors_are_npuccs_own(compiled):
    with pytest.raises(npucc.Error, match=r"no 'confg'\. Did you mean 'config'"):
        compiled(lambda x: x + 1, confg="edge")(randn(2))
    with pytest.raises(npucc.Error, match=r"(?s)qr.*test_backend\.py"):
        compiled(lambda x: torch.linalg.qr(x)[0])(randn(3, 3))
    with npucc.record() as recording:
        with pytest.raises(npucc.Error, match="Nothing ran"):
            recording.report()
        compiled(lambda x: x + 2)(randn(2))
        compiled(lambda x: x + 3, config="tpuv3")(randn(2))
    with pytest.raises(npucc.Error, match="different chips"):
        recording.report()


def test_results_share_memory_across_a_break_as_in_eager(compiled):
    def function(x):
        y = x + 1
        row, copy, column = y[0], y.clone(), x.t()[1]
        torch._dynamo.graph_break()
        row.mul_(10)
        column.add_(5)
        return y, copy, x

    y, copy, x = compiled(function)(torch.zeros(2, 2))
    assert y.tolist() == [[10, 10], [1, 1]]
    assert copy.tolist() == [[1, 1], [1, 1]] and x.tolist() == [[0, 5], [0, 5]]


def test_gradients_flow_through_aliases_across_a_break(compiled):
    def function(x):
        y = (x[None] @ x.t()).sin() * 2
        part = y.transpose(1, 2)[0, 1]
        torch._dynamo.graph_break()
        part.mul_(3)
        return y.square().sum()

    x = randn(2, 3).requires_grad_()
    got, want = (torch.autograd.grad(each(x), x) for each in (compiled(function), function))
    torch.testing.assert_close(got, want)


def test_a_python_float_may_change_without_another_program(compiled):
    def function(x, temperature):
        return (x / temperature).softmax(-1)

    run, x = compiled(function), randn(2, 3)
    with npucc.record() as recording:
        for temperature in (0.5, 0.7, 0.9):
            torch.testing.assert_close(run(x, temperature), function(x, temperature))
    assert [graph["calls"] for graph in recording.report().to_dict()["graphs"]] == [1, 2]


@pytest.mark.parametrize("is_checkpointed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_dropout_is_new_in_each_call_and_the_same_in_its_backward_pass(compiled, is_checkpointed):
    def part(x):
        return nn.functional.dropout(x, 0.25) * x

    run = compiled(
        (lambda x: checkpoint(part, x, use_reentrant=False)) if is_checkpointed else part
    )
    x = torch.ones(40, 50, requires_grad=True)
    torch.manual_seed(1)
    first, second = run(x), run(x)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 2 * first)
    torch.manual_seed(1)
    assert torch.equal(run(x), first)


def test_other_backends_find_the_settings_as_they_were(compiled):
    config = torch._dynamo.config
    compiled(lambda x: x + 1)(randn(2))
    assert (config.recompile_limit, config.fail_on_recompile_limit_hit) == (8, False)
    with config.patch(suppress_errors=True):
        assert torch.compile(lambda x: x * 2, backend="eager")(torch.ones(1)) == 2
