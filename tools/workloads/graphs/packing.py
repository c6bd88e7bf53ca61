"""Graphs of any size in packs of one shape, so that one binary runs them all."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npucc.errors import Error
from npucc.tools.workloads.graphs.graphs import UNLABELLED, Graphs

EMPTY = -1  # a place of a pack that holds no graph


class Size(NamedTuple):
    nodes: int
    edges: int
    graphs: int


@dataclass(frozen=True)
class PackedGraphs:
    """The arrays of some packs.

    Every array has the packs as its first axis. Indices count within a pack.
    """

    nodes: np.ndarray
    edges: np.ndarray
    receivers: np.ndarray
    senders: np.ndarray
    node_graphs: np.ndarray
    edge_graphs: np.ndarray
    edge_mask: np.ndarray | None  # False for padding; None if the packs have none
    labels: np.ndarray  # UNLABELLED for padding

    @property
    def inputs(self) -> tuple[np.ndarray, ...]:
        """What the networks take."""
        indices = (self.receivers, self.senders, self.node_graphs, self.edge_graphs)
        masks = () if self.edge_mask is None else (self.edge_mask,)
        return (self.nodes, self.edges, *indices, *masks)

    @property
    def labelled_graphs(self) -> int:
        return int((self.labels != UNLABELLED).sum())

    def targets(self, shares: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return labels and weights, so that the mean loss of equal `shares` is a graph's."""
        weights = (self.labels != UNLABELLED) * (shares / max(self.labelled_graphs, 1))
        return (self.labels == 1).astype(np.float32), weights.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Packs:
    graphs: Graphs
    size: Size
    plan: np.ndarray  # for each pack and place, a graph's number or EMPTY
    has_padding: bool

    @staticmethod
    def of(graphs: Graphs, size: Size, members: np.ndarray | None = None) -> "Packs":
        """Pack graphs.

        The last node and the last place take the padding, unless the graphs leave none.
        """
        members = np.arange(len(graphs.labels)) if members is None else members
        has_padding = not _fill_exactly(graphs, size)
        room = Size(size.nodes - has_padding, size.edges, size.graphs - has_padding)
        _refuse_too_large(graphs, members, size, room)
        plan = _best_fit(graphs.node_counts[members], graphs.edge_counts[members], room)
        plan = np.where(plan == EMPTY, EMPTY, members[plan])
        plan = np.pad(plan, ((0, 0), (0, has_padding)), constant_values=EMPTY)
        return Packs(graphs, size, plan, has_padding)

    def __len__(self) -> int:
        return len(self.plan)

    @property
    def used(self) -> Size:
        """The nodes, edges and graphs of all the packs together."""
        graphs, held = self.graphs, self.plan[self.plan != EMPTY]
        nodes, edges = graphs.node_counts[held].sum(), graphs.edge_counts[held].sum()
        return Size(int(nodes), int(edges), len(held))

    @property
    def efficiency(self) -> dict[str, float]:
        """The share of the nodes, of the edges and of the places that is not padding."""
        shares = zip(Size._fields, self.used, self.size, strict=True)
        return {name: used / (size * len(self)) for name, used, size in shares}

    def graphs_in(self, packs: int) -> int:
        """Count the graphs in the first so many packs, going round if they are more than all."""
        rounds, rest = divmod(packs, len(self))
        return rounds * self.used.graphs + int((self.plan[:rest] != EMPTY).sum())

    def shuffled(self, random: np.random.Generator) -> "Packs":
        """Shuffle the packs, and put graphs of equal size in one another's places."""
        plan = random.permutation(self.plan)
        held = plan[plan != EMPTY]
        sizes = (self.graphs.node_counts[held], self.graphs.edge_counts[held])
        held[np.lexsort(sizes)] = held[np.lexsort((random.random(len(held)), *sizes))]
        plan[plan != EMPTY] = held
        return replace(self, plan=plan)

    def batch(self, first: int, count: int, wraps: bool = False) -> PackedGraphs:
        """Gather the arrays of `count` packs.

        Beyond the last pack come the first ones again if it `wraps`, or else empty ones.
        """
        graphs, size, numbers = self.graphs, self.size, np.arange(first, first + count)
        plan = self.plan[numbers % len(self)]
        plan[(numbers >= len(self)) & (not wraps)] = EMPTY
        nodes = _Rows(plan, graphs.node_counts, graphs.first_nodes, size.nodes)
        edges = _Rows(plan, graphs.edge_counts, graphs.first_edges, size.edges)
        first_nodes = nodes.starts[edges.packs, edges.places]
        receivers, senders = (
            edges.spread(ends[edges.sources] + first_nodes, size.nodes - 1)
            for ends in (graphs.receivers, graphs.senders)
        )
        is_real = edges.spread(np.ones_like(edges.places), 0).astype(bool)
        return PackedGraphs(
            nodes=nodes.spread(graphs.nodes[nodes.sources], 0),
            edges=edges.spread(graphs.edges[edges.sources], 0),
            receivers=receivers,
            senders=senders,
            node_graphs=nodes.spread(nodes.places, size.graphs - 1),
            edge_graphs=edges.spread(edges.places, size.graphs - 1),
            edge_mask=is_real if self.has_padding else None,
            labels=np.where(plan == EMPTY, UNLABELLED, graphs.labels[plan]),
        )


