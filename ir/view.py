"""Tensor values, and views of them: every movement of data that is only index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from npucc.ir.dtypes import DType
from npucc.ir.space import Space


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Return the axes from slowest to fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


@dataclass(frozen=True, slots=True)
class Value:
    """An immutable tensor, stored row-major. Its name is unique in its graph."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    space: Space = Space.DRAM  # inputs, outputs and constants are always in DRAM

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.size_bytes


@dataclass(frozen=True, slots=True)
class View:
    """A strided window on a value.

    Element (i, j, ...) is element offset + i * strides[0] + j * strides[1] ... of the value.
    """

    value: Value
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(value: Value) -> View:
        return View(value, 0, value.shape, row_major_strides(value.shape))

    @staticmethod
    def laid_out(name: str, shape: Sequence[int], dtype: DType, order: Sequence[int]) -> View:
        """Make a new value, seen as `shape`, whose axes lie in memory in `order`."""
        value = Value(name, tuple(shape[axis] for axis in order), dtype)
        return View.of(value).permute([order.index(axis) for axis in range(len(shape))])

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def is_dense(self, order: Sequence[int]) -> bool:
        """Return whether this is the whole value, with its axes lying in memory in `order`."""
        ordered = self.permute(order)
        pairs = zip(ordered.shape, ordered.strides, row_major_strides(ordered.shape), strict=True)
        is_whole = self.offset == 0 and self.size == self.value.size
        return is_whole and all(size <= 1 or stride == dense for size, stride, dense in pairs)

    def permute(self, axes: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in axes))

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> View:
        """`count` elements along `axis`, from `start`; a negative step runs backwards."""
        stride, step = self.strides[axis], step if count > 1 else 1
        return self._splice(axis, 1, (count,), (stride * step,), start * stride)

    def select(self, axis: int, position: int) -> View:
        return self._splice(axis, 1, (), (), position * self.strides[axis])

    def unsqueeze(self, axis: int) -> View:
        return self._splice(axis, 0, (1,), (0,))

    def split_axis(self, axis: int, outer_size: int) -> View:
        inner_size, stride = self.shape[axis] // outer_size, self.strides[axis]
        return self._splice(axis, 1, (outer_size, inner_size), (inner_size * stride, stride))

    def expand(self, shape: Sequence[int]) -> View:
        """Broadcast, as numpy does."""
        added = len(shape) - self.rank
        own = zip(self.shape, self.strides, strict=True)
        strides = (0,) * added + tuple(0 if size == 1 else stride for size, stride in own)
        return replace(self, shape=tuple(shape), strides=strides)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """Return the same elements in row-major order under `shape`, or None if strides cannot say
        so.
        """
        if self.size == 0:
            return replace(self, shape=tuple(shape), strides=row_major_strides(shape))
        runs: list[list[int]] = []  # [elements, stride] of each evenly spaced run, slowest first
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size > 1 and runs and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            elif size > 1:
                runs.append([size, stride])
        strides = []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            if left > size:
                runs.append([left // size, stride * size])
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def _splice(
        self, axis: int, count: int, sizes: tuple[int, ...], strides: tuple[int, ...], by: int = 0
    ) -> View:
        return View(
            self.value,
            self.offset + by,
            self.shape[:axis] + sizes + self.shape[axis + count :],
            self.strides[:axis] + strides + self.strides[axis + count :],
        )
