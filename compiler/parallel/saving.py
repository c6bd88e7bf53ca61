"""What the forward pass keeps for the backward pass, and what that one makes again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.parallel.blocks import block_finder
from npucc.compiler.parallel.cuts import weight_sources
from npucc.errors import Error
from npucc.ir.dtypes import DType
from npucc.ir.graph import REPEATED, Generic, Graph, Kernel
from npucc.ir.view import Value

BLOCK_INPUTS = "inputs"
_SMALL = 32


class Saving:
    def __init__(self, graph: Graph) -> None:
        self._graph, (_, self._block_of) = graph, block_finder(graph, 2)
        self._forward = [op for op in graph.ops() if op.location.phase == "forward"]
        leaves = {*graph.constants, *(port.view.value for port in graph.inputs if port.is_state)}
        self._weights = weight_sources(self._forward, leaves)
        self._readers: dict[Value, list[Generic]] = defaultdict(list)
        for op in self._forward:
            for value in op.reads():
                self._readers[value].append(op)

    def named(self, patterns: Sequence[str], flag: str) -> set[Value]:
        """Give the results of the modules that match, and for `inputs` what enters each block."""
        found: set[Value] = set()
        for pattern in patterns:
            own = {op.result for op in self._forward if self._is_named(op, pattern)}
            if not own:
                paths = dict.fromkeys(
                    op.location.module for op in self._forward if op.is_contraction
                )
                raise Error(
                    f"{flag} {pattern} names no module. Give {BLOCK_INPUTS}, or a pattern for "
                    f"paths such as {', '.join(list(filter(None, paths))[:3])}."
                )
            found |= own
        return found - self._weights.keys()

    def with_statistics(self, values: set[Value]) -> set[Value]:
        """Add the far smaller values of the same modules, such as the sums of a softmax."""
        sizes = {op.location.module: op.result.size for op in self._forward if op.result in values}
        small = (
            op
            for op in self._forward
            if _SMALL * op.result.size <= sizes.get(op.location.module, 0)
        )
        return values | {op.result for op in small}

    def _is_named(self, op: Generic, pattern: str) -> bool:
        readers = self._readers[op.result]
        if pattern == BLOCK_INPUTS:
            blocks = set(map(self._block_of, readers)) - {None, self._block_of(op)}
            return len(blocks) == 1 and op.result.dtype.is_float
        path = op.location.module
        return fnmatchcase(path, pattern) and any(x.location.module != path for x in readers)

    def recomputed(self, mode: str, kept: set[Value]) -> Graph:
        """Let the backward pass make again what lies within blocks, apart from `kept`.

        `selective` also keeps the results of products with weights.
        """
        graph, lasting = self._graph, self._graph.lasting_values() | kept
        if mode == "selective":
            products = (op for op in self._forward if op.is_contraction)
            paths = {op.location.module for op in products if self._weights.keys() & {*op.reads()}}
            lasting |= {
                op.result
                for op in self._forward
                if op.location.module in paths and self._is_named(op, op.location.module)
            }
        recipes = {
            op.result: op
            for op in self._forward
            if (block := self._block_of(op))
            and (op.result.dtype.is_float or op.result.dtype is DType.BOOL)
            and not (op.result in lasting or op.result in self._weights)
            and all(self._block_of(reader) == block for reader in self._readers[op.result])
        }
        builder, again = Builder.after(graph), dict[Value, Value]()

        positions = {value: position for position, value in enumerate(recipes)}

        def make(wanted: list[Value]) -> None:
            """Repeat the ops in their first order, so that they are fused as they were."""
            missing: set[Value] = set()
            while wanted:
                if (
                    (value := wanted.pop()) in recipes
                    and value not in again
                    and value not in missing
                ):
                    missing.add(value)
                    wanted += recipes[value].reads()
            for value in sorted(missing, key=positions.__getitem__):
                again[value] = builder.new(
                    value.shape, value.dtype, name=value.name + REPEATED
                ).value
                op = recipes[value].renamed(
                    again, replace(recipes[value].location, phase="backward")
                )
                builder.ops.append(replace(op, is_recomputed=True))

        for op in graph.ops():
            if op.location.phase == "backward" and (
                wanted := [v for v in op.reads() if v in recipes]
            ):
                make(wanted)
                op = op.renamed(again)
            builder.ops.append(op)
        return replace(graph, kernels=tuple(map(Kernel.of, builder.ops)))
