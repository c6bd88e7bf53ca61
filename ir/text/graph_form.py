"""The ops of the graph level."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access, Generic, Graph, Kernel, LazyArray, Location, Port
from npucc.ir.scalar import Body, Combiner, Step
from npucc.ir.taps import tap_loops
from npucc.ir.text.body_form import index_feed, input_feed, read_body, write_body
from npucc.ir.text.constant_form import constant_term, read_constant
from npucc.ir.text.reading import Reader, check_shape, expected, finish, shaped, take
from npucc.ir.text.records import NAMED_NUMBERS
from npucc.ir.text.syntax import Atom, Group, Misread, Name, Op, Product
from npucc.ir.text.writing import Writer, definition
from npucc.ir.view import Value, View

_FEEDS = (input_feed(Access), index_feed("indices", Affine))
_GRAPH_FIELDS = ("inputs", "outputs", "constants", "kernels", "addresses")
_STAGE_FIELDS = ("loops", "inputs", "output", "body", "indices", "location")
_CONTRACTION: dict[str, Any] = {"combiner": Combiner.ADD, "is_contraction": True}


def product_body(operands: DType, result: DType) -> Body:
    """Return what `npu.contract` stands for."""
    steps = [Step("input", operands, (), 0), Step("input", operands, (), 1)]
    if operands.compute is not result:
        steps += [Step("cast", result, (0,)), Step("cast", result, (1,))]
    steps.append(Step("mul", result, (len(steps) - 2, len(steps) - 1)))
    return Body(tuple(steps), (len(steps) - 1,))


def write_output(port: Port, name: str = "output") -> Op:
    arguments = Writer().record(port, ("view",))
    arguments.items.append(Writer().term(port.view))
    return Op(name, arguments, subject=port)


def read_output(op: Op, reader: Reader) -> Port:
    check_shape(op, results=0)
    if len(op.arguments.items) != 2:
        raise Misread(op.offset, f'npu.{op.name} takes a "name" and a %value')
    view = reader.read(op.arguments.items.pop(), View)
    return reader.place(reader.record(Port, op.arguments, view=view), op)


def write_properties(program: object, written: tuple[str, ...]) -> Iterator[Op]:
    """Yield the fields of a whole program that have no op of their own."""
    if (rest := Writer().record(program, written)).named:
        yield Op("properties", rest)


class GraphWriter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        values = (*graph.constants, *(port.view.value for port in graph.inputs))
        self._names = {value.name for value in (*values, *(op.result for op in graph.ops()))}

    def ops(self) -> Iterator[Op]:
        graph = self._graph
        yield from map(self._input, graph.inputs)
        for value, load in graph.constants.items():
            yield self._defining(value, "constant", Group("", [constant_term(value, load)]), value)
        yield from map(self._kernel, graph.kernels)
        yield from map(write_output, graph.outputs)
        yield from write_properties(graph, _GRAPH_FIELDS)

    def _defining(self, value: Value, name: str, arguments: Group, subject: object) -> Op:
        if value in self._graph.addresses:
            arguments.named["address"] = Atom.of(self._graph.addresses[value])
        return Op(name, arguments, [definition(value)], subject=subject)

    def _input(self, port: Port) -> Op:
        value = port.view.value
        arguments = Writer().record(port, ("view",))
        if port.view != View.of(value):
            arguments.items.append(Writer(own=value).term(port.view))
        return self._defining(value, "input", arguments, port)

    def _kernel(self, kernel: Kernel) -> Op:
        body = [self._stage(stage) for stage in kernel.stages]
        if body and kernel == Kernel.of(kernel.stages[0]):
            return body[0]
        for pair in kernel.prefetches:
            body.append(
                self._defining(pair[1], "prefetch", Group("", [Writer().term(pair[0])]), pair)
            )
        results = [*kernel.results, *(copy for _, copy in kernel.prefetches)]
        body.append(Op("yield", Group("", [Writer().term(value) for value in results])))
        arguments = Writer().record(kernel, ("stages", "results", "prefetches"))
        comment = kernel.location.module if kernel.stages else ""
        names = list(map(definition, results))
        return Op("kernel", arguments, names, body, comment=comment, subject=kernel)

    def _stage(self, stage: Generic) -> Op:
        writer, is_plain = Writer(own=stage.result), _is_plain_contraction(stage)
        arguments = writer.record(stage, (*_STAGE_FIELDS, *(_CONTRACTION if is_plain else ())))
        arguments.items = [writer.term(stage.loops, NAMED_NUMBERS), writer.term(stage.output)]
        op = self._defining(stage.result, "contract" if is_plain else "generic", arguments, stage)
        if is_plain:
            lhs, rhs = map(writer.term, stage.inputs)
            arguments.items[1] = Product(arguments.items[1], lhs, rhs)
        else:
            write_body(op, stage, _FEEDS, writer, self._names)
        op.location = stage.location if stage.location != Location() else None
        return op


def _is_plain_contraction(op: Generic) -> bool:
    is_sum = op.is_contraction and op.combiner is Combiner.ADD and not op.indices
    if not is_sum or len(op.inputs) != 2:
        return False
    return op.body == product_body(op.inputs[0].view.dtype, op.result.dtype)


class GraphReader:
    def __init__(self, reader: Reader) -> None:
        self.references: dict[Value, str] = {}
        self._reader = reader
        self._inputs: list[Port] = []
        self._outputs: list[Port] = []
        self._constants: dict[Value, LazyArray] = {}
        self._kernels: list[Kernel] = []
        self._addresses: dict[Value, int] = {}
        self._properties = Group()
        self._names: set[str] = set()  # of the graph's tensors

    def read(self, ops: list[Op]) -> Graph:
        readers: dict[str, Callable[[Op], None]] = {
            "input": self._input,
            "constant": self._constant,
            "kernel": self._kernel,
            "generic": self._lone_stage,
            "contract": self._lone_stage,
            "output": lambda op: self._outputs.append(read_output(op, self._reader)),
            "properties": self._keep_properties,
        }
        self._names = {name.text[1:] for op in ops if op.name != "kernel" for name in op.results}
        for op in ops:
            self._reader.dispatch(op, readers)
        return self._reader.record(
            Graph,
            self._properties,
            inputs=tuple(self._inputs),
            outputs=tuple(self._outputs),
            constants=self._constants,
            kernels=tuple(self._kernels),
            addresses=self._addresses,
        )

    def _keep_properties(self, op: Op) -> None:
        check_shape(op, results=0)
        self._properties.items += op.arguments.items
        self._properties.named |= op.arguments.named

    def _result(self, op: Op, has_body: bool = False) -> Value:
        check_shape(op, results=1, has_body=has_body)
        value = shaped(op.results[0])
        if self._reader.is_nested:
            value = replace(value, name=self._unique(value.name))
        self._reader.place(value, op)
        if (address := self._reader.option(op.arguments, "address", int)) is not None:
            self._addresses[value] = address
        return value

    def _unique(self, name: str) -> str:
        """Name a kernel's tensor. MLIR lets kernels reuse each other's names; a graph does not."""
        unique = name if name not in self._names else f"{name}_{len(self._names)}"
        while unique in self._names:
            unique += "_"
        self._names.add(unique)
        return unique

    def _input(self, op: Op) -> None:
        value, reader = self._result(op), self._reader
        view = View.of(value)
        if len(op.arguments.items) == 2:
            with reader.defining(value):
                view = _own(reader.read(op.arguments.items.pop(), View), value, op)
        self._inputs.append(reader.place(reader.record(Port, op.arguments, view=view), op))
        reader.define(op.results[0], value)

    def _constant(self, op: Op) -> None:
        value = self._result(op)
        self._constants[value] = read_constant(op, value, self._reader, self.references)
        finish(op.arguments)
        self._reader.define(op.results[0], value)

    def _lone_stage(self, op: Op) -> None:
        self._kernels.append(self._reader.place(Kernel.of(self._stage(op)), op))

    def _stage(self, op: Op) -> Generic:
        value, reader, arguments = (
            self._result(op, op.name == "generic"),
            self._reader,
            op.arguments,
        )
        loops = reader.read(take(arguments, "its loops, like (m = 8)"), NAMED_NUMBERS)
        written = take(arguments, "the element that it writes, like out[m]")
        if op.name == "generic":
            fields = read_body(op, _FEEDS, reader)
        elif isinstance(written, Product):
            lhs, rhs = reader.read(written.lhs, Access), reader.read(written.rhs, Access)
            body = product_body(lhs.view.dtype, value.dtype)
            fields = {"inputs": (lhs, rhs), "body": body, "indices": (), **_CONTRACTION}
            written = written.result
        else:
            raise expected("out[...] += %a[...] * %b[...]", written)
        with reader.defining(value):
            fields["output"] = output = reader.read(written, Access)
        _own(output.view, value, op)
        location = op.location or Location()
        stage = reader.record(Generic, arguments, loops=loops, location=location, **fields)
        reader.define(op.results[0], value)
        return reader.place(stage, op)

    def _prefetch(self, op: Op) -> tuple[Value, Value]:
        copy, reader = self._result(op), self._reader
        constant = reader.use(take(op.arguments, "a constant"), Value)
        finish(op.arguments)
        reader.define(op.results[0], copy)
        return reader.place((constant, copy), op)

    def _kernel(self, op: Op) -> None:
        check_shape(op, results=None, has_body=True)
        reader, inner = self._reader, op.body or []
        readers: dict[str, Callable[[Op], Generic | tuple[Value, Value]]] = {
            "generic": self._stage,
            "contract": self._stage,
            "prefetch": self._prefetch,
        }
        yielded = Group("", [Atom(Affine.of(name.text), name.offset) for name in op.results])
        if inner and inner[-1].name == "yield":
            yielded = inner.pop().arguments
        if len(yielded.items) != len(op.results) or yielded.named:
            raise Misread(op.offset, "a kernel yields one value for each of its results")
        with reader.scope():
            parts = [reader.dispatch(each, readers) for each in inner]
            values = [reader.use(term, Value) for term in yielded.items]
        prefetches = tuple(part for part in parts if isinstance(part, tuple))
        schedule = op.arguments.named.get("schedule")
        # This is short for stepping all of a convolution's taps.
        per_tap = isinstance(schedule, Group) and reader.option(schedule, "per_tap", bool)
        kernel = reader.record(
            Kernel,
            op.arguments,
            stages=tuple(part for part in parts if isinstance(part, Generic)),
            results=tuple(v for v in values if all(v != copy for _, copy in prefetches)),
            prefetches=prefetches,
        )
        if per_tap and kernel.schedule:
            kernel = replace(kernel, schedule=replace(kernel.schedule, stepped=_taps(kernel, op)))
        for name, value in zip(op.results, values, strict=True):
            _check_type(name, value)
            reader.define(name, value)
        self._kernels.append(reader.place(kernel, op))


def _taps(kernel: Kernel, op: Op) -> tuple[str, ...]:
    try:
        return tap_loops(kernel.stages)
    except (KeyError, IndexError, ValueError):  # the ops have not been verified yet
        raise Misread(op.offset, "per_tap needs one coordinate, of known loops, per axis") from None


def _own(view: View, value: Value, op: Op) -> View:
    if view.value != value:
        raise Misread(op.offset, f"npu.{op.name} defines its own result, which it calls 'out'")
    return view


def _check_type(name: Name, value: Value) -> None:
    if name.type and replace(shaped(name), name=value.name) != value:
        cause = f"{name.text} is a {definition(value).type}"
        raise Misread(name.type_offset, cause, len(name.type))
