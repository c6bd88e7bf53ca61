"""Experts that are written densely: each gets every token, times a gate that is mostly 0.

Such a product leaves out its rows of zeros, which it finds in the data.
"""

from dataclasses import replace
from math import prod
from typing import Any

from torch.fx import Node

from npucc.compiler.frontend.builder import at
from npucc.compiler.frontend.dynamic.calls import Call, Dynamic, is_dynamic, rule
from npucc.compiler.frontend.dynamic.grouped import Groups, by_rows
from npucc.compiler.frontend.ops.registry import LOWERINGS, ResultType, aten
from npucc.compiler.frontend.row_bounds import rows_bound
from npucc.compiler.frontend.scalars import select
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import Lookup
from npucc.ir.manifest import Draw
from npucc.ir.scalar import Combiner
from npucc.ir.view import View

_HAND_ZEROS_ON = frozenset(
    """view _unsafe_view clone permute expand unsqueeze _to_copy slice split split_with_sizes
    getitem mul sigmoid _softmax bmm""".split()  # noqa: SIM905
)


def _name(node: Any) -> str:
    return getattr(getattr(node, "target", None), "__name__", "").partition(".")[0]


def _picks(product: Node) -> int:
    """Give the experts that each token picks, if a scattered top-k gates the rows; else 0."""
    if is_dynamic(product):
        return 0
    pending, seen = [product], set[Any]()
    rows = prod(product.meta["val"].shape[:2])
    while pending:
        node: Any = pending.pop()
        if _name(node) == "scatter" and _name(node.args[0]).startswith("full"):
            chosen = node.args[2]
            is_top = _name(chosen) == "getitem" and _name(chosen.args[0]) == "topk"
            if is_top and node.meta["val"].numel() == rows:
                return chosen.args[0].args[1]
        elif _name(node) in _HAND_ZEROS_ON and node not in seen:
            seen.add(node)
            pending += node.args[: 1 + (_name(node) == "mul")]
    return 0


@rule(aten.bmm.default, when=_picks)
def gated_product(call: Call, lhs: Dynamic, weights: Dynamic) -> View | None:
    if not (picks := _picks(call.node)):
        return None
    b, (experts, tokens, width) = call.builder, lhs.view.shape
    live = b.reduce(Combiner.MAX, lambda x: ~x.eq(0), lhs.view, axes=[2], dtype=DType.I32)
    live = live.select(2, 0)
    ranks = LOWERINGS[aten.cumsum.default](b, ResultType(live.shape, DType.I32), live, 1)
    counts = b.copy(ranks.select(1, tokens - 1))
    b.draws[counts.value.name] = Draw(name=counts.value.name, rows=tokens, picks=picks)
    # The rows of zeros go to a further place, which nothing reads.
    places = b.pointwise(
        lambda live, rank: select(live.eq(0), tokens, rank - 1), live, ranks, dtype=DType.I32
    )
    rows = b.new((experts, tokens + 1), DType.I32)
    target = replace(at(rows.select(1, 0), "g"), lookup=Lookup(at(places, "gr"), 1, tokens + 1))
    b.generic(
        {"g": experts, "r": tokens},
        lambda row: row,
        [Affine.of("g") * tokens + Affine.of("r")],
        target,
        init=b.full(rows.shape, 0, DType.I32).value,
    )
    groups = Groups(rows.slice(1, 0, max(tokens, 2)), rows_bound(counts, [tokens * picks], picks))
    x = b.reshape(lhs.view, (experts * tokens, width))
    zeros = b.full((experts * tokens, call.shape[2]), 0, call.dtype)
    return b.reshape(by_rows(b, groups, x, weights.view, call.dtype, zeros.value), call.shape)
