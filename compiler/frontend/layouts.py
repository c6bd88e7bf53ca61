"""Finds where a model's results depend on how its tensors lie in memory.

A program sees only a tensor's elements, so it must not be given a case in which that matters.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from npucc.compiler.frontend.nesting import FixedLayout
from npucc.compiler.frontend.tensors import to_array

aten = torch.ops.aten

SHARED_MEMORY = "a change to memory that '{}' and '{}' share"
ONE_OWNER = "Keep one of them, and take the view in forward."

# The position of each one's storage offset among its arguments.
_READ_MEMORY = {
    aten.as_strided.default: 3,
    aten.as_strided_copy.default: 3,
    aten.as_strided_scatter.default: 4,
}


def fixed_layouts(module: GraphModule, updates: Mapping[int, str]) -> dict[str, FixedLayout]:
    """Return, by name, the placeholders that must be laid out as their examples are.

    These are the ones that `as_strided` depends on, and those changed through a reshape, which
    might be a copy in another layout. `updates` maps positions of results to placeholders.
    """
    readers = [node for node in module.graph.nodes if node.target in _READ_MEMORY]
    has_offsets = any(map(_gives_offset, readers))
    names = {node.name for node in _ancestors([node.args[0] for node in readers])}
    results = module.graph.output_node().args[0]
    names |= {name for n, name in updates.items() if results[n].target is aten.view.default}  # type: ignore[index, union-attr]
    return {
        node.name: FixedLayout(
            [
                stride if size > 1 else None
                for size, stride in zip(t.shape, t.stride(), strict=True)
            ],
            int(t.storage_offset()) if has_offsets else None,
        )
        for node in module.graph.find_nodes(op="placeholder")
        if node.name in names and isinstance(t := node.meta.get("val"), Tensor)
    }


def _gives_offset(node: Node) -> bool:
    position = _READ_MEMORY[node.target]  # type: ignore[index]
    given = (*node.args[position:], node.kwargs.get("storage_offset"))
    return given[0] is not None


def _ancestors(nodes: list) -> set[Node]:
    found: set[Node] = set()
    while nodes:
        if (node := nodes.pop()) not in found:
            found.add(node)
            nodes += node.all_input_nodes
    return found


def overlapping(
    tensors: Mapping[str, Tensor], changed: Collection[int]
) -> Iterator[tuple[str, str]]:
    """Yield the pairs of distinct tensors that overlap, where the `id` of one is in `changed`."""
    by_memory = defaultdict(list)
    for name, tensor in tensors.items():
        if changed and tensor.layout is torch.strided and tensor.numel():
            by_memory[tensor.untyped_storage()._cdata].append((name, tensor))
    for sharers in by_memory.values():
        sharers.sort(key=lambda pair: _byte_span(pair[1]).start)
        for position, (name, tensor) in enumerate(sharers, 1):
            for other_name, other in sharers[position:]:
                if _byte_span(other).start not in _byte_span(tensor):
                    break
                is_changed = id(tensor) in changed or id(other) in changed
                if other is not tensor and is_changed and _share_elements(tensor, other):
                    yield name, other_name


def _byte_span(tensor: Tensor) -> range:
    start = int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    reach = sum((size - 1) * stride for size, stride in steps)
    return range(start * tensor.itemsize, (start + reach + 1) * tensor.itemsize)


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Tell overlapping tensors from interleaved ones, such as two halves of a matrix's columns."""
    return first.is_meta or np.shares_memory(to_array(first), to_array(second))
