"""Random graphs of one size, with the features of molecules and labels that mean nothing."""

import numpy as np

from npucc.errors import Error
from npucc.tools.workloads.graphs.graphs import ATOM_FEATURE_SIZES, BOND_FEATURE_SIZES, Graphs

MOLECULE_NODES, MOLECULE_EDGES = 24, 50  # about the mean of ogbg-molhiv


def generate_graphs(count: int, nodes: int, edges: int, seed: int) -> Graphs:
    """Generate graphs that are each a path and some distinct chords, all in both directions."""
    least, most = 2 * (nodes - 1), nodes * (nodes - 1)
    if edges % 2 or not least <= edges <= most:
        raise Error(
            f"A generated graph of {nodes} nodes cannot have {edges} edges. It is a path and some "
            f"chords, each in both directions: give an even number from {least} to {most}."
        )
    random = np.random.default_rng(seed)
    places, chords = np.stack(np.triu_indices(nodes, 2)), (edges - least) // 2
    picks = [random.choice(places.shape[1], chords, replace=False) for _ in range(count)]
    path = np.stack([np.arange(nodes - 1), np.arange(1, nodes)])[:, None].repeat(count, axis=1)
    one_way = np.concatenate([path, places[:, np.stack(picks)]], axis=2)
    senders, receivers = np.concatenate([one_way, one_way[::-1]], axis=2).reshape(2, -1)

    def features(rows: int, sizes: tuple[int, ...]) -> np.ndarray:
        return np.stack([random.integers(size, size=rows, dtype=np.int8) for size in sizes], axis=1)

    return Graphs(
        node_counts=np.full(count, nodes),
        edge_counts=np.full(count, edges),
        nodes=features(count * nodes, ATOM_FEATURE_SIZES),
        edges=features(count * edges, BOND_FEATURE_SIZES),
        senders=senders,
        receivers=receivers,
        labels=random.integers(2, size=count),
        split=np.zeros(count, np.int64),
    )
