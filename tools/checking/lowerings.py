"""Comparing float64 results, and finding the operator whose lowering differs from PyTorch."""

from collections.abc import Mapping, Sequence
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from npucc.compiler.frontend.locations import locate
from npucc.compiler.frontend.ops import collectives
from npucc.compiler.frontend.tensors import to_array
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import view_array
from npucc.ir.view import View
from npucc.tools.checking import compare
from npucc.tools.checking.exact import evaluate_exactly, widen
from npucc.tools.checking.shadow import call_in_float64
from npucc.tools.checking.verdicts import Fault, OutputCheck
from npucc.tools.checking.walk import Leaves, Walker

LOWERING = "lowering"
BASIS = "the graph and PyTorch, both in float64"

_SHARE = 2.0**-18  # a graph holds some constants in fp32, such as the learning rate
_FLOAT64_SHARE = 2.0**-36
_OLD_CONTENT_SHARE = 2.0**-44
_NOISE = 2.0**-33  # below this, what cancels to zero in float64 may lie


def compare_exact(
    name: str,
    got: np.ndarray,
    want: np.ndarray,
    coarsest: DType,
    before: np.ndarray | None = None,
    rounded: np.ndarray | None = None,
) -> OutputCheck:
    """Compare the graph's tensor with PyTorch's, both from float64.

    An update is judged by how far it moves the tensor from `before`, however little that is.
    `rounded` is what PyTorch gets in the model's own types, which tells small values from noise.
    """
    errors = compare.distances(got, want)
    if not compare.is_floating(want):
        return compare.verdict_on(name, got, want, errors, 0.0, BASIS)
    share = _FLOAT64_SHARE if coarsest is DType.F64 else _SHARE
    with np.errstate(all="ignore"):
        change = want if before is None else want - before
        tolerance = share * compare.typical_magnitude(change)
        verdict = compare.verdict_on(name, got, want, errors, tolerance, BASIS)
        if verdict.passed:
            return verdict
        tolerances = tolerance + share * np.abs(change) + _OLD_CONTENT_SHARE * np.abs(want)
        tolerances = np.where(np.isfinite(tolerances), tolerances, share * np.abs(want))
        is_noise = np.abs(change) <= _NOISE
        if rounded is not None:
            is_noise &= ~(np.abs(rounded.astype(np.float64) - want) < np.abs(change) / 2)
    tolerances = np.nan_to_num(tolerances, posinf=0) + _NOISE * is_noise
    return compare.verdict_on(name, got, want, errors, tolerances, BASIS)


def first_wrong_lowering(
    walker: Walker,
    leaves: Sequence[Leaves],
    module: GraphModule,
    views: Mapping[str, View],
    coarsest: DType,
) -> Fault | None:
    """Run each ATen node on the graph's own values, and give the first whose result differs."""
    arrays = evaluate_exactly(walker, leaves, {view.value for view in views.values()})[0]
    exchanged = walker.graph.exchanged_values()
    several: dict[Node, Any] = {}  # the results of the operators that have more than one

    def array_of(node: Node) -> np.ndarray:
        array = view_array(views[node.name], arrays)
        return widen(array, DType.F64.numpy) if compare.is_floating(array) else array

    def argument(node: Node) -> Any:
        return torch.from_numpy(array_of(node).copy()) if node.name in views else several[node]

    for node in module.graph.nodes:
        if node.op != "call_function" or _is_unspecified(node):
            continue
        try:
            args, kwargs = map_arg((node.args, node.kwargs), argument)
            if node.target is getitem:
                result = args[0][args[1]]
            else:
                result = call_in_float64(node.target, args, kwargs, set())
        except (KeyError, AttributeError, RuntimeError, TypeError, IndexError):
            continue  # it cannot run apart from the model, or in float64
        if node.name not in views:
            several[node] = result
        elif views[node.name].value not in exchanged and isinstance(result, torch.Tensor):
            got, want = array_of(node), to_array(result)
            if got.shape == want.shape:
                verdict = compare_exact(node.name, got, want, coarsest)
                if not verdict.passed:
                    origin = node.all_input_nodes[0] if node.target is getitem else node
                    return Fault.at(LOWERING, locate(origin), verdict)
    return None


def _is_unspecified(node: Node) -> bool:
    """Say whether PyTorch's result for this node alone says nothing of ours."""
    is_collective = node.target in (collectives.all_reduce, collectives.all_gather)
    return (
        is_collective or "empty" in str(node.target) or (node.target is getitem and not node.users)
    )
