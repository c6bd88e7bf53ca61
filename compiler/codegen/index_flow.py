"""Finds what decides the addresses of gathers and scatters, which timing has to execute."""

from npucc.ir import isa
from npucc.ir.tile import Function, TileProgram, commands


def find_index_flow(program: TileProgram) -> tuple[list[bool], set[str]]:
    """Say whether each layer affects addresses, and name the buffers whose values do."""
    functions = {function.name: function for function in program.functions}
    flows = {name: _flows(function) for name, function in functions.items()}
    affects: list[bool] = []
    needed: set[str] = set()
    for launch in reversed(program.launches):
        sources, indices = flows[launch.function]
        buffers = dict(zip(functions[launch.function].parameters, launch.arguments, strict=True))
        wanted = indices | {name for name in sources if buffers.get(name) in needed}
        affects.append(bool(wanted))
        while more := set().union(*(sources.get(name, ()) for name in wanted)) - wanted:
            wanted |= more
        needed.update(buffers[name] for name in wanted if name in buffers)
    return affects[::-1], needed


def _flows(function: Function) -> tuple[dict[str, set[str]], set[str]]:
    """Give the sources of each written buffer, and the buffers that serve as indices."""
    sources: dict[str, set[str]] = {}
    indices = set()
    for command in commands(function.body):
        for written in command.writes:
            sources.setdefault(written.buffer, set()).update(read.buffer for read in command.reads)
        if isinstance(command, isa.Transfer) and command.gather:
            indices.add(command.gather.indices.buffer)
    return sources, indices
