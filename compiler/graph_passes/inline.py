"""Merging stages of a kernel, so that values between them stay in the vector unit's registers."""

from dataclasses import replace
from math import prod
from typing import TypeVar

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.graph import Access, Generic, Kernel, Location
from npucc.ir.scalar import Body, Step

Item = TypeVar("Item")


def inline_stages(kernel: Kernel) -> Kernel:
    """Merge each stage with its only reader, where that repeats no work."""
    stages = list(kernel.stages)
    for value in [op.result for op in stages if op.result not in kernel.results]:
        source = next(op for op in stages if op.result == value)
        readers = [number for number, op in enumerate(stages) if value in op.reads()]
        if len(readers) == 1 and (merged := _merged(source, stages[readers[0]])):
            stages[readers[0]] = merged
            stages.remove(source)
    return replace(kernel, stages=tuple(stages))


def _merged(source: Generic, reader: Generic) -> Generic | None:
    if not source.combiner:
        fits = not reader.is_contraction and _long_loops(source) == _long_loops(reader)
        return inline(source, reader) if fits else None
    # A reduction can write its result where a copy of it would go, in that layout.
    is_copy = reader.body.steps == (Step("input", reader.result.dtype),) and not reader.combiner
    is_copy &= not (reader.output.lookup or reader.encoding)
    if is_copy and not reader.init and prod(dict(reader.loops).values()) == source.result.size:
        return replace(source, output=reader.output, loops=_all_loops(source, reader))
    return None


def _all_loops(first: Generic, second: Generic) -> tuple[tuple[str, int], ...]:
    return tuple(dict(first.loops + second.loops).items())


def _long_loops(op: Generic) -> set[str]:
    return {loop for loop, extent in op.loops if extent > 1}


def inline(source: Generic, reader: Generic) -> Generic | None:
    """Return `reader`, computing for itself what pointwise `source` gives; None if too much for one
    op.
    """
    if any(op.unit or op.encoding for op in (source, reader)):
        return None  # each has a cost of its own
    inputs: dict[Access, int] = {}
    indices: dict[Affine, int] = {}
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
    if len(inputs) >= isa.MAX_OPERANDS or len(indices) > isa.MAX_LOOPS:
        return None
    return replace(
        reader,
        loops=_all_loops(reader, source),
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
