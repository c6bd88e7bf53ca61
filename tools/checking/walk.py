"""Going through a graph's ops on several chips in step, holding only the values still needed."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import psutil

from npucc.ir.evaluate import LoopNest
from npucc.ir.graph import Generic, Graph
from npucc.ir.manifest import Mesh
from npucc.ir.view import Value

Item = TypeVar("Item")
# Gives the array of one of the graph's inputs, states or constants on one chip.
Leaves = Callable[[Value], np.ndarray]

_BYTES_AN_ELEMENT = 32  # an op holds a few arrays of its result's size, in float64
_SURELY_FREE_BYTES = 2**28


class Walker:
    """Walks a graph's ops. It keeps their loop nests, which take long to work out."""

    def __init__(self, graph: Graph, mesh: Mesh | None = None) -> None:
        self.graph, self.mesh = graph, mesh or Mesh()
        self._reads = [(op, list(op.reads())) for op in graph.ops()]
        self._nests: dict[Value, LoopNest] = {}

    def ops_for(self, wanted: Iterable[Value], known: Container[Value] = ()) -> list[Generic]:
        """List in order the ops that make the wanted values from known ones and the inputs."""
        needed, ops = set(wanted), []
        for op, reads in reversed(self._reads):
            if op.result in needed:
                ops.append(op)
                needed.update(value for value in reads if value not in known)
        return ops[::-1]

    def walk(
        self,
        ops: Sequence[Generic],
        tables: Sequence[dict[Value, Item]],
        kept: Collection[Value] = (),
    ) -> Iterator[LoopNest]:
        """Yield each op's loop nest, and afterwards drop from the tables what no later op reads."""
        reads_left = Counter(value for op in ops for value in op.reads())
        for op in ops:
            if op.result not in self._nests:
                self._nests[op.result] = LoopNest(op)
            _require_memory(op.result)
            yield self._nests[op.result]
            reads_left.subtract(reads := list(op.reads()))
            for value in (*reads, op.result):
                if not reads_left[value] and value not in kept:
                    for table in tables:
                        table.pop(value, None)


def _require_memory(value: Value) -> None:
    """Stop before the system does: a fused kernel's value, as of scores, may be far too large."""
    needed_bytes = value.size * _BYTES_AN_ELEMENT
    if needed_bytes > _SURELY_FREE_BYTES and needed_bytes > psutil.virtual_memory().available:
        raise MemoryError
