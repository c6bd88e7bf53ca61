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
from npucc.compiler.frontend.blocks.shrinking import BlockRun, Earlier, Removed, Source
from npucc.compiler.frontend.locations import ANNOTATION

_NUMBER = re.compile(r"_\d+$")
_HELD_KINDS = (InputKind.TOKEN, InputKind.PARAMETER, InputKind.BUFFER)  # first, in this order


def write_out(exported: ExportedProgram, removed: Removed) -> None:
    """Replace each `block_call` by its bodies, and put back the inputs that were removed."""

    def input_order(pair: tuple[InputSpec, Node]) -> tuple[float, float]:
        kind, path = pair[0].kind, pair[0].target
        if kind not in _HELD_KINDS:
            return inf, inf
        return _HELD_KINDS.index(kind), removed.order.get(path, inf)

    def output_order(pair: tuple[OutputSpec, Any]) -> float:
        return -1 if pair[0].kind is OutputKind.TOKEN else removed.order.get(pair[0].target, inf)

    old, signature, writer = exported.graph, exported.graph_signature, _Writer(removed.runs)
    kept = zip(signature.input_specs, old.find_nodes(op="placeholder"), strict=True)
    inputs = sorted((*kept, *removed.inputs), key=input_order)
    for spec, node in inputs:
        writer.add_input(spec, node)
    for node in old.nodes:
        if node.op not in ("placeholder", "output"):
            writer.add(node)
    results: Any = map_arg(old.output_node().args[0], writer.copy_of)
    outputs = [*zip(signature.output_specs, results, strict=True), *writer.updates()]
    outputs = [
        (spec, _uncopied(result) if spec.kind is OutputKind.BUFFER_MUTATION else result)
        for spec, result in sorted(outputs, key=output_order)
    ]
    for output, result in outputs:
        if isinstance(result, Node):
            output.arg.name = result.name
    signature.input_specs[:] = [spec for spec, _ in inputs]
    signature.output_specs[:] = [spec for spec, _ in outputs]
    graph = writer.finished(tuple(result for _, result in outputs))
    module = _LazyGraphModule(exported.graph_module, graph)  # its Python code is seldom needed
    module.meta.update(exported.graph_module.meta)
    exported._graph_module = module
    exported.constants.update(removed.constants)


class _Writer:
    def __init__(self, runs: Sequence[BlockRun]) -> None:
        self._graph, self._runs = Graph(), dict(enumerate(runs))
        self._copies: dict[Node, Any] = {}
        self._bodies: dict[int, list[Node]] = defaultdict(list)
        self._ends: dict[int, Any] = {}  # the `block_body` of each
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
            self._copies[node] = self._run(self._runs.pop(args[2]), args[1])
        elif _is_item_of(node, block_call):
            self._copies[node] = self._copies[args[0]][args[1]]
        elif node.target is block_body:
            self._ends[args[3]] = node
        elif _is_item_of(node, block_body):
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
        if self._runs:
            raise CannotCopy("a call was lost")
        self._graph.output(results)
        if any(not node.users for node in self._results):
            self._graph.eliminate_dead_code()
        return self._graph

    def _run(self, run: BlockRun, listed: Sequence[Node]) -> list[Node]:
        """Copy the body of each of a run's calls, and return the results that the node gives."""
        made: list[list[Node]] = []

        def given(source: Source) -> Node:
            if isinstance(source, Earlier):
                return made[source.call][source.result]
            if isinstance(source, str):
                return self._updated.get(source) or self._held[source]
            return self.copy_of(listed[source])

        for site, sources in run.calls:
            made.append(self._call(site, [given(source) for source in sources]))
            changed = self._ends[site.body].args[2]
            for position, content in zip(reversed(changed), reversed(made[-1]), strict=False):
                if isinstance(path := sources[position], str):
                    self._updated[path] = content
        return [given(result) for result in run.results]

    def _call(self, site: Site, arguments: Sequence[Node]) -> list[Node]:
        """Copy a site's body, and return its results."""
        results, _, _, body = self._ends[site.body].args
        copies = self._bound_inputs(body, arguments)

        def copy_of(node: Node) -> Any:
            if node in copies:
                return copies[node]
            if node.op == "call_function" and not isinstance(node.meta.get("val"), torch.SymInt):
                raise CannotCopy(f"a body reads {node.name}, which is none of its inputs")
            return self.copy_of(node)  # a dynamic size, or a constant that a decomposition made

        notes = [{ANNOTATION: location} for location in site.locations]
        for node in self._bodies[body]:
            meta = {"val": node.meta.get("val"), "custom": notes[node.meta["custom"][BODY][1]]}
            copies[node] = self._copy(node, copy_of, meta)
        made = [copy_of(result) for result in results]
        self._results += made
        return made

    def _bound_inputs(self, body: int, arguments: Sequence[Node]) -> dict[Node, Node]:
        """Return, for each node that is an input of the body, what this call gives it."""
        _, inputs, changed, _ = self._ends[body].args
        bound: dict[Node, Node] = {}
        for position, (left, argument) in enumerate(zip(inputs, arguments, strict=True)):
            node = self._markers.get((body, position), left)
            is_input = node.target is block_input or node.op == "placeholder"
            if not is_input or node in bound or (node is not left and position not in changed):
                raise CannotCopy("a body changes an input, and PyTorch did not say so")
            if _layout(node) != _layout(argument):
                raise CannotCopy("decomposing has laid out an input in two ways")
            bound[node] = argument
        return bound

    def _copy(self, node: Node, copy_of: Callable[[Node], Any], meta: dict[str, Any]) -> Node:
        args, kwargs = map_arg(node.args, copy_of), map_arg(node.kwargs, copy_of)
        name = _NUMBER.sub("", node.name)
        copy = self._graph.create_node(node.op, node.target, args, kwargs, name)
        copy.meta = meta
        return copy


def _uncopied(node: Any) -> Node:
    """Return what a buffer's new content is a mere copy of, as export does, or else itself."""
    is_copy = node.target is torch.ops.aten.copy.default and isinstance(node.args[1], Node)
    return node.args[1] if is_copy and _layout(node)[:2] == _layout(node.args[1])[:2] else node


def _layout(node: Node) -> tuple[Any, ...]:
    example = node.meta["val"]
    axes = zip(example.shape, example.stride(), strict=True)
    strides = [stride for size, stride in axes if size > 1]
    return example.shape, example.dtype, strides, example.storage_offset()


def _is_item_of(node: Any, operator: Any) -> bool:
    return node.target is getitem and node.args[0].target is operator
