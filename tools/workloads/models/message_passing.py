"""The message-passing networks on generated molecules, one in each pack."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from npucc.tools.workloads.graphs.generation import MOLECULE_EDGES, MOLECULE_NODES, generate_graphs
from npucc.tools.workloads.graphs.networks import build_network, weighted_loss
from npucc.tools.workloads.graphs.packing import Packs, Size
from npucc.tools.workloads.graphs.settings import Architecture
from npucc.tools.workloads.seeding import Blueprint, Input


def message_passing(model: str, batch: int) -> Blueprint:
    @cache
    def arrays(seed: int, packs: int) -> tuple[np.ndarray, ...]:
        graphs = generate_graphs(packs, MOLECULE_NODES, MOLECULE_EDGES, seed)
        packed = Packs.of(graphs, Size(MOLECULE_NODES, MOLECULE_EDGES, 1)).batch(0, packs)
        return (*packed.inputs, *packed.targets())

    @dataclass(frozen=True)
    class Packed(Input):
        def draw(self, seed: int, position: int) -> torch.Tensor:
            return torch.from_numpy(arrays(seed, batch)[position])

    *inputs, labels, weights = (
        Packed((batch, *array.shape[1:]), id_limit=1 if array.dtype.kind == "i" else None)
        for array in arrays(0, 1)
    )
    return Blueprint(
        build_network(Architecture(model), 1),
        tuple(inputs),
        labels=(labels, weights),
        loss=lambda _, *tensors: weighted_loss(*tensors),
    )
