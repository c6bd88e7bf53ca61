"""Turns a functional ATen graph into one of ours, with one lowering for each node."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from npucc.compiler.frontend import nesting
from npucc.compiler.frontend.builder import Unsupported, at
from npucc.compiler.frontend.layouts import ONE_OWNER, SHARED_MEMORY, fixed_layouts, overlapping
from npucc.compiler.frontend.locations import locate, short_name
from npucc.compiler.frontend.ops import LOWERINGS
from npucc.compiler.frontend.refusals import Refusals, advice_for
from npucc.compiler.frontend.repeats import RepeatingBuilder
from npucc.compiler.frontend.tensors import from_torch, to_array
from npucc.compiler.frontend.tracing import expansion
from npucc.garbage import without_garbage_collection
from npucc.ir.affine import Affine
from npucc.ir.graph import ARGUMENT, Graph, Kernel, Location, Port
from npucc.ir.view import Value, View, memory_order

_COPY_IN_PLACE = torch.ops.aten.copy_.default


@dataclass(frozen=True, eq=False)
class Stored:
    """A placeholder whose tensor the binary holds: as state if updated, else as a constant."""

    name: str
    tensor: torch.Tensor
    is_state: bool = False  # even if the graph does not update it, so that users can


@dataclass(frozen=True)
class Imported:
    graph: Graph
    results: list[Any]  # flat: a `View` for each returned tensor, and constants as they are
    views: dict[str, View]  # what each of the ATen graph's nodes became, by name
    input_nesting: Any = None
    output_nesting: Any = None


@without_garbage_collection()
def import_graph(
    module: GraphModule,
    stored: Mapping[str, Stored] | None = None,
    updates: Mapping[int, str] | None = None,
    argument: int | None = None,
) -> Imported:
    """Import any functional ATen graph, such as `tracing.trace` gives.

    Each node needs an example in `meta["val"]`. The tensor placeholders that `stored` does not name
    become the inputs, in order. A placeholder is updated by a `copy_` into it, or by the result
    whose position `updates` maps to its name. One error names everything the NPU cannot run.
    Given `argument`, the last placeholder is the launch argument, and that is its example value.
    """
    return _Importer(module, stored or {}, updates or {}, argument).run()


class _FollowsRefusal(Exception):
    """A node cannot be looked at, because of a refusal that is already recorded."""


class _Importer:
    def __init__(
        self,
        module: GraphModule,
        stored: Mapping[str, Stored],
        updates: Mapping[int, str],
        argument: int | None,
    ) -> None:
        self._module, self._stored = module, stored
        self._builder = RepeatingBuilder()
        self._refusals = Refusals()
        self._results: dict[Node, Any] = {}  # lacks the nodes that were refused
        self._held: dict[int, View] = {}  # by identity, so that tied weights are stored once
        self._inlining: set[Any] = set()  # the operators whose decompositions are open
        self._ports: dict[Value, Port] = {}
        placeholders = {node.name: node for node in module.graph.find_nodes(op="placeholder")}
        self._launch_arguments = {} if argument is None else {[*placeholders][-1]: argument}
        results = _flat_results(module)
        self._returned = [node for n, node in enumerate(results) if n not in updates]
        self._new_contents = {placeholders[name]: results[n] for n, name in updates.items()}
        for node in module.graph.find_nodes(op="call_function", target=_COPY_IN_PLACE):
            if node.args[0].op == "placeholder":
                self._new_contents[node.args[0]] = node
        updated = {node.name for node in self._new_contents}
        self._state_ids = {id(s.tensor) for n, s in stored.items() if s.is_state or n in updated}

    def run(self) -> Imported:
        builder = self._builder
        for node in self._module.graph.nodes:
            builder.location, builder.name_stem = locate(node), short_name(node)
            try:
                self._import(node)
            except Unsupported as refusal:
                what = f"{_subject(node)} {refusal}".strip()
                self._refusals.add(what, builder.location, advice_for(node))
            except _FollowsRefusal:
                pass
        self._refuse_unlike_updates()
        self._refuse_overlapping_state()
        self._refusals.check()
        results = [
            self._output(each) if isinstance(each, Node) else each for each in self._returned
        ]
        views = [result for result in results if isinstance(result, View)]
        outputs = (*(Port(f"output{n}", view) for n, view in enumerate(views)), *self._updates())
        inputs = sorted(self._ports.values(), key=lambda port: port.is_state)
        kernels = tuple(map(Kernel.of, builder.ops))
        became = {
            node: self._results[node] for node in self._module.graph.nodes if node.op != "output"
        }
        return Imported(
            Graph(tuple(inputs), outputs, builder.constants, kernels, {}, tuple(builder.exchanges)),
            results,
            {node.name: view for node, view in became.items() if isinstance(view, View)},
        )

    def _import(self, node: Node) -> None:
        if node.op == "placeholder":
            self._results[node] = self._placeholder(node)
        elif node.op == "get_attr":
            held: Any = reduce(getattr, str(node.target).split("."), node.graph.owning_module)
            is_tensor = isinstance(held, torch.Tensor)
            self._results[node] = self._hold(Stored(node.name, held)) if is_tensor else held
        elif node.op == "call_function":
            self._results[node] = self._call(node)

    def _placeholder(self, node: Node) -> Any:
        if node.name in self._stored:
            return self._hold(self._stored[node.name])
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise Unsupported("whose value is not fixed")
        if not isinstance(example, torch.Tensor):
            return example
        view = self._builder.new(_shape_of(example), from_torch(example.dtype), _order_of(example))
        argument = self._launch_arguments.get(node.name)
        self._ports[view.value] = Port(node.name, view, argument=argument)
        if argument is None:
            return view
        result = at(self._builder.new((), view.dtype), ())
        return self._builder.generic({}, lambda x: x, [Affine.of(ARGUMENT)], result)

    def _hold(self, stored: Stored) -> View:
        name, tensor = stored.name, stored.tensor
        if id(tensor) not in self._held:
            shape, dtype = _shape_of(tensor), from_torch(tensor.dtype)
            data = None if tensor.is_meta else partial(to_array, tensor)
            if id(tensor) in self._state_ids:
                view = self._builder.new(shape, dtype, name=name)
                self._ports[view.value] = Port(name, view, is_state=True, initial=data)
            else:
                view = self._builder.constant(shape, dtype, data, name)
            self._held[id(tensor)] = view
        return self._held[id(tensor)]

    def _call(self, node: Node) -> Any:
        args: Any = map_arg(node.args, self._argument)
        kwargs = map_arg(node.kwargs, self._argument)
        target: Any = node.target
        if target is operator.getitem:
            return args[0][args[1]]
        if target is _COPY_IN_PLACE and node.args[0] in self._new_contents:
            target = torch.ops.aten.copy.default
        if target in LOWERINGS:
            return self._builder.lower(target, node, args, kwargs)
        if target in self._inlining:
            raise Unsupported("again")
        self._inlining.add(target)
        try:
            return self._inline(*expansion(node))
        finally:
            self._inlining.remove(target)

    def _inline(self, module: GraphModule, arguments: Sequence[Node]) -> Any:
        """Import an operator's decomposition in its place."""
        placeholders = module.graph.find_nodes(op="placeholder")
        self._results.update(zip(placeholders, map(self._argument, arguments), strict=True))
        for node in module.graph.nodes:
            if node.op != "placeholder":
                try:
                    self._import(node)
                except Unsupported as refusal:
                    needed = f"{node.target} {refusal}".strip()
                    raise Unsupported(f"by way of {needed}") from refusal
        return map_arg(module.graph.output_node().args[0], self._argument)

    def _argument(self, node: Node) -> Any:
        """Return what `node` gave.

        A refused one gets a stand-in, so that later refusals are found too.
        """
        if node not in self._results:
            try:
                self._results[node] = self._stand_in(node.meta.get("val"))
            except Unsupported as error:
                raise _FollowsRefusal from error
        return self._results[node]

    def _stand_in(self, example: Any) -> Any:
        if isinstance(example, tuple | list):
            return [self._stand_in(each) for each in example]
        return self._builder.new(_shape_of(example), from_torch(example.dtype))

    def _output(self, node: Node) -> Any:
        """Return the result, laid out as PyTorch would have it."""
        result = self._results[node]
        if not isinstance(result, View):
            return result
        return self._in_own_buffer(node, _order_of(node.meta["val"]))

    def _refuse_unlike_updates(self) -> None:
        for old, new in self._new_contents.items():
            before, after = self._results.get(old), self._results.get(new)
            if before and after and (before.shape, before.dtype) != (after.shape, after.dtype):
                name = self._stored[old.name].name if old.name in self._stored else old.name
                what = f"a change of the shape or type of '{name}'"
                self._refusals.add(what, locate(new), "Create it in the shape that it keeps.")

    def _refuse_overlapping_state(self) -> None:
        nodes = self._module.graph.find_nodes(op="placeholder")
        used = [self._stored[n.name] for n in nodes if n.name in self._stored and n.users]
        for pair in overlapping({each.name: each.tensor for each in used}, self._state_ids):
            self._refusals.add(SHARED_MEMORY.format(*pair), Location(), ONE_OWNER)

    def _updates(self) -> list[Port]:
        ports: dict[Value, Port] = {}
        by_input = {self._results[old].value: new for old, new in self._new_contents.items()}
        for old, port in self._ports.items():
            if old in by_input and old.size and self._results[by_input[old]] != port.view:
                view = self._in_own_buffer(by_input[old], memory_order(port.view.strides))
                if view.value in ports:
                    view = self._builder.copy(view, memory_order(port.view.strides))
                ports[view.value] = Port(f"{port.name}.new", view, updates=port.name)
        return list(ports.values())

    def _in_own_buffer(self, node: Node, order: Sequence[int]) -> View:
        view, builder = self._results[node], self._builder
        is_given = view.value in builder.constants or view.value in self._ports
        if view.is_dense(order) and not is_given:
            return view
        builder.location, builder.name_stem = locate(node), "output"
        return builder.copy(view, order)


