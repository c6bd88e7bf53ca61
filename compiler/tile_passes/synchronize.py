from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import ClassVar, NamedTuple

from npucc.compiler.context import Context
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.isa import Arithmetic, Queue
from npucc.ir.tile import (
    Alloc,
    Block,
    For,
    Function,
    Statement,
    TileProgram,
    commands,
    names_defined,
    walk,
)

_FILLING_QUEUES = (Queue.LOAD, Queue.MATRIX, Queue.VECTOR)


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
    bare = _without_synchronization(function.body)
    marked = _mark_skewed_steps(bare)
    ordered, _ = _order_uses(marked, frozenset())
    first_counter = isa.FIRST_SIGNAL * (1 if marked == bare else 2)
    return _guard_rings(ordered, count(first_counter), repeats=False)


def _mark_skewed_steps(block: Block) -> Block:
    """Signal as each step of a skewed loop begins, so that late stages wait for just that."""

    def marked(loop: For) -> For:
        before = {each.previous for each in loop.body if isinstance(each, Alloc)}
        computing = (each for each in commands(loop.body) if not isinstance(each, isa.Transfer))
        is_skewed = any(operand.buffer in before for each in computing for operand in each.reads)
        marks = [
            isa.Signal(isa.FIRST_SIGNAL + queue, queue) for queue in _FILLING_QUEUES if is_skewed
        ]
        return replace(loop, body=(*marks, *_mark_skewed_steps(loop.body)))

    return tuple(marked(each) if isinstance(each, For) else each for each in block)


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
    counter: int  # whose last mark follows it


def _order_uses(block: Block, unseen: frozenset[_Unseen]) -> tuple[Block, frozenset[_Unseen]]:
    """Make each command wait for the queues whose earlier accesses conflict with its own."""
    ordered: list[Statement] = []
    at_most_one = {
        Affine.of(each.target)
        for each in block
        if isinstance(each, isa.Set)
        and (each.arithmetic, each.right) == (Arithmetic.MIN, Affine(1))
    }
    for statement in block:
        if isinstance(statement, Alloc):
            unseen = _next_slot(statement, unseen)
        elif isinstance(statement, isa.Signal):
            queue, counter = statement.queue, statement.counter
            unseen = frozenset(
                a._replace(counter=counter) if a.queue is queue else a for a in unseen
            )
        elif isinstance(statement, For):
            if statement.body and isinstance(statement.body[0], isa.Signal):  # it is skewed
                waits, unseen = _wait_ahead(statement, unseen)
                ordered += waits
            body, after = _order_uses(statement.body, unseen)
            while not after <= unseen:
                unseen |= after
                if statement.stop - statement.start in at_most_one:
                    break
                body, after = _order_uses(statement.body, unseen)
            statement = replace(statement, body=body)
        elif isinstance(statement, isa.Command):
            awaited, unseen = _issue(statement, unseen)
            ordered += [isa.Wait(statement.queue, counter) for counter in awaited]
        ordered.append(statement)
    return tuple(ordered), unseen


def _wait_ahead(loop: For, unseen: frozenset[_Unseen]) -> tuple[list[isa.Wait], frozenset[_Unseen]]:
    """Wait before a loop for what it needs from there. A wait inside would also cover its steps."""
    own = {name for statement in walk(loop.body) for name in names_defined(statement)}
    outside = frozenset(access for access in unseen if access.buffer not in own)
    waits = []
    for command in commands(loop.body):
        awaited, after = _issue(command, outside)
        waits += [isa.Wait(command.queue, counter) for counter in awaited]
        unseen, outside = unseen - (outside - after), outside & after
    return waits, unseen


def _next_slot(alloc: Alloc, unseen: frozenset[_Unseen]) -> frozenset[_Unseen]:
    """What was done to the ring's slot has now been done to the slot before."""
    others = {access for access in unseen if access.buffer not in names_defined(alloc)}
    moved = (a._replace(buffer=alloc.previous) for a in unseen if a.buffer == alloc.name)
    return frozenset(others.union(moved) if alloc.previous else others)


