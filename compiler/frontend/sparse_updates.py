"""Plain SGD on a table that was only gathered from touches just the rows that were used."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from npucc.compiler.frontend.builder import Builder
from npucc.ir.graph import Generic, Graph, Kernel
from npucc.ir.scalar import Combiner
from npucc.ir.view import Value, View

_PLAIN_STEP = ["input", "input", "input", "mul", "sub"]  # weight - gradient * rate


def with_sparse_updates(graph: Graph) -> Graph:
    """Scatter each row's step into the weights, where a gradient is only scattered rows."""
    b, makers = Builder.after(graph), {op.result: op for op in graph.ops()}
    reads = Counter(value for op in graph.ops() for value in op.reads())
    reads.update(graph.lasting_values() | graph.exchanged_values())

    def is_zero(value: Value | None) -> bool:
        if value not in makers or (op := makers[value]).init or len(op.body.steps) > 1:
            return False
        step = op.body.steps[0]
        if step.operation == "input":
            return not op.combiner and not op.inputs[0].fill and is_zero(op.inputs[0].value)
        return (step.operation, step.literal) == ("constant", 0)

    def scatter_of(update: Generic) -> Generic | None:
        steps = sorted(step.operation for step in update.body.steps)
        if update.location.operator != "sgd" or steps != _PLAIN_STEP:
            return None
        weight, gradient, _ = update.inputs
        scatter = makers.get(gradient.value)
        if not (scatter and scatter.output.lookup and is_zero(scatter.init)):
            return None
        is_plain = scatter.combiner is Combiner.ADD and len(scatter.body.steps) == 1
        is_alike = (
            weight.view == replace(gradient.view, value=weight.value) == View.of(weight.value)
        )
        is_private = reads[gradient.value] == 1 and weight.value.dtype is gradient.value.dtype
        return scatter if is_plain and is_alike and is_private else None

    def ops_for(update: Generic) -> Iterator[Generic]:
        if not (scatter := scatter_of(update)) or not scatter.init or not scatter.inputs:
            yield update
            return
        weight, _, rate = (each.value for each in update.inputs)
        rows, b.location = scatter.inputs[0].value, update.location
        b.name_stem = f"{update.result.name}.rows"
        steps = b.pointwise(
            lambda row, rate: -(row * rate),
            *map(View.of, (rows, rate)),
            dtype=rows.dtype,
            order=range(len(rows.shape)),
        )
        yield b.ops[-1]
        values = {rows: steps.value, scatter.init: weight, scatter.result: update.result}
        yield scatter.renamed(values, update.location)

    if any(len(kernel.stages) > 1 for kernel in graph.kernels):
        return graph
    return replace(graph, kernels=tuple(Kernel.of(x) for op in graph.ops() for x in ops_for(op)))
