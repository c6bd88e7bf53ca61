"""The ops of the tile level."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from npucc.ir import isa
from npucc.ir.graph import LazyArray, Port
from npucc.ir.space import Space
from npucc.ir.text.body_form import index_feed, input_feed, read_body, write_body
from npucc.ir.text.constant_form import constant_term, read_constant
from npucc.ir.text.graph_form import read_output, write_output, write_properties
from npucc.ir.text.reading import (
    Index,
    Memory,
    Reader,
    check_shape,
    finish,
    member,
    shaped,
    take,
    word,
)
from npucc.ir.text.records import keyword
from npucc.ir.text.syntax import INDEX_TYPE, Atom, Group, Misread, Name, Op, Symbol, values_used
from npucc.ir.text.writing import Writer, definition, literal_term, shaped_type
from npucc.ir.tile import (
    GIVEN_INDICES,
    Alloc,
    Block,
    Buffer,
    For,
    Function,
    KernelLaunch,
    Statement,
    TileProgram,
    names_defined,
    walk,
)
from npucc.ir.view import Value

_FEEDS = (input_feed(isa.Operand), index_feed("ramps", isa.Ramp))
_PARAMETER_TYPE = "!npu.buffer"
_PROGRAM_FIELDS = ("inputs", "outputs", "constants", "buffers", "functions", "launches")
_WRITER = Writer(sigil="%")


def write_program(program: TileProgram) -> Iterator[Op]:
    yield from map(_write_function, program.functions)
    for buffer in program.buffers:
        value, arguments = buffer.value, _WRITER.record(buffer, ("value",))
        if is_constant := value in program.constants:
            arguments.items.append(constant_term(value, program.constants[value]))
        name = "constant" if is_constant else "buffer"
        yield Op(name, arguments, [definition(value, "memref")], subject=buffer)
    yield from (write_output(port, "input") for port in program.inputs)
    for launch in program.launches:
        arguments = _WRITER.record(launch, ("function", "arguments"))
        buffers = Group("[", [Atom.of(f"%{name}") for name in launch.arguments])
        arguments.items = [Atom(Symbol(launch.function)), buffers]
        yield Op("launch", arguments, subject=launch)
    yield from map(write_output, program.outputs)
    yield from write_properties(program, _PROGRAM_FIELDS)


def _write_function(function: Function) -> Op:
    taken = {name for statement in walk(function.body) for name in names_defined(statement)}
    taken.update(function.parameters)
    body = [_write_statement(statement, taken) for statement in function.body]
    used = [name for name in GIVEN_INDICES if _uses(f"%{name}", body)]
    body[:0] = [Op(name, results=[Name(f"%{name}", INDEX_TYPE)]) for name in used]
    parameters = [Name(f"%{name}", _PARAMETER_TYPE) for name in function.parameters]
    arguments = Group("", [Atom(Symbol(function.name))])
    return Op("func", arguments, [], body, parameters, subject=function)


def _uses(name: str, ops: list[Op]) -> bool:
    return any(name in values_used(op) or _uses(name, op.body or []) for op in ops)


def _write_statement(statement: Statement, taken: set[str]) -> Op:
    op = Op(type(statement).__name__.lower(), subject=statement)
    match statement:
        case Alloc(_, shape, dtype):
            op.arguments = _WRITER.record(statement, ("name", "shape", "dtype", "previous"))
            tile_type = shaped_type("memref", shape, dtype)
            op.results = [Name(f"%{name}", tile_type) for name in names_defined(statement)]
        case For(counter):
            op.arguments = _WRITER.record(statement, ("counter", "body"))
            op.parameters = [Name(f"%{counter}", INDEX_TYPE)]
            op.body = [_write_statement(inner, taken) for inner in statement.body]
        case isa.Set(target, arithmetic):
            op.name, op.results = arithmetic.value, [Name(f"%{target}", INDEX_TYPE)]
            op.arguments = _WRITER.record(statement, ("target", "arithmetic"))
        case isa.Vector():
            unsaid = () if any(statement.combiners) else ("combiners",)
            op.arguments = _WRITER.record(statement, ("inputs", "ramps", "body", *unsaid))
            write_body(op, statement, _FEEDS, _WRITER, taken)
        case _:
            op.arguments = _WRITER.record(statement)
    if isinstance(statement, isa.Load) and statement.fill:
        op.arguments.named["fill"] = literal_term(statement.fill, statement.tile.dtype)
    if isinstance(statement, isa.Wait) and statement.counter in isa.QUEUES_BY_COUNTER:
        op.arguments.named["counter"] = Atom.of(keyword(isa.QUEUES_BY_COUNTER[statement.counter]))
    return op


class ProgramReader:
    def __init__(self, reader: Reader) -> None:
        self.references: dict[Value, str] = {}
        self._reader = reader
        reader.variables_are_values = True
        self._constants: dict[Value, LazyArray] = {}
        self._statements: dict[str, Callable[[Op], Any]] = {
            **{k.__name__.lower(): partial(self._plain, k) for k in get_args(Statement)},
            **dict.fromkeys((each.value for each in isa.Arithmetic), self._set),
            **dict.fromkeys(GIVEN_INDICES, self._given_index),
            "alloc": self._alloc,
            "for": self._for,
            "load": self._load,
            "vector": self._vector,
            "wait": self._wait,
        }
        del self._statements["set"]

    def read(self, ops: list[Op]) -> TileProgram:
        port: Callable[[Op], Port] = partial(read_output, reader=self._reader)
        readers: dict[str, Callable[[Op], Any]] = {
            "func": self._function,
            "buffer": self._buffer,
            "constant": self._buffer,
            "launch": self._launch,
            "input": port,
            "output": port,
            "properties": lambda op: op.arguments,
        }
        parts = [(op.name, self._reader.dispatch(op, readers)) for op in ops]

        def those(*names: str) -> tuple[Any, ...]:
            return tuple(part for name, part in parts if name in names)

        named = {key: term for group in those("properties") for key, term in group.named.items()}
        return self._reader.record(
            TileProgram,
            Group("", [item for group in those("properties") for item in group.items], named),
            inputs=those("input"),
            outputs=those("output"),
            constants=self._constants,
            buffers=those("buffer", "constant"),
            functions=those("func"),
            launches=those("launch"),
        )

    def _buffer(self, op: Op) -> Buffer:
        check_shape(op, results=1)
        value, reader = shaped(op.results[0]), self._reader
        if op.name == "constant":
            self._constants[value] = read_constant(op, value, reader, self.references)
        reader.define(op.results[0], reader.place(value, op))
        return reader.place(reader.record(Buffer, op.arguments, value=value), op)

    def _launch(self, op: Op) -> KernelLaunch:
        check_shape(op, results=0)
        reader, arguments = self._reader, op.arguments
        function = reader.read(take(arguments, "a @function"), str)
        buffers = reader.read(take(arguments, "a list of buffers"), tuple[Value, ...])
        arguments.named.setdefault("layer", Group("(", [Atom(function)]))
        names = tuple(value.name for value in buffers)
        return reader.place(
            reader.record(KernelLaunch, arguments, function=function, arguments=names), op
        )

    def _function(self, op: Op) -> Function:
        check_shape(op, results=0, has_body=True, parameters=len(op.parameters))
        reader = self._reader
        name = reader.read(take(op.arguments, "a @name"), str)
        finish(op.arguments)
        with reader.scope(isolated=True):
            parameters = tuple(self._define(each, Memory) for each in op.parameters)
            return reader.place(Function(name, parameters, self._block(op)), op)

    def _define(self, name: Name, kind: type[str]) -> str:
        if kind is Index and name.type not in ("", INDEX_TYPE):
            raise Misread(name.type_offset, f"{name.text} is an {INDEX_TYPE}", len(name.type))
        self._reader.define(name, kind(name.text[1:]))
        return name.text[1:]

    def _block(self, owner: Op) -> Block:
        reader = self._reader
        read = ((reader.dispatch(op, self._statements), op) for op in owner.body or ())
        return tuple(reader.place(statement, op) for statement, op in read if statement)

    def _plain(self, kind: Callable[..., Statement], op: Op, **given: Any) -> Statement:
        check_shape(op, results=0)
        return self._reader.record(kind, op.arguments, **given)

    def _given_index(self, op: Op) -> None:
        check_shape(op, results=1)
        finish(op.arguments)
        self._reader.define(op.results[0], Index(op.name))

    def _alloc(self, op: Op) -> Alloc:
        check_shape(op, results=2 if len(op.results) == 2 else 1)
        tile, previous = shaped(op.results[0]), shaped(op.results[-1])
        if tile.space is not Space.DRAM or (tile.shape, tile.dtype) != (
            previous.shape,
            previous.dtype,
        ):
            raise Misread(op.offset, "a ring's slots have one type, which names no space")
        names = [self._define(name, Memory) for name in op.results]
        fields = {"shape": tile.shape, "dtype": tile.dtype, "previous": "".join(names[1:])}
        return self._reader.record(Alloc, op.arguments, name=tile.name, **fields)

    def _for(self, op: Op) -> For:
        check_shape(op, results=0, has_body=True, parameters=1)
        with self._reader.scope():
            counter, body = self._define(op.parameters[0], Index), self._block(op)
        return self._reader.record(For, op.arguments, counter=counter, body=body)

    def _set(self, op: Op) -> isa.Set:
        check_shape(op, results=1)
        target, arithmetic = op.results[0].text[1:], isa.Arithmetic(op.name)
        statement = self._reader.record(isa.Set, op.arguments, target=target, arithmetic=arithmetic)
        self._define(op.results[0], Index)
        return statement

    def _load(self, op: Op) -> Statement:
        fill = op.arguments.named.pop("fill", None)
        load = self._plain(isa.Load, op)
        assert isinstance(load, isa.Load)
        return replace(load, fill=self._reader.literal(fill, load.tile.dtype)) if fill else load

    def _vector(self, op: Op) -> isa.Vector:
        check_shape(op, results=0, has_body=True)
        fields = read_body(op, _FEEDS, self._reader)
        if "combiners" not in op.arguments.named:
            fields["combiners"] = (None,) * len(fields["body"].results)
        return self._reader.record(isa.Vector, op.arguments, **fields)

    def _wait(self, op: Op) -> Statement:
        if (counter := op.arguments.named.get("counter")) and word(counter):
            op.arguments.named["counter"] = Atom.of(
                member(isa.Queue, word(counter), counter.offset).counter
            )
        return self._plain(isa.Wait, op)
