"""Running sums, products and extremes."""

from math import inf
from typing import Any

from npucc.compiler.frontend.builder import Builder, Position, Shifted, at, axis_loops, order_like
from npucc.compiler.frontend.ops.pointwise import is_nan, log_add_exp
from npucc.compiler.frontend.ops.registry import ResultType, aten, axis_of, lowers
from npucc.compiler.frontend.scalars import apply, select
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Combiner
from npucc.ir.view import View

_BLOCK = 8  # each element costs about this many operations, and the depth is log to this base


def scan(b: Builder, combiner: Combiner, x: View, axis: int) -> View:
    """Scan within blocks, scan the blocks' totals, and merge the two.

    Gives x.dtype.compute.
    """
    length = x.shape[axis] if x.rank else 1
    if length <= 1 or x.size == 0:
        return b.cast(x, x.dtype.compute)
    if length <= 2 * _BLOCK:
        return _scan_by_window(b, combiner, x, axis)
    blocks = -(-length // _BLOCK)
    padded = b.padded(x, axis, blocks * _BLOCK, combiner.identity(x.dtype))
    within = _scan_by_window(b, combiner, padded.split_axis(axis, blocks), axis + 1)
    totals = scan(b, combiner, within.slice(axis + 1, _BLOCK - 1, 1), axis)
    before = Shifted(totals, axis, -1, combiner.identity(totals.dtype))
    merged = b.pointwise(
        lambda *both: apply(combiner.value, *both), within, before, dtype=within.dtype
    )
    return b.reshape(merged, padded.shape).slice(axis, 0, length)


def _scan_by_window(b: Builder, combiner: Combiner, x: View, axis: int) -> View:
    loops, length = axis_loops(x.shape), x.shape[axis]
    coords = [Affine.of(loop) for loop in loops]
    coords[axis] += Affine.of("tap") - (length - 1)
    source = at(x, coords, combiner.identity(x.dtype))
    output = at(b.new(x.shape, x.dtype.compute, order_like(x)), loops)
    return b.generic(loops | {"tap": length}, lambda element: element, [source], output, combiner)


def running_total(combiner: Combiner, operator: Any) -> None:
    @lowers(operator)
    def lowering(b: Builder, result: ResultType, x: View, dim: int) -> View:
        totals = scan(b, combiner, b.cast(x, result.dtype), axis_of(dim, x.rank))
        return b.cast(totals, result.dtype)


def running_extreme(combiner: Combiner, operator: Any) -> None:
    @lowers(operator)
    def lowering(b: Builder, result: ResultType, x: View, dim: int) -> tuple[View, View]:
        axis = axis_of(dim, x.rank)
        extremes = scan(b, combiner, x, axis)
        records = b.pointwise(
            lambda x, extreme, place: select(x.eq(extreme) | is_nan(x), place, 0),
            *(x, extremes, Position(axis) if x.rank else 0),
            dtype=DType.I64,
        )
        return b.cast(extremes, x.dtype), scan(b, Combiner.MAX, records, axis)


running_total(Combiner.ADD, aten.cumsum.default)
running_total(Combiner.MUL, aten.cumprod.default)
running_extreme(Combiner.MAX, aten.cummax.default)
running_extreme(Combiner.MIN, aten.cummin.default)


@lowers(aten.logcumsumexp.default)
def log_cumsum_exp(b: Builder, result: ResultType, x: View, dim: int) -> View:
    """Lower logcumsumexp.

    No combiner does this, so each step doubles how far back an element has looked.
    """
    axis = axis_of(dim, x.rank)
    for step in range((x.shape[axis] - 1).bit_length() if x.rank else 0):
        x = b.pointwise(log_add_exp, x, Shifted(x, axis, -(2**step), -inf), dtype=x.dtype.compute)
    return b.cast(x, result.dtype)
