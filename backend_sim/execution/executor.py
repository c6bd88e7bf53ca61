"""Runs a binary's commands in program order, one core after another between barriers."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from npucc import progress
from npucc.backend_sim import sequencer
from npucc.backend_sim.execution.core import Core
from npucc.backend_sim.execution.memory import Memories
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.links.requests import meeting_point, require_alone
from npucc.backend_sim.meetings import Meetings
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.evaluate import padded_to
from npucc.ir.manifest import Tensor

_COMMANDS_AT_ONCE = 256

# Called after each barrier with the number of the layer that it ends.
Observer = Callable[[int, Memories], None]
# A COLLECTIVE or AWAIT, with core 0's registers and its PC.
LinkStop = tuple[isa.Linking, np.ndarray, int]
ReturnT = TypeVar("ReturnT")


@dataclass(frozen=True)
class Execution:
    outputs: list[np.ndarray]  # the results, then the new content of what was updated
    macs: int
    requested_bytes: int
    launch: Launch  # as it ran: with the inputs' arguments, and the indices that it found


def execute(
    launch: Launch,
    inputs: Sequence[np.ndarray],
    observer: Observer | None = None,
    memories: Memories | None = None,
) -> Execution:
    """Run the whole program on inputs given in the manifest's order.

    Given the `memories` of an earlier run, it goes on from the state that that run left.
    """
    return _alone(execution_of(launch, inputs, observer, memories or Memories(launch.binary)))


def execution_of(
    launch: Launch, inputs: Sequence[np.ndarray], observer: Observer | None, memories: Memories
) -> Generator[LinkStop, None, Execution]:
    """Execute a launch, pausing at each COLLECTIVE and AWAIT for the caller to carry it out."""
    binary = launch.binary
    tensors = binary.manifest.inputs
    check_input_count(tensors, inputs)
    write_tensors(memories, tensors, {t.name: a for t, a in zip(tensors, inputs, strict=True)})
    launch = launch.on_inputs(inputs)
    cores = yield from _run(launch, memories, [True] * len(binary.manifest.layers), observer)
    if memories.counts_zeros:
        launch = replace(launch, live_macs=sum((core.live_macs for core in cores), Counter[int]()))
    yield isa.Await(), np.empty(0, np.int64), len(binary.code) - 1
    return Execution(
        outputs=_outputs(launch, memories),
        macs=sum(core.macs for core in cores),
        requested_bytes=sum(core.requested_bytes for core in cores),
        launch=_with_streams(launch, cores),
    )


def _outputs(launch: Launch, memories: Memories) -> list[np.ndarray]:
    """Copy each output, as far as its sizes reach."""
    tensors = launch.binary.manifest.outputs
    arrays: dict[str, Any] = {tensor.name: memories.tensor(tensor) for tensor in tensors}
    sizes: dict[str, Any] = {**arrays, **launch.argument_values, "": None}
    return [arrays[t.name][*(slice(sizes[n]) for n in t.sizes), ...].copy("K") for t in tensors]


def with_example_indices(launch: Launch) -> Launch:
    """Add the indices that the binary's example inputs lead to, if it has weights and gathers.

    Only the layers that bear on them are executed.
    """
    binary = launch.binary
    is_wanted = [layer.affects_addresses for layer in binary.manifest.layers]
    if binary.constants is None or not any(is_wanted):
        return launch
    memories = Memories(binary)
    write_tensors(
        memories, binary.manifest.inputs, {**binary.example_inputs, **launch.given_tables}
    )
    return _with_streams(launch, _alone(_run(launch, memories, is_wanted, None)))


def _alone(run: Generator[LinkStop, None, ReturnT]) -> ReturnT:
    """Run to the end on a chip without others, where collectives leave tensors as they are."""
    while True:
        try:
            instruction, _, pc = next(run)
        except StopIteration as end:
            return end.value
        require_alone(instruction, pc)


def write_tensors(
    memories: Memories, tensors: Sequence[Tensor], arrays: Mapping[str, np.ndarray]
) -> None:
    """Put the arrays in DRAM as the tensors of the same names; none, if any does not fit."""
    given = [tensor for tensor in tensors if tensor.name in arrays]
    for tensor in given:
        check_input(tensor, arrays[tensor.name])
    for tensor in given:
        memories.tensor(tensor)[...] = padded_to(arrays[tensor.name], tensor.shape)


def check_input_count(tensors: Sequence[Tensor], arrays: Sequence[np.ndarray]) -> None:
    if len(arrays) != len(tensors):
        names = ", ".join(tensor.name for tensor in tensors)
        raise Error(f"The program takes {len(tensors)} inputs ({names}), not {len(arrays)}.")


def check_input(tensor: Tensor, array: np.ndarray) -> None:
    axes = list(zip_longest(tensor.shape, tensor.sizes))
    fits = array.ndim == len(axes) and all(
        size <= most if name else size == most
        for size, (most, name) in zip(array.shape, axes, strict=True)
    )
    if not fits or array.dtype != tensor.dtype.numpy:
        shape = ", ".join(f"{name} up to {most}" if name else str(most) for most, name in axes)
        raise Error(
            f"Input '{tensor.name}' must be {tensor.dtype.numpy} of shape [{shape}], "
            f"not {array.dtype} of shape {list(array.shape)}. Convert it, or compile the model "
            "again with such an example."
        )


def _run(
    launch: Launch, memories: Memories, is_wanted: Sequence[bool], observer: Observer | None
) -> Generator[LinkStop, None, list[Core]]:
    binary = launch.binary
    code = sequencer.tabulate(binary.code)
    launch = replace(launch, tables=[code.table])  # each core finds its own
    cores = [Core(memories, number) for number in range(binary.config.cores)]
    meetings = Meetings(binary.code)
    runs = [_run_core(launch, code, n, core, is_wanted, meetings) for n, core in enumerate(cores)]
    last_wanted = max(number for number, wanted in enumerate(is_wanted) if wanted)
    with progress.task("Executing", total=last_wanted + 1) as advance:
        while True:
            stops = [next(run, None) for run in runs]
            layers = [stop and stop[0] for stop in stops]
            if fault := meetings.fault():
                raise Error(f"The program cannot finish: {fault}.")
            if all(layer is None for layer in layers):
                return cores
            if layers[0] is None or None in layers:
                waiting = [number for number, layer in enumerate(layers) if layer is not None]
                raise Error(
                    f"The program cannot finish: core {waiting[0]} waits at a barrier for core "
                    f"{layers.index(None)}, which has ended. Every core must reach every barrier."
                )
            if observer:
                observer(layers[0], memories)
            if layers[0] > last_wanted and not launch.loads_tables:
                return cores
            _, pcs, registers = zip(*filter(None, stops), strict=True)
            if linking := meeting_point(binary.code, pcs):
                yield linking, registers[0], pcs[0]
            advance()


def _run_core(
    launch: Launch,
    code: sequencer.Code,
    number: int,
    core: Core,
    is_wanted: Sequence[bool],
    meetings: Meetings,
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Execute one core's commands, yielding its layer, PC and registers at each barrier."""
    binary, state = launch.binary, np.empty(sequencer.STATE_WORDS, np.int64)
    rows = np.zeros((_COMMANDS_AT_ONCE + 1, sequencer.COMMAND_WORDS), np.int64)
    sequencer.reset(state, launch, number)
    while True:
        count, reason = sequencer.advance_many(code, state, rows)
        for command in rows[:count].tolist():
            pc, layer = command[sequencer.PC], command[sequencer.LAYER]
            instruction = binary.code[pc]
            assert isinstance(instruction, isa.Command)
            if pc in meetings.loads:
                meetings.note(number, command)
            try:
                if is_wanted[layer] or (type(instruction) is isa.Load and instruction.to_table):
                    before = core.macs - core.zero_macs
                    core.run(instruction, command)
                    core.live_macs[layer] += core.macs - core.zero_macs - before
            except (Error, MemoryError) as error:
                raise Error(
                    f"In layer '{binary.manifest.layers[layer].name}' (instruction {pc}, core "
                    f"{number}): {str(error) or 'this computer has too little memory'}."
                ) from error
        for integers in core.loaded_table:
            code = sequencer.extend_table(code, state, integers.ravel())
            core.table = sequencer.table_stream(code, state)
        core.loaded_table.clear()
        if reason == sequencer.ENDED:
            return
        if reason == sequencer.FAULTED:
            raise sequencer.fault(rows[count], rows[count, sequencer.PC], binary.manifest)
        if reason == sequencer.AT_BARRIER:
            layer, pc = rows[count, [sequencer.LAYER, sequencer.PC]].tolist()
            yield layer, pc, sequencer.registers(state)


def _with_streams(launch: Launch, cores: Sequence[Core]) -> Launch:
    for number, core in enumerate(cores):
        if not np.array_equal(core.table, cores[0].table):
            raise Error(f"Cores 0 and {number} load different tables. All must load the same.")
    indices = tuple(np.concatenate([np.empty(0, np.int64), *core.indices]) for core in cores)
    return replace(launch, indices=indices, tables=[cores[0].table])