class _Rows:
    """Where each node, or each edge, of some packs comes from and goes to."""

    def __init__(self, plan: np.ndarray, counts: np.ndarray, firsts: np.ndarray, size: int) -> None:
        counts = np.where(plan == EMPTY, 0, counts[plan])
        self.starts = np.cumsum(counts, axis=1) - counts  # of each place, within its pack
        owners = np.repeat(np.arange(plan.size), counts.ravel())
        self.packs, self.places = np.divmod(owners, plan.shape[1])
        within = np.arange(len(owners)) - (np.cumsum(counts) - counts.ravel())[owners]
        self.sources = firsts[plan.ravel()[owners]] + within
        self._targets, self._shape = self.starts.ravel()[owners] + within, (len(plan), size)

    def spread(self, values: np.ndarray, padding: int) -> np.ndarray:
        packed = np.full((*self._shape, *values.shape[1:]), padding, np.int64)
        packed[self.packs, self._targets] = values
        return packed


def _fill_exactly(graphs: Graphs, size: Size) -> bool:
    """Return whether any `size.graphs` of them make a full pack."""
    return bool(
        np.all(graphs.node_counts * size.graphs == size.nodes)
        and np.all(graphs.edge_counts * size.graphs == size.edges)
    )


def _refuse_too_large(graphs: Graphs, members: np.ndarray, size: Size, room: Size) -> None:
    nodes, edges = graphs.node_counts[members], graphs.edge_counts[members]
    if len(large := members[(nodes > room.nodes) | (edges > room.edges)]):
        raise Error(
            f"Graph {large[0]} has {graphs.node_counts[large[0]]} nodes and "
            f"{graphs.edge_counts[large[0]]} edges, and a pack has room for {room.nodes} and "
            f"{room.edges}, as its last node takes the padding. {len(large):,} graph(s) are too "
            f"large; all fit with --n_nodes_per_pack={max(nodes.max() + 1, size.nodes)} "
            f"--n_edges_per_pack={max(edges.max(), size.edges)}."
        )
    if not room.graphs:
        raise Error(
            "These graphs do not fill their packs, and a pack's last graph takes the padding. "
            "Give --n_graphs_per_pack=2 or more."
        )


def _best_fit(nodes: np.ndarray, edges: np.ndarray, room: Size) -> np.ndarray:
    """Put the largest graphs first, each into the fullest pack that has room, a size at a time."""
    order = np.lexsort((-edges, -nodes, -nodes * edges))
    is_new_size = (np.diff(nodes[order]) != 0) | (np.diff(edges[order]) != 0)
    free = np.tile(room, (len(order), 1))
    homes, opened = np.empty(len(order), np.int64), 0
    for alike in np.split(order, np.flatnonzero(is_new_size) + 1):
        need = np.array([nodes[alike[0]], edges[alike[0]], 1])
        roomy = np.flatnonzero((free[:opened] >= need).all(axis=1))
        fullest_first = roomy[np.argsort(free[roomy, 0] * free[roomy, 1], kind="stable")]
        new = np.arange(opened, opened + len(alike))
        packs = np.concatenate([fullest_first, new])[: len(alike)]
        fitting = (free[packs][:, need > 0] // need[need > 0]).min(axis=1)
        taken = np.diff(np.minimum(np.cumsum(fitting), len(alike)), prepend=0)
        homes[alike] = np.repeat(packs, taken)
        free[packs] -= taken[:, None] * need
        opened = max(opened, homes[alike].max() + 1)
    by_pack = np.argsort(homes, kind="stable")
    places = np.arange(len(order)) - np.searchsorted(homes[by_pack], homes[by_pack])
    plan = np.full((opened, room.graphs), EMPTY)
    plan[homes[by_pack], places] = by_pack
    return plan
