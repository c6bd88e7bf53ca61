"""What an exchange leaves on each chip, without the steps by which it gets there."""

from collections.abc import Sequence

import numpy as np

from npucc.ir.graph import Exchange, Graph
from npucc.ir.isa import Pattern
from npucc.ir.view import Value


class UnjudgedError(Exception):
    """Something cannot be judged. The message says why."""


def exchanges_by_value(graph: Graph, chips: int) -> dict[Value, Exchange]:
    """Map each exchanged value to its exchange. One chip alone exchanges nothing."""
    names = {name: each for each in graph.exchanges for name in each.values} if chips > 1 else {}
    return {op.result: names[op.result.name] for op in graph.ops() if op.result.name in names}


def exchanged(exchange: Exchange, sent: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Give each chip's array for one of the exchange's values, from what each chip had."""
    ranks = exchange.ranks or range(len(sent))
    arrays = [sent[rank] for rank in ranks]
    if exchange.pattern is Pattern.ALL_REDUCE:
        result = np.asarray(
            sum(each / len(ranks) if exchange.averages else each for each in arrays)
        )
    elif exchange.pattern is Pattern.ALL_GATHER and len(exchange.values) == 1:
        edges = [n * sent[0].size // len(ranks) for n in range(len(ranks) + 1)]
        parts = (each.reshape(-1)[edges[n] : edges[n + 1]] for n, each in enumerate(arrays))
        result = np.concatenate(list(parts)).reshape(sent[0].shape)
    else:
        raise UnjudgedError(f"the check cannot follow this {exchange.pattern.value}")
    return [result if rank in ranks else own for rank, own in enumerate(sent)]
