"""A whole file of either level: `print_ir` and `parse_ir`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from npucc.errors import version_fault
from npucc.garbage import without_garbage_collection
from npucc.ir.graph import Graph
from npucc.ir.text.graph_form import GraphReader, GraphWriter
from npucc.ir.text.parser import parse_tree
from npucc.ir.text.printer import Printer
from npucc.ir.text.reading import Reader, check_shape
from npucc.ir.text.source import Source, SourceError
from npucc.ir.text.syntax import Atom, Misread, Op
from npucc.ir.text.tile_form import ProgramReader, write_program
from npucc.ir.text.writing import Writer
from npucc.ir.tile import TileProgram
from npucc.ir.view import Value

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Header:
    """What a file says beside its program."""

    weights: str = ""  # the file of the arrays that constants name, from this file's folder
    # The parts of the chip that the program has built in. 0 where it does not depend on one.
    cores: int = 0
    scratchpad_bytes: int = 0


@dataclass(frozen=True)
class Document:
    """A program with its text. Constants that are given by reference have no elements yet."""

    program: Graph | TileProgram
    header: Header
    source: Source
    places: Mapping[int, int]  # the offset in the text of each piece of IR, by its id
    references: Mapping[Value, str] = field(default_factory=dict)

    def error(self, subject: object, cause: str) -> SourceError:
        """Return an error that marks the op which spells `subject`."""
        return self.source.error(self.places.get(id(subject), self.places[id(self.program)]), cause)


def syntax_tree(program: Graph | TileProgram, header: Header | None = None) -> Op:
    arguments = Writer().record(header or Header())
    arguments.named = {"version": Atom.of(FORMAT_VERSION)} | arguments.named
    if isinstance(program, Graph):
        return Op("graph", arguments, body=list(GraphWriter(program).ops()), subject=program)
    return Op("program", arguments, body=list(write_program(program)), subject=program)


def print_ir(
    program: Graph | TileProgram, header: Header | None = None, generic: bool = False
) -> str:
    return print_tree(syntax_tree(program, header), generic)


def print_tree(tree: Op, generic: bool = False) -> str:
    printer = Printer(generic)
    printer.op(tree)
    return printer.text


def printed(program: Graph | TileProgram, name: str) -> Document:
    """Pair `program` with the text that it prints as, so that an error can show its place."""
    printer = Printer()
    printer.op(syntax_tree(program))
    return Document(program, Header(), Source(name, printer.text), printer.places)


def parse_ir(source: Source | str) -> Document:
    """Read either level in either form. This checks syntax and names, and does not verify."""
    source = Source("<text>", source) if isinstance(source, str) else source
    try:
        with without_garbage_collection():
            return _read(parse_tree(source), source)
    except Misread as misread:
        raise source.error(misread.offset, misread.cause, misread.width) from None


def _read(tree: Op, source: Source) -> Document:
    if tree.name not in ("graph", "program"):
        raise Misread(tree.offset, "the outermost op must be npu.graph or npu.program")
    check_shape(tree, results=0, has_body=True)
    reader = Reader(source.text)
    version = reader.option(tree.arguments, "version", int)
    if version is None:
        raise Misread(tree.offset, f"npu.{tree.name} needs 'version = {FORMAT_VERSION}'")
    if fault := version_fault(version, FORMAT_VERSION):
        raise Misread(tree.offset, f"it {fault}")
    header = reader.record(Header, tree.arguments)
    level = GraphReader(reader) if tree.name == "graph" else ProgramReader(reader)
    program = level.read(tree.body or [])
    reader.place(program, tree)
    return Document(program, header, source, reader.places, level.references)
