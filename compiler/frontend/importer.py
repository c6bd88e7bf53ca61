"""Turns an exported program into a graph, one lowering for each node."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from npucc.compiler.frontend import nesting
from npucc.compiler.frontend.builder import Builder, Unsupported
from npucc.compiler.frontend.locations import locate, short_name
from npucc.compiler.frontend.ops import lower
from npucc.compiler.frontend.tensors import from_torch, to_array
from npucc.errors import Error
from npucc.ir.graph import Graph, Kernel, Location, Port
from npucc.ir.view import View, memory_order

_PLACES_SHOWN = 3


@dataclass(frozen=True)
class Imported:
    graph: Graph
    input_nesting: Any
    output_nesting: Any
    views: dict[str, View]  # what each of the exported graph's nodes became, by name


def import_program(exported: ExportedProgram) -> Imported:
    """Raises one error that names everything the NPU cannot run."""
    return _Importer(exported).run()


class _Importer:
    def __init__(self, exported: ExportedProgram) -> None:
        self._exported = exported
        self._builder = Builder()
        self._results: dict[Node, Any] = {}  # lacks the nodes that were refused
        self._weights: dict[int, View] = {}  # by identity, so that tied weights are stored once
        self._inputs: list[Port] = []
        self._refusals: dict[str, list[Location]] = defaultdict(list)

    def run(self) -> Imported:
        signature, graph = self._exported.graph_signature, self._exported.graph
        specs = {spec.arg.name: spec for spec in signature.input_specs}
        for node in graph.nodes:
            self._builder.location, self._builder.name_stem = locate(node), short_name(node)
            try:
                if node.op == "placeholder":
                    self._results[node] = self._placeholder(node, specs[node.name])
                elif node.op == "call_function":
                    self._results[node] = self._call(node)
            except Unsupported as refusal:
                subject = f"input '{node.name}'" if node.op == "placeholder" else node.target
                self._refusals[f"{subject} {refusal}".strip()].append(self._builder.location)
            except _FollowsRefusal:
                pass
        returned = []
        for spec, result in zip(signature.output_specs, graph.output_node().args[0], strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                returned.append(result)
            else:
                self._refusals[f"the update of '{spec.target}' in place"].append(locate(result))
        if self._refusals:
            raise self._refusal()
        return self._imported(returned)

    def _imported(self, returned: list[Any]) -> Imported:
        values = map_arg(returned, self._results.__getitem__)
        nodes = [node for node, v in zip(returned, values, strict=True) if isinstance(v, View)]
        outputs = tuple(Port(f"output{n}", self._output(node)) for n, node in enumerate(nodes))
        builder, call = self._builder, self._exported.call_spec
        graph = Graph(
            tuple(self._inputs), outputs, builder.constants, tuple(map(Kernel.of, builder.ops))
        )
        arguments = [
            spec.arg.value if isinstance(spec.arg, ConstantArgument) else nesting.TENSOR
            for spec in self._exported.graph_signature.input_specs
            if spec.kind is InputKind.USER_INPUT
        ]
        results = [nesting.TENSOR if isinstance(value, View) else value for value in values]
        return Imported(
            graph,
            nesting.describe(call.in_spec, arguments),
            nesting.describe(call.out_spec, results),
            {node.name: view for node, view in self._results.items() if isinstance(view, View)},
        )

    def _placeholder(self, node: Node, spec: InputSpec) -> Any:
        if isinstance(spec.arg, ConstantArgument):
            return spec.arg.value
        example: Any = node.meta.get("val")
        shape = _static_shape(example)
        dtype = from_torch(example.dtype)
        if spec.kind is InputKind.USER_INPUT:
            view = self._builder.new(shape, dtype, _order_of(example))
            self._inputs.append(Port(node.name, view))
            return view
        name = spec.target or node.name
        state = self._exported.state_dict
        tensor = state[name] if name in state else self._exported.constants[name]
        if id(tensor) not in self._weights:
            data = None if tensor.is_meta else partial(to_array, tensor)
            self._weights[id(tensor)] = self._builder.constant(shape, dtype, data, name)
        return self._weights[id(tensor)]

    def _call(self, node: Node) -> Any:
        args: Any = map_arg(node.args, self._argument)
        kwargs = map_arg(node.kwargs, self._argument)
        if node.target is operator.getitem:
            return args[0][args[1]]
        return lower(self._builder, node, args, kwargs)

    def _argument(self, node: Node) -> Any:
        """What `node` gave. A refused one gets a stand-in, so that later refusals are found too."""
        if node not in self._results:
            try:
                self._results[node] = self._stand_in(node.meta.get("val"))
            except Unsupported as error:
                if not self._refusals:
                    raise Unsupported("") from error
                raise _FollowsRefusal from error
        return self._results[node]

    def _stand_in(self, example: Any) -> Any:
        if isinstance(example, tuple | list):
            return [self._stand_in(each) for each in example]
        return self._builder.new(_static_shape(example), from_torch(example.dtype))

    def _output(self, node: Node) -> View:
        """The result in a buffer of its own, laid out as PyTorch would have it."""
        view, order = self._results[node], _order_of(node.meta["val"])
        builder = self._builder
        is_given = view.value in builder.constants or any(
            port.view.value == view.value for port in self._inputs
        )
        if view.is_dense(order) and not is_given:
            return view
        builder.location, builder.name_stem = locate(node), "output"
        return builder.copy(view, order)

    def _refusal(self) -> Error:
        lines = []
        for what, locations in self._refusals.items():
            places = list({_place(location): None for location in locations})
            more = (
                f"; and {len(places) - _PLACES_SHOWN} more" if len(places) > _PLACES_SHOWN else ""
            )
            lines.append(f"  {what}: {'; '.join(places[:_PLACES_SHOWN])}{more}")
        return Error(
            "The model uses what the NPU cannot run:\n" + "\n".join(lines) + "\n"
            "Write these with the operators that `npucc list ops` shows."
        )


class _FollowsRefusal(Exception):
    """A node cannot be looked at, because of a refusal that is already recorded."""


def _place(location: Location) -> str:
    module = f"module '{location.module}'" if location.module else "the top module"
    return f"in {module}" + (f" at {location.source}" if location.file else "")


def _static_shape(example: Any) -> tuple[int, ...]:
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        raise Unsupported("that is not a dense tensor")
    if not all(isinstance(size, int) for size in example.shape):
        raise Unsupported("whose shape is not fixed")
    return tuple(example.shape)


def _order_of(example: torch.Tensor) -> tuple[int, ...]:
    is_plain = example.is_contiguous() or 0 in example.stride()
    return tuple(range(example.dim())) if is_plain else memory_order(example.stride())
