from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import ClassVar

from npucc import progress
from npucc.compiler.context import Context
from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling.scheduler import Scheduler
from npucc.compiler.scheduling.sharing import FEW_CORES
from npucc.compiler.scheduling.structure import Structure
from npucc.compiler.tile_passes.allocate import first_fit, place_tiles, room_below, tile_bytes_used
from npucc.compiler.tile_passes.emit import emit_kernel
from npucc.configs.schema import Config
from npucc.ir.graph import Graph, Kernel
from npucc.ir.space import Space, block_bytes
from npucc.ir.tile import SCRATCHPAD_ALIGNMENT_BYTES
from npucc.ir.view import Value

_ROOM_STEPS = 8  # tiles get a whole number of eighths of the scratchpad, so that searches repeat
_MAX_LIFETIME = 32  # kernels; bounds the work for each tensor
_MIN_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class KeepOnChip:
    """Keep activations on chip between kernels, and prefetch weights, where that saves time.

    Such a tensor lies in the shared memory, or at the top of one scratchpad, or with many cores
    distributed over the tops of all. Tiles get the scratchpad that is left.
    """

    name: ClassVar[str] = "keep-on-chip"
    switches: ClassVar = {
        Optimization.RESIDENCY,
        Optimization.PREFETCH,
        Optimization.RESIDENT_WEIGHTS,
    }

    def run(self, graph: Graph, context: Context) -> Graph:
        if graph.addresses:
            return graph
        placer = _Placer(graph, context)
        with progress.task("Placing tensors"):
            if Optimization.RESIDENT_WEIGHTS in context.enabled:
                users_of = _users(graph)
                for value in sorted(_loaded_weights(graph), key=lambda each: each.size_bytes):
                    placer.keep((value,), users_of[value], for_good=True)
            if Optimization.RESIDENCY in context.enabled:
                alone = (((value,), users) for value, users in activations(graph))
                for values, users in sorted(
                    (*alone, *_update_chains(graph)), key=_saved_bytes, reverse=True
                ):
                    placer.keep(values, users)
            if Optimization.PREFETCH in context.enabled and context.config.cores <= FEW_CORES:
                for number in range(1, len(graph.kernels)):
                    placer.prefetch_for(number)
        kept = {replace(value, space=Space.DRAM): value for value in placer.addresses}
        constants = {kept.get(value, value): data for value, data in graph.constants.items()}
        kernels = tuple(placer.kernels)
        return replace(graph, kernels=kernels, constants=constants, addresses=placer.addresses)


def tile_capacities(graph: Graph, config: Config) -> list[int]:
    """Return, for each kernel, the scratchpad that its schedule may use."""
    always = 0, len(graph.kernels)
    kept = [
        (value.space, graph.addresses[value])
        + (always if value in graph.constants else (users[0], users[-1]))
        for value, users in _users(graph).items()
        if value in graph.addresses
    ]
    return [in_steps(room, config) for room in room_below(kept, len(graph.kernels), config)]


def in_steps(room_bytes: int, config: Config) -> int:
    size_bytes = config.scratchpad.size_bytes
    return room_bytes * _ROOM_STEPS // size_bytes * size_bytes // _ROOM_STEPS


def _users(graph: Graph) -> dict[Value, list[int]]:
    users = defaultdict(list)
    for number, kernel in enumerate(graph.kernels):
        for value in kernel.parameters:
            users[value].append(number)
    return users


def _loaded_weights(graph: Graph) -> list[Value]:
    """Return the constants that only loads read, and that are no outputs."""
    read = {value for op in graph.ops() for value in op.reads()}
    tied = {v for op in graph.ops() for v in (op.reads() if op.unit else (*op.tables, op.init))}
    tied |= graph.lasting_values()
    return [value for value in graph.constants if value in read and value not in tied]


def activations(graph: Graph) -> list[tuple[Value, list[int]]]:
    """Return the values that may stay on chip, with their kernels; those that save most traffic
    first.
    """
    in_place = {value for op in graph.ops() if op.init for value in (op.init, op.result)}
    made = {value for kernel in graph.kernels for value in kernel.results}
    movable = made - in_place - graph.lasting_values()
    found = [
        (v, n) for v, n in _users(graph).items() if v in movable and n[-1] - n[0] < _MAX_LIFETIME
    ]
    return sorted(found, key=lambda entry: -entry[0].size_bytes * len(entry[1]))


def _update_chains(graph: Graph) -> Iterator[tuple[tuple[Value, ...], list[int]]]:
    """Find the activations that are filled or summed into in place, each as all its versions."""
    chains: dict[Value, tuple[Value, ...]] = {}  # by the latest version
    for op in graph.ops():
        if op.init:
            chains[op.result] = (*chains.pop(op.init, (op.init,)), op.result)
    if not chains:
        return
    movable = {value for kernel in graph.kernels for value in kernel.results}
    movable -= graph.lasting_values()
    users_of = _users(graph)
    for chain in filter(movable.issuperset, chains.values()):
        users = sorted({number for value in chain for number in users_of[value]})
        if users[-1] - users[0] < _MAX_LIFETIME:
            yield chain, users


def _saved_bytes(candidate: tuple[tuple[Value, ...], list[int]]) -> int:
    return candidate[0][0].size_bytes * len(candidate[1])


