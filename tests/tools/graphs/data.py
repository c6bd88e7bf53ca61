"""Graphs of many sizes, as the arrays of a file."""

import numpy as np

from mpnn.datasets import read_graphs

# Nodes and edges: among them an empty graph, and nodes without edges.
SIZES = [(5, 8), (0, 0), (3, 0), (6, 11), (1, 2), (4, 6), (2, 7), (6, 3)]


def arrays_of(sizes=SIZES, seed=0):
    """Edges are drawn with repeats and with loops."""
    random, (node_counts, edge_counts) = np.random.default_rng(seed), np.array(sizes).T
    ends = random.integers(np.repeat(node_counts, edge_counts), size=(2, edge_counts.sum()))
    return {
        "format_version": 1,
        "node_counts": node_counts,
        "edge_counts": edge_counts,
        "nodes": random.integers([4, 3], size=(node_counts.sum(), 2)),
        "edges": random.integers(3, size=(edge_counts.sum(), 1)),
        "senders": ends[0],
        "receivers": ends[1],
        "labels": random.integers(2, size=len(sizes)),
        "node_feature_sizes": [4, 3],
        "edge_feature_sizes": [3],
    }


def graphs_of(folder, sizes=SIZES, **changes):
    arrays = {name: a for name, a in (arrays_of(sizes) | changes).items() if a is not None}
    np.savez(folder / "graphs.npz", **arrays)
    return read_graphs(folder / "graphs.npz")
