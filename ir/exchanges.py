"""Where among a program's launches its exchanges start, and where they must be done."""

from collections import defaultdict
from itertools import compress
from typing import NamedTuple

from npucc.errors import Error
from npucc.ir.isa import Pattern
from npucc.ir.space import Space
from npucc.ir.tile import TileProgram, commands

_LAYERS_TO_OFFLOAD = 32  # a tensor that goes to the host keeps its place for at most so many


class Span(NamedTuple):
    starts_after: int  # launches, by number
    awaited_after: int


def exchange_spans(program: TileProgram) -> list[Span]:
    """Place each exchange among the layers.

    Each starts after the last write of its buffers, and is awaited before their next use, or at
    the end of its task.
    """
    if not program.exchanges:
        return []
    last_writes, uses = writes_and_uses(program)
    task_ends = {launch.layer.task: number for number, launch in enumerate(program.launches)}
    values = {buffer.name: buffer.value for buffer in program.buffers}
    spans, start = [], 0
    for number, exchange in enumerate(program.exchanges):
        names = exchange.values
        for name in names:
            if name not in last_writes or values[name].space is not Space.DRAM:
                raise Error(f"Exchange {number} names '{name}', which no kernel writes to DRAM.")
        if len({values[name].dtype for name in names}) != 1 or len(set(names)) < len(names):
            raise Error(f"Exchange {number} needs values of one type, each named once.")
        start = max(start, *(last_writes[name] for name in names))
        readers = ((use, name) for name in names for use in uses[name] if use > last_writes[name])
        first_read, name = min(readers, default=(len(program.launches), ""))
        if first_read <= start:
            raise Error(
                f"Layer '{program.launches[first_read].layer.name}' reads '{name}' before exchange "
                f"{number} can start, after layer '{program.launches[start].layer.name}'. "
                "Exchange it earlier, or on its own."
            )
        end = min(first_read - 1, task_ends[program.launches[start].layer.task])
        is_offload = exchange.pattern is Pattern.TO_HOST
        spans.append(Span(start, min(end, start + _LAYERS_TO_OFFLOAD) if is_offload else end))
    return spans


def writes_and_uses(program: TileProgram) -> tuple[dict[str, int], dict[str, list[int]]]:
    """Return, for each buffer, the last launch that writes it, and all that name it."""
    last_writes, uses = {}, defaultdict(list)
    for number, (launch, written) in enumerate(
        zip(program.launches, written_by(program), strict=True)
    ):
        last_writes.update(dict.fromkeys(written, number))
        for name in launch.arguments:
            uses[name].append(number)
    return last_writes, uses


def written_by(program: TileProgram) -> list[list[str]]:
    """List the buffers that each launch writes. An empty one opens them for the host to fill."""
    is_written = {}
    for function in program.functions:
        written = {each.buffer for command in commands(function.body) for each in command.writes}
        is_written[function.name] = [
            name in written or not function.body for name in function.parameters
        ]
    return [list(compress(x.arguments, is_written[x.function])) for x in program.launches]
