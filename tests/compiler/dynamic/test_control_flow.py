"""Branches and loops that follow the data."""

import pytest
import torch
from torch import nn

import npucc
from npucc.compiler.codegen import instructions
from npucc.ir.evaluate import evaluate_graph, view_array
from tests.support import Function, captured, checked_report, randn, run_checked, tiny_chip


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.table = nn.Linear(6, 6), nn.Embedding(3, 6)

    def forward(self, x):
        def large(x):
            return torch.cond(x.max() > 9, lambda x: x * 2, lambda x: self.wide(x).relu(), (x,))

        def small(x):  # which would fault on the other branch's inputs
            return self.table((x[:, 0] * 4).long().abs())

        return torch.cond(x.abs().max() > 0.7, large, small, (x,)) + 1


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(6, 6, bias=False)
        nn.init.orthogonal_(self.mix.weight, 0.5)

    def forward(self, x):
        def body(rounds, x, before):
            return rounds + 1, self.mix(x), x.clone()

        start = (torch.tensor(0), x, torch.zeros_like(x))
        return torch.while_loop(lambda _, x, __: x.abs().max() > 0.3, body, start)


def nested(x):
    def inner(n, x):
        return torch.while_loop(lambda k, x: k < n, lambda k, x: (k + 1, x + 1), (n * 0, x))[1]

    return torch.while_loop(
        lambda n, x: n < 4, lambda n, x: (n + 1, inner(n, x).sin()), (torch.tensor(0), x)
    )[1]


@pytest.mark.parametrize("module", [Branches(), Halving(), Function(nested)])
def test_values_match_pytorch(module):
    workload = captured(module, randn(4, 6))
    checked_report(workload, tiny_chip())
    program = workload.compile(tiny_chip())
    for x in (randn(4, 6) * 0.05, randn(4, 6) * 20):
        with torch.no_grad():
            torch.testing.assert_close(program.run(x), module(x))


def test_the_evaluator_follows_loops():
    graph, x = captured(nested, randn(4, 6)).graph, randn(4, 6)
    got = view_array(graph.outputs[0].view, evaluate_graph(graph, [x.numpy()]))
    torch.testing.assert_close(torch.from_numpy(got), nested(x))


def test_only_the_branch_that_is_taken_costs_work():
    macs = [run_checked(Branches(), randn(4, 6) * scale)["macs"] for scale in (0.05, 1, 20)]
    assert macs == [0, 4 * 36, 0]


def test_every_round_is_timed():
    module, x = Halving(), randn(4, 6) * 20
    assert run_checked(module, x)["macs"] == int(module(x)[0]) * 4 * 36


def test_a_counted_loop_is_timed_truly_without_values():
    def powers(x):
        return torch.while_loop(
            lambda n, y: n < 37, lambda n, y: (n + 1, y @ x), (torch.tensor(0), -x)
        )

    program = npucc.compile(Function(powers), (randn(4, 4),), "edge", weights=False)
    assert npucc.simulate(program).to_dict()["macs"] == 37 * 64


def test_a_loop_that_never_ends_is_stopped_and_named(monkeypatch):
    monkeypatch.setattr(instructions, "MAX_ROUNDS", 50)

    def endless(x):
        return torch.while_loop(lambda x: x.sum() > 0, lambda x: (x + 1,), (x,))

    program = npucc.compile(Function(endless), (-torch.ones(3),), "edge")
    with pytest.raises(npucc.Error, match=r"while_loop.*\.py:.*has not ended after 50 rounds"):
        program.run(torch.ones(3))


def test_experts_that_are_written_densely_skip_the_tokens_that_their_gate_zeroes():
    weights = randn(4, 6, 5)

    def mixture(x, logits):
        shares, chosen = logits.topk(1)
        gates = torch.full_like(logits, -torch.inf).scatter(1, chosen, shares).sigmoid()
        return torch.bmm((x.repeat(4, 1) * gates.T.reshape(-1, 1)).view(4, 7, 6), weights).sum(0)

    assert run_checked(mixture, randn(7, 6), randn(7, 4))["macs"] == 7 * 6 * 5
