"""The whole verifier: each level's rules, and those that take a chip or the compiler to judge."""

from collections.abc import Iterator
from itertools import pairwise

from npucc.compiler.scheduling.legality import schedule_faults
from npucc.compiler.tile_passes.allocate import buffer_lifetimes
from npucc.configs.schema import Config
from npucc.ir.faults import Fault, faults_of
from npucc.ir.graph import Graph
from npucc.ir.space import Space
from npucc.ir.tile import Alloc, Block, Buffer, For, TileProgram, commands, names_defined, walk
from npucc.ir.verify_graph import graph_faults
from npucc.ir.verify_tile import tile_faults


def first_fault(program: Graph | TileProgram, config: Config) -> Fault | None:
    if isinstance(program, Graph):
        return next(_graph_faults(program, config), None)
    return next(_program_faults(program, config), None)


def verify(program: Graph | TileProgram, config: Config, name: str) -> None:
    """Raise an error that shows the faulty op, in the text that `program` prints as."""
    if fault := first_fault(program, config):
        from npucc.ir.text.document import printed  # loads the parser, which compiling never needs

        raise printed(program, name).error(*fault)


def _graph_faults(graph: Graph, config: Config) -> Iterator[Fault]:
    yield from graph_faults(graph)
    for kernel in graph.kernels:
        if kernel.schedule:
            faults = schedule_faults(kernel, kernel.schedule, config, graph.constants)
            yield from faults_of(kernel, faults)


def _program_faults(program: TileProgram, config: Config) -> Iterator[Fault]:
    yield from tile_faults(program)
    capacity_bytes = config.scratchpad.size_bytes
    for function in program.functions:
        for alloc in (each for each in walk(function.body) if isinstance(each, Alloc)):
            if (
                alloc.address is not None
                and (end := alloc.address + alloc.size_bytes) > capacity_bytes
            ):
                cause = f"this ends at byte {end:,}, and the scratchpad has {capacity_bytes:,}"
                yield Fault(alloc, cause)
        yield from _tile_overlaps(function.body, [])
    yield from _buffer_overlaps(program)


def _overlap(one: Alloc | Buffer, other: Alloc | Buffer) -> bool:
    def stop(thing: Alloc | Buffer) -> int:
        return (thing.address or 0) + (
            thing if isinstance(thing, Alloc) else thing.value
        ).size_bytes

    if one.address is None or other.address is None:
        return False
    return max(one.address, other.address) < min(stop(one), stop(other))


def _overlapping(one: Alloc | Buffer, other: Alloc | Buffer) -> Fault:
    advice = "move it, or delete the addresses to have them chosen"
    return Fault(one, f"%{one.name} overlaps %{other.name}, which is still needed; {advice}")


def _tile_overlaps(block: Block, outside: list[Alloc]) -> Iterator[Fault]:
    """Yield tiles that overlap while both are live in program order."""
    last_uses = {
        operand.buffer: position
        for position, statement in enumerate(block)
        for command in commands([statement])
        for operand in command.operands
    }
    live: list[Alloc] = []
    for position, statement in enumerate(block):
        if isinstance(statement, Alloc | For):
            live = [
                a for a in live if any(last_uses.get(n, -1) >= position for n in names_defined(a))
            ]
        if isinstance(statement, For):
            yield from _tile_overlaps(statement.body, outside + live)
        elif isinstance(statement, Alloc) and statement.name in last_uses:
            yield from (
                _overlapping(statement, a) for a in outside + live if _overlap(statement, a)
            )
            live.append(statement)


def _buffer_overlaps(program: TileProgram) -> Iterator[Fault]:
    placed = [b for b in program.buffers if b.address is not None and b.value.size]
    constants = sorted(
        (b for b in placed if b.value in program.constants and b.value.space is Space.DRAM),
        key=lambda b: b.address or 0,
    )
    yield from (_overlapping(b, a) for a, b in pairwise(constants) if _overlap(a, b))
    constant_bytes = max(((b.address or 0) + b.value.size_bytes for b in constants), default=0)
    lives = buffer_lifetimes(program)
    live: list[Buffer] = []
    for buffer in sorted(placed, key=lambda buffer: lives[buffer.name][0]):
        if buffer.value in program.constants and buffer.value.space is Space.DRAM:
            continue
        space = buffer.value.space
        if space is Space.DRAM and (buffer.address or 0) < constant_bytes:
            yield Fault(
                buffer, f"DRAM is read-only up to byte {constant_bytes:,}, where the constants end"
            )
        live = [other for other in live if lives[other.name][1] >= lives[buffer.name][0]]
        yield from (
            _overlapping(buffer, b) for b in live if b.value.space is space and _overlap(buffer, b)
        )
        live.append(buffer)
