"""Gathers and scatters by indexed DMA and as one-hot products give the same values."""

import pytest
import torch
from torch import nn

import npucc
from tests.support import TINY, Function, captured, checked_report, chip, randn, tiny_chip

WAYS = ["dma", "one-hot"]
INDICES = torch.tensor([0, 0, 0, 6, 2, 2, 6, 3, 0])  # rows 1, 4 and 5 get nothing


def each_form(rows, edges, indices):
    wide = indices[:, None].expand_as(edges)
    packed = indices.view(3, 3, 1).expand(3, 3, 5)
    return (
        rows.index_select(0, indices),
        rows[indices - 7],
        rows.T.index_select(1, indices),
        rows.expand(3, 7, 5).gather(1, packed),
        edges[:, :2].gather(1, indices[:, None] % 2),
        torch.zeros_like(rows).scatter_add(0, wide, edges),
        rows.index_add(0, indices, edges),
        rows.new_zeros(3, 7, 5).scatter_add(1, packed, edges.view(3, 3, 5)),
        rows[:1].index_add(0, indices * 0, edges),
        rows[:1].index_select(0, indices * 0),
        rows.slice_scatter(rows[:, 1:3].index_add(0, indices, edges[:, :2]), 1, 1, 3),
        rows.scatter_reduce(0, wide, edges, "mean", include_self=False),
    )


def one_hot_layers(report):
    return [layer["name"] for layer in report["layers"] if "one_hot" in layer["operators"]]


@pytest.mark.parametrize("way", WAYS)
def test_repeated_and_unused_indices_on_one_core_and_on_several(way):
    source = captured(each_form, randn(7, 5), randn(9, 5), INDICES, gather_scatter=(way,))
    for config in (chip(), tiny_chip()):
        report = checked_report(source, config)
        assert report["macs"] == 0
        assert any(layer["busy"]["matrix"] for layer in report["layers"]) == (way == "one-hot")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scatters", [False, True])
def test_an_index_out_of_range_is_an_error(way, scatters):
    def move(rows, edges, indices):
        return rows.index_add(0, indices, edges) if scatters else rows.index_select(0, indices)

    tensors = randn(7, 5), randn(9, 5)
    program = npucc.compile(Function(move), (*tensors, INDICES), "edge", TINY, gather_scatter=way)
    for bad in (7, -1, 2**40):
        with pytest.raises(npucc.Error, match=f"index {bad} is outside 0..6"):
            program.run(*tensors, INDICES.index_fill(0, torch.tensor(4), bad))


def test_an_infinity_reaches_only_the_rows_that_pick_it():
    rows, edges = randn(7, 5), randn(9, 5)
    rows[1], rows[2, 0], edges[0, 0], edges[1, :2] = torch.nan, torch.inf, -torch.inf, torch.inf
    inputs = (rows, edges, INDICES)
    program = npucc.compile(Function(each_form), inputs, "edge", gather_scatter="one-hot")
    torch.testing.assert_close(program.run(*inputs), each_form(*inputs), equal_nan=True)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Embedding(2, 128), nn.Embedding(50_000, 128)

    def forward(self, ids):
        return self.small(ids % 2), self.large(ids)


def test_the_compiler_picks_the_quicker_way_for_each_table_unless_the_user_does():
    source = captured(Tables(), torch.randperm(50_000)[:2048])

    def timed(*rules):
        report = npucc.simulate(source.tuned(gather_scatter=rules).compile(chip("tpuv3-core")))
        layers = one_hot_layers(report.to_dict())
        return {name.partition("#")[0] for name in layers}, report.to_dict()["cycles"]

    (picked, cycles), by_dma, by_product = timed(), timed("dma"), timed("one-hot")
    assert (picked, by_dma[0], by_product[0]) == ({"small"}, set(), {"small", "large"})
    assert cycles < min(by_dma[1], by_product[1])
    assert timed("one-hot", "sm*=dma")[0] == {"large"}


@pytest.mark.parametrize(
    ("rule", "message"),
    [("onehot", "Did you mean 'one-hot'"), ("smal=dma", "'smal' has no gather.*mean 'small'")],
)
def test_a_rule_that_can_have_no_effect_is_refused(rule, message):
    with pytest.raises(npucc.Error, match=message):
        npucc.compile(Tables(), (INDICES,), gather_scatter=rule, weights=False)


@pytest.mark.parametrize("settings", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}])
def test_the_gradient_of_an_embedding(settings):
    class Loss(nn.Embedding):
        def forward(self, ids, factors):
            return (super().forward(ids) * factors).sum()

    inputs = INDICES.view(3, 3), randn(3, 3, 5)
    source = captured(Loss(7, 5, **settings), *inputs, train=True, lr=1.0)
    for way in WAYS:
        checked_report(source.tuned(gather_scatter=(way,)), tiny_chip())
