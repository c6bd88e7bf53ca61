"""Operators that move data. Most are views; joining and padding write a new value."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from npucc.compiler.frontend.builder import Builder, at, axis_loops, order_like
from npucc.compiler.frontend.ops.registry import Result, aten, axes_of, axis_of, lowers
from npucc.compiler.frontend.scalars import Number
from npucc.ir.affine import Affine
from npucc.ir.view import View


@lowers(aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)
def same(b: Builder, result: Result, x: View) -> View:
    return x


@lowers(aten._assert_tensor_metadata.default)
def checked_by_export(b: Builder, result: None, *arguments: object) -> None:
    return None


@lowers(
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def reshape(b: Builder, result: Result, x: View, _: object) -> View:
    return b.reshape(x, result.shape)


@lowers(aten.permute.default)
def permute(b: Builder, result: Result, x: View, dims: Sequence[int]) -> View:
    return x.permute([axis_of(dim, x.rank) for dim in dims])


@lowers(aten.expand.default)
def expand(b: Builder, result: Result, x: View, size: object) -> View:
    return x.expand(result.shape)


@lowers(aten.slice.Tensor)
def slice_(
    b: Builder, result: Result, x: View, dim: int, start: int | None, end: int | None, step: int
) -> View:
    axis = axis_of(dim, x.rank)
    positions = range(x.shape[axis])[start:end:step]
    return x.slice(axis, positions.start, len(positions), step)


@lowers(aten.select.int)
def select(b: Builder, result: Result, x: View, dim: int, index: int) -> View:
    axis = axis_of(dim, x.rank)
    return x.select(axis, index % x.shape[axis])


@lowers(aten.split_with_sizes.default)
def split(b: Builder, result: Result, x: View, sizes: Sequence[int], dim: int) -> list[View]:
    starts = accumulate(sizes, initial=0)
    return [x.slice(axis_of(dim, x.rank), *part) for part in zip(starts, sizes, strict=False)]


@lowers(aten.flip.default)
def flip(b: Builder, result: Result, x: View, dims: Sequence[int]) -> View:
    for axis in axes_of(dims, x.rank) if dims else ():
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers(aten.cat.default)
def cat(b: Builder, result: Result, tensors: Sequence[View], dim: int) -> View:
    parts = [tensor for tensor in tensors if tensor.size]
    if not parts:
        return b.full(result.shape, 0, result.dtype)
    axis, start = axis_of(dim, len(result.shape)), 0
    order = order_like(*parts)
    whole: View | None = None
    for part in parts:
        grown = b.new(result.shape, result.dtype, order)
        written = b.update(whole, grown.slice(axis, start, part.shape[axis]), part)
        whole, start = replace(grown, value=written.value), start + part.shape[axis]
    assert whole is not None
    return whole


@lowers(aten.constant_pad_nd.default)
def pad(b: Builder, result: Result, x: View, widths: Sequence[int], value: Number) -> View:
    if x.size == 0:
        return b.full(result.shape, value, result.dtype)
    loops = axis_loops(result.shape)
    before = [*[0] * (x.rank - len(widths) // 2), *widths[-2::-2]]
    source = at(x, [Affine.of(loop) - n for loop, n in zip(loops, before, strict=True)], value)
    output = b.new(result.shape, x.dtype, order_like(x))
    return b.generic(loops, lambda element: element, [source], at(output, loops))
