"""A compiled program, as Python users hold it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from npucc.backend_sim.execution.executor import (
    Execution,
    Observer,
    example_index_streams,
    execute,
    write_tensors,
)
from npucc.backend_sim.execution.memory import Memories
from npucc.errors import Error, suggestion
from npucc.files import PathLike
from npucc.ir.binary import Binary
from npucc.ir.container import save_binary
from npucc.ir.dtypes import DType
from npucc.ir.manifest import Tensor
from npucc.ir.view import View
from npucc.tools.checking.compare import is_floating


class Program:
    """A binary for one chip. `npucc.compile` and `npucc.load` make them."""

    def __init__(
        self,
        binary: Binary,
        host_seconds: Mapping[str, float] | None = None,
        output_spec: Any = None,
        watched: Sequence[View] = (),
    ) -> None:
        self.binary = binary
        self.host_seconds = dict(host_seconds or {})
        self.watched = watched  # values that the check looks at, besides the outputs
        self._output_spec = output_spec

    @property
    def input_tensors(self) -> tuple[Tensor, ...]:
        """What `execute` takes."""
        return self.binary.manifest.inputs

    @property
    def output_tensors(self) -> tuple[Tensor, ...]:
        return self.binary.manifest.outputs

    def run(self, *inputs: Any, **keyword_inputs: Any) -> Any:
        """Execute the binary on the simulated chip, and return what the module would.

        Inputs that the module changes in place are changed, and state carries over between calls.
        A program loaded from a file returns plain tuples and dicts in place of other containers.
        """
        from npucc.compiler.frontend import nesting, tensors  # these import torch

        manifest = self.binary.manifest
        given = nesting.flatten_call(manifest.input_nesting, inputs, keyword_inputs)
        arrays = [tensors.to_array(each) for each in given]
        changed = self._changed_inputs(arrays)
        execution = self.execute(arrays)
        for output, position in changed.items():
            tensors.overwrite(given[position], execution.outputs[output])
        results = zip(manifest.outputs, execution.outputs, strict=True)
        outputs = [tensors.to_tensor(array) for tensor, array in results if not tensor.updates]
        return nesting.rebuild(manifest.output_nesting, outputs, self._output_spec)

    def read_state(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """Copies of the parameters and buffers that the program updates, by their module paths."""
        return self._read(self._memories, names)

    def _read(self, memories: Memories, names: Collection[str] | None) -> dict[str, Any]:
        from npucc.compiler.frontend.tensors import to_tensor

        state = self._state(names or ())
        names = state if names is None else names
        return {name: to_tensor(memories.tensor(state[name]).copy()) for name in names}

    def write_state(self, tensors: Mapping[str, Any]) -> None:
        """Replace some or all of what `read_state` gives."""
        from npucc.compiler.frontend.tensors import to_array

        state = self._state(tensors)
        arrays = {name: self._in_dtype(to_array(t), state[name]) for name, t in tensors.items()}
        write_tensors(self._memories, list(state.values()), arrays)

    def _state(self, needed: Collection[str]) -> dict[str, Tensor]:
        state = {tensor.name: tensor for tensor in self.binary.manifest.state}
        for name in needed:
            if name not in state:
                raise Error(
                    f"The program has no state '{name}'.{suggestion(str(name), state)} "
                    "read_state() shows what it has; other weights are fixed when it is compiled."
                )
        return state

    def reset_state(self) -> None:
        """Go back to the state that the program was compiled with."""
        vars(self).pop("_memories", None)

    def with_argument(self, value: int) -> "Program":
        """The program as compiled, to be timed with another launch argument: a decode position."""
        binary = self.binary.with_argument(value)
        return type(self)(binary, self.host_seconds, self._output_spec, self.watched)

    def save(self, path: PathLike) -> None:
        """Write the `.npu` file. It holds the state that the program was compiled with."""
        save_binary(self.binary, path)

    def execute(self, arrays: Sequence[np.ndarray], observer: Observer | None = None) -> Execution:
        """Execute on flat numpy inputs."""
        if len(arrays) == len(tensors := self.binary.manifest.inputs):
            arrays = list(map(self._in_dtype, arrays, tensors))
        memories = self._memories if self.binary.manifest.state else None
        return execute(self.binary, arrays, observer, memories)

    @cached_property
    def _memories(self) -> Memories:
        return Memories(self.binary)

    def _changed_inputs(self, arrays: Sequence[np.ndarray]) -> dict[int, int]:
        """For each output that is the new content of an input, that input's position."""
        manifest = self.binary.manifest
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

    @cached_property
    def example_indices(self) -> tuple[np.ndarray, ...] | None:
        return example_index_streams(self.binary)

    def _in_dtype(self, array: np.ndarray, tensor: Tensor) -> np.ndarray:
        """A dtype option casts floating inputs; and numpy's files cannot hold bf16."""
        is_cast = self.binary.manifest.origin.options.get("dtype") or tensor.dtype is DType.BF16
        if is_cast and tensor.dtype.is_float and is_floating(array):
            return array.astype(tensor.dtype.numpy, copy=False)
        return array

    def __repr__(self) -> str:
        manifest = self.binary.manifest
        return f"<npucc.Program {manifest.origin.model} for {self.binary.config.name}>"


def _has_own_memory(array: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    steps = zip(array.shape, array.strides, strict=True)
    is_writable = array.flags.writeable and all(stride or size == 1 for size, stride in steps)
    return is_writable and not any(np.shares_memory(array, other) for other in others)
