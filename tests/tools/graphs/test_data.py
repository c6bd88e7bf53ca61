import numpy as np
import pytest

from mpnn.evaluation import Scores
from npucc import Error
from npucc.tools.workloads.graphs.generation import generate_graphs
from npucc.tools.workloads.graphs.packing import EMPTY, Packs, Size
from tests.tools.graphs.data import graphs_of


def test_a_generated_graph_is_a_path_and_distinct_chords_in_both_directions():
    graphs = generate_graphs(50, 6, 16, seed=1)
    path = {(n, n + 1) for n in range(5)}
    pairs = np.stack([graphs.senders, graphs.receivers], axis=1).reshape(50, 16, 2)
    edge_sets = [frozenset(map(tuple, each.tolist())) for each in pairs]
    for edges in edge_sets:
        assert len(edges) == 16 and path < edges and edges == {(b, a) for a, b in edges}
    assert len(set(edge_sets)) > 25
    for edges in (8, 15, 32):
        with pytest.raises(Error, match="even number from 10 to 30"):
            generate_graphs(1, 6, edges, seed=1)


def test_packs_hold_every_graph_once_and_waste_little(tmp_path):
    random = np.random.default_rng(0)
    nodes = np.clip(random.lognormal(3.1, 0.45, 3000).astype(int), 2, 200)
    graphs = graphs_of(tmp_path, np.stack([nodes, 2 * nodes + random.integers(-2, 6, 3000)], 1))
    planned = Packs.of(graphs, Size(248, 512, 16))
    packs = planned.shuffled(random)
    assert sorted(packs.plan[packs.plan != EMPTY]) == list(range(3000))
    assert {*map(frozenset, packs.plan.tolist())} != {*map(frozenset, planned.plan.tolist())}
    batch = packs.batch(0, len(packs) + 1)
    assert packs.efficiency == pytest.approx(
        {
            "nodes": (batch.node_graphs[:-1] < 15).mean(),
            "edges": batch.edge_mask[:-1].mean(),
            "graphs": (batch.labels[:-1] >= 0).mean(),
        }
    )
    assert packs.efficiency["edges"] > 0.95
    assert not batch.edge_mask[-1].any() and (batch.node_graphs[:, -1] == 15).all()
    for ends in (batch.senders, batch.receivers):
        assert (np.take_along_axis(batch.node_graphs, ends, 1) == batch.edge_graphs).all()


def test_a_graph_too_large_for_a_pack_is_named(tmp_path):
    graphs = graphs_of(tmp_path)
    assert Packs.of(graphs, Size(7, 11, 2)).used.graphs == 8
    for size in (Size(6, 11, 4), Size(7, 10, 4)):
        with pytest.raises(Error, match=r"Graph 3 has 6 nodes and 11 edges.*nodes_per_pack=7"):
            Packs.of(graphs, size)
    with pytest.raises(Error, match="n_graphs_per_pack=2"):
        Packs.of(graphs, Size(7, 11, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format version 2, and this npucc reads up to 1"),
        ({"format_version": None}, "not a file of graphs"),
        ({"labels": None}, "no array 'labels'"),
        ({"sender": [0]}, "Did you mean 'senders'"),
        ({"labels": [0, 1]}, r"'labels' has the shape \[2\], not \[8\]"),
        ({"labels": [0.5] * 8}, "whole numbers"),
        ({"labels": [0, 0, 2, 0, 0, 0, 0, 0]}, "'labels' is 2 for graph 2, outside -1..1"),
        ({"senders": [0] * 19 + [1] * 18}, "is 1 for edge 19, but its graph, number 4, has 1 node"),
        ({"receivers": [-1] * 37}, "'receivers' is -1 for edge 0"),
        ({"nodes": np.full((27, 2), 3)}, "feature 1 of node 0 is 3, outside 0..2"),
        ({"edges": np.zeros((36, 1), int)}, r"not \[37, features\]"),
        ({"node_counts": []}, "no graph"),
    ],
)
def test_a_bad_file_is_refused(changes, message, tmp_path):
    with pytest.raises(Error, match=message):
        graphs_of(tmp_path, **changes)


def test_features_and_their_sizes_may_be_left_out(tmp_path):
    graphs = graphs_of(tmp_path, node_feature_sizes=None, edges=None, edge_feature_sizes=None)
    assert (graphs.node_feature_sizes, graphs.edge_feature_sizes) == ((4, 3), (1,))


def test_scores():
    scores = Scores.of(np.array([0.1, 0.4, 0.4, 0.8]), np.array([0, 0, 1, 1]))
    assert (scores.accuracy, scores.auc) == (0.75, 3.5 / 4)
    assert scores.cross_entropy == pytest.approx(-np.log(0.9 * 0.6 * 0.4 * 0.8) / 4)
    assert Scores.of(np.array([0.1]), np.array([0])).auc is None