@dataclass
class Heap:
    """One on-chip memory, which tensors fill from the top down."""

    space: Space
    base_address: int
    size_bytes: int
    parts: int = 1  # into which a tensor is cut. The heap is that of one of them
    taken: dict[int, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))

    def span_for(self, value: Value, layers: range) -> tuple[int, int]:
        """Return where the value would lie, as distances from the top."""
        size_bytes = block_bytes(value.size_bytes, self.parts)
        size_bytes += -size_bytes % SCRATCHPAD_ALIGNMENT_BYTES
        taken = (span for layer in layers for span in self.taken[layer])
        unaligned_bytes = (self.base_address + self.size_bytes) % SCRATCHPAD_ALIGNMENT_BYTES
        start = first_fit(size_bytes, taken, unaligned_bytes)
        return start, start + size_bytes


class _Placer:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._config = config = context.config
        self._scheduler, self._constants = Scheduler(graph, context), graph.constants
        self.kernels, self._segments = list(graph.kernels), graph.segments()
        self.addresses: dict[Value, int] = {}
        size_bytes = config.scratchpad.size_bytes
        self._rooms = [size_bytes] * len(graph.kernels)
        self._cycles = [self._scheduler.cycles(kernel) for kernel in graph.kernels]
        self._least_rooms = [scheduled_bytes(kernel, config) for kernel in graph.kernels]
        self._scratchpads = [
            Heap(Space.SCRATCHPADS, core * size_bytes, size_bytes) for core in range(config.cores)
        ]
        if config.cores > FEW_CORES and not context.whole_chip:  # it needs equal scratchpads
            self._scratchpads = [Heap(Space.DISTRIBUTED, 0, size_bytes, config.cores)]
        self._shared = Heap(Space.SHARED, 0, config.shared_memory.size_bytes)

    def keep(self, versions: Sequence[Value], users: list[int], for_good: bool = False) -> None:
        """Try to keep a tensor on chip. Its `versions` replace one another in one buffer."""
        value, layers = versions[0], range(users[0], users[-1] + 1)
        layers = range(len(self.kernels)) if for_good else layers
        # The first core's scratchpad comes last, since only it can take prefetched weights.
        emptiest = min(self._scratchpads[::-1], key=lambda heap: heap.span_for(value, layers))
        for heap in (self._shared, emptiest) if self._shared.size_bytes else (emptiest,):
            kept = {each: replace(each, space=heap.space) for each in versions}
            changed = {number: self.kernels[number].renamed(kept) for number in users}
            if self._try(kept[value], heap, layers, changed, for_good):
                self.addresses |= dict.fromkeys(kept.values(), self.addresses[kept[value]])
                return

    def prefetch_for(self, number: int) -> None:
        host, kernel = self.kernels[number - 1], self.kernels[number]
        weights = (value for value in self._whole_weights(kernel) if value not in host.operands)
        constant = max(weights, key=lambda value: value.size_bytes, default=None)
        if constant is None or constant.size_bytes < _MIN_PREFETCH_BYTES:
            return
        copy = replace(constant, name=f"{constant.name}.on_chip{number}", space=Space.SCRATCHPADS)
        changed = {
            number - 1: replace(host, prefetches=((constant, copy),)),
            number: kernel.renamed({constant: copy}),
        }
        self._try(copy, self._scratchpads[0], range(number - 1, number + 1), changed)

    def _whole_weights(self, kernel: Kernel) -> Iterator[Value]:
        accesses = (
            access
            for op in kernel.stages
            for access in op.inputs
            if not (access.lookup or op.tables or op.unit)
        )
        whole = (a.value for a in accesses if a.view.size >= a.value.size)
        schedule = kernel.schedule
        packed = [
            Structure(kernel).numbered_loads[n].value for n in (schedule.packed if schedule else ())
        ]
        return (value for value in whole if value in self._constants and value not in packed)

    def _try(
        self,
        value: Value,
        heap: Heap,
        layers: range,
        changed: Mapping[int, Kernel],
        for_good: bool = False,
    ) -> bool:
        """Place `value` and change the kernels, if it fits and they are then quicker.

        One that stays for good spares DRAM even if they are not, and leaves a quarter for others.
        """
        if self._segments[layers[0]] != self._segments[layers[-1]] and not for_good:
            return False  # a later round of a while loop would find it gone
        span = heap.span_for(value, layers)
        address = heap.size_bytes - span[1]
        in_scratchpad = heap.space is not Space.SHARED
        rooms = {
            n: min(self._rooms[n], address) if in_scratchpad else self._rooms[n] for n in layers
        }
        if address < for_good * heap.size_bytes // 4 or any(
            room < self._least_rooms[n] for n, room in rooms.items()
        ):
            return False
        cycles = {n: self._cycles_with(n, changed.get(n), room) for n, room in rooms.items()}
        if not sum(cycles.values()) < (inf if for_good else sum(self._cycles[n] for n in layers)):
            return False
        self.addresses[value] = heap.base_address + address * heap.parts
        for n in layers:
            heap.taken[n].append(span)
            self.kernels[n] = changed.get(n, self.kernels[n])
            self._rooms[n], self._cycles[n] = rooms[n], cycles[n]
        return True

    def _cycles_with(self, number: int, changed: Kernel | None, room_bytes: int) -> float:
        capacity_bytes = in_steps(room_bytes, self._config)
        if changed is None and capacity_bytes == in_steps(self._rooms[number], self._config):
            return self._cycles[number]
        return self._scheduler.cycles(changed or self.kernels[number], capacity_bytes)


def scheduled_bytes(kernel: Kernel, config: Config) -> int:
    """Return the scratchpad to leave for the kernel's tiles: what its schedule needs, if it has
    one.
    """
    if kernel.schedule is None:
        return config.scratchpad.size_bytes // _ROOM_STEPS
    return tile_bytes_used(place_tiles(emit_kernel(kernel, kernel.schedule, config.cores)))
