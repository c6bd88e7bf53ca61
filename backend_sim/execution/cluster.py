"""Executes a binary on each of several chips, moving what they exchange between their DRAMs."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

from npucc.backend_sim.execution.executor import Execution, Observer, execution_of
from npucc.backend_sim.execution.memory import Memories
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.links import requests
from npucc.backend_sim.links.fabric import Fabric
from npucc.backend_sim.links.plans import Planner
from npucc.backend_sim.links.requests import CollectiveCall
from npucc.backend_sim.links.wiring import CollectiveStep
from npucc.configs.topology import Topology
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.space import Space


def execute_chips(
    launches: Sequence[Launch],
    inputs: Sequence[Sequence[np.ndarray]],
    topology: Topology,
    algorithm: str = "ring",
    memories: Sequence[Memories] | None = None,
    observer: Observer | None = None,
) -> list[Execution]:
    """Run `launches[r]` on `inputs[r]` at rank r. Given `memories`, go on from their state.

    `observer` sees the barriers of every chip. The chips reach their first in the order of rank.
    """
    requests.require_room(len(launches), topology)
    memories = memories or [Memories(launch.binary) for launch in launches]
    if not len(launches) == len(inputs) == len(memories):
        raise Error(f"Give each of the {len(launches)} chips its own inputs.")
    planner = Planner(Fabric(topology), algorithm)
    for rank, own in enumerate(memories):
        own.rank = rank
    ranks = zip(launches, inputs, memories, strict=True)
    chips = [_Chip(*each, len(launches), observer) for each in ranks]
    while True:
        for chip in chips:
            chip.run()
        heads = [chip.queue[0] if chip.queue else None for chip in chips]
        if not any(heads):
            return [chip.result for chip in chips]
        groups = [head.group(len(chips), rank) if head else () for rank, head in enumerate(heads)]
        outsiders = [rank for rank, group in enumerate(groups) if group and rank not in group]
        met = [g for g in dict.fromkeys(groups) if g and all(groups[rank] == g for rank in g)]
        if not outsiders and not met:
            raise requests.deadlock(heads)
        for rank in outsiders:
            chips[rank].queue.popleft()
        for group in met:
            _exchange({rank: chips[rank] for rank in group}, planner)


class _Chip:
    result: Execution

    def __init__(
        self,
        launch: Launch,
        inputs: Sequence[np.ndarray],
        memories: Memories,
        chips: int,
        observer: Observer | None,
    ) -> None:
        self.queue: deque[CollectiveCall] = deque()
        self._manifest, self.memories, self._chips = launch.binary.manifest, memories, chips
        self._execution = execution_of(launch, inputs, observer, memories)
        self._lag = 0  # of the AWAIT that it is at

    def run(self) -> None:
        """Run up to an AWAIT that has to wait, or to the end."""
        while len(self.queue) <= self._lag and not hasattr(self, "result"):
            try:
                instruction, registers, pc = next(self._execution)
            except StopIteration as end:
                self.result = end.value
                return
            if isinstance(instruction, isa.Collective):
                requests.require_ranks(instruction, pc, self._chips)
                self.queue.append(requests.request_of(instruction, registers, pc, self._manifest))
            self._lag = instruction.lag if isinstance(instruction, isa.Await) else len(self.queue)

    def read(self, first: int, end: int) -> np.ndarray:
        return np.concatenate(self.windows(first, end))

    def write(self, first: int, data: np.ndarray, adds: bool = False) -> None:
        for window in self.windows(first, first + len(data)):
            window[...] = window + data[: len(window)] if adds else data[: len(window)]
            data = data[len(window) :]

    def windows(self, first: int, end: int) -> list[np.ndarray]:
        """Give the memory that holds these elements of the oldest collective."""
        request, dram = self.queue[0], self.memories.holding(Space.DRAM, 0, is_write=True)
        dtype = request.dtype.numpy
        return [
            dram.array(address, dtype, [size_bytes // dtype.itemsize], [1])
            for address, size_bytes in request.ranges(first, end)
        ]


def _exchange(chips: dict[int, _Chip], planner: Planner) -> None:
    asked = {rank: chip.queue[0] for rank, chip in chips.items()}
    requests.require_alike(asked)
    request = next(iter(asked.values()))
    with np.errstate(all="ignore"):
        # Dividing first keeps a sum of fp16 in range.
        for chip in chips.values() if request.instruction.averages else ():
            for window in chip.windows(0, request.elements):
                window[...] = window / len(chips)
        if request.instruction.pattern.is_with_host:
            _with_host(*chips.values())
        elif request.instruction.axes:
            _by_parts(list(chips.values()), request)
        else:
            _by_steps(chips, planner.steps(request, tuple(chips)))
    for chip in chips.values():
        chip.queue.popleft()


def _by_steps(chips: dict[int, _Chip], steps: Iterable[CollectiveStep]) -> None:
    for wiring, firsts, ends, adds in steps:
        sent = [
            (chips[target], first, chips[source].read(first, end))
            for source, target, first, end in zip(
                wiring.sources, wiring.targets, firsts.tolist(), ends.tolist(), strict=True
            )
            if first < end
        ]
        for target, first, data in sent:
            target.write(first, data, adds)


def _by_parts(chips: Sequence[_Chip], request: CollectiveCall) -> None:
    """Move each part straight to where it ends. Sums are rounded at every chip, as on a ring."""
    pattern, count = request.instruction.pattern, request.elements
    if not count:
        return
    rows = [chip.read(0, count) for chip in chips]
    parts = list(pairwise(number * count // len(chips) for number in range(len(chips) + 1)))
    for number, (chip, (first, end)) in enumerate(zip(chips, parts, strict=True)):
        column = [row[first:end] for row in rows]
        if pattern is isa.Pattern.ALL_TO_ALL:
            chip.write(0, np.concatenate(column))
            continue
        data = reduce(np.add, column) if pattern.reduces else column[number]
        for target in [chip] if pattern is isa.Pattern.REDUCE_SCATTER else chips:
            target.write(first, data)


def _with_host(chip: _Chip) -> None:
    request, memories = chip.queue[0], chip.memories
    label = request.instruction.tensors[0].buffer
    key = label.rpartition(".")[0], memories.micro_batch
    if request.instruction.pattern is isa.Pattern.TO_HOST:
        memories.on_host[key] = chip.read(0, request.elements)
    elif (data := memories.on_host.pop(key, None)) is None or data.nbytes != request.size_bytes:
        raise Error(f"The host holds nothing for '{label}' (instruction {request.pc}).")
    else:
        chip.write(0, data.view(request.dtype.numpy))
