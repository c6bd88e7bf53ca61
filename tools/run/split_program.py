"""A compiled step whose chips each hold a part of the model. Importing this needs no torch."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from npucc.backend_sim.execution.executor import Execution, Observer, check_input, write_tensors
from npucc.ir.manifest import Tensor
from npucc.tools.run.several_chips import SeveralChips

_HEAD_AXIS = 1


class SplitProgram(SeveralChips):
    """Its inputs, outputs and state are those of the whole model."""

    @property
    def output_tensors(self) -> tuple[Tensor, ...]:
        return tuple(self._whole(t) if t.updates else t for t in self.binary.manifest.outputs)

    def execute(self, arrays: Sequence[np.ndarray], observer: Observer | None = None) -> Execution:
        """Nothing is observed."""
        return self._execute_all([arrays] * len(self._chips), self._chips, self._output)

    def read_state(self, names: Collection[str] | None = None) -> dict[str, Any]:
        from npucc.compiler.frontend.tensors import to_tensor

        state = self._state(names or ())
        return {
            name: to_tensor(self._joined([chip.tensor(state[name]) for chip in self._chips]))
            for name in (state if names is None else names)
        }

    def write_state(self, tensors: Mapping[str, Any]) -> None:
        from npucc.compiler.frontend.tensors import to_array

        state, count, parts = self._state(tensors), self.binary.manifest.state_parts, {}
        for name, tensor in tensors.items():
            array = self._in_dtype(to_array(tensor), state[name])
            check_input(self._whole(state[name]), array)
            parts[name] = np.split(array, count, _HEAD_AXIS)
        for rank, chip in enumerate(self._chips):
            own = {name: each[rank * count // len(self._chips)] for name, each in parts.items()}
            write_tensors(chip, list(state.values()), own)

    @cached_property
    def example_indices(self) -> tuple[np.ndarray, ...] | None:
        """Routing follows from sums over all the chips, so they all execute the example."""
        binary = self.binary
        if binary.constants is None:
            return None
        inputs = [
            binary.steering_inputs[each.name]
            if each.argument is None
            else np.full(each.shape, each.argument, each.dtype.numpy)
            for each in binary.manifest.inputs
        ]
        chips = self._fresh_chips()
        return self._execute_all([inputs] * len(chips), chips, self._output).index_streams

    def _whole(self, tensor: Tensor) -> Tensor:
        shape = list(tensor.shape)
        shape[_HEAD_AXIS] *= self.binary.manifest.state_parts
        return tensor.model_copy(update={"shape": tuple(shape)})

    def _output(self, tensor: Tensor, of_chips: Sequence[np.ndarray]) -> np.ndarray:
        return self._joined(of_chips) if tensor.updates else of_chips[0]

    def _joined(self, of_chips: Sequence[np.ndarray]) -> np.ndarray:
        copies = len(of_chips) // self.binary.manifest.state_parts
        return np.concatenate(of_chips[::copies], _HEAD_AXIS)
