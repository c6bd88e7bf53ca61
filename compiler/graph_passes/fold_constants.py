from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

import numpy as np

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.fusion_groups import readers_of
from npucc.compiler.optimizations import Optimization
from npucc.ir.evaluate import evaluate_op
from npucc.ir.graph import Generic, Graph, LazyArray
from npucc.ir.view import Value


@dataclass(frozen=True)
class FoldConstants:
    """Work out now what depends on weights alone, such as a batch norm's scale and shift.

    Contractions and lookups are the model's work and stay, as does whatever would grow the weights.
    """

    name: ClassVar[str] = "fold-constants"
    switches: ClassVar = {Optimization.FOLD}

    def run(self, graph: Graph, context: Context) -> Graph:
        constants = dict(graph.constants)
        outputs, readers = graph.lasting_values(), readers_of(graph)
        kept = []
        for kernel in graph.kernels:
            op = kernel.stages[0]
            if (
                len(kernel.stages) == 1
                and op.result not in outputs
                and _can_fold(op, constants, readers)
            ):
                constants[op.result] = folded(op, constants)
            else:
                kept.append(kernel)
        return replace(graph, constants=constants, kernels=tuple(kept))


def _can_fold(
    op: Generic, constants: Mapping[Value, LazyArray], readers: Mapping[Value, set[Value]]
) -> bool:
    reads = set(op.reads())
    looks_up = any(access.lookup for access in (*op.inputs, op.output))
    if op.is_contraction or looks_up or op.uses_argument or op.unit or op.encoding:
        return False
    if not reads <= constants.keys():
        return False
    # Quantised weights are expanded on chip, and so are fields that several ops take from a byte.
    codes = [value for value in reads if value.dtype.size_bytes == 1 and value.dtype.value != "i1"]
    copies = max((len(readers[value]) for value in codes), default=0)
    if copies * op.result.size_bytes > sum(value.size_bytes for value in reads):
        return False
    return op.result.size <= sum(value.size for value in reads)


def folded(op: Generic, constants: Mapping[Value, LazyArray]) -> LazyArray:
    loaders = {value: load for value in op.reads() if (load := constants[value])}
    if loaders.keys() != set(op.reads()):
        return None

    @cache
    def fold() -> np.ndarray:
        return evaluate_op(op, {value: loader() for value, loader in loaders.items()})

    return fold
