"""Online softmax: when a maximum may be used before it is final.

If the maximum m is used only in exp(x - m), and those terms are only summed, then a sum made with
an earlier m is put right by multiplying it by exp(earlier - m).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npucc.compiler.scheduling.masks import mask_conditions
from npucc.compiler.scheduling.stage import Stage
from npucc.ir.affine import Affine
from npucc.ir.box import Box
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner, Step


@dataclass(frozen=True)
class Online:
    peak: int  # the stage that takes the maximum
    sums: tuple[int, ...]  # the stages to rescale
    # Points where any of these is negative are masked: they add nothing to any result.
    live: tuple[Affine, ...]


def find_online(
    stages: Sequence[Stage],
    readers: Mapping[Box, Sequence[int]],
    loops: Sequence[str],
    scope: range,
) -> Online | None:
    """Return the way to tile `loops` although stages in `scope` read a reduction over them."""

    def readers_inside(number: int) -> list[int]:
        return [reader for reader in readers.get(stages[number].output, ()) if reader in scope]

    reducing = [number for number in scope if loops[0] in stages[number].reduced]
    early = [number for number in reducing if readers_inside(number)]
    peak = stages[early[0]]
    is_maximum = peak.op.combiner is Combiner.MAX and peak.output.value.dtype is DType.F32
    if len(early) > 1 or not is_maximum or peak.is_stored or peak.reduced != set(loops):
        return None
    powers, sums = readers_inside(early[0]), []
    for number in powers:
        power = stages[number]
        if _exponent(power, peak.output) is None or (power.is_stored and number not in reducing):
            return None
        users = [number] if power.op.combiner else readers_inside(number)
        if not all(n == number or _is_linear(stages[n], power.output) for n in users):
            return None
        sums += users
    for stage in (stages[number] for number in sums):
        is_sum = stage.op.combiner is Combiner.ADD and stage.output.value.dtype is DType.F32
        if (
            not is_sum
            or loops[0] not in stage.reduced
            or not peak.output.loops <= stage.output.loops
        ):
            return None

    # A tile can be left out if the scores are all that the loop is run for.
    scores = [n for n in scope if (stages[n].output,) == peak.inputs]
    is_sealed = (
        bool(scores)
        and set(reducing) == {*early, *sums}
        and not any(stages[number].is_stored for number in scope if number not in reducing)
        and set(readers_inside(scores[0])) == {*early, *powers}
        and all(_exponent(stages[n], peak.output) == peak.inputs for n in powers)
        and all(step.operation in ("input", "constant", "max") for step in peak.op.body.steps)
    )
    masking = stages[scores[0]].op if is_sealed else None
    live = mask_conditions(masking, masking.body.results[0]) if masking else ()
    return Online(early[0], tuple(dict.fromkeys(sums)), live)


def _exponent(stage: Stage, peak: Box) -> tuple[Box, ...] | None:
    """Return x's tile for a body exp(x - peak), nothing if x is no input, and else None."""
    steps = stage.op.body.steps
    result = steps[stage.op.body.results[0]]
    if result.operation != "exp" or (difference := steps[result.arguments[0]]).operation != "sub":
        return None

    def tile(step: Step) -> Box | None:
        return stage.inputs[step.literal] if step.operation == "input" else None

    x, subtracted = (tile(steps[argument]) for argument in difference.arguments)
    uses = sum(tile(steps[argument]) == peak for step in steps for argument in step.arguments)
    return None if subtracted != peak or uses > 1 else (x,) if x else ()


def _is_linear(stage: Stage, box: Box) -> bool:
    is_plain_sum = [step.operation for step in stage.op.body.steps] == ["input"]
    return stage.inputs.count(box) == 1 and (stage.op.is_contraction or is_plain_sum)
