"""A SCALE-Sim topology as a model. As there, the layers do not feed one another."""

import os
from dataclasses import replace

import torch
from torch import Tensor, nn

from npucc.compiler.formats.choice import Rule
from npucc.compiler.frontend.ops.int8 import int8_convolution, int8_matmul
from npucc.errors import Error
from npucc.tools.workloads.models.built_in import realise
from npucc.tools.workloads.models.layer_tables import TableLayer, read_topology
from npucc.tools.workloads.request import Model, Request
from npucc.tools.workloads.seeding import Blueprint, Input


def load_topology(request: Request) -> Model:
    """Build a model of the layers in a SCALE-Sim table, `FILE.csv`."""
    request.refuse_options_but(("batch",))
    batch, is_int8 = request.options.get("batch", 1), request.dtype == "int8"
    layers = read_topology(os.path.expanduser(request.spec), batch)
    inputs = tuple(Input(layer.input_shape, is_int8=is_int8) for layer in layers)
    topology = Topology(layers, is_int8)
    named = zip(dict(topology.named_children()), layers, strict=True)
    rules = [Rule(name, {"sparsity": layer.sparsity}) for name, layer in named if layer.sparsity]
    model = realise(Blueprint(topology, inputs), request, {"batch": batch})
    if rules and request.train:
        raise Error(f"{request.spec} has sparse layers, which cannot train. Remove that column.")
    return replace(model, formats=rules)


class Contraction(nn.Module):
    def __init__(self, layer: TableLayer, is_int8: bool) -> None:
        super().__init__()
        self.layer = layer
        self.weight = nn.Parameter(Input(layer.filter_shape, is_int8=is_int8).meta(), False)

    def forward(self, x: Tensor) -> Tensor:
        is_int8 = x.dtype is torch.int8
        if x.dim() == 2:
            return int8_matmul(x, self.weight.t()) if is_int8 else x @ self.weight.t()
        x, weight = x.permute(0, 3, 1, 2), self.weight.permute(0, 3, 1, 2)
        window = ([self.layer.stride] * 2, [0, 0], [1, 1], False, [0, 0], self.layer.groups)
        if is_int8:
            return int8_convolution(x, weight, *window).permute(0, 2, 3, 1)
        return torch.ops.aten.convolution(x, weight, None, *window).permute(0, 2, 3, 1)


class Topology(nn.Module):
    """Takes one input for each layer, and returns each one's output."""

    def __init__(self, layers: list[TableLayer], is_int8: bool) -> None:
        super().__init__()
        for layer in layers:
            name = layer.name + "_" * hasattr(self, layer.name)  # such as `train`
            self.add_module(name, Contraction(layer, is_int8))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(layer(x) for layer, x in zip(self.children(), inputs, strict=True))
