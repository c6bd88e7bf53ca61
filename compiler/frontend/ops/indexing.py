"""Operators whose addresses depend on data."""

from dataclasses import replace

from npucc.compiler.frontend.builder import Builder, at, axis_loops, order_like
from npucc.compiler.frontend.ops.registry import Result, aten, axis_of, lowers
from npucc.compiler.frontend.scalars import Number
from npucc.ir.graph import Access, Lookup
from npucc.ir.scalar import Combiner
from npucc.ir.view import View


def _at_least_1d(view: View) -> View:
    return view if view.rank else view.unsqueeze(0)


def _picked(table: View, axis: int, indices: View) -> Access:
    """table[i0, ..., indices[i0, i1, ...], ...], over the axis loops of `indices`."""
    loops = list(axis_loops(indices.shape))
    lookup = Lookup(at(indices, loops), table.strides[axis], table.shape[axis])
    return replace(at(table.select(axis, 0), loops[:axis] + loops[axis + 1 :]), lookup=lookup)


@lowers(aten.embedding.default)
def embedding(b: Builder, result: Result, table: View, ids: View, *for_gradients: object) -> View:
    return b.gather(table, 0, ids)


@lowers(aten.index_select.default)
def index_select(b: Builder, result: Result, x: View, dim: int, indices: View) -> View:
    picked = b.gather(_at_least_1d(x), axis_of(dim, x.rank), _at_least_1d(indices))
    return b.reshape(picked, result.shape)


@lowers(aten.gather.default)
def gather(
    b: Builder, result: Result, x: View, dim: int, indices: View, *, sparse_grad: bool
) -> View:
    if indices.size == 0:
        return b.full(result.shape, 0, result.dtype)
    indices = _at_least_1d(indices)
    loops = axis_loops(indices.shape)
    source = _picked(_at_least_1d(x), axis_of(dim, x.rank), indices)
    output = at(b.new(indices.shape, x.dtype), loops)
    return b.reshape(b.generic(loops, lambda element: element, [source], output), result.shape)


def scatter(
    b: Builder, base: View, axis: int, indices: View, source: View, combiner: Combiner | None
) -> View:
    """`base` with base[..., indices[i], ...] set to source[i], or merged with it."""
    if indices.size == 0:
        return base
    shape = base.shape
    base, indices, source = (_at_least_1d(each) for each in (base, indices, source))
    order = order_like(base)
    init = base if base.is_dense(order) else b.copy(base, order)
    target, loops = b.new(base.shape, base.dtype, order), axis_loops(indices.shape)
    output = _picked(target, axis, indices)
    b.generic(loops, lambda element: element, [at(source, loops)], output, combiner, init.value)
    return b.reshape(target, shape)


@lowers(aten.scatter_add.default)
def scatter_add(b: Builder, result: Result, x: View, dim: int, indices: View, source: View) -> View:
    return scatter(b, x, axis_of(dim, x.rank), indices, source, Combiner.ADD)


@lowers(aten.index_add.default)
def index_add(
    b: Builder, result: Result, x: View, dim: int, indices: View, source: View, *, alpha: Number
) -> View:
    axis, source = axis_of(dim, x.rank), _at_least_1d(source)
    if alpha != 1:
        source = b.pointwise(lambda element: element * alpha, source, dtype=source.dtype)
    along_axis = b.reshape(indices, (indices.size, *[1] * (source.rank - axis - 1)))
    return scatter(b, x, axis, along_axis.expand(source.shape), source, Combiner.ADD)
