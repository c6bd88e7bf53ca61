"""An op's result with a rounding bound for each element, whatever order it is computed in."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from npucc.backend_sim.execution.halves import convert
from npucc.ir import scalar
from npucc.ir.box import Box
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import ARGUMENT_VALUE, LoopNest, MatrixProduct
from npucc.ir.graph import Exchange
from npucc.ir.isa import Pattern
from npucc.ir.manifest import Mesh
from npucc.ir.scalar import Combiner
from npucc.ir.view import Value
from npucc.tools.checking.balls import Ball, evaluate_body, plus, rounding_error, stored_as
from npucc.tools.checking.compare import epsilon
from npucc.tools.checking.exchanges import exchanged, groups_of, left_undefined

_LONGEST_CHAIN = 2**16  # of additions one after another; longer sums go tile by tile
_MANY_TERMS = 256  # from here on, the 16-bit roundings of a product's terms are taken to average
_DEVIATIONS = 4
_NARROW_ADDITIONS = 4  # that may each round, where an op adds to a 16-bit tensor in place


class Undefined(Ball):
    """A ball of a tensor that has elements beyond a bound, where the chip may hold anything."""

    is_undefined: np.ndarray

    def __new__(cls, center: np.ndarray, radius: Any, is_undefined: np.ndarray) -> "Undefined":
        radius = None if radius is None else np.where(is_undefined, 0, radius)
        ball = super().__new__(cls, center, radius if radius is not None and radius.any() else None)
        ball.is_undefined = is_undefined
        return ball


def bound_op(nest: LoopNest, balls: Mapping[Value, Ball], is_lenient: bool) -> Ball:
    """Compute an op's result from its operands' balls. `evaluate_body` explains `is_lenient`."""
    op, dtype = nest.op, nest.op.result.dtype
    lookups = [box.indices.value for box in (*nest.inputs, nest.output) if box.indices]
    centers = {v: balls[v].center for v in (*lookups, *op.tables, ARGUMENT_VALUE) if v in balls}
    nest = nest.within_bounds(centers)
    with np.errstate(all="ignore"):
        inputs = [_read(nest, box, balls, centers) for box in nest.inputs]
        if op.is_contraction:
            ball = _contract(nest, inputs[0], inputs[1], is_lenient)
        else:
            ball = evaluate_body(op.body, inputs, nest.indices(centers), is_lenient)
            ball = _reduce(nest, op.combiner, ball) if op.combiner else ball
        if op.combiner and op.init:
            result = _merge(nest, op.combiner, ball, _widened(balls[op.init], dtype), centers)
            result = stored_as(result, dtype, is_lenient)
        else:
            if op.combiner or op.body.steps != (scalar.Step("input", dtype),):
                ball = stored_as(ball, dtype, is_lenient)
            start = _widened(balls[op.init], dtype) if op.init else None
            result = _write(nest, ball, start, centers)
    choosers = [*op.tables, *(box.value for box in [nest.output.indices] if box)]
    if any(balls[each].radius is not None and balls[each].radius.any() for each in choosers):
        return Ball(result.center, np.full(op.result.shape, np.inf, np.float32))
    is_partly_written = bool(op.bounds or (op.output.lookup and not op.combiner))
    before = getattr(balls[op.init], "is_undefined", False) if op.init else is_partly_written
    if before is not False and (is_undefined := before & ~nest.written(centers)).any():
        return Undefined(result.center, result.radius, is_undefined)
    return result


def bound_exchange(
    exchange: Exchange, value: Value, sent: Sequence[Ball], mesh: Mesh
) -> list[Ball]:
    """Give what each chip holds of `value` after an exchange, which rounds at every hop."""
    sent, hops = (
        [_widened(x, value.dtype) for x in sent],
        len(groups_of(exchange, mesh, len(sent))[0]),
    )
    with np.errstate(all="ignore"):
        centers = exchanged(exchange, [each.center for each in sent], mesh)
        radii: list[Any] = [each.radius for each in sent]
        if exchange.pattern.reduces and value.dtype.is_float:
            share = hops * epsilon(value.dtype.numpy)
            least = hops * float(np.finfo(np.float16).smallest_subnormal)
            least *= value.dtype is DType.F16
            radii = [plus(b.radius, rounding_error(b.center, share) + least) for b in sent]
        if any(radius is not None for radius in radii):
            radii = [np.zeros(value.shape, np.float32) if r is None else r for r in radii]
            radii = exchanged(exchange, radii, mesh)
    if exchange.pattern is not Pattern.REDUCE_SCATTER:
        return list(map(Ball, centers, radii))
    masks = [left_undefined(exchange, value, mesh, rank) for rank in range(len(sent))]
    return [
        Undefined(np.where(mask, 0, center), radius, mask)
        for center, radius, mask in zip(centers, radii, masks, strict=True)
    ]


def _widened(ball: Ball, dtype: DType) -> Ball:
    return Ball(convert(ball.center, dtype.compute.numpy), ball.radius)


def _read(nest: LoopNest, box: Box, balls: Mapping[Value, Ball], centers: Any) -> Ball:
    ball, dtype = balls[box.value], box.value.dtype
    fill = scalar.from_literal(box.fill, dtype)
    center = nest.read(box, ball.center, fill, centers, dtype.compute.numpy, convert)
    radius = ball.radius
    if radius is not None:
        radius = nest.read(box, radius, 0, centers, radius.dtype)
    if box.indices and (doubt := balls[box.indices.value].radius) is not None:
        doubt = nest.read(box.indices, doubt, 0, centers, doubt.dtype)
        radius = plus(radius, np.where(doubt == 0, np.float32(0), np.float32(np.inf)))
        radius = np.broadcast_to(radius, center.shape)
    return Ball(center, radius)


def _sum_error(total: np.ndarray, magnitudes: Any, count: Any) -> np.ndarray:
    """Bound the error of adding `count` terms in any order, from the sum of their magnitudes.

    Roundings of either sign grow as the root of their number. Those of terms with one sign can all
    lean one way, so they get a share of the total itself that grows in proportion.
    """
    eps = epsilon(total.dtype)
    error = rounding_error(total, eps / 8) * np.minimum(count, _LONGEST_CHAIN).astype(total.dtype)
    return error + magnitudes * np.asarray(eps * (4 + np.sqrt(count) / 2), total.dtype)


def _reduce(nest: LoopNest, combiner: Combiner, ball: Ball) -> Ball:
    if not nest.reduced:
        return ball
    center, count = nest.reduce(combiner, ball.center), prod(nest.shape[a] for a in nest.reduced)
    is_float, radius = center.dtype.kind == "f", ball.radius
    if combiner is Combiner.ADD:
        radius = None if radius is None else nest.reduce(combiner, radius)
        if is_float:
            magnitudes = nest.reduce(combiner, rounding_error(ball.center, 1))
            radius = plus(radius, _sum_error(center, magnitudes, count))
    elif combiner is Combiner.MUL:
        if radius is not None:
            radius = nest.reduce(combiner, np.abs(ball.center) + radius) - np.abs(center)
        if is_float:
            radius = plus(radius, rounding_error(center, count * epsilon(center.dtype)))
    elif radius is not None:
        behind = np.abs(ball.center.astype(radius.dtype, copy=False) - center.astype(radius.dtype))
        reach = np.where(radius == 0, 0, radius - behind)
        radius = np.maximum(nest.reduce(Combiner.MAX, reach), 0)
    return Ball(center, radius)


def _contract(nest: LoopNest, lhs: Ball, rhs: Ball, is_lenient: bool) -> Ball:
    op, product = nest.op, MatrixProduct(nest, lhs.center, rhs.center)
    dtype, count = op.result.dtype.compute, product.term_count
    sums, radius = product.multiply(dtype, op.is_one_hot), None
    if dtype.is_float:
        left, right = product.lhs, product.rhs
        if is_lenient:
            magnitudes = rounding_error(left, 1) @ rounding_error(right, 1)
        else:  # by Cauchy and Schwarz, which saves a second product
            rows, columns = (
                np.einsum("bmk,bmk->bm", left, left),
                np.einsum("bkn,bkn->bn", right, right),
            )
            magnitudes = np.sqrt(rows)[:, :, None] * np.sqrt(columns)[:, None, :]
        radius = _sum_error(sums, magnitudes, count)
    averages = op.operand_dtype.size_bytes <= 2 and dtype.is_float and count >= _MANY_TERMS
    if lhs.radius is not None:
        left_radius = product.left(lhs.radius)
        radius = plus(radius, _inherited(product.lhs, left_radius, product.rhs, averages))
    if rhs.radius is not None:
        right_radius = product.right(rhs.radius)
        inherited = _inherited(product.rhs.mT, right_radius.mT, product.lhs.mT, averages).mT
        radius = plus(radius, inherited, None if lhs.radius is None else left_radius @ right_radius)
    return Ball(product.unfolded(sums), None if radius is None else product.unfolded(radius))


def _inherited(left: np.ndarray, radius: np.ndarray, right: np.ndarray, averages: bool) -> Any:
    """Bound how far `left @ right` moves as `left` moves within `radius`."""
    right = right.astype(radius.dtype, copy=False)
    worst = radius @ np.abs(right)
    if not averages:
        return worst
    # Independent roundings add as squares. A factor that all terms share adds up in full.
    independent = np.sqrt(np.square(radius, dtype=np.float64) @ np.square(right, dtype=np.float64))
    shared = np.abs(np.copysign(radius, left) @ right)
    return np.minimum(worst, (_DEVIATIONS * independent).astype(worst.dtype) + shared)


def _write(nest: LoopNest, ball: Ball, start: Ball | None, centers: Any) -> Ball:
    center = nest.write(ball.center, start.center if start else 0, centers)
    # Without a start, the elements that the op does not write are undefined.
    before = start.radius if start else None if nest.output.is_whole else np.inf
    if ball.radius is None and before is None:
        return Ball(center)
    radius = np.zeros((), np.float32) if ball.radius is None else ball.radius
    return Ball(center, nest.write(radius, 0 if before is None else before, centers))


def _merge(nest: LoopNest, combiner: Combiner, ball: Ball, start: Ball, centers: Any) -> Ball:
    """Merge values into the op's `init`, as a scatter does."""
    center = nest.write(ball.center, start.center, centers, combiner)
    dtype = nest.op.result.dtype

    def total(values: Any, before: Any) -> np.ndarray:
        values = np.asarray(0 if values is None else values, np.promote_types(center.dtype, "f"))
        return nest.write(values, 0 if before is None else before, centers, Combiner.ADD)

    is_exact = ball.radius is None and start.radius is None
    radius = None if is_exact else total(ball.radius, start.radius)
    if combiner is Combiner.MUL and radius is not None:
        radius = np.where(radius == 0, radius, np.inf)
    if not dtype.is_float or combiner in (Combiner.MAX, Combiner.MIN):
        return Ball(center, radius)
    count = total(1, None)
    if combiner is Combiner.MUL:
        return Ball(center, plus(radius, rounding_error(center, epsilon(dtype.numpy)) * count))
    magnitudes = total(rounding_error(ball.center, 1), rounding_error(start.center, 1))
    error = _sum_error(center, magnitudes, count)
    if dtype is not dtype.compute:
        error += magnitudes * np.minimum(count, _NARROW_ADDITIONS) * (epsilon(dtype.numpy) / 2)
    return Ball(center, plus(radius, np.where(count == 0, 0, error)))
