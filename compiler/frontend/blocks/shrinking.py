"""Shrinks a traced program, so that decomposing it costs the same however many blocks it has.

The weights and state that only `block_call`s use are taken out, and calls that follow one another
become one node.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Graph, Node

from npucc.compiler.frontend.blocks.markers import STORE, CannotCopy, Site, block_call
from npucc.compiler.frontend.blocks.shapes import storage_of


class Earlier(NamedTuple):
    """This names a result of one of a run's calls."""

    call: int
    result: int


# An input of a call: the path of a withheld tensor, a position in the node's list, or a result.
Source = str | int | Earlier


@dataclass(frozen=True)
class BlockRun:
    """A run is the calls that one `block_call` node stands for."""

    calls: Sequence[tuple[Site, Sequence[Source]]]
    results: Sequence[Earlier]  # that the node gives


@dataclass(frozen=True)
class Removed:
    """This is what must go back into the program once it is decomposed."""

    runs: Sequence[BlockRun]  # by the number that each `block_call` now has
    inputs: Sequence[tuple[InputSpec, Node]]
    constants: Mapping[str, Any]  # the contents of those that are not in the state dict
    order: Mapping[str | None, int]  # the position that each parameter and buffer had


def shrink(traced: ExportedProgram, sites: Sequence[Site]) -> Removed:
    """Shrink `traced` in place, and return what was removed."""
    graph, specs = traced.graph, traced.graph_signature.input_specs
    if len(graph.find_nodes(op="call_function", target=block_call)) < len(sites):
        raise CannotCopy("a call lies in a subgraph")
    inputs = list(zip(specs, graph.find_nodes(op="placeholder"), strict=True))
    order = {spec.target: n for n, spec in enumerate(specs) if spec.target}
    paths = _withheld(inputs)
    for store in [user for node in paths for user in node.users if user.target is not block_call]:
        graph.erase_node(store)
    groups = list(_adjacent_calls(graph))
    runs = [_merge(calls, number, sites, paths) for number, calls in enumerate(groups)]
    for node in paths:
        graph.erase_node(node)
    specs[:] = [spec for spec, node in inputs if node not in paths]
    constants = {p: traced.constants[p] for p in paths.values() if p in traced.constants}
    return Removed(runs, [pair for pair in inputs if pair[1] in paths], constants, order)


def _withheld(inputs: Sequence[tuple[InputSpec, Node]]) -> dict[Node, Any]:
    """Return the path of each parameter and buffer that only calls use, under no other name."""
    examples = (node.meta.get("val") for _, node in inputs)
    sharers = Counter(storage_of(each) for each in examples if isinstance(each, Tensor))

    def is_for_a_call(user: Node, kind: InputKind) -> bool:
        is_store = STORE in user.meta.get("custom", {}) and not user.users
        return user.target is block_call or (is_store and kind is InputKind.BUFFER)

    return {
        node: spec.target
        for spec, node in inputs
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
        and node.users
        and all(is_for_a_call(user, spec.kind) for user in node.users)
        and sharers[storage_of(node.meta["val"])] == 1
    }


def _adjacent_calls(graph: Graph) -> Iterator[list[Node]]:
    """Yield the calls in groups that have nothing between them, which could change a tensor."""
    calls: list[Node] = []
    for node in graph.nodes:
        if node.target is block_call:
            calls.append(node)
        elif calls and not (node.target is getitem and node.args[0] is calls[-1]):
            yield calls
            calls = []


def _merge(
    nodes: Sequence[Any], number: int, sites: Sequence[Site], paths: Mapping[Node, str]
) -> BlockRun:
    """Replace adjacent calls by one node."""
    graph, inside = nodes[0].graph, set(nodes)
    items = {i: Earlier(n, i.args[1]) for n, node in enumerate(nodes) for i in node.users}
    listed: dict[Node, int] = {}

    def source(node: Node) -> Source:
        return paths.get(node) or items.get(node) or listed.setdefault(node, len(listed))

    calls = [(sites[node.args[2]], [source(each) for each in node.args[1]]) for node in nodes]
    used = [item for item in items if not inside.issuperset(item.users)]
    likes = [nodes[items[item].call].args[0][items[item].result] for item in used]
    with graph.inserting_before(nodes[0]):
        # It gives at least one tensor, as an operator must in order to be traced.
        merged = graph.call_function(block_call, (likes or nodes[0].args[0], [*listed], number))
    merged.meta.update(nodes[0].meta, val=[like.meta["val"] for like in merged.args[0]])
    for position, item in enumerate(used):
        item.args = merged, position
    for node in reversed(nodes):
        for item in list(node.users):
            graph.erase_node(item)
        graph.erase_node(node)
    return BlockRun(calls, [items[item] for item in used])
