"""Three message-passing networks that give each graph of a batch of packs a probability.

GIN is from Xu et al. (2019), the interaction network from Battaglia et al. (2016) and the graph
network from Battaglia et al. (2018). Tensors are [packs, nodes or edges or graphs, channels].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from npucc.tools.workloads.graphs.settings import Architecture

# Patterns for the paths of the modules that look features up in tables.
EMBEDDING_MODULES = "*_embedding"
_DECODER_LINEARS = 3
_SOFTPLUS_START = -5.0


def gather(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def scatter_sum(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    sums = rows.new_zeros(len(rows), count, rows.shape[2])
    return sums.scatter_add(1, indices[..., None].expand_as(rows), rows)


@dataclass(frozen=True)
class Wiring:
    receivers: Tensor
    senders: Tensor
    node_graphs: Tensor
    edge_graphs: Tensor
    edge_mask: Tensor | None
    graphs: int

    def masked(self, edges: Tensor) -> Tensor:
        """Zero the padding edges.

        Hundreds of padding edges meet at one node, where their sum could overflow.
        """
        return edges if self.edge_mask is None else edges.where(self.edge_mask[..., None], 0.0)

    def incoming(self, edges: Tensor) -> Tensor:
        return scatter_sum(edges, self.receivers, self.node_graphs.shape[1])

    def node_sums(self, nodes: Tensor) -> Tensor:
        return scatter_sum(nodes, self.node_graphs, self.graphs)


class FeatureEmbedding(nn.Embedding):
    """The sum of one row for each integer feature. Their tables lie one after another."""

    def __init__(self, sizes: Sequence[int], width: int) -> None:
        super().__init__(sum(sizes), width)
        nn.init.xavier_uniform_(self.weight)
        self._sizes = sizes

    def forward(self, features: Tensor) -> Tensor:
        sizes = features.new_tensor(self._sizes)
        firsts = features.new_tensor([0, *accumulate(self._sizes[:-1])])
        # A value beyond its own table must fault, not pick a row of the next one.
        is_valid = (features >= 0) & (features < sizes)
        return super().forward(torch.where(is_valid, features + firsts, -1)).sum(-2)


class RowDropout(nn.Dropout):
    def forward(self, rows: Tensor) -> Tensor:
        if not (self.training and self.p):
            return rows
        return rows * super().forward(rows.new_ones(*rows.shape[:2], 1))


def mlp(shape: Architecture, inputs: int, outputs: int = 0, linears: int = 0) -> nn.Sequential:
    outputs = outputs or shape.n_latent
    widths = [inputs, *[shape.n_hidden] * ((linears or shape.n_mlp_layers) - 1)]
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        norms = [nn.LayerNorm(after)] if shape.mlp_norm == "layer_hidden" else []
        layers += [nn.Linear(before, after), *norms, nn.ReLU()]
    layers.append(nn.Linear(widths[-1], outputs))
    if shape.mlp_norm == "layer_output" and outputs > 1:  # the norm of one number is a constant
        layers.append(nn.LayerNorm(outputs))
    return nn.Sequential(*layers)


class Network(nn.Module):
    def __init__(self, shape: Architecture, graphs_per_pack: int) -> None:
        super().__init__()
        self.graphs_per_pack = graphs_per_pack
        self.node_embedding = FeatureEmbedding(shape.node_feature_sizes, shape.n_embedding_channels)

    def forward(
        self,
        nodes: Tensor,
        edges: Tensor,
        receivers: Tensor,
        senders: Tensor,
        node_graphs: Tensor,
        edge_graphs: Tensor,
        edge_mask: Tensor | None = None,
    ) -> Tensor:
        graphs = self.graphs_per_pack
        wiring = Wiring(receivers, senders, node_graphs, edge_graphs, edge_mask, graphs)
        logits = self.logits(self.node_embedding(nodes), edges, wiring)
        # In 16 bits, a probability is 1 from a logit of about 6 on, and has no gradient there.
        return logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()

    def logits(self, nodes: Tensor, edge_features: Tensor, wiring: Wiring) -> Tensor:
        raise NotImplementedError


class IsomorphismLayer(nn.Module):
    def __init__(self, shape: Architecture, width: int) -> None:
        super().__init__()
        self.eps = nn.Parameter(torch.zeros(()))
        sizes = shape.edge_feature_sizes
        self.edge_embedding = FeatureEmbedding(sizes, width) if shape.use_edges else None
        self.mlp, self.dropout = mlp(shape, width), RowDropout(shape.nodes_dropout)

    def forward(self, nodes: Tensor, edge_features: Tensor, wiring: Wiring) -> Tensor:
        messages = gather(nodes, wiring.senders)
        if self.edge_embedding is not None:
            messages = messages + self.edge_embedding(edge_features).to(nodes.dtype)
        sums = (1 + self.eps) * nodes + wiring.incoming(wiring.masked(messages))
        return self.dropout(self.mlp(sums).relu())


class GraphIsomorphism(Network):
    def __init__(self, shape: Architecture, graphs_per_pack: int) -> None:
        super().__init__(shape, graphs_per_pack)
        widths = [shape.n_embedding_channels, *[shape.n_latent] * (shape.n_graph_layers - 1)]
        self.layers = nn.ModuleList(IsomorphismLayer(shape, width) for width in widths)
        self.decoder = nn.Linear(shape.n_latent, 1)

    def logits(self, nodes: Tensor, edge_features: Tensor, wiring: Wiring) -> Tensor:
        for layer in self.layers:
            nodes = layer(nodes, edge_features, wiring)
        counts = wiring.node_sums(torch.ones_like(nodes[..., :1], dtype=torch.float32))
        return self.decoder(wiring.node_sums(nodes) / counts.clamp(min=1).to(nodes.dtype))


class InteractionLayer(nn.Module):
    """Updates edges, then nodes, and in a graph network then each graph's global vector too."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        has_globals, width = shape.model == "graph_network", shape.n_latent
        self.edge_mlp = mlp(shape, (3 + has_globals) * width)
        self.node_mlp = mlp(shape, (2 + has_globals) * width)
        self.global_mlp = mlp(shape, 3 * width) if has_globals else None
        self.edge_dropout = RowDropout(shape.edges_dropout)
        self.node_dropout = RowDropout(shape.nodes_dropout)
        self.global_dropout = RowDropout(shape.globals_dropout)
        self._has_softplus = shape.rn_multiplier == "softplus"
        start = torch.full((), _SOFTPLUS_START if self._has_softplus else 0.0)
        self.multiplier = None if shape.rn_multiplier == "none" else nn.Parameter(start)

    def forward(
        self, nodes: Tensor, edges: Tensor, globals_: Tensor, wiring: Wiring
    ) -> tuple[Tensor, Tensor, Tensor]:
        def joined(graphs: Tensor, *parts: Tensor) -> Tensor:
            own = () if self.global_mlp is None else (gather(globals_, graphs),)
            return torch.cat([*parts, *own], -1)

        ends = (gather(nodes, wiring.senders), gather(nodes, wiring.receivers))
        new_edges = wiring.masked(self.edge_mlp(joined(wiring.edge_graphs, edges, *ends)))
        new_nodes = self.node_mlp(joined(wiring.node_graphs, nodes, wiring.incoming(new_edges)))
        if self.global_mlp is not None:
            edge_sums = scatter_sum(new_edges, wiring.edge_graphs, wiring.graphs)
            sums = torch.cat([wiring.node_sums(new_nodes), edge_sums, globals_], -1)
            globals_ = globals_ + self._scaled(self.global_dropout(self.global_mlp(sums)))
        nodes = nodes + self._scaled(self.node_dropout(new_nodes))
        return nodes, edges + self._scaled(self.edge_dropout(new_edges)), globals_

    def _scaled(self, update: Tensor) -> Tensor:
        if (factor := self.multiplier) is None:
            return update
        return update * (functional.softplus(factor) if self._has_softplus else factor)


