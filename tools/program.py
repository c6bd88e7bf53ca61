"""A compiled program, as Python users hold it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from npucc.backend_sim.execution.executor import Execution, Observer, example_index_streams, execute
from npucc.files import PathLike
from npucc.ir.binary import Binary
from npucc.ir.container import save_binary
from npucc.ir.dtypes import DType
from npucc.ir.manifest import Tensor
from npucc.ir.view import View
from npucc.tools.compare import is_floating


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

    def run(self, *inputs: Any, **keyword_inputs: Any) -> Any:
        """Execute the binary on the simulated chip, and return what the module would.

        A program loaded from a file returns plain tuples and dicts in place of other containers.
        """
        from npucc.compiler.frontend import nesting, tensors  # these import torch

        manifest = self.binary.manifest
        given = nesting.flatten_call(manifest.input_nesting, inputs, keyword_inputs)
        execution = self.execute([tensors.to_array(each) for each in given])
        outputs = [tensors.to_tensor(array) for array in execution.outputs]
        return nesting.rebuild(manifest.output_nesting, outputs, self._output_spec)

    def save(self, path: PathLike) -> None:
        """Write the `.npu` file."""
        save_binary(self.binary, path)

    def execute(self, arrays: Sequence[np.ndarray], observer: Observer | None = None) -> Execution:
        """Execute on flat numpy inputs."""
        if len(arrays) == len(tensors := self.binary.manifest.inputs):
            arrays = list(map(self._in_dtype, arrays, tensors))
        return execute(self.binary, arrays, observer)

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
