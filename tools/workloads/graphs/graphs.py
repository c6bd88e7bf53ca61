"""A set of labelled graphs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

SPLITS = ("training", "validation", "test")
UNLABELLED = -1

# How many values each feature of an atom and of a bond has in ogb 1.3.6 (utils/features.py).
ATOM_FEATURE_SIZES = (119, 5, 12, 12, 10, 6, 6, 2, 2)
BOND_FEATURE_SIZES = (5, 6, 2)


@dataclass(frozen=True, eq=False)
class Graphs:
    """A set of labelled graphs.

    Nodes and edges lie graph after graph. Senders and receivers count within their graph.
    """

    node_counts: np.ndarray
    edge_counts: np.ndarray
    nodes: np.ndarray  # a row of integer features for each
    edges: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray
    labels: np.ndarray  # 0, 1 or UNLABELLED
    split: np.ndarray  # a position in SPLITS
    node_feature_sizes: tuple[int, ...] = ATOM_FEATURE_SIZES
    edge_feature_sizes: tuple[int, ...] = BOND_FEATURE_SIZES

    @cached_property
    def first_nodes(self) -> np.ndarray:
        return np.cumsum(self.node_counts) - self.node_counts

    @cached_property
    def first_edges(self) -> np.ndarray:
        return np.cumsum(self.edge_counts) - self.edge_counts

    def members(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.split == SPLITS.index(split))
