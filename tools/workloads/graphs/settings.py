"""The choices that make a message-passing network. Reading them does not import torch."""

from dataclasses import dataclass

from npucc.tools.workloads.graphs.graphs import ATOM_FEATURE_SIZES, BOND_FEATURE_SIZES

# The first of each is the default.
CHOICES = {
    "model": ("graph_isomorphism", "interaction_network", "graph_network"),
    "mlp_norm": ("layer_hidden", "layer_output", "none"),
    "rn_multiplier": ("none", "constant", "softplus"),
    "decoder_mode": ("node_global", "node", "global"),
}


@dataclass(frozen=True)
class Architecture:
    """The names are those of the flags of examples/mpnn/run_training.py."""

    model: str = "graph_isomorphism"
    n_latent: int = 300
    n_hidden: int = 600
    n_mlp_layers: int = 2
    n_embedding_channels: int = 100
    n_graph_layers: int = 5
    use_edges: bool = True
    mlp_norm: str = "layer_hidden"
    rn_multiplier: str = "none"
    decoder_mode: str = "node_global"
    nodes_dropout: float = 0.0
    edges_dropout: float = 0.0
    globals_dropout: float = 0.0
    node_feature_sizes: tuple[int, ...] = ATOM_FEATURE_SIZES
    edge_feature_sizes: tuple[int, ...] = BOND_FEATURE_SIZES


# The settings that have no effect on a model.
UNUSED = {
    "graph_isomorphism": ("rn_multiplier", "decoder_mode", "edges_dropout", "globals_dropout"),
    "interaction_network": ("use_edges", "globals_dropout"),
    "graph_network": ("use_edges",),
}
