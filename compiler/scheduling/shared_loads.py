"""One load for several slices of a tensor, such as its even and its odd elements."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import gcd, prod

from npucc.compiler.scheduling.stage import Stage
from npucc.ir.affine import Affine
from npucc.ir.box import Box, BoxAxis, box_of
from npucc.ir.view import Value

_MAX_SLICES = 16


def with_shared_loads(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """Let the stages take slices of a tensor from one tile, where that moves fewer bytes."""
    made = {stage.output.value for stage in stages}
    loaded: dict[Value, set[Box]] = defaultdict(set)
    for box in (box for stage in stages for box in stage.inputs if box.value not in made):
        loaded[box.value].add(box)
    sliced = {value for value, boxes in loaded.items() if len(boxes) > 1}
    if not sliced or stages[0].op.unit:
        return tuple(stages)
    exact = [[box_of(each, dict(s.op.loops)) for each in s.op.inputs] for s in stages]
    shared = {}
    for value in sliced:
        tile = _covering([box for boxes in exact for box in boxes if box.value == value])
        if tile and _elements(tile) < sum(map(_elements, loaded[value])):
            shared[value] = tile

    def sharing(stage: Stage, boxes: Sequence[Box]) -> Stage:
        pairs = zip(boxes, stage.inputs, strict=True)
        inputs = tuple(box if box.value in shared else loaded for box, loaded in pairs)
        return replace(stage, inputs=inputs, sources=tuple(shared.get(b.value, b) for b in inputs))

    return tuple(map(sharing, stages, exact))


def _covering(boxes: Sequence[Box]) -> Box | None:
    """Return a box with the axes that these have in common, and one more across their slices."""
    common = [axis for axis in boxes[0].axes if all(axis in box.axes for box in boxes)]
    if not common or not all(box.is_plain for box in boxes):
        return None
    offsets: set[int] = set()
    for box in boxes:
        own = [axis for axis in box.axes if axis not in common]
        if prod(axis.limit for axis in own) > _MAX_SLICES:
            return None
        steps = (range(0, axis.limit * axis.stride, axis.stride) for axis in own)
        offsets.update(box.offset + sum(each) for each in product(*steps))
    first = min(offsets)
    stride = gcd(*(offset - first for offset in offsets))
    if not stride or (count := (max(offsets) - first) // stride + 1) > _MAX_SLICES:
        return None
    is_interleaved = stride == 1 and common[-1].stride == count
    if not (is_interleaved or common[-1].stride == 1 < stride):
        return None  # it would come in short runs
    across = BoxAxis(Affine(), count, stride, is_window=True, halo=count - 1)
    axes = sorted([*common, across], key=lambda axis: -abs(axis.stride))
    return Box(boxes[0].value, first, tuple(axes))


def _elements(box: Box) -> int:
    return prod(axis.limit for axis in box.axes)
