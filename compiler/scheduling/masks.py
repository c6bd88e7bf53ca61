"""Reads masks off ops' bodies, where they compare positions.

A mask is given as conditions: functions of the loops, none of which is negative at a live point.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import inf

from npucc.compiler.scheduling.stage import Stage
from npucc.ir.affine import Affine
from npucc.ir.box import Box
from npucc.ir.dtypes import DType
from npucc.ir.graph import Generic
from npucc.ir.scalar import Body, Combiner, Step, to_literal

_MINUS_INFINITY = Step("constant", DType.F32, (), to_literal(-inf, DType.F32))


def live_conditions(stages: Sequence[Stage], loop: str) -> tuple[Affine, ...]:
    """Find functions of the loops such that, wherever one is negative, all sums over `loop` add 0.

    Such zeros are exp(masked score - x), and products of those.
    """
    zeros: dict[Box, set[Affine]] = {}
    needed: list[set[Affine]] = []
    for stage in stages:
        op = stage.op
        found: list[set[Affine]] = []
        for step in op.body.steps:
            conditions: set[Affine] = set()
            if step.operation == "input":
                conditions = zeros.get(stage.inputs[step.literal], set())
            elif step.operation in ("mul", "cast"):
                conditions = conditions.union(*(found[number] for number in step.arguments))
            elif step.operation == "exp" and op.body.steps[step.arguments[0]].operation == "sub":
                conditions = {*mask_conditions(op, op.body.steps[step.arguments[0]].arguments[0])}
            found.append(conditions)
        result = found[op.body.results[0]]
        if loop in stage.reduced and op.combiner is Combiner.ADD:
            needed.append(result)
        elif loop in stage.reduced or stage.is_stored:
            return ()
        elif not op.combiner:
            zeros[stage.output] = result
    return tuple(sorted(set.intersection(*needed), key=str))


def mask_conditions(op: Generic, value: int) -> tuple[Affine, ...]:
    """Find functions of the loops such that step `value` is -inf wherever one is negative."""
    steps = op.body.steps

    def of_value(position: int) -> Iterator[Affine]:
        step = steps[position]
        if step.operation == "add":
            for argument in step.arguments:
                yield from of_value(argument)
        elif step.operation == "select":
            condition, then, otherwise = step.arguments
            for hidden, kept, holds in ((otherwise, then, True), (then, otherwise, False)):
                if steps[hidden] == _MINUS_INFINITY:
                    yield from of_condition(condition, holds)
                    yield from of_value(kept)

    def of_condition(position: int, holds: bool) -> Iterator[Affine]:
        step = steps[position]
        if step.operation == "not":
            yield from of_condition(step.arguments[0], not holds)
        elif step.operation == ("and" if holds else "or"):
            for argument in step.arguments:
                yield from of_condition(argument, holds)
        elif (margin := _margin(op, step)) is not None:
            yield margin if holds else margin * -1 - 1

    return () if op.combiner else tuple(of_value(value))


def without_mask(stage: Stage, conditions: Collection[Affine]) -> Stage | None:
    """Simplify a stage for the tiles in which all `conditions` hold; None if that saves nothing."""
    op = stage.op
    known: dict[int, bool] = {}
    same: list[int] = []  # for each step, itself or an earlier one of the same value
    for position, step in enumerate(op.body.steps):
        arguments, margin = [same[each] for each in step.arguments], _margin(op, step)
        same.append(position)
        if margin is not None and (margin in conditions or margin * -1 - 1 in conditions):
            known[position] = margin in conditions
        elif step.operation == "not" and arguments[0] in known:
            known[position] = not known[arguments[0]]
        elif step.operation == "select" and arguments[0] in known:
            same[position] = arguments[1 if known[arguments[0]] else 2]
        elif step.operation in ("and", "or"):
            for one, other in (arguments, arguments[::-1]):
                if one in known:
                    same[position] = other if known[one] == (step.operation == "and") else one
    needed = {result := same[op.body.results[0]]}
    for position in range(result, -1, -1):
        if position in needed:
            needed.update(same[each] for each in op.body.steps[position].arguments)
    if len(kept := sorted(needed)) == len(same) or not known:
        return None
    steps = (
        replace(step, arguments=tuple(kept.index(same[each]) for each in step.arguments))
        for step in map(op.body.steps.__getitem__, kept)
    )
    return replace(stage, op=replace(op, body=Body(tuple(steps), (len(kept) - 1,))))


def _margin(op: Generic, step: Step) -> Affine | None:
    """For a comparison of positions, return what is negative just where it is false."""
    if step.operation not in ("le", "lt"):
        return None
    left, right = (_as_affine(op, argument) for argument in step.arguments)
    return None if left is None or right is None else right - left - int(step.operation == "lt")


def _as_affine(op: Generic, position: int) -> Affine | None:
    step = op.body.steps[position]
    if step.dtype is not DType.I64:
        return None
    if step.operation in ("index", "constant"):
        return op.indices[step.literal] if step.operation == "index" else Affine(step.literal)
    if step.operation not in ("add", "sub", "mul"):
        return None
    left, right = (_as_affine(op, argument) for argument in step.arguments)
    if left is None or right is None:
        return None
    if step.operation == "mul":
        factor, other = sorted((left, right), key=lambda side: len(side.terms))
        return None if factor.terms else other * factor.constant
    return left + right if step.operation == "add" else left - right
