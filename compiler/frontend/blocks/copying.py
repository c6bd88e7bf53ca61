"""Writes out a decomposed graph in full, with a copy of a block's body for each of its calls."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import inf
from operator import getitem
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_arg

from npucc.compiler.frontend.blocks.markers import (
    BODY,
    CannotCopy,
    Site,
    block_body,
    block_call,
    block_input,
)
from npucc.compiler.frontend.blocks.withholding import Withheld
from npucc.compiler.frontend.locations import ANNOTATION

_NUMBER = re.compile(r"_\d+$")
_HELD_KINDS = (InputKind.TOKEN, InputKind.PARAMETER, InputKind.BUFFER)  # first, in this order


def write_out(exported: ExportedProgram, sites: Sequence[Site], withheld: Withheld) -> None:
    """Replace each `block_call` by its body, and put back the inputs that were withheld."""

    def input_order(pair: tuple[InputSpec, Node]) -> tuple[float, float]:
        kind, path = pair[0].kind, pair[0].target
        if kind not in _HELD_KINDS:
            return inf, inf
        return _HELD_KINDS.index(kind), withheld.order.get(path, inf)

    def output_order(pair: tuple[OutputSpec, Any]) -> float:
        return -1 if pair[0].kind is OutputKind.TOKEN else withheld.order.get(pair[0].target, inf)

    old, signature, writer = exported.graph, exported.graph_signature, _Writer(sites)
    kept = zip(signature.input_specs, old.find_nodes(op="placeholder"), strict=True)
    inputs = sorted((*kept, *withheld.inputs), key=input_order)
    for spec, node in inputs:
        writer.add_input(spec, node)
    for node in old.nodes:
        if node.op not in ("placeholder", "output"):
            writer.add(node)
    results: Any = map_arg(old.output_node().args[0], writer.copy_of)
    outputs = [*zip(signature.output_specs, results, strict=True), *writer.updates()]
    outputs.sort(key=output_order)
    for output, result in outputs:
        if isinstance(result, Node):
            output.arg.name = result.name
    signature.input_specs[:] = [spec for spec, _ in inputs]
    signature.output_specs[:] = [spec for spec, _ in outputs]
    graph = writer.finished(tuple(result for _, result in outputs))
    module = _LazyGraphModule(exported.graph_module, graph)  # its Python code is seldom needed
    module.meta.update(exported.graph_module.meta)
    exported._graph_module = module
    exported.constants.update(withheld.constants)


class _Writer:
    def __init__(self, sites: Sequence[Site]) -> None:
        self._graph, self._sites = Graph(), dict(enumerate(sites))
        self._copies: dict[Node, Any] = {}
        self._bodies: dict[int, list[Node]] = defaultdict(list)
        self._markers: dict[tuple[int, int], Node] = {}  # by body and position
        self._held: dict[str | None, Node] = {}  # the placeholders, by path
        self._updated: dict[str, Node] = {}  # the latest content of withheld buffers
        self._results: list[Node] = []

    def add_input(self, spec: InputSpec, node: Node) -> None:
        copy = self._graph.create_node("placeholder", node.name, name=node.name)
        copy.target = spec.arg.name = copy.name
        copy.meta = node.meta
        self._copies[node] = self._held[spec.target] = copy

    def add(self, node: Node) -> None:
        args: Any = node.args
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            return  # tracing has checked it, and it does not say which body it is in
        if node.target is block_input:
            self._markers[args[1], args[2]] = node
        elif node.target is block_call:
            self._copies[node] = self._call(args[0][0].args[0], args[1], self._sites.pop(args[2]))
        elif _is_item_of(node, block_call):
            self._copies[node] = self._copies[args[0]][args[1]]
        elif node.target is block_body or _is_item_of(node, block_body):
            pass
        elif node.op == "call_function" and (place := node.meta.get("custom", {}).get(BODY)):
            self._bodies[place[0]].append(node)
        else:
            self._copies[node] = self._copy(node, self.copy_of, node.meta)

    def copy_of(self, node: Node) -> Any:
        if node not in self._copies:
            raise CannotCopy(f"{node.name} is used outside its body")
        return self._copies[node]

    def updates(self) -> list[tuple[OutputSpec, Node]]:
        return [
            (OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(node.name), path), node)
            for path, node in self._updated.items()
        ]

    def finished(self, results: tuple[Any, ...]) -> Graph:
        if self._sites:
            raise CannotCopy("a call was lost, or lies in a subgraph")
        self._graph.output(results)
        if any(not node.users for node in self._results):
            self._graph.eliminate_dead_code()
        return self._graph

    def _call(self, end: Any, listed: Sequence[Node], site: Site) -> list[Node]:
        """Copy the body that `end` ends, and return its results."""
        results, _, changed, body = end.args
        copies = self._bound_inputs(end, listed, site)

        def copy_of(node: Node) -> Any:
            if node in copies:
                return copies[node]
            if node.op == "call_function":
                raise CannotCopy(f"a body reads {node.name}, which is none of its inputs")
            return self.copy_of(node)  # a constant that a decomposition made

        notes = [{ANNOTATION: location} for location in site.locations]
        for node in self._bodies[body]:
            meta = {"val": node.meta.get("val"), "custom": notes[node.meta["custom"][BODY][1]]}
            copies[node] = self._copy(node, copy_of, meta)
        made = [copy_of(result) for result in results]
        for position, content in zip(changed, made[len(made) - len(changed) :], strict=True):
            if position in site.withheld:
                self._updated[site.withheld[position]] = content
        self._results += made
        return made

    def _bound_inputs(self, end: Any, listed: Sequence[Node], site: Site) -> dict[Node, Node]:
        """Return, for each node that is an input of the body, what this call gives it."""
        _, inputs, changed, body = end.args
        bound, given = {}, iter(listed)
        for position, left in enumerate(inputs):
            node = self._markers.get((body, position), left)
            is_input = node.target is block_input or node.op == "placeholder"
            if not is_input or node in bound or (node is not left and position not in changed):
                raise CannotCopy("a body changes an input, and PyTorch did not say so")
            if path := site.withheld.get(position):
                bound[node] = self._updated.get(path) or self._held[path]
            else:
                bound[node] = self.copy_of(next(given))
            if _layout(node) != _layout(bound[node]):
                raise CannotCopy("decomposing has laid out an input in two ways")
        return bound

    def _copy(self, node: Node, copy_of: Callable[[Node], Any], meta: dict[str, Any]) -> Node:
        args, kwargs = map_arg(node.args, copy_of), map_arg(node.kwargs, copy_of)
        name = _NUMBER.sub("", node.name)
        copy = self._graph.create_node(node.op, node.target, args, kwargs, name)
        copy.meta = meta
        return copy


def _layout(node: Node) -> tuple[Any, ...]:
    example = node.meta["val"]
    axes = zip(example.shape, example.stride(), strict=True)
    strides = [stride for size, stride in axes if size > 1]
    return example.shape, example.dtype, strides, example.storage_offset()


def _is_item_of(node: Any, operator: Any) -> bool:
    return node.target is getitem and node.args[0].target is operator
