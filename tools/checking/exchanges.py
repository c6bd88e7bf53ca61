"""What an exchange leaves on each chip, without the steps by which it gets there."""

from collections.abc import Sequence

import numpy as np

from npucc.ir.graph import Exchange, Graph
from npucc.ir.isa import Pattern
from npucc.ir.manifest import Mesh
from npucc.ir.view import Value


class UnjudgedError(Exception):
    """Something cannot be judged. The message says why."""


def exchanges_by_value(graph: Graph, chips: int) -> dict[Value, Exchange]:
    """Map each value that chips exchange to its exchange. One chip alone exchanges nothing."""
    among = (each for each in graph.exchanges if chips > 1 and not each.pattern.is_with_host)
    names = {name: each for each in among for name in each.values}
    return {op.result: names[op.result.name] for op in graph.ops() if op.result.name in names}


def groups_of(exchange: Exchange, mesh: Mesh, chips: int) -> list[tuple[int, ...]]:
    if not exchange.axes:
        return [exchange.ranks or tuple(range(chips))]
    return list(dict.fromkeys(mesh.group(exchange.axes, rank) for rank in range(chips)))


def exchanged(exchange: Exchange, sent: Sequence[np.ndarray], mesh: Mesh) -> list[np.ndarray]:
    """Give each chip's array for one of the exchange's values, from what each chip had."""
    results = list(sent)
    for ranks in groups_of(exchange, mesh, len(sent)):
        for rank, result in zip(ranks, _within(exchange, [sent[r] for r in ranks]), strict=True):
            results[rank] = result
    return results


def _within(exchange: Exchange, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    pattern, count, shape = exchange.pattern, len(arrays), arrays[0].shape
    if pattern is Pattern.BROADCAST or (
        pattern is not Pattern.ALL_REDUCE and len(exchange.values) > 1
    ):
        raise UnjudgedError(f"the check cannot follow this {pattern.value}")
    if pattern.reduces:
        return [np.asarray(sum(x / count if exchange.averages else x for x in arrays))] * count
    edges = [number * arrays[0].size // count for number in range(1, count)]
    parts = [np.split(each.reshape(-1), edges) for each in arrays]
    if pattern is Pattern.ALL_GATHER:
        return [np.concatenate([own[n] for n, own in enumerate(parts)]).reshape(shape)] * count
    return [np.concatenate(column).reshape(shape) for column in zip(*parts, strict=True)]


def left_undefined(exchange: Exchange, value: Value, mesh: Mesh, rank: int) -> np.ndarray:
    """Mark what a reduce-scatter leaves on a chip beside its own part."""
    group = next(each for each in groups_of(exchange, mesh, mesh.chips) if rank in each)
    first, end = ((group.index(rank) + n) * value.size // len(group) for n in (0, 1))
    mask = np.ones(value.size, bool)
    mask[first:end] = False
    return mask.reshape(value.shape)
