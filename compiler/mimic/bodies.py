"""Taking pointwise ops apart: the reverse of inlining."""

from collections.abc import Mapping
from dataclasses import replace

from npucc.ir.affine import Affine
from npucc.ir.graph import Access, Generic
from npucc.ir.scalar import Body, Step
from npucc.ir.view import Value


def can_split(op: Generic) -> bool:
    return not (op.combiner or op.init or op.output.lookup)


def split(op: Generic, position: int, name: str) -> tuple[Generic, Generic]:
    """Return an op that gives the body's step at `position` as the value `name`, and one for the
    rest.
    """
    between = replace(op.result, name=name, dtype=op.body.steps[position].dtype)
    access = op.output.rewrite({}, {op.result: between})
    first = replace(_computing(op, position, {}), output=access)
    return first, _computing(op, op.body.results[0], {position: access})


def converted(op: Generic, value: Value) -> Generic:
    """Return the op that casts the result of `op` to `value`."""
    steps = Step("input", op.result.dtype), Step("cast", value.dtype, (0,))
    output = op.output.rewrite({}, {op.result: value})
    return replace(op, inputs=(op.output,), output=output, indices=(), body=Body(steps, (1,)))


def _computing(op: Generic, result: int, known: Mapping[int, Access]) -> Generic:
    """Return `op` with only the steps that `result` needs, those that are `known` being read."""
    needed = {result}
    for position in range(result, -1, -1):
        if position in needed and position not in known:
            needed.update(op.body.steps[position].arguments)
    order = sorted(needed)
    inputs: list[Access] = []
    indices: list[Affine] = []
    steps = []
    for position in order:
        step = op.body.steps[position]
        if position in known or step.operation == "input":
            steps.append(Step("input", step.dtype, literal=len(inputs)))
            inputs.append(known[position] if position in known else op.inputs[step.literal])
        elif step.operation == "index":
            steps.append(replace(step, literal=len(indices)))
            indices.append(op.indices[step.literal])
        else:
            steps.append(replace(step, arguments=tuple(map(order.index, step.arguments))))
    body = Body(tuple(steps), (len(steps) - 1,))
    return replace(op, inputs=tuple(inputs), indices=tuple(indices), body=body)
