"""Turns a functional ATen graph into one of ours, with one lowering for each node."""

import operator
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from npucc.compiler.frontend import nesting
from npucc.compiler.frontend.bounding import DynamicAxis, bound_loops
from npucc.compiler.frontend.builder import Unsupported, at
from npucc.compiler.frontend.complex_numbers import Pair, in_pairs, is_complex
from npucc.compiler.frontend.dynamic import exchanges, gated, grouped, paged, rules, selecting  # noqa: F401
from npucc.compiler.frontend.dynamic.calls import Call, Dynamic, needs_call
from npucc.compiler.frontend.dynamic.control_flow import ControlFlow
from npucc.compiler.frontend.dynamic.sizes import SYMBOLIC, Sizes, Symbolic, dynamic_axes, number_of
from npucc.compiler.frontend.layouts import ONE_OWNER, SHARED_MEMORY, fixed_layouts, overlapping
from npucc.compiler.frontend.locations import locate, short_name
from npucc.compiler.frontend.ops import LOWERINGS
from npucc.compiler.frontend.refusals import Refusals, advice_for
from npucc.compiler.frontend.repeats import RepeatingBuilder
from npucc.compiler.frontend.tensors import as_real, from_torch, to_array
from npucc.compiler.frontend.tracing import expansion
from npucc.garbage import without_garbage_collection
from npucc.ir.affine import Affine
from npucc.ir.graph import ARGUMENT, Graph, Kernel, Location, Port
from npucc.ir.view import Value, View, memory_order

_COPY_IN_PLACE = torch.ops.aten.copy_.default
# What export says of sizes. A capacity is checked by the loops that have it.
_SIZE_CHECKS = (
    torch.ops.aten._assert_scalar.default,
    torch.ops.aten.sym_constrain_range.default,
    torch.ops.aten.sym_constrain_range_for_size.default,
)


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
    ranges: Mapping[Any, Any] | None = None,
    size_names: Mapping[Any, str] | None = None,
) -> Imported:
    """Import any functional ATen graph, such as `tracing.trace` gives.

    Each node needs an example in `meta["val"]`. The tensor placeholders that `stored` does not name
    become the inputs, in order. A placeholder is updated by a `copy_` into it, or by the result
    whose position `updates` maps to its name. One error names everything the NPU cannot run.
    Given `argument`, the last placeholder is the launch argument, and that is its example value.
    `ranges` has the limits of symbolic sizes, and `size_names` what users call them.
    """
    builder = RepeatingBuilder()
    sizes = Sizes(builder, ranges or {}, size_names or {})
    return _Importer(builder, sizes, module, stored or {}, updates or {}, argument).run()


class _FollowsRefusal(Exception):
    """A node cannot be looked at, because of a refusal that is already recorded."""


