"""Operators that move data. Most are views; joining and padding write a new value."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from npucc.compiler.frontend.builder import Builder, Unsupported
from npucc.compiler.frontend.ops.registry import ResultType, aten, axes_of, axis_of, lowers
from npucc.ir.view import View, memory_order


@lowers(aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)
def same(b: Builder, result: ResultType, x: View) -> View:
    return x


@lowers(aten._assert_tensor_metadata.default)
def checked_by_export(b: Builder, result: None, *arguments: object) -> None:
    return None


@lowers(
    aten.view.default,
    aten.view_copy.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def reshape(b: Builder, result: ResultType, x: View, _: object) -> View:
    return b.reshape(x, result.shape)


@lowers(aten.permute.default, aten.permute_copy.default)
def permute(b: Builder, result: ResultType, x: View, dims: Sequence[int]) -> View:
    return x.permute([axis_of(dim, x.rank) for dim in dims])


@lowers(aten.expand.default)
def expand(b: Builder, result: ResultType, x: View, size: object) -> View:
    return x.expand(result.shape)


@lowers(aten.slice.Tensor)
def slice_(
    b: Builder, result: ResultType, x: View, dim: int, start: int | None, end: int | None, step: int
) -> View:
    axis = axis_of(dim, x.rank)
    positions = range(x.shape[axis])[start:end:step]
    return x.slice(axis, positions.start, len(positions), step)


@lowers(aten.select.int)
def select(b: Builder, result: ResultType, x: View, dim: int, index: int) -> View:
    axis = axis_of(dim, x.rank)
    return x.select(axis, index % x.shape[axis])


@lowers(aten.split_with_sizes.default)
def split(b: Builder, result: ResultType, x: View, sizes: Sequence[int], dim: int) -> list[View]:
    starts = accumulate(sizes, initial=0)
    return [x.slice(axis_of(dim, x.rank), *part) for part in zip(starts, sizes, strict=False)]


@lowers(aten.flip.default)
def flip(b: Builder, result: ResultType, x: View, dims: Sequence[int]) -> View:
    for axis in axes_of(dims, x.rank) if dims else ():
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers(aten.cat.default)
def cat(b: Builder, result: ResultType, tensors: Sequence[View], dim: int) -> View:
    if parts := [tensor for tensor in tensors if tensor.size]:
        return b.joined(parts, axis_of(dim, len(result.shape)), result.dtype)
    return b.full(result.shape, 0, result.dtype)


@lowers(aten.repeat.default)
def repeat(b: Builder, result: ResultType, x: View, counts: Sequence[int]) -> View:
    x = x.expand((*[1] * (len(counts) - x.rank), *x.shape))
    shape = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
    for axis in range(0, len(shape), 2):
        x = x.unsqueeze(axis)
    return b.reshape(x.expand(shape), result.shape)


@lowers(aten.unfold.default)
def unfold(b: Builder, result: ResultType, x: View, dim: int, size: int, step: int) -> View:
    axis, strides = axis_of(dim, x.rank), list(x.strides)
    if not strides:
        return x.expand(result.shape)
    strides.append(strides[axis])
    strides[axis] *= step
    return replace(x, shape=result.shape, strides=tuple(strides))


@lowers(aten.diagonal.default)
def diagonal(b: Builder, result: ResultType, x: View, offset: int, dim1: int, dim2: int) -> View:
    down, across = axis_of(dim1, x.rank), axis_of(dim2, x.rank)
    x = x.permute([*(axis for axis in range(x.rank) if axis not in (down, across)), down, across])
    rows, columns = x.shape[-2] - max(-offset, 0), x.shape[-1] - max(offset, 0)
    start = x.offset + max(-offset, 0) * x.strides[-2] + max(offset, 0) * x.strides[-1]
    shape = (*x.shape[:-2], max(min(rows, columns), 0))
    return View(x.value, start, shape, (*x.strides[:-2], sum(x.strides[-2:])))


@lowers(aten.as_strided.default, aten.as_strided_copy.default)
def strided(b: Builder, result: ResultType, x: View, *where: Any) -> View:
    flat, _, part = _as_stored(b, result, x, *where)
    return part(flat)


@lowers(aten.as_strided_scatter.default)
def strided_scatter(b: Builder, result: ResultType, x: View, source: View, *where: Any) -> View:
    flat, order, part = _as_stored(b, result, x, *where)
    stored = b.reshape(b.replace_part(flat, part, source), x.permute(order).shape)
    return stored.permute([order.index(axis) for axis in range(x.rank)])


def _as_stored(
    b: Builder,
    result: ResultType,
    x: View,
    size: Sequence[int],
    strides: Sequence[int],
    at: int | None,
) -> tuple[View, Sequence[int], Callable[[View], View]]:
    """Return `x` as one axis in PyTorch's memory order, that order, and the part that the strides
    pick.
    """
    example = result.arguments[0]
    order = memory_order(example.stride())
    start = 0 if at is None else at - example.storage_offset()
    last = start + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))
    if 0 not in size and not (
        example.permute(order).is_contiguous() and 0 <= start <= last < x.size
    ):
        raise Unsupported("reaching memory outside its tensor")

    def part(flat: View) -> View:
        (unit,) = flat.strides
        steps = tuple(stride * unit for stride in strides)
        return View(flat.value, flat.offset + start * unit, tuple(size), steps)

    return b.reshape(x.permute(order), [x.size]), order, part


def replacement(part: Callable[..., View], operator: Any) -> None:
    """Register an operator that gives its tensor with the view `part` of it replaced."""

    @lowers(operator)
    def lowering(b: Builder, result: ResultType, x: View, source: View, *where: Any) -> View:
        return b.replace_part(x, lambda whole: part(b, result, whole, *where), source)


replacement(slice_, aten.slice_scatter.default)
replacement(select, aten.select_scatter.default)
replacement(diagonal, aten.diagonal_scatter.default)
