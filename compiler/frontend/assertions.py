"""A model's checks of its own tensors, as transformers makes. The chip has no way to raise."""

import warnings

import torch
from torch.fx import GraphModule, Node

from npucc.compiler.frontend.locations import locate


def drop_assertions(module: GraphModule) -> None:
    """Remove each `torch._check_tensor_all`, with a warning."""
    graph = module.graph
    for check in graph.find_nodes(op="call_function", target=torch.ops.aten._is_all_true.default):
        dependents = _dependents(check)
        if all(_is_host_scalar(node) for node in dependents):
            place = locate(check).source or "the model"
            warnings.warn(f"The chip does not check the assertion in {place}.", stacklevel=2)
            for node in sorted({check, *dependents}, reverse=True):
                graph.erase_node(node)
            module.recompile()


def _dependents(node: Node) -> set[Node]:
    """Return what uses `node`, followed only as far as the first node that is no host scalar."""
    further = (_dependents(user) for user in node.users if _is_host_scalar(user))
    return set(node.users).union(*further)


def _is_host_scalar(node: Node) -> bool:
    example = node.meta.get("val")
    return node.op == "call_function" and not isinstance(example, torch.Tensor | tuple | list)
