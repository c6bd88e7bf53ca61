"""torch_geometric's layers that add self-loops, in a form with fixed shapes.

They first drop the loops that a graph has, which makes the number of edges depend on the data.
Here those loops move to a spare node, whose row of the result is cut off.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

_LAYERS = ("GCNConv", "GATConv", "GATv2Conv")


@contextmanager
def fixed_self_loops() -> Iterator[None]:
    """Give torch_geometric's layers self-loops of a fixed shape.

    For the time of a trace. A model that has these layers has imported them.
    """
    layers = sys.modules.get("torch_geometric.nn")
    with ExitStack() as stack:
        for kind in (getattr(layers, name) for name in _LAYERS if layers):
            stack.enter_context(patch.object(kind, "forward", _with_spare_node(kind.forward)))
        yield


def _with_spare_node(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def fixed(layer: Any, *args: Any, **kwargs: Any) -> Any:
        _, *given = inspect.signature(forward).bind(layer, *args, **kwargs).arguments.items()
        call = {name: value for name, value in given if value is not None}
        x, edges = call.pop("x"), call.pop("edge_index")
        name = "edge_weight" if "edge_weight" in call else "edge_attr"
        attributes = call.pop(name, None)
        is_plain = all(torch.is_tensor(t) and t.layout is torch.strided for t in (x, edges))
        has_cache = getattr(layer, "_cached_edge_index", None) is not None
        if not (layer.add_self_loops and is_plain) or has_cache or any(call.values()):
            return forward(layer, *args, **kwargs)

        axis = layer.node_dim
        spare = x.shape[axis]
        x = torch.cat([x, torch.zeros_like(x.narrow(axis, 0, 1))], axis)
        edges, attributes = _with_loops(layer, edges, attributes, spare)
        settings = {key: False for key in ("add_self_loops", "cached") if hasattr(layer, key)}
        with patch.dict(vars(layer), settings):
            return forward(layer, x, edges, attributes).narrow(axis, 0, spare)

    return fixed


def _with_loops(
    layer: Any, edges: Tensor, attributes: Tensor | None, spare: int
) -> tuple[Tensor, Tensor | None]:
    add_self_loops = sys.modules["torch_geometric.utils"].add_self_loops
    edges = torch.where(edges == spare, spare + 1, edges)  # out of range, as it must stay
    is_loop = (edges[0] == edges[1]) & (edges[0] >= 0) & (edges[0] < spare)
    moved = torch.where(is_loop, spare, edges)
    if attributes is None or hasattr(layer, "fill_value"):
        return add_self_loops(moved, attributes, getattr(layer, "fill_value", None), spare + 1)
    # In a GCN, a node that had a loop keeps that loop's weight.
    weights = attributes.new_full((spare + 1,), 2.0 if layer.improved else 1.0)
    weights = weights.index_put((torch.where(is_loop, edges[0], spare),), attributes)
    weights = torch.cat([attributes.masked_fill(is_loop, 0), weights[:spare], weights.new_ones(1)])
    return add_self_loops(moved, num_nodes=spare + 1)[0], weights
