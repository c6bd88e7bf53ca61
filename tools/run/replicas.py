"""A training step on several chips, each with its own batch and its own copy of the state."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from npucc.backend_sim.execution.executor import Execution, Observer, write_tensors
from npucc.backend_sim.execution.memory import Memories
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.ir.manifest import Manifest, Tensor
from npucc.tools.run.program import Program
from npucc.tools.run.several_chips import SeveralChips
from npucc.tools.run.split_program import SplitProgram

RANDOM_SEED = "random.seed"  # rank r holds the seed plus r, so that its dropout is its own


def replicas_of(manifest: Manifest) -> int:
    """The chips that train side by side: 1 for every other program."""
    options: Any = manifest.origin.options
    return (options.get("train") and options.get("chips")) or 1


def program_of(binary: Binary, *details: Any) -> Program:
    """The other arguments are `Program`'s."""
    if binary.manifest.state_parts:
        return SplitProgram(binary, *details)
    return (Replicas if replicas_of(binary.manifest) > 1 else Program)(binary, *details)


class Replicas(SeveralChips):
    """Every input and output has a further first axis, of the chips."""

    @property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return self._stacked(self.binary.manifest.inputs)

    @property
    def output_tensors(self) -> tuple[Tensor, ...]:
        return self._stacked(self.binary.manifest.outputs)

    def _stacked(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        chips = replicas_of(self.binary.manifest)
        return tuple(t.model_copy(update={"shape": (chips, *t.shape)}) for t in tensors)

    def execute(self, arrays: Sequence[np.ndarray], observer: Observer | None = None) -> Execution:
        """The index streams are those of each chip's cores in turn. Nothing is observed."""
        cluster = self._cluster
        if len(arrays) == len(tensors := self.input_tensors):
            arrays = list(map(self._in_dtype, arrays, tensors))
        for array, tensor in zip(arrays, tensors, strict=False):
            if array.shape != tensor.shape:
                raise Error(
                    f"Input '{tensor.name}' must have the shape {list(tensor.shape)}, not "
                    f"{list(array.shape)}. Stack a batch for each of the {cluster.chips} chips."
                )
        batches = [[array[rank, ...] for array in arrays] for rank in range(cluster.chips)]
        return self._execute_all(batches, self._chips, lambda _, outputs: np.stack(outputs))

    def read_state(self, names: Collection[str] | None = None, rank: int = 0) -> dict[str, Any]:
        """Of one chip. Only buffers, such as batch-norm statistics, differ between them."""
        if type(rank) is not int or not 0 <= rank < len(self._chips):
            raise Error(f"There is no rank {rank!r}. Use 0 to {len(self._chips) - 1}.")
        return self._read(self._chips[rank], names)

    def write_state(self, tensors: Mapping[str, Any]) -> None:
        """On every chip."""
        super().write_state(tensors)
        self._spread(self._chips, tensors)

    @property
    def _memories(self) -> Memories:
        return self._chips[0]

    def _fresh_chips(self) -> list[Memories]:
        memories = super()._fresh_chips()
        self._spread(memories, [RANDOM_SEED])
        return memories

    def _spread(self, chips: Sequence[Memories], names: Collection[str]) -> None:
        """Copy this state from the first chip to the others."""
        tensors = [tensor for tensor in self.binary.manifest.state if tensor.name in names]
        for rank, memories in enumerate(chips[1:], 1):
            arrays = {tensor.name: chips[0].tensor(tensor) for tensor in tensors}
            if RANDOM_SEED in arrays:
                arrays[RANDOM_SEED] = np.asarray(arrays[RANDOM_SEED] + rank)
            write_tensors(memories, tensors, arrays)
