"""Operators whose addresses depend on data. An index out of range faults in the DMA."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

import numpy as np

from npucc.compiler.frontend.builder import Builder, Position, Unsupported, at, axis_loops
from npucc.compiler.frontend.ops.registry import ResultType, aten, axis_of, lowers
from npucc.compiler.frontend.scalars import Number, Scalar, select
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access, Lookup
from npucc.ir.scalar import Combiner
from npucc.ir.view import Value, View

_COMBINERS = {
    "sum": Combiner.ADD,
    "add": Combiner.ADD,
    "mean": Combiner.ADD,
    "prod": Combiner.MUL,
    "multiply": Combiner.MUL,
    "amax": Combiner.MAX,
    "amin": Combiner.MIN,
}


def at_least_1d(view: View) -> View:
    return view if view.rank else view.unsqueeze(0)


@dataclass(frozen=True)
class Picks:
    """The elements of a table that index tensors choose along some axes, and positions along the
    rest.

    Each index tensor has the shape of what is picked, which it may reach by broadcasting.
    """

    shape: tuple[int, ...]
    indices: dict[int, View]  # by the table's axis
    follows: dict[int, int]  # for each other axis of the table, the axis of `shape` that it follows
    wraps: bool = False  # negative indices count from the end

    @staticmethod
    def along(table: View, axis: int, indices: View) -> "Picks":
        """Pick table[i0, ..., indices[i0, i1, ...], ...]."""
        indices = at_least_1d(indices)
        follows = {other: other for other in range(table.rank) if other != axis}
        return Picks(indices.shape, {axis: indices}, follows)

    @staticmethod
    def slices(b: Builder, table: View, axis: int, indices: View) -> "Picks":
        """Pick table[..., indices, ...], for a list of indices."""
        shape = at_least_1d(table).shape
        column = b.reshape(indices, (indices.size, *[1] * (len(shape) - axis - 1)))
        return Picks.along(
            table, axis, column.expand((*shape[:axis], indices.size, *shape[axis + 1 :]))
        )

    @staticmethod
    def advanced(table: View, indices: Sequence[View | None]) -> "Picks":
        """Pick table[indices[0], indices[1], ...], by numpy's rules."""
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (DType.BOOL, DType.U8) for index in given.values()):
            raise Unsupported("with a mask as an index")
        common = np.broadcast_shapes(*(index.shape for index in given.values()))
        others = [axis for axis in range(table.rank) if axis not in given]
        first = min(given) if max(given) - min(given) < len(given) else 0
        sizes = [table.shape[axis] for axis in others]
        shape = (*sizes[:first], *common, *sizes[first:])
        for _ in sizes[first:]:
            given = {axis: index.unsqueeze(index.rank) for axis, index in given.items()}
        follows = {axis: n if n < first else n + len(common) for n, axis in enumerate(others)}
        return Picks(shape, {a: index.expand(shape) for a, index in given.items()}, follows, True)

    def access(self, b: Builder, table: View) -> Access:
        table, loops = at_least_1d(table), list(axis_loops(self.shape))
        if 0 in (table.shape[axis] for axis in self.indices) and 0 not in self.shape:
            raise Unsupported("into an axis of size 0")
        indices, stride, limit = self._flat_indices(b, table)
        for axis in sorted(self.indices, reverse=True):
            table = table.select(axis, 0)
        access = at(table, [loops[self.follows[axis]] for axis in sorted(self.follows)])
        return replace(access, lookup=Lookup(at(indices, loops), stride, limit))

    def _flat_indices(self, b: Builder, table: View) -> tuple[View, int, int]:
        """Return one index tensor for all axes, with its stride and limit."""
        sizes = [table.shape[axis] for axis in self.indices]
        strides = [table.strides[axis] for axis in self.indices]
        if len(sizes) == 1 and not self.wraps:
            return next(iter(self.indices.values())), strides[0], sizes[0]
        unit = strides[0] if len(sizes) == 1 else gcd(*strides)
        weights = [stride // unit if unit else 0 for stride in strides] if len(sizes) > 1 else [1]

        def flat(*indices: Scalar) -> Scalar:
            wrapped = list(map(_from_the_end, indices, sizes))
            if len(wrapped) == 1:
                return wrapped[0]
            first, *rest = (i.to(DType.I64) * w for i, w in zip(wrapped, weights, strict=True))
            total = sum(rest, first)
            for index, size in zip(wrapped, sizes, strict=True):
                total = select((index < 0) | (index >= size), -1, total)  # so that it faults
            return total

        compact = [_without_broadcast(index) for index in self.indices.values()]
        indices = b.pointwise(flat, *compact, dtype=DType.I64).expand(self.shape)
        return indices, unit, 1 + sum(w * (n - 1) for w, n in zip(weights, sizes, strict=True))

    def as_view(self, b: Builder, table: View) -> View | None:
        """Express the picks as a view, if they allow it.

        Indices that are ranges, as in the masks of transformers, need no gather.
        """
        offset, strides = table.offset, [0] * len(self.shape)
        for axis, followed in self.follows.items():
            strides[followed] = table.strides[axis]
        for axis, index in self.indices.items():
            known = b.known_integers(_without_broadcast(index)) if index.size else None
            if known is None or known.min() < 0 or known.max() >= table.shape[axis]:
                return None
            offset += int(known.flat[0]) * table.strides[axis]
            for along in range(known.ndim):
                steps = np.unique(np.diff(known, axis=along))
                if len(steps) > 1:
                    return None
                strides[along] += int(steps.sum()) * table.strides[axis]
        return View(table.value, offset, self.shape, tuple(strides))

    def read(self, b: Builder, table: View, order: Sequence[int] | None = None) -> View:
        if len(self.indices) > 1 and any(table.strides[axis] < 0 for axis in self.indices):
            table = b.copy(table)  # a flat index cannot be negative
        loops = axis_loops(self.shape)
        output = at(b.new(self.shape, table.dtype, order), loops)
        return b.generic(loops, lambda element: element, [self.access(b, table)], output)

    def write(self, b: Builder, table: View, source: View, combiner: Combiner | None) -> View:
        """Return `table` with the picked elements set to those of `source`, or merged with them.

        Where several may meet in one element, 16-bit sums and products are rounded only once.
        """
        loops, wide = axis_loops(self.shape), table.dtype.compute
        if (
            combiner in (Combiner.ADD, Combiner.MUL)
            and wide is not table.dtype
            and self.may_repeat(b)
        ):
            return b.cast(self.write(b, b.cast(table, wide), source, combiner), table.dtype)

        def write(target: View, init: Value) -> View:
            output = self.access(b, target)
            return b.generic(loops, lambda x: x, [at(source, loops)], output, combiner, init)

        return table if 0 in self.shape else b.edit(table, write)

    def may_repeat(self, b: Builder) -> bool:
        """Tell whether one element of the table may be picked twice."""
        free = [axis for axis in range(len(self.shape)) if axis not in self.follows.values()]
        count = prod(self.shape[axis] for axis in free)
        for index in map(_without_broadcast, self.indices.values()):
            is_list = index.size == count == prod(index.shape[axis] for axis in free)
            known = b.known_integers(index) if is_list and count > 1 else None
            if known is not None and known.min() >= 0 and len(np.unique(known)) == count:
                return False
        return count > 1

    def spread(self, b: Builder, number: View | Number, dtype: DType) -> View:
        """Return one number for every picked element."""
        return b.pointwise(lambda x: x, number, dtype=dtype).expand(self.shape)


def _from_the_end(index: Scalar, size: int) -> Scalar:
    """Let negative indices count from the end.

    An index that is out of range stays as it is, for the error to name it.
    """
    return select((index < 0) & (index >= -size), index + size, index)


def _without_broadcast(view: View) -> View:
    for axis, stride in enumerate(view.strides):
        if stride == 0 and view.shape[axis]:
            view = view.slice(axis, 0, 1)
    return view


@lowers(aten.embedding.default)
def embedding(
    b: Builder, result: ResultType, table: View, ids: View, *for_gradients: object
) -> View:
    return replace(Picks.advanced(table, [ids]), wraps=False).read(b, table)


@lowers(aten.embedding_dense_backward.default)
def embedding_gradient(
    b: Builder,
    result: ResultType,
    gradient: View,
    ids: View,
    rows: int,
    padding_id: int,
    scales: bool,
) -> View:
    """Scatter by the ids themselves, which can share the forward pass's one-hot matrix."""
    inner = gradient.dtype.compute
    zeros, shares = b.full(result.shape, 0, inner), b.cast(gradient, inner)
    picks = replace(Picks.advanced(zeros, [ids]), wraps=False)
    if scales:
        counts = picks.write(b, zeros, picks.spread(b, 1, inner), Combiner.ADD)
        shares = b.pointwise(lambda g, count: g / count, shares, picks.read(b, counts), dtype=inner)
    sums = picks.write(b, zeros, shares, Combiner.ADD)
    if padding_id >= 0:
        sums = b.pointwise(
            lambda row, total: select(row.eq(padding_id), 0.0, total),
            Position(0),
            sums,
            dtype=inner,
        )
    return b.cast(sums, result.dtype)


@lowers(aten.index_select.default)
def index_select(b: Builder, result: ResultType, x: View, dim: int, indices: View) -> View:
    return b.reshape(Picks.slices(b, x, axis_of(dim, x.rank), indices).read(b, x), result.shape)


@lowers(aten.gather.default)
def gather(
    b: Builder, result: ResultType, x: View, dim: int, indices: View, *, sparse_grad: bool
) -> View:
    if indices.size == 0:
        return b.full(result.shape, 0, result.dtype)
    return b.reshape(Picks.along(x, axis_of(dim, x.rank), indices).read(b, x), result.shape)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Builder, result: ResultType, x: View, indices: Sequence[View | None]) -> View:
    picks = Picks.advanced(x, indices)
    return picks.as_view(b, x) or picks.read(b, x)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    b: Builder,
    result: ResultType,
    x: View,
    indices: Sequence[View | None],
    values: View,
    adds: bool,
) -> View:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype is DType.BOOL:
        return _put_by_mask(b, x, *given[0], values, adds)
    picks = Picks.advanced(x, indices)
    while values.rank > len(picks.shape):
        values = values.select(0, 0)
    return picks.write(b, x, values.expand(picks.shape), Combiner.ADD if adds else None)