def _subject(node: Node) -> str:
    """Return what a refusal calls the node."""
    if node.op == "placeholder":
        return f"input '{node.name}'"
    if str(node.target).startswith("auto_functionalized"):
        return f"{node.args[0]}, which changes an argument in place"
    return str(node.target)


def _flat_results(module: GraphModule) -> list[Any]:
    results = module.graph.output_node().args[0]
    return list(results) if isinstance(results, tuple | list) else [results]


def _shape_of(example: Any) -> tuple[int, ...]:
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        raise Unsupported("that is not a dense tensor")
    if not all(isinstance(size, int) for size in example.shape):
        raise Unsupported("whose shape is not fixed")
    return tuple(example.shape)


def _order_of(example: torch.Tensor) -> tuple[int, ...]:
    is_plain = example.is_contiguous() or 0 in example.stride()
    return tuple(range(example.dim())) if is_plain else memory_order(example.stride())


def import_program(
    exported: ExportedProgram,
    argument: int | None = None,
    replaced: Mapping[str, torch.Tensor] | None = None,
) -> Imported:
    """Import what `export` gives. Parameters and buffers go by their paths in the module.

    `replaced` holds other contents for them.
    """
    signature, call = exported.graph_signature, exported.call_spec
    tensors: dict[Any, Any] = {**exported.constants, **exported.state_dict, **(replaced or {})}
    given = [spec.arg for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    stored = {
        spec.arg.name: Stored(spec.target, tensors[spec.target])
        for spec in signature.input_specs
        if spec.target and spec.target in tensors
    }
    placeholders = {each.name: name for name, each in stored.items()}
    updates = {
        position: spec.target
        if spec.kind is OutputKind.USER_INPUT_MUTATION
        else placeholders[spec.target]
        for position, spec in enumerate(signature.output_specs)
        if spec.target
    }
    imported = import_graph(exported.graph_module, stored, updates, argument)
    layouts = fixed_layouts(exported.graph_module, updates)
    arguments = [
        a.value if isinstance(a, ConstantArgument) else layouts.get(a.name, nesting.TENSOR)
        for a in given
    ]
    leaves = [nesting.TENSOR if isinstance(result, View) else result for result in imported.results]
    return replace(
        imported,
        input_nesting=nesting.describe(call.in_spec, arguments),
        output_nesting=nesting.describe(call.out_spec, leaves),
    )
