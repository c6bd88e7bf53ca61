"""Which data does a block of iterations touch? Tiling and fusion both ask this one question."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any

from npucc.ir.affine import Affine
from npucc.ir.graph import Access
from npucc.ir.view import Value

_NEAR_BYTES = 32  # elements this close share a burst of any DRAM


@dataclass(frozen=True, slots=True)
class BoxAxis:
    coord: Affine  # a lone loop, unless the axis is a window
    limit: int
    stride: int  # elements
    is_window: bool = False  # its loops overlap one another, or it reaches into padding
    is_dense: bool = False  # a tile takes in the positions between those that are touched
    halo: int = 0  # further positions that a tile takes in, beyond the last one

    @property
    def step(self) -> int:
        """The distance between the positions in a tile."""
        if self.is_dense:
            return 1
        return gcd(*(coefficient for _, coefficient in self.coord.terms)) or 1

    def size(self, tiles: Mapping[str, Any]) -> Any:
        """Count the positions under a block with these sizes, which may be numbers or arrays."""
        terms = self.coord.terms
        if len(terms) == 1 and not (self.is_dense or self.halo):  # as nearly all are
            return tiles[terms[0][0]]
        step = self.step
        reach = sum(abs(c) // step * (tiles[loop] - 1) for loop, c in self.coord.terms)
        return 1 + reach + self.halo


@dataclass(frozen=True)
class Box:
    """An access in normal form: accesses with equal boxes touch the same elements in step."""

    value: Value
    offset: int
    axes: tuple[BoxAxis, ...]  # slowest in memory first
    fill: int = 0
    indices: Box | None = None
    index_stride: int = 0
    index_limit: int = 0

    def __hash__(self) -> int:
        return hash((self.value.name, self.offset))  # the search looks boxes up all the time

    @cached_property
    def loops(self) -> frozenset[str]:
        return frozenset(loop for axis in self.axes for loop in axis.coord.variables)

    @cached_property
    def is_plain(self) -> bool:
        return self.indices is None and not any(axis.is_window for axis in self.axes)

    @property
    def is_whole(self) -> bool:
        """Whether it visits each element of its value exactly once."""
        size = 1
        for axis in reversed(self.axes):
            if axis.stride != size:
                return False
            size *= axis.limit
        return self.is_plain and self.offset == 0 and size == self.value.size

    def in_whole_runs(self) -> Box:
        """Widen a load to all that it spans, if its fastest axis skips or runs backwards."""
        if not self.axes or self.indices:
            return self
        last = self.axes[-1]
        distance = last.stride * last.step
        if distance == 1 or not 0 < abs(distance) * self.value.dtype.size_bytes <= _NEAR_BYTES:
            return self
        if last.is_window:
            return replace(self, axes=(*self.axes[:-1], replace(last, is_dense=last.stride == 1)))
        span = last.stride * (last.limit - 1)
        coord = last.coord * last.stride - min(span, 0)
        dense = BoxAxis(coord, abs(span) + 1, 1, is_window=True, is_dense=True)
        return replace(self, offset=self.offset + min(span, 0), axes=(*self.axes[:-1], dense))

    def sliding_axis(self, loop: str) -> tuple[int, int] | None:
        """Return the window that `loop` alone moves forwards, and by how many positions an
        iteration.
        """
        moved = [n for n, axis in enumerate(self.axes) if loop in axis.coord.variables]
        if len(moved) != 1 or not (axis := self.axes[moved[0]]).is_window:
            return None
        slopes = dict(axis.coord.terms)
        return (moved[0], slopes[loop] // axis.step) if min(slopes.values()) > 0 else None

    def tile_strides(self, tiles: Mapping[str, int]) -> tuple[int, ...]:
        """Return, for each axis, its stride in a dense tile."""
        strides, stride = [], 1
        for axis in reversed(self.axes):
            strides.append(stride)
            stride *= axis.size(tiles)
        return tuple(reversed(strides))

    def loop_strides(self, tiles: Mapping[str, int]) -> dict[str, int]:
        """Return, for each loop, how far one iteration moves in a dense tile."""
        pairs = zip(self.axes, self.tile_strides(tiles), strict=True)
        strides: dict[str, int] = {}
        for axis, stride in pairs:
            for loop, coefficient in axis.coord.terms:
                strides[loop] = strides.get(loop, 0) + coefficient // axis.step * stride
        return strides


def box_of(access: Access, extents: Mapping[str, int]) -> Box:
    view, lookup = access.view, access.lookup
    offset = view.offset
    strides: dict[str, int] = {}
    axes: list[BoxAxis] = []
    is_padded = False
    for size, stride, written in zip(view.shape, view.strides, access.coords, strict=True):
        coord = Affine(written.constant, tuple(t for t in written.terms if extents[t[0]] > 1))
        lowest, highest = coord.bounds(extents)
        leaves_view = lowest < 0 or highest >= size
        is_padded |= leaves_view
        if leaves_view or (stride and _overlaps(coord, extents)):
            axes.append(BoxAxis(coord, size, stride, is_window=True))
            continue
        offset += coord.constant * stride
        for loop, coefficient in coord.terms:
            strides[loop] = strides.get(loop, 0) + coefficient * stride
    strides = {loop: stride for loop, stride in strides.items() if stride}
    indices = box_of(lookup.indices, extents) if lookup else None
    if indices:
        strides = {axis.coord.variables[0]: 0 for axis in indices.axes} | strides
    axes += [BoxAxis(Affine.of(loop), extents[loop], stride) for loop, stride in strides.items()]
    index_stride, index_limit = (lookup.stride, lookup.limit) if lookup else (0, 0)
    axes.sort(key=lambda axis: -abs(axis.stride or index_stride))
    fill = access.fill if is_padded else 0
    return Box(view.value, offset, tuple(axes), fill, indices, index_stride, index_limit)


def _overlaps(coord: Affine, extents: Mapping[str, int]) -> bool:
    """Return whether two iterations may reach the same position."""
    span = 0
    for loop, coefficient in sorted(coord.terms, key=lambda term: abs(term[1])):
        if abs(coefficient) <= span:
            return True
        span += abs(coefficient) * (extents[loop] - 1)
    return False
