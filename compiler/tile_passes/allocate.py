"""Addresses by liveness, in the scratchpad and in DRAM."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from typing import ClassVar, NamedTuple

from npucc.compiler.context import Context
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.binary import check_fits_dram
from npucc.ir.exchanges import exchange_spans
from npucc.ir.isa import MAX_MAGNITUDE, Queue
from npucc.ir.space import Space
from npucc.ir.tile import Alloc, Block, For, TileProgram, commands, walk

DRAM_ALIGNMENT_BYTES = 256


def first_fit(size_bytes: int, taken: Iterable[tuple[int, int]], lowest: int = 0) -> int:
    """Return the lowest address at which `size_bytes` miss every (start, stop) range."""
    address = lowest
    for start, stop in sorted(taken):
        if address + size_bytes <= start:
            break
        address = max(address, stop)
    return address


@dataclass(frozen=True)
class AllocateScratchpad:
    """Place each tile. Tiles share space if one queue alone uses them, at different times."""

    name: ClassVar[str] = "allocate-scratchpad"
    again: bool = False  # also where a function's tiles have addresses already

    def run(self, program: TileProgram, context: Context) -> TileProgram:
        program = program.map_functions(
            lambda f: f.body if _is_placed(f.body) and not self.again else place_tiles(f.body)
        )
        needs = {function.name: tile_bytes_used(function.body) for function in program.functions}
        for launch, room in zip(
            program.launches, room_for_tiles(program, context.config), strict=True
        ):
            if needs[launch.function] > room:
                raise Error(
                    f"The tiles of layer '{launch.layer.name}' need {needs[launch.function]:,} "
                    f"bytes of scratchpad and {room:,} are available. Use smaller tiles or fewer "
                    "slots, or raise scratchpad.size."
                )
        return program


def _is_placed(block: Block) -> bool:
    return all(s.address is not None for s in walk(block) if isinstance(s, Alloc))


def tile_bytes_used(block: Block) -> int:
    allocs = (statement for statement in walk(block) if isinstance(statement, Alloc))
    return max(((alloc.address or 0) + alloc.size_bytes for alloc in allocs), default=0)


def room_for_tiles(program: TileProgram, config: Config) -> list[int]:
    """Return, for each launch, the scratchpad below the tensors that are kept there meanwhile."""
    lives = buffer_lifetimes(program)
    kept = [(b.value.space, b.address or 0, *lives[b.name]) for b in program.buffers]
    return room_below(kept, len(program.launches), config)


def room_below(
    kept: Iterable[tuple[Space, int, int, int]], layer_count: int, config: Config
) -> list[int]:
    """Return the room for tiles, given each tensor's place and its first and last layer."""
    size_bytes = config.scratchpad.size_bytes
    rooms = [size_bytes] * layer_count
    for space, address, first, last in kept:
        if space not in (Space.SCRATCHPADS, Space.DISTRIBUTED):
            continue
        lowest = address % size_bytes if space is Space.SCRATCHPADS else address // config.cores
        for layer in range(max(first, 0), min(last + 1, layer_count)):
            rooms[layer] = min(rooms[layer], lowest)
    return rooms


class _Lifetime(NamedTuple):
    alloc: Alloc
    first: int  # positions in program order
    last: int
    queues: frozenset[Queue]

    def can_share_with(self, other: "_Lifetime") -> bool:
        # Other queues run ahead or behind, and a ring's other slots outlive the block.
        is_private = len(self.queues | other.queues) == self.alloc.depth == other.alloc.depth == 1
        return is_private and (self.last < other.first or other.last < self.first)


def place_tiles(block: Block) -> Block:
    placed: list[tuple[_Lifetime, int, int]] = []
    for life in _lifetimes(block, 0):
        taken = [(start, stop) for other, start, stop in placed if not life.can_share_with(other)]
        address = first_fit(life.alloc.size_bytes, taken)
        placed.append((life, address, address + life.alloc.size_bytes))
    return _with_addresses(block, {life.alloc.name: start for life, start, _ in placed})


def _lifetimes(block: Block, position: int) -> Iterator[_Lifetime]:
    starts = [position]
    for statement in block:
        starts.append(starts[-1] + sum(1 for _ in walk([statement])))
    for number, statement in enumerate(block):
        if isinstance(statement, For):
            yield from _lifetimes(statement.body, starts[number] + 1)
        elif isinstance(statement, Alloc):
            uses = [
                (stop - 1, command.queue)
                for user, stop in zip(block[number:], starts[number + 1 :], strict=True)
                for command in commands([user])
                if any(operand.buffer == statement.name for operand in command.operands)
            ]
            last = max((end for end, _ in uses), default=starts[number])
            yield _Lifetime(statement, starts[number], last, frozenset(queue for _, queue in uses))


