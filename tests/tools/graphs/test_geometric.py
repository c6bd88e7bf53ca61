"""The layers of torch_geometric."""

import pytest
import torch
from torch import nn

from tests.support import captured, checked_report, chip, randn, tiny_chip

pytestmark = pytest.mark.long

# With repeated edges, a loop, and two nodes that have no edge.
EDGES = torch.tensor([[0, 0, 1, 2, 2, 3, 4, 4, 1, 0], [1, 1, 0, 0, 2, 4, 3, 0, 4, 3]])
LAYERS = {
    "gin": lambda geometric: geometric.GINConv(nn.Linear(6, 8), train_eps=True),
    "gcn": lambda geometric: geometric.GCNConv(6, 8),
    "gat": lambda geometric: geometric.GATConv(6, 4, heads=2),
}


class Loss(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, nodes, edges):
        return self.layer(nodes, edges).square().mean()


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_pytorch(name, trains):
    torch.manual_seed(0)
    layer = LAYERS[name](pytest.importorskip("torch_geometric.nn"))
    source = captured(Loss(layer) if trains else layer, randn(7, 6), EDGES, train=trains)
    for way, config in (("dma", tiny_chip()), ("one-hot", chip())):
        checked_report(source.tuned(gather_scatter=(way,)), config)