def _issue(
    command: isa.Command, unseen: frozenset[_Unseen]
) -> tuple[list[int], frozenset[_Unseen]]:
    """Return the counters that the command must wait for, and what is unseen after it."""
    queue = command.queue
    writes = {operand.buffer for operand in command.writes}
    touched = {operand.buffer for operand in command.operands}
    awaited = {
        access.counter
        for access in unseen
        if access.observer is queue and access.buffer in (touched if access.is_write else writes)
    }
    # A queue's own counter covers its other marks.
    awaited -= {isa.FIRST_SIGNAL + counter for counter in awaited}
    still_unseen = {
        a for a in unseen if a.observer is not queue or not awaited & {a.queue.counter, a.counter}
    }
    still_unseen.update(
        _Unseen(buffer, queue, buffer in writes, observer, queue.counter)
        for buffer in touched
        for observer in Queue
        if observer is not queue
    )
    return sorted(awaited), frozenset(still_unseen)


def _guard_rings(block: Block, counters: Iterator[int], repeats: bool) -> Block:
    """Signal after a slot's last use, and make its next filler wait a whole ring behind."""
    signals: dict[int, dict[Queue, int]] = defaultdict(dict)  # by position and queue
    waits: set[isa.Wait] = set()
    put_off: dict[int, list[isa.Wait]] = defaultdict(list)  # by the position of the filling loop
    guarded: list[Statement] = []
    for position, statement in enumerate(block):
        if isinstance(statement, For):
            body = _guard_rings(statement.body, counters, True)
            statement = replace(statement, body=(*put_off[position], *body))
        guarded.append(statement)
        if isinstance(statement, Alloc) and repeats:
            for filler, user, last_use, steps_late in _handovers(statement, block):
                if user not in signals[last_use]:
                    signals[last_use][user] = next(counters)
                lag = min(statement.depth - 1 - steps_late, isa.MAX_LAG)
                wait = isa.Wait(filler, signals[last_use][user], lag)
                if wait in waits:
                    continue
                if _is_filled_next(statement, filler, block[position + 1 :]):
                    put_off[position + 1].append(wait)
                else:
                    waits.add(wait)
                    guarded.append(wait)
        guarded += [isa.Signal(counter, queue) for queue, counter in signals[position].items()]
    return tuple(guarded)


def _is_filled_next(alloc: Alloc, filler: Queue, rest: Block) -> bool:
    """Say whether only the loop right after a ring's Alloc fills it, as for retained tiles.

    That loop mostly has no iteration, and then nothing need wait.
    """

    def fills(block: Block) -> bool:
        written = (x for each in commands(block) if each.queue is filler for x in each.writes)
        return any(operand.buffer == alloc.name for operand in written)

    is_load = filler is Queue.LOAD and isinstance(rest[0], For)
    return is_load and fills(rest[:1]) and not fills(rest[1:])


def _handovers(alloc: Alloc, block: Block) -> Iterator[tuple[Queue, Queue, int, int]]:
    """Pair each queue that fills the ring with each other that uses it.

    Each pair comes with the position of the last use, and 1 if that is of the slot before, else 0.
    """
    fillers: set[Queue] = set()
    last_uses: dict[Queue, int] = {}
    late_users: set[Queue] = set()
    for position, statement in enumerate(block):
        for command in commands([statement]):
            touched = {operand.buffer for operand in command.operands}
            if not touched.isdisjoint(names_defined(alloc)):
                last_uses[command.queue] = position
            if alloc.previous in touched:
                late_users.add(command.queue)
            if any(operand.buffer == alloc.name for operand in command.writes):
                fillers.add(command.queue)
    for filler in sorted(fillers):
        for user, last in last_uses.items():
            if user is not filler:
                yield filler, user, last, int(user in late_users)
