from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import ClassVar, NamedTuple

from npucc.compiler.context import Context
from npucc.ir import isa
from npucc.ir.isa import Queue
from npucc.ir.tile import Alloc, Block, For, Function, Statement, TileProgram, commands, walk


@dataclass(frozen=True)
class Synchronize:
    """Order the queues: a use waits for its tile to be filled, a refill for the last use."""

    name: ClassVar[str] = "synchronize"
    again: bool = False  # also where a function has waits already

    def run(self, program: TileProgram, context: Context) -> TileProgram:
        return program.map_functions(
            lambda f: f.body if _has_waits(f) and not self.again else _synchronize(f)
        )


def _has_waits(function: Function) -> bool:
    return any(isinstance(statement, isa.Wait) for statement in walk(function.body))


def _synchronize(function: Function) -> Block:
    ordered, _ = _order_uses(_without_synchronization(function.body), frozenset())
    return _guard_rings(ordered, count(len(Queue)), repeats=False)


def _without_synchronization(block: Block) -> Block:
    return tuple(
        replace(s, body=_without_synchronization(s.body)) if isinstance(s, For) else s
        for s in block
        if not isinstance(s, isa.Signal | isa.Wait)
    )


class _Unseen(NamedTuple):
    """An access that `observer` has not waited for."""

    buffer: str
    queue: Queue
    is_write: bool
    observer: Queue


def _order_uses(block: Block, unseen: frozenset[_Unseen]) -> tuple[Block, frozenset[_Unseen]]:
    """Make each command wait for the queues whose earlier accesses conflict with its own."""
    ordered: list[Statement] = []
    for statement in block:
        if isinstance(statement, Alloc):
            unseen = frozenset(access for access in unseen if access.buffer != statement.name)
        elif isinstance(statement, For):
            body, after = _order_uses(statement.body, unseen)
            while not after <= unseen:
                unseen |= after
                body, after = _order_uses(statement.body, unseen)
            statement = replace(statement, body=body)
        elif isinstance(statement, isa.Command):
            awaited, unseen = _issue(statement, unseen)
            ordered += [isa.Wait(statement.queue, int(queue)) for queue in awaited]
        ordered.append(statement)
    return tuple(ordered), unseen


def _issue(
    command: isa.Command, unseen: frozenset[_Unseen]
) -> tuple[list[Queue], frozenset[_Unseen]]:
    queue = command.queue
    writes = {operand.buffer for operand in command.writes}
    touched = {operand.buffer for operand in command.operands}
    awaited = {
        access.queue
        for access in unseen
        if access.observer is queue and access.buffer in (touched if access.is_write else writes)
    }
    still_unseen = {a for a in unseen if not (a.observer is queue and a.queue in awaited)}
    still_unseen.update(
        _Unseen(buffer, queue, buffer in writes, observer)
        for buffer in touched
        for observer in Queue
        if observer is not queue
    )
    return sorted(awaited), frozenset(still_unseen)


def _guard_rings(block: Block, counters: Iterator[int], repeats: bool) -> Block:
    """Signal after a slot's last use, and make its next filler wait a whole ring behind."""
    signals: dict[int, dict[Queue, int]] = defaultdict(dict)  # by position and queue
    waits: set[isa.Wait] = set()
    guarded: list[Statement] = []
    for position, statement in enumerate(block):
        if isinstance(statement, For):
            statement = replace(statement, body=_guard_rings(statement.body, counters, True))
        guarded.append(statement)
        if isinstance(statement, Alloc) and repeats:
            for filler, user, last_use in _handovers(statement.name, block):
                if user not in signals[last_use]:
                    signals[last_use][user] = next(counters)
                lag = min(statement.depth - 1, isa.MAX_LAG)
                wait = isa.Wait(filler, signals[last_use][user], lag)
                if wait not in waits:
                    waits.add(wait)
                    guarded.append(wait)
        guarded += [isa.Signal(counter, queue) for queue, counter in signals[position].items()]
    return tuple(guarded)


def _handovers(buffer: str, block: Block) -> Iterator[tuple[Queue, Queue, int]]:
    """Each queue that writes `buffer`, with each other that uses it and where it last does."""
    fillers: set[Queue] = set()
    last_uses: dict[Queue, int] = {}
    for position, statement in enumerate(block):
        for command in commands([statement]):
            if any(operand.buffer == buffer for operand in command.operands):
                last_uses[command.queue] = position
            if any(operand.buffer == buffer for operand in command.writes):
                fillers.add(command.queue)
    for filler in sorted(fillers):
        yield from ((filler, user, last) for user, last in last_uses.items() if user is not filler)
