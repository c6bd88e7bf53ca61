"""Grouped matrix products, as in a mixture of experts. Each group costs what its own rows do."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

from torch.fx import Node

from npucc.compiler.frontend.builder import Builder, Shifted, Unsupported, at
from npucc.compiler.frontend.dynamic.calls import Call, Dynamic, always, rule
from npucc.compiler.frontend.ops.contraction import product
from npucc.compiler.frontend.ops.grouped import grouped_mm
from npucc.compiler.frontend.ops.registry import aten
from npucc.compiler.frontend.row_bounds import rows_bound
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access, Bound, Lookup
from npucc.ir.manifest import Draw
from npucc.ir.view import Value, View

# Transformers exports this in place of `_grouped_mm`, in any type but bf16.
_FALLBACK = "transformers::grouped_mm_fallback"

_KEEP_CHOICES = frozenset(
    "cumsum histc bincount _to_copy sort getitem view _unsafe_view clone alias slice".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Groups:
    """Consecutive runs of rows. Loop `g` goes over the groups, and `r` over the rows of each."""

    rows: View  # [group, place in it]
    bound: Bound

    @property
    def loops(self) -> dict[str, int]:
        return dict(zip("gr", self.rows.shape, strict=True))

    def along(self, matrix: View, axis: int, loop: str) -> Access:
        """Access a matrix whose `axis` holds the groups' rows, and whose other runs with `loop`."""
        lookup = Lookup(at(self.rows, "gr"), matrix.strides[axis], matrix.shape[axis])
        return replace(at(matrix.select(axis, 0), [loop]), lookup=lookup)

    def bind(self, b: Builder, first: int) -> None:
        for number, op in enumerate(b.ops[first:], first):
            b.ops[number] = replace(op, bounds=(self.bound,)) if "r" in dict(op.loops) else op


def _groups(call: Call, ends: View, x: Dynamic, axis: int) -> Groups:
    b = call.builder
    if ends in b.made_once:
        return b.made_once[ends]
    (count,), total, picks = ends.shape, x.view.shape[axis], _picks(call.node.args[2], call)
    starts = Shifted(ends, 0, -1)
    counts = b.pointwise(lambda end, start: end - start, ends, starts, dtype=DType.I32)
    size = call.sizes.bound(x.axes[axis]) if axis in x.axes else None
    draw = Draw(name=counts.value.name, rows=total // picks, picks=picks)
    totals = [total]
    if size:
        totals, draw = list(size.typical), call.sizes.following(draw, x.axes[axis], picks)
    b.draws[draw.name] = draw
    bound = rows_bound(counts, totals, picks)
    groups, first = Groups(b.new((count, max(total // picks, 2)), DType.I32), bound), len(b.ops)
    operands: list[Any] = [at(ends, [Affine.of("g") - 1]), Affine.of("r")]
    b.generic(groups.loops, lambda start, row: start + row, operands, at(groups.rows, "gr"))
    groups.bind(b, first)
    b.made_once[ends] = groups
    return groups


def _picks(node: Any, call: Call) -> int:
    """Find how many groups each token picks, if the offsets only count the choices of a top-k.

    A token picks a group once at most, which limits the rows of each.
    """
    while isinstance(node, Node) and node.op == "call_function" and node.args:
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if name == "topk":
            examples = node.meta["val"]
            is_last = node.args[2:3] in ((), (-1,), (examples[0].dim() - 1,))
            rows = call.sizes.shape(call.node.args[0].meta["val"])  # type: ignore[union-attr]
            is_all = prod(call.sizes.shape(examples[0])) in rows
            return node.args[1] if is_last and is_all else 1  # type: ignore[return-value]
        if name not in _KEEP_CHOICES:
            break
        node = node.args[0]
    return 1


@rule(aten._grouped_mm.default, grouped_mm, _FALLBACK, when=always)
def grouped_product(
    call: Call, lhs: Dynamic, rhs: Dynamic, ends: Dynamic | None, *more: Any
) -> View:
    if more and more[0] is not None:
        raise Unsupported("with a bias")
    b, ranks = call.builder, (lhs.view.rank, rhs.view.rank)
    if ends is None:
        result = b.cast(product(b, lhs.view, rhs.view), call.dtype)
        call.bound([lhs, rhs])
        return result
    if ranks == (2, 3):
        return by_rows(b, _groups(call, ends.view, lhs, 0), lhs.view, rhs.view, call.dtype)
    if ranks == (3, 2):
        groups, weights = _groups(call, ends.view, rhs, 1), lhs.view.permute([0, 2, 1])
        return by_rows(b, groups, rhs.view.permute([1, 0]), weights, call.dtype).permute([1, 0])
    return _over_rows(b, _groups(call, ends.view, lhs, 1), lhs.view, rhs.view, call.dtype)


def by_rows(
    b: Builder, groups: Groups, x: View, weights: View, dtype: DType, init: Value | None = None
) -> View:
    """Multiply each group's rows by its own matrix. Rows of no group are `init`'s, or undefined."""
    first, (_, k, n) = len(b.ops), weights.shape
    loops = groups.loops | {"n": n}
    sums = at(b.new(tuple(loops.values()), x.dtype.accumulator), loops)
    b.contract(loops | {"k": k}, groups.along(x, 0, "k"), at(weights, "gkn"), sums)
    result = b.new((x.shape[0], n), dtype)
    b.generic(loops, lambda total: total, [sums], groups.along(result, 0, "n"), init=init)
    groups.bind(b, first)
    return result


def _over_rows(b: Builder, groups: Groups, lhs: View, rhs: View, dtype: DType) -> View:
    """Sum over each group's own columns of `lhs` and rows of `rhs`, as a weight's gradient does."""
    first, loops = len(b.ops), groups.loops | {"m": lhs.shape[0], "n": rhs.shape[1]}
    sums = b.new([loops[name] for name in "gmn"], lhs.dtype.accumulator)
    b.contract(loops, groups.along(lhs, 1, "m"), groups.along(rhs, 0, "n"), at(sums, "gmn"))
    groups.bind(b, first)
    return b.cast(sums, dtype)
