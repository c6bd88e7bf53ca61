"""A compiled program, as studies and Python users hold it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import psutil

from npucc.backend_sim.execution import executor
from npucc.backend_sim.execution.cluster import execute_chips
from npucc.backend_sim.execution.executor import Execution, Observer
from npucc.backend_sim.execution.memory import Memories
from npucc.backend_sim.execution.pipeline import execute_pipeline
from npucc.backend_sim.launch import Launch
from npucc.errors import Error, suggestion
from npucc.files import PathLike
from npucc.ir import sharding
from npucc.ir.binary import Binary
from npucc.ir.container import save_binary
from npucc.ir.dtypes import DType
from npucc.ir.manifest import Tensor
from npucc.tools.checking.compare import is_floating
from npucc.tools.run.system import System


class Program:
    """A binary, with the state of the chips that run it. `npucc.compile` and `npucc.load` make one.

    Its inputs, outputs and state are whole tensors, which it cuts and joins by their sharding.
    """

    def __init__(
        self,
        binary: Binary,
        host_seconds: Mapping[str, float] | None = None,
        output_spec: Any = None,
    ) -> None:
        self.binary, self._manifest, self._mesh = binary, binary.manifest, binary.manifest.mesh
        self.launch = Launch(binary)
        self.host_seconds = dict(host_seconds or {})
        self._output_spec = output_spec  # torch's own account of how the outputs nest
        self._kept_memories: list[Memories] = []

    @cached_property
    def system(self) -> System:
        """The system that it was compiled for."""
        return System.of_binary(self.binary)

    @property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return tuple(map(self._whole, self._manifest.inputs))

    @property
    def output_tensors(self) -> tuple[Tensor, ...]:
        return tuple(map(self._whole, self._manifest.outputs))

    def _whole(self, tensor: Tensor) -> Tensor:
        return sharding.whole(sharding.of_all_micro_batches(tensor, self._mesh), self._mesh)

    def run(self, *inputs: Any, **keyword_inputs: Any) -> Any:
        """Execute the binary on the simulated chip, and return what the module would.

        Inputs that the module changes in place are changed, and state carries over between calls.
        A program loaded from a file returns plain tuples and dicts in place of other containers.
        """
        from npucc.compiler.frontend import nesting, tensors  # these import torch

        manifest = self._manifest
        given = nesting.flatten_call(manifest.input_nesting, inputs, keyword_inputs)
        arrays = [tensors.to_array(each) for each in given]
        changed = self._changed_inputs(arrays)
        execution = self.execute(arrays)
        for output, position in changed.items():
            tensors.overwrite(given[position], execution.outputs[output])
        results = zip(manifest.outputs, execution.outputs, strict=True)
        returned = {tensor.name for tensor in manifest.results}
        outputs = [tensors.to_tensor(x, t.is_complex) for t, x in results if t.name in returned]
        return nesting.rebuild(manifest.output_nesting, outputs, self._output_spec)

    def read_state(self, names: Collection[str] | None = None, rank: int = 0) -> dict[str, Any]:
        """Copy the parameters and buffers that the program updates, by their module paths.

        Where each chip has a tensor of its own, as in data-parallel training, it is that of `rank`.
        """
        from npucc.compiler.frontend.tensors import to_tensor

        state, mesh = self._state(names or ()), self._mesh
        if type(rank) is not int or not 0 <= rank < mesh.chips:
            raise Error(f"There is no rank {rank!r}. Use 0 to {mesh.chips - 1}.")

        def read(tensor: Tensor) -> np.ndarray:
            position = sharding.stack_position(tensor, mesh, rank)
            parts = [
                (other, memories.tensor(tensor))
                for other, memories in enumerate(self._memories())
                if sharding.stack_position(tensor, mesh, other) == position
            ]
            return sharding.join(parts, sharding.unstacked(tensor), mesh).copy()

        return {name: to_tensor(read(state[name])) for name in (state if names is None else names)}

    def write_state(self, tensors: Mapping[str, Any]) -> None:
        """Replace some or all of what `read_state` gives, on every chip."""
        from npucc.compiler.frontend.tensors import to_array

        state = self._state(tensors)
        arrays = {name: self._cast(to_array(each), state[name]) for name, each in tensors.items()}
        for name, array in arrays.items():
            executor.check_input(sharding.whole(sharding.unstacked(state[name]), self._mesh), array)
        for name, array in arrays.items():
            self._write(self._memories(), state[name], array)

    def reset_state(self) -> None:
        """Go back to the state that the program was compiled with."""
        self._kept_memories = []

    def with_arguments(self, **values: int) -> "Program":
        """Give the program as compiled, to be timed with other sizes of its dynamic axes."""
        return self.launched(self.launch.with_arguments(values))

    def with_argument(self, value: int) -> "Program":
        """Give the program as compiled, to be timed with another argument: a decode position."""
        return self.launched(self.launch.with_arguments({self.only_argument(): value}))

    def only_argument(self) -> str:
        """Name the launch argument that a number without a name stands for."""
        names = list(self.launch.argument_values)
        if not names:
            raise Error("The program takes no launch argument. A decode step does: its position.")
        if len(names) > 1:
            raise Error(f"The program has the arguments {', '.join(names)}. Give NAME=VALUE.")
        return names[0]

    def launched(self, launch: Launch) -> "Program":
        """Give the program as compiled, to be executed and timed as this launch of its binary."""
        program = Program(self.binary, self.host_seconds, self._output_spec)
        program.launch = launch
        return program

    def save(self, path: PathLike) -> None:
        """Write the `.npu` file. It holds the state that the program was compiled with."""
        values, declared = self.launch.argument_values, self._manifest.arguments
        arguments = tuple(a.model_copy(update={"default": values[a.name]}) for a in declared)
        manifest = self._manifest.model_copy(update={"arguments": arguments})
        save_binary(replace(self.binary, manifest=manifest), path)

    def execute(self, arrays: Sequence[np.ndarray], observer: Observer | None = None) -> Execution:
        """Execute on flat numpy inputs. The result has the launch that times this very run."""
        tensors, mesh = self._manifest.inputs, self._mesh
        executor.check_input_count(tensors, arrays)
        arrays = list(map(self._cast, arrays, tensors))
        for array, tensor in zip(arrays, self.input_tensors, strict=True):
            if (tensor.sharding or mesh.micro_batches > 1) and array.shape != tensor.shape:
                advice = f"Stack a batch for each of the {mesh.data_ranks} chips"
                advice += " along the data axes" * (mesh.data_ranks < mesh.all_chips)
                raise Error(
                    f"Input '{tensor.name}' must have the shape {list(tensor.shape)}, not "
                    f"{list(array.shape)}. {advice if tensor.sharding else 'Give a whole batch'}."
                )
        parts = [
            [sharding.inputs_of(arrays, tensors, mesh, rank, number) for rank in range(mesh.chips)]
            for number in range(mesh.micro_batches)
        ]
        return self._execute(parts, self._memories(), observer)

    @cached_property
    def example_launch(self) -> Launch:
        """The launch to time without inputs: it has the example's indices, where there are any."""
        binary, values = self.binary, self.launch.argument_values
        if binary.constants is None or not (self._mesh.has_weights_by_rank or binary.has_layout):
            return executor.with_example_indices(self.launch)
        # Routing follows from sums over all the chips, so they all execute the example.
        inputs = [
            binary.example_inputs.get(
                t.name, np.full(t.shape, values.get(t.name, 0), t.dtype.numpy)
            )
            for t in self._manifest.inputs
        ]
        parts = [[inputs] * self._mesh.chips] * self._mesh.micro_batches
        return self._execute(parts, self._fresh_memories()).launch

    def _execute(
        self,
        inputs: Sequence[Sequence[Sequence[np.ndarray]]],
        memories: Sequence[Memories],
        observer: Observer | None = None,
    ) -> Execution:
        """Execute on the inputs of each micro-batch and chip, and join the outputs."""
        system, mesh = self.system, self._mesh
        if mesh.pipeline:
            ranks = execute_pipeline(self.launch, inputs, system.topology, memories, observer)
        elif system.chips == 1 and not self.binary.has_layout:
            ranks = [executor.execute(self.launch, inputs[0][0], observer, memories[0])]
        else:
            launches = [self.launch] * system.chips
            links = system.topology, system.algorithm
            ranks = execute_chips(launches, inputs[0], *links, memories, observer)
        tensors = (sharding.of_all_micro_batches(each, mesh) for each in self._manifest.outputs)
        by_output = zip(tensors, *(rank.outputs for rank in ranks), strict=True)
        indices = [stream for rank in ranks for stream in rank.launch.indices or ()]
        return Execution(
            outputs=[sharding.join([*enumerate(parts)], t, self._mesh) for t, *parts in by_output],
            macs=sum(rank.macs for rank in ranks),
            requested_bytes=sum(rank.requested_bytes for rank in ranks),
            launch=replace(
                ranks[0].launch, indices=indices, tables=[r.launch.table for r in ranks]
            ),
        )

    def _memories(self) -> list[Memories]:
        """Give each chip's memories. They are kept from run to run only if there is state."""
        memories = self._kept_memories or self._fresh_memories()
        if self._manifest.state:
            self._kept_memories = memories
        return memories

    def _fresh_memories(self) -> list[Memories]:
        binary, manifest, chips = self.binary, self._manifest, self._mesh.chips
        if binary.constants is not None and chips > 1:
            _require_host_memory(chips, manifest.dram_bytes - manifest.constant_bytes)
        memories = [Memories(binary.of_rank(rank)) for rank in range(chips)]
        for tensor in manifest.state:
            if any(shard.adds_position for shard in tensor.sharding):
                self._write(memories, tensor, binary.initial_state[tensor.name])
        return memories

    def _write(self, memories: Sequence[Memories], tensor: Tensor, array: np.ndarray) -> None:
        for rank, own in enumerate(memories):
            part = sharding.part_of(array, sharding.unstacked(tensor), self._mesh, rank)
            offset = sharding.offset(tensor, self._mesh, rank)
            own.tensor(tensor)[...] = part + offset if offset else part

    def _state(self, needed: Collection[str]) -> dict[str, Tensor]:
        state = {tensor.name: tensor for tensor in self._manifest.state}
        for name in needed:
            if name not in state:
                raise Error(
                    f"The program has no state '{name}'.{suggestion(str(name), state)} "
                    "read_state() shows what it has; other weights are fixed when it is compiled."
                )
        return state

    def _changed_inputs(self, arrays: Sequence[np.ndarray]) -> dict[int, int]:
        """Map each output that is the new content of an input to that input's position."""
        manifest = self._manifest
        positions = {tensor.name: n for n, tensor in enumerate(manifest.inputs[: len(arrays)])}
        outputs = enumerate(manifest.outputs)
        changed = {n: positions[each.updates] for n, each in outputs if each.updates in positions}
        for position in changed.values():
            if not _has_own_memory(arrays[position], [*arrays[:position], *arrays[position + 1 :]]):
                raise Error(
                    f"The program changes input '{manifest.inputs[position].name}' in place, so it "
                    "must not share memory with another, be expanded or be read-only. Give a copy."
                )
        return changed

    def _cast(self, array: np.ndarray, tensor: Tensor) -> np.ndarray:
        """Cast a floating array if the program asks for that. numpy's files cannot hold bf16."""
        is_cast = self._manifest.casts_inputs or tensor.dtype is DType.BF16
        if is_cast and tensor.dtype.is_float and is_floating(array):
            return array.astype(tensor.dtype.numpy, copy=False)
        return array

    def __repr__(self) -> str:
        return f"<npucc.Program {self._manifest.origin.model} for {self.binary.config.name}>"


def _has_own_memory(array: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    steps = zip(array.shape, array.strides, strict=True)
    is_writable = array.flags.writeable and all(stride or size == 1 for size, stride in steps)
    return is_writable and not any(np.shares_memory(array, other) for other in others)


def _require_host_memory(chips: int, chip_bytes: int) -> None:
    host_bytes = psutil.virtual_memory().total
    if chips * chip_bytes > host_bytes:
        raise Error(
            f"Executing {chips} chips takes {chips * chip_bytes / 2**30:,.1f} GiB, and this "
            f"computer has {host_bytes / 2**30:,.1f} GiB. Use fewer, or --no-weights."
        )
