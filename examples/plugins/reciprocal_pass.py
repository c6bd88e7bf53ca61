"""A pass that divides once for each divisor, and not once for each element.

npucc run examples/plugins/models.py:normalise --plugin examples/plugins/reciprocal_pass.py
"""

from dataclasses import replace

import npucc
from npucc.graph import Access, Affine, Body, DType, Generic, Kernel, Step, Value, View

F32 = DType.F32
ONE = Step("constant", F32, literal=0x3FF0000000000000)  # the bits of 1.0 in float64
RECIPROCAL = Body((ONE, Step("input", F32), Step("div", F32, (0, 1))), (2,))


def with_reciprocals(op):
    """Yield the ops that do the work of `op`, with a product in place of a broadcast division."""
    steps, inputs = list(op.body.steps), list(op.inputs)
    for position, step in enumerate(steps):
        divisor = steps[step.arguments[1]] if step.operation == "div" else None
        if divisor is None or divisor.operation != "input" or divisor.dtype is not F32:
            continue
        access = inputs[divisor.literal]
        used = {loop for coord in access.coords for loop in coord.variables}
        loops = tuple((loop, extent) for loop, extent in op.loops if loop in used)
        is_alone = sum(each.arguments.count(step.arguments[1]) for each in steps) == 1
        if len(loops) == len(op.loops) or access.lookup or op.bounds or not is_alone:
            continue
        value = Value(f"{op.result.name}_reciprocal{position}", tuple(n for _, n in loops), F32)
        output = Access(View.of(value), tuple(Affine.of(loop) for loop, _ in loops))
        yield Generic(loops, (access,), output, RECIPROCAL, location=op.location)
        inputs[divisor.literal], steps[position] = output, replace(step, operation="mul")
    yield replace(op, inputs=tuple(inputs), body=replace(op.body, steps=tuple(steps)))


def run(graph, chip):
    costs = chip["vector"]["costs"]
    if costs["divide"] <= costs["multiply"]:
        return graph
    ops = [new for op in graph.ops() for new in with_reciprocals(op)]
    return replace(graph, kernels=tuple(map(Kernel.of, ops)))


reciprocals = npucc.Pass("reciprocals", run)