class _Importer:
    def __init__(
        self,
        builder: RepeatingBuilder,
        sizes: Sizes,
        module: GraphModule,
        stored: Mapping[str, Stored],
        updates: Mapping[int, str],
        argument: int | None,
    ) -> None:
        self._module, self._stored = module, stored
        self._builder, self._sizes = builder, sizes
        control = ControlFlow(builder, sizes, self._inline_region)
        self._control_flow: dict[str, Any] = {
            "cond": control.cond,
            "while_loop": control.while_loop,
        }
        self._refusals = Refusals()
        self._results: dict[Node, Any] = {}  # lacks the nodes that were refused
        self._held: dict[int, View] = {}  # by identity, so that tied weights are stored once
        self._real_forms: dict[str, Stored] = {}  # which keeps their identities taken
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
        returned = [
            (x, n) for x, n in zip(results, self._returned, strict=True) if isinstance(x, View)
        ]
        outputs = (*self._result_ports(returned), *self._updates())
        inputs = sorted(self._ports.values(), key=lambda port: port.is_state)
        kernels = tuple(map(Kernel.of, builder.ops))
        became = {
            node: self._results[node] for node in self._module.graph.nodes if node.op != "output"
        }
        return Imported(
            Graph(
                *(tuple(inputs), outputs, builder.constants, kernels),
                exchanges=tuple(builder.exchanges),
                sizes=tuple(self._sizes.arguments.values()),
                draws=tuple(builder.draws.values()),
                while_loops=tuple(builder.while_loops),
            ),
            results,
            {node.name: view for node, view in became.items() if isinstance(view, View)},
        )

    def _result_ports(self, returned: Sequence[tuple[View, Node]]) -> list[Port]:
        """Make a port for each result, and then one for each size that only the chip knows."""
        names = {symbol: argument.name for symbol, argument in self._sizes.arguments.items()}
        ports, counts = [], list[Port]()
        for number, (view, node) in enumerate(returned):
            axes = dynamic_axes(node.meta.get("val"))
            for size in (each for each in axes.values() if each not in names):
                names[size] = f"output_size{len(counts)}"
                counts.append(Port(names[size], self._sizes.scalar(Symbolic(size))))
            sizes = tuple(names[axes[n]] if n in axes else "" for n in range(view.rank) if axes)
            is_pair = isinstance(self._results[node], Pair)
            ports.append(Port(f"output{number}", view, sizes=sizes, is_complex=is_pair))
        return ports + counts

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
        if isinstance(example, SYMBOLIC):
            raise Unsupported("whose value is not fixed")
        if not isinstance(example, torch.Tensor):
            return example
        if example.is_complex():
            pairs = torch.empty(*_shape_of(self._sizes.at_capacity(example)), 2, device="meta")
            view = self._builder.new(
                pairs.shape, from_torch(example.dtype.to_real()), name=node.name
            )
            self._ports[view.value] = Port(node.name, view)
            return _parts_of(view)
        axes = dynamic_axes(example)
        sizes = tuple(
            self._sizes.declare(size, f"{node.name}_{axis}") if axis in axes else ""  # type: ignore[arg-type]
            for axis, size in enumerate(example.shape if axes else ())
        )
        shape, dtype = _shape_of(self._sizes.at_capacity(example)), from_torch(example.dtype)
        view = self._builder.new(shape, dtype, _order_of(example), node.name)
        argument = self._launch_arguments.get(node.name)
        self._ports[view.value] = Port(node.name, view, argument=argument, sizes=sizes)
        if argument is None:
            return view
        result = at(self._builder.new((), view.dtype), ())
        return self._builder.generic({}, lambda x: x, [Affine.of(ARGUMENT)], result)

    def _hold(self, stored: Stored) -> Any:
        name, tensor = stored.name, stored.tensor
        if tensor.is_complex():
            if id(tensor) in self._state_ids:
                raise Unsupported("that is complex and changes")
            return _parts_of(
                self._hold(self._real_forms.setdefault(name, Stored(name, as_real(tensor))))
            )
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
        example = node.meta.get("val")
        if (control := self._control_flow.get(str(target))) is not None:
            return control(example, *args)
        if example is not None and is_complex(node):
            return self._in_pairs(node)
        if needs_call(node, target):
            given: Any = map_arg((node.args, node.kwargs), self._dynamic_argument)
            return Call(
                self._builder, self._sizes, node, target, [*given[0]], {**given[1]}
            ).lowered()
        if isinstance(example, SYMBOLIC | int | float) or target in _SIZE_CHECKS:
            return number_of(example)
        if target in LOWERINGS:
            return self._builder.lower(target, node, args, kwargs)
        return self._decomposed(node)

    def _decomposed(self, node: Node) -> Any:
        if node.target in self._inlining:
            raise Unsupported("again")
        self._inlining.add(node.target)
        try:
            module, arguments = expansion(node)
            return self._inline(module, list(map(self._argument, arguments)))
        finally:
            self._inlining.remove(node.target)

    def _in_pairs(self, node: Node) -> Any:
        """Import an operator on complex numbers."""
        if (module := in_pairs(node)) is None:
            return self._decomposed(node)
        given = map(self._argument, node.all_input_nodes)
        parts = [
            x
            for each in given
            for x in ((each.real, each.imag) if isinstance(each, Pair) else (each,))
        ]
        results = self._inline(module, parts)
        return Pair(*results) if len(results) == 2 else results[0]

    def _dynamic_argument(self, node: Node) -> Any:
        value = self._argument(node)
        return (
            Dynamic(value, dynamic_axes(node.meta.get("val"))) if isinstance(value, View) else value
        )

    def _inline_region(self, module: GraphModule, operands: Sequence[Any]) -> Any:
        """Import a branch, or a part of a loop, whose nodes have places of their own."""
        builder, outside = self._builder, self._builder.location
        placeholders = module.graph.find_nodes(op="placeholder")
        self._results.update(zip(placeholders, operands, strict=True))
        for node in (each for each in module.graph.nodes if each.op != "placeholder"):
            own = locate(node)
            builder.location = replace(
                own, module=own.module or outside.module, phase=outside.phase
            )
            builder.name_stem = short_name(node)
            try:
                self._import(node)
            except Unsupported as refusal:
                raise Unsupported(f"around {node.target} {refusal}".strip()) from refusal
        return map_arg(module.graph.output_node().args[0], self._argument)

    def _inline(self, module: GraphModule, operands: Sequence[Any]) -> Any:
        """Import an operator's decomposition in its place."""
        placeholders = module.graph.find_nodes(op="placeholder")
        self._results.update(zip(placeholders, operands, strict=True))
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
        if not isinstance(example, torch.Tensor) or example.is_complex():
            raise Unsupported("")
        return self._builder.new(
            _shape_of(self._sizes.at_capacity(example)), from_torch(example.dtype)
        )

    def _output(self, node: Node) -> Any:
        """Return the result, laid out as PyTorch would have it."""
        result = self._results[node]
        if isinstance(result, Pair):
            self._builder.location, self._builder.name_stem = locate(node), "output"
            shape, axis = (*result.real.shape, 2), result.real.rank
            parts = [
                ({axis: range(n, n + 1)}, x.unsqueeze(axis))
                for n, x in enumerate((result.real, result.imag))
            ]
            return self._builder.assembled(shape, result.real.dtype, range(len(shape)), parts)
        if isinstance(result, Symbolic):
            return self._sizes.scalar(result)
        if not isinstance(result, View):
            return result
        if axes := dynamic_axes(node.meta["val"]):
            return self._live_part(node, result, axes)
        return self._in_own_buffer(node, _order_of(node.meta["val"]))

    def _live_part(self, node: Node, view: View, axes: Mapping[int, Any]) -> View:
        """Copy a result as far as it is live, which also checks its sizes against the capacity."""
        builder = self._builder
        builder.location, builder.name_stem = locate(node), "output"
        bounds = {axis: self._sizes.bound(size) for axis, size in axes.items()}
        first, result = len(builder.ops), builder.copy(view)
        bound_loops(builder, first, (), [DynamicAxis.of(result, *each) for each in bounds.items()])
        return result

    def _refuse_unlike_updates(self) -> None:
        for old, new in self._new_contents.items():
            before, after = self._results.get(old), self._results.get(new)
            if dynamic_axes(old.meta.get("val")) or isinstance(before, Pair):
                what = f"a change in place of '{old.name}', which is complex or has a dynamic axis"
                self._refusals.add(what, locate(new), "Return its new content instead.")
            elif before and after and (before.shape, before.dtype) != (after.shape, after.dtype):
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


