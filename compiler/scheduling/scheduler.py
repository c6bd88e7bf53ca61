"""Schedules for the kernels of one graph. Equal layers are searched once."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import inf

from npucc.compiler.context import Context
from npucc.compiler.scheduling.problem import Problem
from npucc.compiler.scheduling.search import Choice, least_bytes, ranked
from npucc.compiler.scheduling.structure import anonymous
from npucc.errors import Error
from npucc.ir.graph import Graph, Kernel
from npucc.ir.signature import signature_of
from npucc.ir.space import Space
from npucc.ir.view import Value


class Scheduler:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._context = context
        reads = Counter(value for op in graph.ops() for value in op.reads())
        self._own_weights = {
            value for value in graph.constants if reads[value] == 1 and value.space is Space.DRAM
        }
        self._chosen: dict[Hashable, list[Choice]] = {}  # by signature, which is quick to find

    def which_are_own_weights(self, values: Sequence[Value]) -> tuple[bool, ...]:
        """Tell for each value whether it is a constant that only one op reads."""
        return tuple([value in self._own_weights for value in values])

    def problem(self, kernel: Kernel, capacity_bytes: int | None = None) -> Problem:
        """State a kernel as a scheduling problem.

        `capacity_bytes` is the scratchpad that tensors kept on chip leave; all by default.
        """
        config = self._context.config
        shared, names = anonymous(replace(kernel, schedule=None, prefetches=()))
        return Problem(
            kernel=shared,
            config=config,
            enabled=self._context.enabled,
            capacity_bytes=config.scratchpad.size_bytes
            if capacity_bytes is None
            else capacity_bytes,
            prefetch_bytes=sum(constant.size_bytes for constant, _ in kernel.prefetches),
            own_weights=frozenset(new for old, new in names.items() if old in self._own_weights),
            search_space=self._context.search_space,
        )

    def choose(self, kernel: Kernel, capacity_bytes: int | None = None) -> Choice | None:
        """Return the best schedule by the cost model, or None if nothing fits."""
        if capacity_bytes is None:
            capacity_bytes = self._context.config.scratchpad.size_bytes
        signature, values = signature_of(kernel.stages, kernel.results)
        prefetch_bytes = sum(constant.size_bytes for constant, _ in kernel.prefetches)
        # This must hold all that `problem` learns from the kernel and the graph.
        key = signature, self.which_are_own_weights(values), capacity_bytes, prefetch_bytes
        if (best := self._chosen.get(key)) is None:
            best = self._chosen[key] = self._search(kernel, capacity_bytes)
        return best[0] if best else None

    def _search(self, kernel: Kernel, capacity_bytes: int) -> list[Choice]:
        problem, choices = self.problem(kernel, capacity_bytes), self._context.choices
        if (best := choices.get(problem)) is None:
            try:
                best = choices[problem] = ranked(problem)
            except Error as error:
                raise Error(f"Cannot run {kernel.location}. {error}") from error
        return best

    def cycles(self, kernel: Kernel, capacity_bytes: int | None = None) -> float:
        """Return the estimate for the kernel and its barrier; infinite if nothing fits."""
        choice = self.choose(kernel, capacity_bytes)
        return choice.cycles + self._context.config.barrier_cycles if choice else inf

    def require(self, kernel: Kernel, capacity_bytes: int) -> Choice:
        if choice := self.choose(kernel, capacity_bytes):
            return choice
        raise Error(
            f"Cannot fit {kernel.location} in the scratchpad: its smallest tiles need "
            f"{least_bytes(self.problem(kernel)):,} bytes and {capacity_bytes:,} are available. "
            "Raise scratchpad.size."
        )
