"""Finds what decides the addresses of gathers and scatters, which timing has to execute."""

from npucc.ir import isa
from npucc.ir.tile import Function, TileProgram, commands


def find_steering(program: TileProgram) -> tuple[list[bool], set[str]]:
    """For each launch, whether it steers addresses; and the buffers whose values matter for it."""
    functions = {function.name: function for function in program.functions}
    flows = {name: _flows(function) for name, function in functions.items()}
    steers: list[bool] = []
    needed: set[str] = set()
    for launch in reversed(program.launches):
        sources, indices = flows[launch.function]
        buffers = dict(zip(functions[launch.function].parameters, launch.arguments, strict=True))
        wanted = indices | {name for name in sources if buffers.get(name) in needed}
        steers.append(bool(wanted))
        while more := set().union(*(sources.get(name, ()) for name in wanted)) - wanted:
            wanted |= more
        needed.update(buffers[name] for name in wanted if name in buffers)
    return steers[::-1], needed


def _flows(function: Function) -> tuple[dict[str, set[str]], set[str]]:
    """What each written buffer is made from, and the buffers that are used as indices."""
    sources: dict[str, set[str]] = {}
    indices = set()
    for command in commands(function.body):
        for written in command.writes:
            sources.setdefault(written.buffer, set()).update(read.buffer for read in command.reads)
        if isinstance(command, isa.Transfer) and command.gather:
            indices.add(command.gather.indices.buffer)
    return sources, indices
