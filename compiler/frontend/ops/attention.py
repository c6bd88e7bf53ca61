"""Scaled dot-product attention. Fusion keeps its scores on chip."""

from math import inf
from typing import Any

import numpy as np

from npucc.compiler.frontend.bounding import bound_loops
from npucc.compiler.frontend.builder import Builder, Position, Unsupported, order_like
from npucc.compiler.frontend.ops.contraction import product
from npucc.compiler.frontend.ops.registry import ResultType, aten, lowers
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View


@lowers(aten.scaled_dot_product_attention.default)
def attention(
    b: Builder,
    result: ResultType,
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
    if min(query.rank, key.rank, value.rank) > 2 and key.shape[-3] == query.shape[-3]:
        # Heads that the model repeated to match the query's are read once.
        shared = [b.without_repeats(each, each.rank - 3) for each in (key, value)]
        if shared[0].shape[-3] == shared[1].shape[-3]:
            (key, value), enable_gqa = shared, True
    first, live = len(b.ops), [b.noted(each.value) for each in (key, value)]
    output = _attend(b, result, query, key, value, mask, is_causal, scale, enable_gqa)[0]
    if all(
        axis and axis.stride == x.strides[-2] for axis, x in zip(live, (key, value), strict=True)
    ):
        bound_loops(b, first, live)
    return output


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention_for_training(
    b: Builder,
    result: ResultType,
    query: View,
    key: View,
    value: View,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: View | None,
    scale: float | None,
) -> tuple[View, View]:
    """Compute attention, and each query's log-sum-exp, from which the backward pass starts."""
    if dropout:
        raise Unsupported("with dropout")
    output, peak, total = _attend(b, result, query, key, value, attn_mask, is_causal, scale, True)

    def log_sum(peak: Scalar, total: Scalar) -> Scalar:
        return select(total.eq(0), 0.0, peak + apply("log", total))

    return output, b.reshape(b.pointwise(log_sum, peak, total, dtype=peak.dtype), query.shape[:-1])


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_gradients(
    b: Builder, _: ResultType, *arguments: Any, attn_mask: View | None, scale: float | None
) -> list[View]:
    gradient, query, key, value, output, log_sums, _, is_causal = arguments
    originals, dtype, factor = (query, key, value), query.dtype, _factor(query, scale)
    query, key, value, mask = _in_groups(query, key, value, attn_mask)
    gradient, output = (b.reshape(x, (*query.shape[:-1], x.shape[-1])) for x in (gradient, output))
    log_sums = b.reshape(log_sums, (*query.shape[:-1], 1))
    expected = b.reduce(
        Combiner.ADD, lambda g, y: g * y, gradient, output, axes=[query.rank - 1], dtype=dtype
    )
    scores = _masked(b, product(b, query, _transposed(key)), factor, mask, is_causal)
    weights = b.pointwise(lambda s, total: apply("exp", s - total), scores, log_sums, dtype=dtype)
    of_scores = b.pointwise(
        lambda g, weight, expected: weight * (g - expected) * factor,
        *(product(b, gradient, _transposed(value)), weights, expected),
        dtype=dtype,
    )

    def of(original: View, like: View, lhs: View, rhs: View) -> View:
        sums = product(b, lhs, rhs, order_like(like))
        if sums.size != original.size:  # a key head gets the sum over its query heads
            sums = b.reduce(Combiner.ADD, lambda x: x, sums, axes=[sums.rank - 3], dtype=dtype)
        return b.reshape(b.cast(sums, dtype), original.shape)

    lefts = (of_scores, _transposed(of_scores), _transposed(weights))
    return list(map(of, originals, (query, key, value), lefts, (key, query, gradient)))


def _attend(
    b: Builder,
    result: ResultType,
    query: View,
    key: View,
    value: View,
    mask: View | None,
    *rest: Any,
) -> tuple[View, View, View]:
    """Return the output; and each query's greatest score, and its sum of weights."""
    is_causal, scale, may_share_heads = rest
    if may_share_heads:
        query, key, value, mask = _in_groups(query, key, value, mask)
    scores = _masked(b, product(b, query, _transposed(key)), _factor(query, scale), mask, is_causal)
    output, peak, total = _weighted_mean(b, scores, value, query, mask is not None)
    return b.reshape(output, result.shape), peak, total


def _in_groups(
    query: View, key: View, value: View, mask: View | None
) -> tuple[View, View, View, View | None]:
    """Give query heads that share a key head an axis of their own, for the key to broadcast on."""
    if key.shape[-3] != query.shape[-3]:
        head_axis, key_heads = query.rank - 3, key.shape[-3]
        if mask and mask.rank > 2:
            mask = mask.split_axis(mask.rank - 3, min(key_heads, mask.shape[-3]))
        query = query.split_axis(head_axis, key_heads)
        key, value = (each.unsqueeze(each.rank - 2) for each in (key, value))
    return query, key, value, mask


def _factor(query: View, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _transposed(x: View) -> View:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _masked(b: Builder, scores: View, factor: float, mask: View | None, is_causal: bool) -> View:
    def score(raw: Scalar, mask: Scalar | None, *places: Scalar) -> Scalar:
        scaled = raw * factor
        if mask is not None:
            scaled = select(mask, scaled, -inf) if mask.dtype is DType.BOOL else scaled + mask
        return select(places[1] <= places[0], scaled, -inf) if places else scaled

    places = (Position(-2), Position(-1)) if is_causal else ()
    return b.pointwise(score, scores, mask, *places, dtype=scores.dtype)


def _weighted_mean(
    b: Builder, scores: View, value: View, query: View, may_be_empty: bool
) -> tuple[View, View, View]:
    """Compute softmax(scores) @ value, dividing last, with its peaks and totals."""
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
    return (
        b.pointwise(lambda total, share: total * share, sums, share, dtype=value.dtype),
        peak,
        total,
    )
