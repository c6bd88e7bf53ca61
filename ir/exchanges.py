"""Where among a program's launches its exchanges start, and where they must be done."""

from collections import defaultdict
from typing import NamedTuple

from npucc.errors import Error
from npucc.ir.space import Space
from npucc.ir.tile import TileProgram, commands


class Span(NamedTuple):
    starts_after: int  # launches, by number
    awaited_after: int


def exchange_spans(program: TileProgram) -> list[Span]:
    """Place each exchange among the layers.

    Each starts after the last write of its buffers, and is awaited before their next use.
    """
    if not program.exchanges:
        return []
    last_writes, uses = _uses(program)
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
        spans.append(Span(start, first_read - 1))
    return spans


def _uses(program: TileProgram) -> tuple[dict[str, int], dict[str, list[int]]]:
    """Return, for each buffer, the last launch that writes it, and all that name it."""
    is_written = {}
    for function in program.functions:
        written = {each.buffer for command in commands(function.body) for each in command.writes}
        is_written[function.name] = [name in written for name in function.parameters]
    last_writes, uses = {}, defaultdict(list)
    for number, launch in enumerate(program.launches):
        for name, writes in zip(launch.arguments, is_written[launch.function], strict=True):
            uses[name].append(number)
            if writes:
                last_writes[name] = number
    return last_writes, uses
