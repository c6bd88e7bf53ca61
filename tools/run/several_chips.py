"""What programs for several chips have in common, whether these train or share one model."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import psutil

from npucc.backend_sim.execution.cluster import execute_chips
from npucc.backend_sim.execution.executor import Execution
from npucc.backend_sim.execution.memory import Memories
from npucc.errors import Error
from npucc.ir.manifest import Tensor
from npucc.tools.run.program import Program
from npucc.tools.run.system import Cluster


class SeveralChips(Program):
    """Each chip runs the same code in memories of its own."""

    def reset_state(self) -> None:
        vars(self).pop("_chips", None)

    @cached_property
    def _cluster(self) -> Cluster:
        cluster = Cluster.of(self.binary.manifest.origin.options)
        assert cluster
        return cluster

    @cached_property
    def _chips(self) -> list[Memories]:
        return self._fresh_chips()

    def _fresh_chips(self) -> list[Memories]:
        manifest, chips = self.binary.manifest, self._cluster.chips
        if self.binary.constants is not None:
            _require_host_memory(chips, manifest.dram_bytes - manifest.constant_bytes)
        return [Memories(self.binary.of_rank(rank)) for rank in range(chips)]

    def _execute_all(
        self,
        inputs: Sequence[Sequence[np.ndarray]],
        chips: Sequence[Memories],
        joined: Callable[[Tensor, Sequence[np.ndarray]], np.ndarray],
    ) -> Execution:
        """`joined` makes one output of the chips'. The index streams are each chip's in turn."""
        cluster, tensors = self._cluster, self.binary.manifest.outputs
        binaries = [self.binary] * cluster.chips
        ranks = execute_chips(binaries, inputs, cluster.topology, cluster.algorithm, chips)
        return Execution(
            outputs=list(map(joined, tensors, zip(*(r.outputs for r in ranks), strict=True))),
            macs=sum(rank.macs for rank in ranks),
            requested_bytes=sum(rank.requested_bytes for rank in ranks),
            index_streams=tuple(stream for rank in ranks for stream in rank.index_streams),
        )


def _require_host_memory(chips: int, chip_bytes: int) -> None:
    host_bytes = psutil.virtual_memory().total
    if chips * chip_bytes > host_bytes:
        raise Error(
            f"Executing {chips} chips takes {chips * chip_bytes / 2**30:,.1f} GiB, and this "
            f"computer has {host_bytes / 2**30:,.1f} GiB. Use fewer, or --no-weights."
        )