def _parts_of(pairs: View) -> Pair:
    return Pair(pairs.select(pairs.rank - 1, 0), pairs.select(pairs.rank - 1, 1))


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
    return tuple(example.shape)


def _order_of(example: torch.Tensor) -> tuple[int, ...]:
    if example._has_symbolic_sizes_strides:
        return tuple(range(example.dim()))
    is_plain = example.is_contiguous() or 0 in example.stride()
    return tuple(range(example.dim())) if is_plain else memory_order(example.stride())


def import_program(
    exported: ExportedProgram,
    argument: int | None = None,
    replaced: Mapping[str, torch.Tensor] | None = None,
    size_names: Sequence[Mapping[int, str]] = (),
    state: Container[str] = (),
) -> Imported:
    """Import what `export` gives. Parameters and buffers go by their paths in the module.

    `replaced` holds other contents for them. `size_names` names the dynamic axes of each input.
    The buffers in `state` are state even if the program only reads them.
    """
    signature, call = exported.graph_signature, exported.call_spec
    tensors: dict[Any, Any] = {**exported.constants, **exported.state_dict, **(replaced or {})}
    given = [spec.arg for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    stored = {
        spec.arg.name: Stored(spec.target, tensors[spec.target], spec.target in state)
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
    examples = {n.name: n.meta.get("val") for n in exported.graph.find_nodes(op="placeholder")}
    names = {
        size: own[axis]
        for each, own in zip(given, size_names, strict=False)
        for axis, size in dynamic_axes(examples[each.name]).items()
        if axis in own
    }
    module, ranges = exported.graph_module, exported.range_constraints
    imported = import_graph(module, stored, updates, argument, ranges, names)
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
