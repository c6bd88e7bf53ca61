"""A training step on several chips, each with its own batch and its own copy of the state."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from npucc.backend_sim.execution.cluster import execute_chips
from npucc.backend_sim.execution.executor import Execution, Observer, write_tensors
from npucc.backend_sim.execution.memory import Memories
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.ir.manifest import Manifest, Tensor
from npucc.tools.cluster import Cluster
from npucc.tools.program import Program

RANDOM_SEED = "random.seed"  # rank r holds the seed plus r, so that its dropout is its own


def replicas_of(manifest: Manifest) -> int:
    """The chips that train side by side: 1 for every other program."""
    options: Any = manifest.origin.options
    return (options.get("train") and options.get("chips")) or 1


def program_of(binary: Binary, *details: Any) -> Program:
    """The other arguments are `Program`'s."""
    return (Replicas if replicas_of(binary.manifest) > 1 else Program)(binary, *details)


class Replicas(Program):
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
        cluster = Cluster.of(self.binary.manifest.origin.options)
        assert cluster
        if len(arrays) == len(tensors := self.input_tensors):
            arrays = list(map(self._in_dtype, arrays, tensors))
        for array, tensor in zip(arrays, tensors, strict=False):
            if array.shape != tensor.shape:
                raise Error(
                    f"Input '{tensor.name}' must have the shape {list(tensor.shape)}, not "
                    f"{list(array.shape)}. Stack a batch for each of the {cluster.chips} chips."
                )
        batches = [[array[rank, ...] for array in arrays] for rank in range(cluster.chips)]
        ranks = execute_chips(
            [self.binary] * cluster.chips, batches, cluster.topology, cluster.algorithm, self._chips
        )
        return Execution(
            outputs=[np.stack(each) for each in zip(*(r.outputs for r in ranks), strict=True)],
            macs=sum(rank.macs for rank in ranks),
            requested_bytes=sum(rank.requested_bytes for rank in ranks),
            index_streams=tuple(stream for rank in ranks for stream in rank.index_streams),
        )

    def read_state(self, names: Collection[str] | None = None, rank: int = 0) -> dict[str, Any]:
        """Of one chip. Only buffers, such as batch-norm statistics, differ between them."""
        if type(rank) is not int or not 0 <= rank < len(self._chips):
            raise Error(f"There is no rank {rank!r}. Use 0 to {len(self._chips) - 1}.")
        return self._read(self._chips[rank], names)

    def write_state(self, tensors: Mapping[str, Any]) -> None:
        """On every chip."""
        super().write_state(tensors)
        self._spread(self._chips, tensors)

    def reset_state(self) -> None:
        vars(self).pop("_chips", None)

    @property
    def _memories(self) -> Memories:  # type: ignore[override]
        return self._chips[0]

    @cached_property
    def _chips(self) -> list[Memories]:
        manifest = self.binary.manifest
        chips = replicas_of(manifest)
        _require_host_memory(chips, manifest.dram_bytes - manifest.constant_bytes)
        memories = [Memories(self.binary) for _ in range(chips)]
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


def _require_host_memory(chips: int, chip_bytes: int) -> None:
    if hasattr(os, "sysconf"):
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if chips * chip_bytes > host_bytes:
            raise Error(
                f"Executing {chips} chips takes {chips * chip_bytes / 2**30:,.1f} GiB, and this "
                f"computer has {host_bytes / 2**30:,.1f} GiB. Use fewer, or --no-weights."
            )