class EncodeProcessDecode(Network):
    """The interaction network and the graph network, which differ only in their layers."""

    def __init__(self, shape: Architecture, graphs_per_pack: int) -> None:
        super().__init__(shape, graphs_per_pack)
        channels, width = shape.n_embedding_channels, shape.n_latent
        self.edge_embedding = FeatureEmbedding(shape.edge_feature_sizes, channels)
        self.node_encoder, self.edge_encoder = mlp(shape, channels), mlp(shape, channels)
        self.first_globals = nn.Parameter(torch.randn(width) / width**0.5)
        self.layers = nn.ModuleList(InteractionLayer(shape) for _ in range(shape.n_graph_layers))
        self._decoded = shape.decoder_mode.split("_")
        self.decoder = mlp(shape, len(self._decoded) * width, 1, _DECODER_LINEARS)

    def logits(self, nodes: Tensor, edge_features: Tensor, wiring: Wiring) -> Tensor:
        nodes = self.node_encoder(nodes)
        edges = self.edge_encoder(self.edge_embedding(edge_features))
        globals_ = self.first_globals.to(nodes.dtype).repeat(len(nodes), wiring.graphs, 1)
        for layer in self.layers:
            nodes, edges, globals_ = layer(nodes, edges, globals_, wiring)
        parts = {"node": wiring.node_sums(nodes), "global": globals_}
        return self.decoder(torch.cat([parts[name] for name in self._decoded], -1))


def build_network(shape: Architecture, graphs_per_pack: int) -> Network:
    kind = GraphIsomorphism if shape.model == "graph_isomorphism" else EncodeProcessDecode
    return kind(shape, graphs_per_pack)


def weighted_loss(probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of each graph's binary cross-entropy times its weight."""
    return functional.binary_cross_entropy(probabilities[..., 0], labels, weights, reduction="sum")
