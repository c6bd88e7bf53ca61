"""Finds the neighbouring kernels that one launch can run side by side."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

from npucc.compiler.context import Context
from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling.division import Divider
from npucc.ir.graph import Graph, Kernel
from npucc.ir.view import Value

_LEAST_CORES = 8
_MOST_KERNELS, _MOST_STAGES = 4, 16  # these bound a function's registers and counters


def launched_together(
    graph: Graph,
    context: Context,
    divider: Divider,
    rooms: Sequence[int],
    storage: Mapping[Value, Value],
) -> Iterator[slice]:
    """Cut the kernels into runs, most of which are one kernel long."""
    is_on = Optimization.SIDE_BY_SIDE in context.enabled and context.config.cores >= _LEAST_CORES
    is_on &= not (context.whole_chip or context.mapping or context.measure or graph.while_loops)

    def can_join(run: slice) -> bool:
        kernels = graph.kernels[run]
        return (
            len({(each.location.phase, each.location.task) for each in kernels}) == 1
            and sum(len(each.stages) for each in kernels) <= _MOST_STAGES
            and not any(_disturbs(*pair, graph, storage) for pair in permutations(kernels, 2))
            and divider.are_quicker_side_by_side(kernels, rooms[run])
        )

    exchanged, first = graph.exchanged_values() if is_on else set(), 0
    while first < len(graph.kernels):
        ahead = graph.kernels[first : first + _MOST_KERNELS * is_on]
        count = next((n for n, k in enumerate(ahead) if exchanged & {*k.parameters}), len(ahead))
        runs = (slice(first, first + length) for length in range(count, 1, -1))
        yield (run := next(filter(can_join, runs), slice(first, first + 1)))
        first = run.stop


def _disturbs(one: Kernel, other: Kernel, graph: Graph, storage: Mapping[Value, Value]) -> bool:
    """Say whether one writes a buffer that the other uses, or its place on the chip."""
    written = [storage.get(value, value) for value in one.results]
    used = [storage.get(value, value) for value in other.parameters]
    return any(a == b or _overlap(a, b, graph.addresses) for a in written for b in used)


def _overlap(a: Value, b: Value, addresses: Mapping[Value, int]) -> bool:
    if a.space is not b.space or a not in addresses:
        return False
    return addresses[a] < addresses[b] + b.size_bytes and addresses[b] < addresses[a] + a.size_bytes
