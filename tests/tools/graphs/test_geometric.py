"""The layers of torch_geometric."""

import pytest
import torch
from torch import nn

import npucc
from tests.support import captured, checked_report, chip, randn, tiny_chip

pytestmark = pytest.mark.long

# With repeated edges, a loop, and two nodes that have no edge.
EDGES = torch.tensor([[0, 0, 1, 2, 2, 3, 4, 4, 1, 0], [1, 1, 0, 0, 2, 4, 3, 0, 4, 3]])
LAYERS = {
    "gin": lambda geometric: geometric.GINConv(nn.Linear(6, 8), train_eps=True),
    "gcn": lambda geometric: geometric.GCNConv(6, 8),
    "gat": lambda geometric: geometric.GATConv(6, 4, heads=2),
    "weighted gcn": lambda geometric: geometric.GCNConv(6, 8, improved=True),
    "gat on edges": lambda geometric: geometric.GATv2Conv(6, 4, edge_dim=3),
}
EDGE_DATA = {"weighted gcn": (randn(10).abs(),), "gat on edges": (randn(10, 3),)}


class Loss(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *inputs):
        return self.layer(*inputs).square().mean()


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_pytorch(name, trains):
    torch.manual_seed(0)
    layer = LAYERS[name](pytest.importorskip("torch_geometric.nn"))
    inputs = (randn(7, 6), EDGES, *EDGE_DATA.get(name, ()))
    source = captured(Loss(layer) if trains else layer, *inputs, train=trains)
    for way, config in (("dma", tiny_chip()), ("one-hot", chip())):
        checked_report(source.tuned(gather_scatter=(way,)), config)


def test_an_index_just_past_the_last_node_is_an_error():
    layer = pytest.importorskip("torch_geometric.nn").GCNConv(6, 8)
    program = npucc.compile(layer, (randn(7, 6), EDGES), "edge")
    with pytest.raises(npucc.Error, match="is outside"):
        program.run(randn(7, 6), EDGES.masked_fill(EDGES == 3, 7))
