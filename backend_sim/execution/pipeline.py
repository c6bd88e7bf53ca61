"""Executes a pipeline: its stages' tasks in turn, each on what earlier ones sent to it.

The stages of a rank use one image of DRAM. What a task leaves is moved out of it, and the place is
spoilt, so a later task finds only what the binary says that it takes.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npucc.backend_sim.execution.cluster import execute_chips
from npucc.backend_sim.execution.executor import Execution, Observer
from npucc.backend_sim.execution.memory import POISON, Memories
from npucc.backend_sim.launch import Launch
from npucc.configs.topology import Topology
from npucc.ir import isa
from npucc.ir.manifest import MAIN_ENTRY, Entry, Manifest, Pipeline, Task
from npucc.ir.pipelines import Timetable, Turn, code_ranges
from npucc.ir.space import Space


def after_task(manifest: Manifest, task: Task) -> int:
    """Give the number that an observer gets, in place of a layer's, when a task has ended."""
    return len(manifest.layers) + task.number


def execute_pipeline(
    launch: Launch,
    inputs: Sequence[Sequence[Sequence[np.ndarray]]],
    topology: Topology,
    memories: Sequence[Memories],
    observer: Observer | None = None,
) -> list[Execution]:
    """Run on `inputs[micro-batch][rank]`. A result of every micro-batch is joined on axis 0."""
    manifest, table = launch.binary.manifest, Timetable(launch.binary.manifest)
    places = {each.name: each for each in manifest.allocations}
    spans = code_ranges(manifest, launch.binary.code)
    launches = {n: _launch_of(launch, span) for n, span in zip(table.tasks, spans, strict=True)}
    turns, sent = list(table.turns()), dict[tuple[Turn, str], list[np.ndarray]]()
    takers = Counter(key for turn, _ in turns for key in _taken(table, turn))
    results: dict[str, list[list[np.ndarray]]] = {}
    runs: dict[Turn, list[Execution]] = {}

    def windows(name: str) -> list[np.ndarray]:
        address, size, byte = places[name].address, places[name].size_bytes, np.dtype(np.uint8)
        return [x.holding(Space.DRAM, address).array(address, byte, [size], [1]) for x in memories]

    for own in memories:
        for tensor in (each for each in manifest.state if each.name.startswith(Pipeline.SUMS)):
            own.tensor(tensor)[...] = 0
    for turn, task in turns:
        for key in _taken(table, turn):
            takers[key] -= 1
            for window, data in zip(
                windows(key[1]), sent[key] if takers[key] else sent.pop(key), strict=True
            ):
                window[...] = data
        for own in memories:
            own.micro_batch = turn.micro_batch
        ranks = [launches[task.number]] * len(memories)
        runs[turn] = execute_chips(
            ranks, inputs[turn.micro_batch], topology, "ring", memories, observer
        )
        for own in memories if observer else ():
            assert observer
            observer(after_task(manifest, task), own)
        made = [name for name in task.writes if not table.is_lasting(name)]
        sent |= {
            (turn, name): [*map(np.copy, windows(name))] for name in made if takers[turn, name]
        }
        ending = {
            places[name].address
            for name in made
            if places[name].last_layer > manifest.tasks[-1].last_layer
        }
        for tensor in (each for each in manifest.results if each.address in ending):
            results.setdefault(tensor.name, []).append([x.tensor(tensor).copy() for x in memories])
        for window in (window for name in made for window in windows(name)):
            window[...] = POISON

    def execution(rank: int) -> Execution:
        outputs = []
        for tensor in manifest.outputs:
            parts = [each[rank] for each in results.get(tensor.name, ())]
            parts = parts or [memories[rank].tensor(tensor).copy()]
            outputs.append(np.concatenate(parts) if len(parts) > 1 else parts[0])
        own = [each[rank] for each in runs.values()]
        last = [runs[Turn(number, table.last)][rank].launch for number in table.tasks]
        indices = [
            np.concatenate(each) for each in zip(*(x.indices or () for x in last), strict=True)
        ]
        whole = replace(
            launch.on_inputs(inputs[-1][rank]),
            indices=indices,
            tables=[np.concatenate([each.table for each in last])],
        )
        return Execution(
            outputs, sum(x.macs for x in own), sum(x.requested_bytes for x in own), whole
        )

    return list(map(execution, range(len(memories))))


def _taken(table: Timetable, turn: Turn) -> list[tuple[Turn, str]]:
    pairs = ((task, name) for task, names in table.needs[turn.task].items() for name in names)
    return [(table.source(task, turn), name) for task, name in pairs if not table.is_lasting(name)]


def _launch_of(launch: Launch, span: range) -> Launch:
    """Give a launch that runs just one task."""
    binary, entries = launch.binary, (Entry(name=MAIN_ENTRY, pc=span.start),)
    code = (*binary.code[: span.stop], isa.Return(), *binary.code[span.stop + 1 :])
    manifest = binary.manifest.model_copy(update={"entries": entries, "outputs": ()})
    return replace(launch, binary=replace(binary, manifest=manifest, code=code))
