"""Finds what decides addresses and the lengths of loops, which timing has to execute."""

from npucc.ir import isa
from npucc.ir.tile import Function, TileProgram, commands


def find_index_flow(program: TileProgram) -> tuple[list[bool], set[str]]:
    """Say whether each layer affects addresses, and name the buffers whose values do."""
    functions = {function.name: function for function in program.functions}
    flows = {name: _flows(function) for name, function in functions.items()}
    affects: list[bool] = []
    if program.while_loops:  # a layer may feed one before it
        return [True] * len(program.launches), {buffer.name for buffer in program.buffers}
    needed: set[str] = set()
    for launch in reversed(program.launches):
        sources, indices, tables = flows[launch.function]
        buffers = dict(zip(functions[launch.function].parameters, launch.arguments, strict=True))
        wanted = indices | {name for name in sources if buffers.get(name) in needed}
        affects.append(bool(wanted))
        wanted |= tables
        while more := set().union(*(sources.get(name, ()) for name in wanted)) - wanted:
            wanted |= more
        needed.update(buffers[name] for name in wanted if name in buffers)
    return affects[::-1], needed


def _flows(function: Function) -> tuple[dict[str, set[str]], set[str], set[str]]:
    """Give the sources of each written buffer, and the buffers that serve as indices and tables."""
    sources: dict[str, set[str]] = {}
    indices, tables = set(), set()
    for command in commands(function.body):
        for written in command.writes:
            sources.setdefault(written.buffer, set()).update(read.buffer for read in command.reads)
        if isinstance(command, isa.Transfer) and command.gather:
            indices.add(command.gather.indices.buffer)
        if isinstance(command, isa.Load) and command.to_table:
            tables.add(command.tensor.buffer)
    return sources, indices, tables
