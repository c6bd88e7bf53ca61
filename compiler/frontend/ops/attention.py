"""Scaled dot-product attention. Fusion keeps its scores on chip."""

from math import inf

import numpy as np

from npucc.compiler.frontend.builder import Builder, Position, Unsupported, order_like
from npucc.compiler.frontend.ops.contraction import product
from npucc.compiler.frontend.ops.registry import Result, aten, lowers
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View


@lowers(aten.scaled_dot_product_attention.default)
def attention(
    b: Builder,
    result: Result,
    query: View,
    key: View,
    value: View,
    mask: View | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> View:
    if dropout:
        raise Unsupported("with dropout")
    if enable_gqa and key.shape[-3] != query.shape[-3]:
        # Query heads that share a key head get an axis of their own, over which the key broadcasts.
        head_axis, key_heads = query.rank - 3, key.shape[-3]
        if mask and mask.rank > 2:
            mask = mask.split_axis(mask.rank - 3, min(key_heads, mask.shape[-3]))
        query = query.split_axis(head_axis, key_heads)
        key, value = (each.unsqueeze(each.rank - 2) for each in (key, value))
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    transposed = key.permute([*range(key.rank - 2), key.rank - 1, key.rank - 2])
    scores = _masked(b, product(b, query, transposed), factor, mask, is_causal)
    return b.reshape(_weighted_mean(b, scores, value, query, mask is not None), result.shape)


def _masked(b: Builder, scores: View, factor: float, mask: View | None, is_causal: bool) -> View:
    def score(raw: Scalar, mask: Scalar | None, *places: Scalar) -> Scalar:
        scaled = raw * factor
        if mask is not None:
            scaled = select(mask, scaled, -inf) if mask.dtype is DType.BOOL else scaled + mask
        return select(places[1] <= places[0], scaled, -inf) if places else scaled

    places = (Position(-2), Position(-1)) if is_causal else ()
    return b.pointwise(score, scores, mask, *places, dtype=scores.dtype)


def _weighted_mean(b: Builder, scores: View, value: View, query: View, may_be_empty: bool) -> View:
    """softmax(scores) @ value, dividing last, where there are fewest elements."""
    keys, inner = [scores.rank - 1], scores.dtype
    # PyTorch gives zeros for a query that may attend to no key.
    lowest = float(np.finfo(inner.numpy).min)
    floor = (lambda s: apply("max", s, lowest)) if may_be_empty else (lambda s: s)
    peak = b.reduce(Combiner.MAX, floor, scores, axes=keys, dtype=inner)
    weights = b.pointwise(lambda s, peak: apply("exp", s - peak), scores, peak, dtype=value.dtype)
    total = b.reduce(Combiner.ADD, lambda weight: weight, weights, axes=keys, dtype=inner)
    # Laid out like the query, the heads can be joined again without a copy.
    order = order_like(query) if query.rank == max(scores.rank, value.rank) else None
    sums = product(b, weights, value, order)
    share = b.pointwise(lambda total: select(total.eq(0), 0.0, 1 / total), total, dtype=inner)
    return b.pointwise(lambda total, share: total * share, sums, share, dtype=value.dtype)
