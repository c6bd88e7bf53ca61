"""Merging stages of a kernel, so that values between them stay in the vector unit's registers."""

from dataclasses import replace
from typing import TypeVar

from npucc.ir import isa
from npucc.ir.graph import Generic, Kernel, Location
from npucc.ir.scalar import Body, Step

Item = TypeVar("Item")


def inline_stages(kernel: Kernel) -> Kernel:
    """Fold each pointwise stage into its only reader, where that repeats no work."""
    stages = list(kernel.stages)
    for producer in [op.result for op in stages]:
        source = next(op for op in stages if op.result == producer)
        readers = [n for n, op in enumerate(stages) if producer in op.reads()]
        if producer in kernel.results or source.combiner or len(readers) != 1:
            continue
        reader = stages[readers[0]]
        is_free = all(step.operation == "constant" for step in source.body.steps)
        if reader.is_contraction or not (is_free or _long_loops(source) == _long_loops(reader)):
            continue
        merged = _inline(source, reader)
        if len(merged.inputs) < isa.MAX_OPERANDS and len(merged.indices) <= isa.MAX_LOOPS:
            stages[readers[0]] = merged
            stages.remove(source)
    return replace(kernel, stages=tuple(stages))


def _long_loops(op: Generic) -> set[str]:
    return {loop for loop, extent in op.loops if extent > 1}


def _inline(source: Generic, reader: Generic) -> Generic:
    inputs: dict = {}
    indices: dict = {}
    steps: dict[Step, int] = {}

    def append(op: Generic, inlined: int = -1) -> int:
        positions: list[int] = []
        for step in op.body.steps:
            literal = step.literal
            if step.operation == "input" and op.inputs[literal].value == source.result:
                positions.append(inlined)
                continue
            if step.operation == "input":
                literal = _number(op.inputs[literal], inputs)
            elif step.operation == "index":
                literal = _number(op.indices[literal], indices)
            arguments = tuple(positions[argument] for argument in step.arguments)
            positions.append(_number(Step(step.operation, step.dtype, arguments, literal), steps))
        return positions[op.body.results[0]]

    result = append(reader, append(source))
    return replace(
        reader,
        loops=tuple(dict(reader.loops + source.loops).items()),
        inputs=tuple(inputs),
        indices=tuple(indices),
        body=Body(tuple(steps), (result,)),
        location=_merged_location(source, reader),
    )


def _merged_location(source: Generic, reader: Generic) -> Location:
    operators = dict.fromkeys(source.location.operators + reader.location.operators)
    location = reader.location if reader.combiner else source.location
    return replace(location, operator="+".join(operators))


def _number(item: Item, numbers: dict[Item, int]) -> int:
    return numbers.setdefault(item, len(numbers))