def _put_by_mask(b: Builder, x: View, axis: int, mask: View, values: View, adds: bool) -> View:
    """Lower x[..., mask, ...] = values, where all chosen places get the same values."""
    after = x.rank - axis - mask.rank
    if values.rank > after:
        here = values.rank - after - 1
        if values.shape[here] != 1:
            raise Unsupported("with a value for each place that a mask chooses")
        leading = values.shape[max(here - axis, 0) : here]
        values = b.reshape(values, (*leading, *[1] * mask.rank, *values.shape[here + 1 :]))

    def put(old: Scalar, is_chosen: Scalar, new: Scalar) -> Scalar:
        return select(is_chosen, old + new if adds else new, old)

    return b.pointwise(put, x, b.reshape(mask, (*mask.shape, *[1] * after)), values, dtype=x.dtype)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    b: Builder,
    result: ResultType,
    x: View,
    dim: int,
    indices: View,
    source: View | Number,
    *,
    reduce: str = "",
) -> View:
    picks = Picks.along(x, axis_of(dim, x.rank), indices)
    source = at_least_1d(source) if isinstance(source, View) else picks.spread(b, source, x.dtype)
    return picks.write(b, x, source, _COMBINERS.get(reduce))


@lowers(aten.scatter_add.default)
def scatter_add(
    b: Builder, result: ResultType, x: View, dim: int, indices: View, source: View
) -> View:
    return scatter(b, result, x, dim, indices, source, reduce="add")


