"""Keeping activations in the host's memory from the forward pass until the backward pass."""

from collections import defaultdict
from dataclasses import replace

from npucc.compiler.frontend.builder import Builder
from npucc.ir.graph import Exchange, Generic, Graph, Kernel
from npucc.ir.isa import Pattern
from npucc.ir.view import Value, View

_FETCHED_AHEAD = 4  # tensors, so that their transfers overlap the layers before
_PATTERNS = {pattern.value: pattern for pattern in Pattern if pattern.is_with_host}


def with_copies(graph: Graph, values: set[Value]) -> Graph:
    """Let the backward pass read each of the values through two copies: to the host, and back."""
    b, ops = Builder.after(graph), list(graph.ops())
    leaving, needed = dict[Value, int](), dict[Value, int]()
    for number, op in enumerate(ops):
        for value in values.intersection((*op.reads(), op.result)):
            if op.location.phase == "forward":
                leaving[value] = number + (value == op.result)
            else:
                needed.setdefault(value, number)
    before: dict[int, list[Generic]] = defaultdict(list)
    fetched, earlier = dict[Value, Value](), defaultdict[int, list[int]](list)

    def copy(value: Value, stem: str, pattern: Pattern, position: int, beside: Generic) -> Value:
        b.location, b.name_stem = (
            replace(beside.location, operator=pattern.value),
            f"{stem}.{pattern.value}",
        )
        result = b.copy(View.of(value)).value
        before[position].append(b.ops.pop())
        return result

    for value, number in needed.items():
        at, own = leaving[value], earlier[ops[number].location.task]
        own.append(number)
        stored = copy(
            value, value.name, Pattern.TO_HOST, at, ops[at - (ops[at - 1].result == value)]
        )
        position = own[max(len(own) - 1 - _FETCHED_AHEAD, 0)]
        fetched[value] = copy(stored, value.name, Pattern.FROM_HOST, position, ops[number])
    for number, op in enumerate(ops):
        is_reader = op.location.phase != "forward" and not fetched.keys().isdisjoint(op.reads())
        b.ops += [*before[number], op.renamed(fetched) if is_reader else op]
    return replace(graph, kernels=tuple(map(Kernel.of, b.ops)))


def with_transfers(graph: Graph) -> Graph:
    """Let the link queue make those copies, once it is known which part each chip has."""
    transfers = (
        Exchange(pattern, (op.result.name,))
        for op in graph.ops()
        if (pattern := _PATTERNS.get(op.result.name.rpartition(".")[2]))
    )
    return replace(graph, exchanges=(*graph.exchanges, *transfers))