def _with_addresses(block: Block, addresses: Mapping[str, int]) -> Block:
    return tuple(
        replace(statement, address=addresses[statement.name])
        if isinstance(statement, Alloc)
        else replace(statement, body=_with_addresses(statement.body, addresses))
        if isinstance(statement, For)
        else statement
        for statement in block
    )


@dataclass(frozen=True)
class AllocateDram:
    """Place the constants first, then every other buffer for just the layers that need it."""

    name: ClassVar[str] = "allocate-dram"
    again: bool = False  # also if the buffers have addresses already

    def run(self, program: TileProgram, context: Context) -> TileProgram:
        if not self.again and all(buffer.address is not None for buffer in program.buffers):
            return program
        lives = buffer_lifetimes(program)
        sizes = {
            buffer.name: buffer.value.size_bytes + -buffer.value.size_bytes % DRAM_ALIGNMENT_BYTES
            for buffer in program.buffers
            if buffer.value.space is Space.DRAM
        }
        addresses: dict[str, int] = {}
        constant_bytes = resident_copies(program)[1]
        in_dram = (value.name for value in program.constants if value.name in sizes)
        for name in sorted(in_dram, key=lambda name: lives[name][1]):
            addresses[name] = constant_bytes
            constant_bytes += sizes[name]
        free = _FreeList(constant_bytes)
        live: list[tuple[int, str]] = []  # a heap, by their last layers
        for name in sorted(sizes, key=lambda name: lives[name][0]):
            if name not in addresses:
                while live and live[0][0] < lives[name][0]:
                    _, ended = heappop(live)
                    free.give_back(addresses[ended], sizes[ended])
                addresses[name] = free.take(sizes[name])
                heappush(live, (lives[name][1], name))
        if not any(launch.layer.task for launch in program.launches):  # a stage holds only a part
            end = max((addresses[name] + sizes[name] for name in sizes), default=0)
            check_fits_dram(end, context.config)
        buffers = tuple(
            replace(b, address=addresses.get(b.name, b.address)) for b in program.buffers
        )
        return replace(program, buffers=buffers)


def resident_copies(program: TileProgram) -> tuple[dict[str, int], int]:
    """Place the copies of constants that lie on chip at the start of DRAM, and give their end."""
    addresses, end = {}, 0
    for value in (each for each in program.constants if each.space is not Space.DRAM):
        addresses[value.name] = end
        end += value.size_bytes + -value.size_bytes % DRAM_ALIGNMENT_BYTES
    return addresses, end


class _FreeList:
    """The gaps in a memory without an end, by address. A buffer takes the first that it fits."""

    def __init__(self, lowest: int) -> None:
        self._lowest, self._gaps = lowest, [(lowest, MAX_MAGNITUDE**4)]

    def take(self, size_bytes: int) -> int:
        if not size_bytes:
            return self._lowest
        number = next(n for n, (low, high) in enumerate(self._gaps) if high - low >= size_bytes)
        low, high = self._gaps[number]
        self._gaps[number : number + 1] = [(low + size_bytes, high)] * (low + size_bytes < high)
        return low

    def give_back(self, address: int, size_bytes: int) -> None:
        gaps, low, high = self._gaps, address, address + size_bytes
        first = last = bisect_left(gaps, (low, high))
        if first and gaps[first - 1][1] == low:
            first, low = first - 1, gaps[first - 1][0]
        if gaps[last][0] == high:
            last, high = last + 1, gaps[last][1]
        if size_bytes:
            gaps[first:last] = [(low, high)]


def buffer_lifetimes(program: TileProgram) -> dict[str, tuple[int, int]]:
    """Return the first and last launch during which each buffer holds something that is needed."""
    end = len(program.launches)
    firsts = {value.name: -1 for value in program.constants}
    lasts: dict[str, int] = {}
    for number, launch in enumerate(program.launches):
        for name in launch.arguments:
            firsts.setdefault(name, number)
            lasts[name] = number
    # Inputs are kept, so that the program can run on them again.
    firsts.update((port.view.value.name, -1) for port in program.inputs)
    lasts.update((port.view.value.name, end) for port in (*program.inputs, *program.outputs))
    lasts.update(dict.fromkeys(resident_copies(program)[0], end))
    for exchange, span in zip(program.exchanges, exchange_spans(program), strict=True):
        lasts.update((name, max(lasts[name], span.awaited_after)) for name in exchange.values)
    for loop in program.while_loops:  # every round needs what the first one does
        earlier = (name for name, last in lasts.items() if firsts[name] < loop.first <= last)
        lasts.update({name: max(lasts[name], loop.last) for name in earlier})
    return {b.name: (firsts.get(b.name, end), lasts.get(b.name, end)) for b in program.buffers}