@lowers(aten.index_add.default)
def index_add(
    b: Builder, result: ResultType, x: View, dim: int, indices: View, source: View, *, alpha: Number
) -> View:
    if alpha != 1:
        source = b.pointwise(lambda element: element * alpha, source, dtype=source.dtype)
    picks = Picks.slices(b, x, axis_of(dim, x.rank), indices)
    return picks.write(b, x, at_least_1d(source), Combiner.ADD)


@lowers(aten.index_copy.default)
def index_copy(
    b: Builder, result: ResultType, x: View, dim: int, indices: View, source: View
) -> View:
    return Picks.slices(b, x, axis_of(dim, x.rank), indices).write(b, x, at_least_1d(source), None)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(
    b: Builder, result: ResultType, x: View, dim: int, indices: View, value: View | Number
) -> View:
    picks = replace(Picks.slices(b, x, axis_of(dim, x.rank), indices), wraps=True)
    return picks.write(b, x, picks.spread(b, value, x.dtype), None)


@lowers(aten.one_hot.default)
def one_hot(b: Builder, result: ResultType, ids: View, classes: int) -> View:
    """Make one-hot rows by a scatter, so that an id out of range is an error."""
    zeros = b.full(result.shape, 0, result.dtype)
    return scatter(b, result, zeros, -1, ids.unsqueeze(ids.rank), 1)


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    b: Builder,
    result: ResultType,
    x: View,
    dim: int,
    indices: View,
    source: View,
    reduce: str,
    *,
    include_self: bool,
) -> View:
    picks = Picks.along(x, axis_of(dim, x.rank), indices)
    return _reduced_into(b, x, picks, at_least_1d(source), reduce, include_self)


@lowers(aten.index_reduce.default)
def index_reduce(
    b: Builder,
    result: ResultType,
    x: View,
    dim: int,
    indices: View,
    source: View,
    reduce: str,
    *,
    include_self: bool,
) -> View:
    picks = Picks.slices(b, x, axis_of(dim, x.rank), indices)
    return _reduced_into(b, x, picks, at_least_1d(source), reduce, include_self)


def _reduced_into(
    b: Builder, x: View, picks: Picks, source: View, reduce: str, include_self: bool
) -> View:
    combiner, dtype = _COMBINERS[reduce], x.dtype
    if reduce == "mean" and dtype.is_float:  # the sum may overflow where the mean does not
        x = b.cast(x, dtype.compute)
    if not include_self:
        x = picks.write(b, x, picks.spread(b, combiner.identity(dtype), dtype), None)
    totals = picks.write(b, x, source, combiner)
    if reduce != "mean":
        return totals
    start = b.full(x.shape, int(include_self), DType.I32)
    counts = picks.write(b, start, picks.spread(b, 1, DType.I32), Combiner.ADD)

    def mean(total: Scalar, count: Scalar) -> Scalar:
        count = select(count.eq(0), 1, count)
        return total / count if dtype.is_float else total // count

    return b.pointwise(mean, totals, counts, dtype=dtype)
