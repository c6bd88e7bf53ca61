"""Collects all that the NPU cannot run, to name it in one error with what to do instead."""

from collections import defaultdict

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves

from npucc.compiler.frontend.ops.registry import LOWERINGS
from npucc.errors import Error
from npucc.ir.graph import Location

_PLACES_SHOWN = 3

_FIXED_SHAPES = (
    "Where a size depends on data, keep the shape fixed instead: mask with torch.where or "
    "masked_fill in place of selecting."
)
DEPENDS_ON_VALUES = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)
VALUE_DEPENDENCE = (
    "its control flow or a shape depends on the values in a tensor. Write a branch with torch.cond "
    f"or torch.where, and a loop with torch.while_loop. {_FIXED_SHAPES}"
)
_LOOPS = "Write a loop in Python with a fixed number of rounds, or with torch.while_loop."
CONTROL_FLOW = dict.fromkeys(
    ("while_loop_stack_output", "scan", "associative_scan", "map_impl"), _LOOPS
)
_COMPLEX = (
    "Complex tensors can be moved, added, multiplied, divided and Fourier transformed. Write other "
    "functions of them with their real and imaginary parts."
)
_RANDOM = "For dropout in inference call .eval(); pass other random numbers as an input."
_IN_PLACE = (
    "Make your operator return the new content, store that with copy_, and say how it works with "
    "npucc.register_op."
)
_REWRITE = "Write these with the operators that `npucc list ops` shows"


class Refusals:
    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = defaultdict(dict)
        self._advice: dict[str, None] = {}

    def add(self, what: str, location: Location, advice: str) -> None:
        module = f"module '{location.module}'" if location.module else "the top module"
        line = f" at {location.source}" if location.file else ""
        self._places[what][f"in {module}{line}"] = None
        self._advice[advice] = None

    def check(self) -> None:
        if self._places:
            lines = (
                f"  {what}: {_listed(list(places))}\n" for what, places in self._places.items()
            )
            advice = "\n".join(self._advice)
            raise Error(f"The model uses what the NPU cannot run:\n{''.join(lines)}{advice}")


def advice_for(node: Node) -> str:
    """Return what a user can do about a refused node. Only some can be registered."""
    tags, name = getattr(node.target, "tags", ()), str(node.target)
    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    sizes = [*values, *(size for tensor in tensors for size in tensor.shape)]
    if name.startswith("auto_functionalized"):
        return _IN_PLACE

    if name in CONTROL_FLOW:
        return CONTROL_FLOW[name]
    if any(tensor.is_complex() for tensor in tensors):
        return _COMPLEX
    if torch.Tag.nondeterministic_seeded in tags:
        return _RANDOM
    if any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in sizes):
        return _FIXED_SHAPES
    can_register = isinstance(node.target, torch._ops.OpOverload) and node.target not in LOWERINGS
    return f"{_REWRITE}, or say how with npucc.register_op." if can_register else f"{_REWRITE}."


def _listed(places: list[str]) -> str:
    hidden = len(places) - _PLACES_SHOWN
    return "; ".join(places[:_PLACES_SHOWN]) + (f"; and {hidden} more" if hidden > 0 else "")
