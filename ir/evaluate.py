"""The meaning of the graph level, in numpy. It folds constants, and is the value check's base."""

from collections.abc import Callable, Container, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache, reduce
from math import prod
from typing import Any

import numpy as np

from npucc.errors import Error
from npucc.ir import scalar
from npucc.ir.affine import Affine
from npucc.ir.box import Box, box_of
from npucc.ir.dtypes import DType
from npucc.ir.graph import ARGUMENT, ARGUMENTS, ENTRY, Bound, Generic, Graph, Kernel
from npucc.ir.products import skipping_zeros
from npucc.ir.view import Value, View, memory_order

Arrays = Mapping[Value, np.ndarray]
Convert = Callable[[np.ndarray, np.dtype], np.ndarray]
# Where `Arrays` keep the launch's arguments.
ARGUMENT_VALUE = Value(f"%{ARGUMENT}", (len(ARGUMENTS),), DType.I64)

_MOST_PADDING = 8  # a padded copy may have this many elements for each that is read


def evaluate_graph(graph: Graph, inputs: Sequence[np.ndarray]) -> dict[Value, np.ndarray]:
    """Compute every value of a graph. State that `inputs` leaves out has its initial content."""
    arrays = {}
    for value, load in graph.constants.items():
        if load is None:
            raise Error(f"'{value.name}' has no weights, so no values can be computed.")
        arrays[value] = load()
    initial = [port.initial() for port in graph.inputs[len(inputs) :] if port.initial]
    for port, array in zip(graph.inputs, [*inputs, *initial], strict=True):
        arrays[port.view.value] = stored_array(port.view, array)
    arrays[ARGUMENT_VALUE] = arguments_of(graph, inputs)
    named = {op.result.name: op.result for op in graph.ops()}
    loops = dict(zip(graph.loop_ranges(), graph.while_loops, strict=True))

    def run(numbers: range) -> None:
        number = numbers.start
        while number < numbers.stop:
            span = next((each for each in loops if each.start == number and each != numbers), None)
            if span is None:
                _evaluate_kernel(graph.kernels[number], arrays)
                number += 1
                continue
            pairs = [(named[each.inside], named[each.after]) for each in loops[span].carries]
            while arrays[pairs[-1][0]].all():
                run(span)
                arrays.update({inside: arrays[after] for inside, after in pairs})
            arrays.update({after: arrays[inside] for inside, after in pairs})
            number = span.stop

    run(range(len(graph.kernels)))
    return arrays


def _evaluate_kernel(kernel: Kernel, arrays: dict[Value, np.ndarray]) -> None:
    arrays.update({held: arrays[constant] for constant, held in kernel.prefetches})
    for op in kernel.stages:
        arrays[op.result] = evaluate_op(op, arrays)


def arguments_of(graph: Graph, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Give the launch's arguments, in the order of `ARGUMENTS`, as these inputs carry them."""
    values = dict.fromkeys(("", *(each.name for each in graph.sizes)), 0)
    for port, array in zip(graph.inputs, inputs, strict=False):
        values |= {name: size for name, size in zip(port.sizes, array.shape, strict=False) if name}
        if port.argument is not None:
            values[""] = array.item()
    return padded_to(np.array([*values.values()], np.int64), ARGUMENT_VALUE.shape)


def padded_to(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Put zeros after each axis that is shorter than its capacity."""
    if array.shape == tuple(shape):
        return array
    whole = np.zeros(shape, array.dtype)
    whole[*map(slice, array.shape)] = array
    return whole


def view_array(view: View, arrays: Arrays) -> np.ndarray:
    return _strided(arrays[view.value], view.offset, view.shape, view.strides)


def stored_array(view: View, array: np.ndarray) -> np.ndarray:
    """Lay the elements of a port's view out as its value holds them."""
    ordered = padded_to(array, view.shape).transpose(memory_order(view.strides))
    return np.asarray(ordered, order="C").reshape(view.value.shape)


def evaluate_op(op: Generic, arrays: Arrays) -> np.ndarray:
    return evaluate_nest(LoopNest(op), arrays)


def evaluate_nest(
    nest: "LoopNest", arrays: Arrays, in_float64: bool = False, convert: Convert = np.asarray
) -> np.ndarray:
    """Compute an op's result. `in_float64` takes every floating type for float64.

    `convert` may be a quicker way to give an array another type.
    """

    def widened(dtype: DType) -> DType:
        return DType.F64 if in_float64 and dtype.is_float else dtype

    nest = nest.within_bounds(arrays)
    op, dtype = nest.op, widened(nest.op.result.dtype)
    inputs = []
    for box in nest.inputs:
        own = widened(box.value.dtype)
        fill = scalar.from_literal(box.fill, own)
        inputs.append(nest.read(box, arrays[box.value], fill, arrays, own.compute.numpy, convert))
    with np.errstate(all="ignore"):
        if op.is_contraction:
            product = MatrixProduct(nest, *inputs)
            values = product.unfolded(product.multiply(dtype.compute, op.is_one_hot))
        else:
            body = _in_float64(op.body) if in_float64 else op.body
            (values,) = scalar.evaluate(body, inputs, nest.indices(arrays), convert)
            values = nest.reduce(op.combiner, values) if op.combiner else values
        if op.init:
            start = convert(arrays[op.init], dtype.numpy)
            return nest.write(convert(values, dtype.numpy), start, arrays, op.combiner)
        return nest.write(convert(values, dtype.numpy), 0, arrays)


@lru_cache(maxsize=1024)
def _in_float64(body: scalar.Body) -> scalar.Body:
    steps = (replace(s, dtype=DType.F64) if s.dtype.is_float else s for s in body.steps)
    return replace(body, steps=tuple(steps))


class LoopNest:
    """A loop nest moves an op's elements between tensors and arrays with an axis for each loop.

    Such an array has size 1 along the loops that do not move it.
    """

    def __init__(self, op: Generic) -> None:
        self.op, self.extents = op, dict(op.loops)
        self.shape = tuple(self.extents.values())
        self.inputs = [box_of(access, self.extents) for access in op.inputs]
        self.output = box_of(op.output, self.extents)
        kept = self.output.loops
        self.reduced = tuple(axis for axis, loop in enumerate(self.extents) if loop not in kept)
        self._is_live: dict[str, np.ndarray] = {}  # for each loop that is still ragged

    def within_bounds(self, arrays: Arrays) -> "LoopNest":
        """Give the nest of the points that the op's bounds leave. The others read as zeros."""
        if not self.op.bounds:
            return self
        nest, sizes = copy(self), dict[str, Any]()
        nest.extents, nest._is_live = dict(self.extents), {}
        # A table holds nothing beyond the bounds of its own loops.
        for bound in sorted(self.op.bounds, key=lambda each: (len(each.table_loops), each.loop)):
            size = nest._size(bound, arrays)
            sizes[bound.loop] = size = np.minimum(size, sizes.get(bound.loop, size))
            if bound.loop:
                longest = int(np.clip(size.max(), 2, self.extents[bound.loop]))
                nest.extents[bound.loop] = longest
                nest.shape = tuple(nest.extents.values())
            is_live = nest._positions(Affine.of(bound.loop or 0)) < size
            if not is_live.all():
                nest._is_live[bound.loop] = is_live
        return nest

    def _size(self, bound: Bound, arrays: Arrays) -> np.ndarray:
        numbers: dict[str, Any] = _arguments(arrays)
        if table := bound.table:
            box = box_of(table, dict(self.op.loops))
            numbers[ENTRY] = self.read(box, arrays[table.value], 0, arrays, DType.I64.numpy)
        size, factor = (
            each.constant + sum(c * numbers[name] for name, c in each.terms)
            for each in (bound.size, bound.factor)
        )
        return np.asarray(size * factor // bound.divisor)

    def live(self, loops: Container[str]) -> np.ndarray | None:
        """Say which points are within the bounds of these loops. None stands for all."""
        masks = [mask for loop, mask in self._is_live.items() if not loop or loop in loops]
        return reduce(np.logical_and, masks) if masks else None

    def written(self, arrays: Arrays) -> np.ndarray:
        """Say which elements of the result the op writes."""
        return self.write(np.ones((), bool), False, arrays)

    def indices(self, arrays: Arrays) -> list[np.ndarray]:
        """Give the values of the body's `index` steps."""
        given = {name: Affine(value) for name, value in _arguments(arrays).items()}
        return [self._positions(index.substitute(given)) for index in self.op.indices]

    def read(
        self,
        box: Box,
        stored: np.ndarray,
        fill: np.ndarray | int,
        arrays: Arrays,
        dtype: np.dtype,
        convert: Convert = np.asarray,
    ) -> np.ndarray:
        """Give the elements of `stored` that `box` touches. `arrays` has a lookup's indices."""
        elements = self._read(box, stored, fill, arrays, dtype, convert)
        is_live = self.live(box.loops)
        return elements if is_live is None else np.where(is_live, elements, np.zeros((), dtype))

    def _read(
        self,
        box: Box,
        stored: np.ndarray,
        fill: np.ndarray | int,
        arrays: Arrays,
        dtype: np.dtype,
        convert: Convert,
    ) -> np.ndarray:
        spans = [axis.coord.bounds(self.extents) for axis in box.axes]
        points = prod(self.extents[loop] for loop in box.loops)
        if box.indices or prod(high - low + 1 for low, high in spans) > _MOST_PADDING * points:
            is_inside = np.asarray(True)
            for axis in (each for each in box.axes if each.is_window):
                positions = self._positions(axis.coord)
                is_inside = is_inside & (positions >= 0) & (positions < axis.limit)
            addresses, flat = self.addresses(box, arrays), stored.reshape(-1)
            if is_inside.all():
                return convert(np.asarray(flat[addresses]), dtype)
            padded = np.append(convert(flat, dtype), np.asarray(fill).astype(dtype))
            return np.asarray(padded[np.where(is_inside, addresses, -1)])
        block = self._padded_block(box, spans, stored, fill, dtype, convert)
        starts, strides = [], dict.fromkeys(self.extents, 0)
        for axis, (low, _), pitch in zip(box.axes, spans, block.strides, strict=True):
            starts.append(slice(axis.coord.constant - low, None))
            for loop, coefficient in axis.coord.terms:
                strides[loop] += coefficient * pitch
        loops = box.loops
        shape = [extent if loop in loops else 1 for loop, extent in self.extents.items()]
        corner: Any = (*starts, ...)
        return np.lib.stride_tricks.as_strided(block[corner], shape, [*strides.values()])

    def _padded_block(
        self,
        box: Box,
        spans: Sequence[tuple[int, int]],
        stored: np.ndarray,
        fill: np.ndarray | int,
        dtype: np.dtype,
        convert: Convert,
    ) -> np.ndarray:
        """Give all the positions that the box's axes span, with `fill` outside the tensor."""
        offset, shape, places = box.offset, [], []
        for axis, (low, high) in zip(box.axes, spans, strict=True):
            first = max(low, 0)
            shape.append(max(min(high + 1, axis.limit) - first, 0))
            places.append(slice(first - low, first - low + shape[-1]))
            offset += first * axis.stride
        inside = _strided(stored, offset, shape, [axis.stride for axis in box.axes])
        inside = convert(inside, dtype)
        if shape == (whole := [high - low + 1 for low, high in spans]):
            return inside
        block = np.full(whole, np.asarray(fill).astype(dtype))
        block[tuple(places)] = inside
        return block

    def reduce(self, combiner: scalar.Combiner, values: np.ndarray) -> np.ndarray:
        """Merge the values along the loops that the output leaves out. Floats add in float64."""
        if not self.reduced:
            return values
        if (is_live := self.live(self.extents)) is not None:
            nothing = combiner.identity(DType.from_numpy(values.dtype))
            values = np.where(is_live, values, np.asarray(nothing, values.dtype))
        shape = [
            self.shape[axis] if axis in self.reduced else size
            for axis, size in enumerate(values.shape or [1] * len(self.shape))
        ]
        is_sum = combiner is scalar.Combiner.ADD and values.dtype.kind == "f"
        merged = combiner.ufunc.reduce(
            np.broadcast_to(values, shape), self.reduced, np.float64 if is_sum else None, None, True
        )
        return merged.astype(values.dtype, copy=False)

    def write(
        self,
        values: np.ndarray,
        start: np.ndarray | float,
        arrays: Arrays,
        combiner: scalar.Combiner | None = None,
    ) -> np.ndarray:
        """Give the op's result: a copy of `start`, into which the values are stored or merged."""
        box, shape = self.output, self.op.result.shape
        values = values.reshape(values.shape or [1] * len(self.shape))
        if not combiner:  # the last write stands
            for axis in self.reduced:
                values = values if values.shape[axis] == 1 else values.take([-1], axis)
        is_live = self.live(box.loops)
        is_all = box.is_whole and is_live is None and values.size == self.op.result.size
        if is_all and not combiner:
            loops = list(self.extents)
            order = [loops.index(axis.coord.variables[0]) for axis in box.axes]
            order += [axis for axis in range(len(loops)) if axis not in order]
            return np.asarray(values.transpose(order), order="C").reshape(shape)
        result = np.empty(shape, values.dtype)
        result[...] = start
        if box.is_plain:
            strides = {axis.coord.variables[0]: axis.stride for axis in box.axes}
            sizes = [extent if loop in strides else 1 for loop, extent in self.extents.items()]
            target = _strided(result, box.offset, sizes, [strides.get(n, 0) for n in self.extents])
            values = combiner.ufunc(target, values) if combiner else values
            target[...] = values if is_live is None else np.where(is_live, values, target)
            return result
        where, values = np.broadcast_arrays(self.addresses(box, arrays), values)
        if is_live is not None:
            where, values, is_live = np.broadcast_arrays(where, values, is_live)
            where, values = where[is_live], values[is_live]
        if combiner:
            combiner.ufunc.at(result.reshape(-1), where.ravel(), values.ravel())
        else:
            result.reshape(-1)[where] = values
        return result

    def addresses(self, box: Box, arrays: Arrays) -> np.ndarray:
        """Give the position in its value of each element that `box` touches."""
        flat = Affine.sum([box.offset, *(axis.coord * axis.stride for axis in box.axes)])
        addresses = self._positions(flat)
        if box.indices is None:
            return addresses
        fill = scalar.from_literal(box.indices.fill, box.indices.value.dtype)
        stored = arrays[box.indices.value]
        indices = self.read(box.indices, stored, fill, arrays, DType.I64.numpy)
        if outside := indices[(indices < 0) | (indices >= box.index_limit)].tolist():
            raise Error(
                f"Index {outside[0]} into '{box.value.name}' is outside 0..{box.index_limit - 1}."
            )
        return addresses + indices * box.index_stride

    def _positions(self, expression: Affine) -> np.ndarray:
        slopes = dict(expression.terms)
        return scalar.ramp(
            expression.constant, [slopes.get(n, 0) for n in self.extents], self.shape
        )


def _arguments(arrays: Arrays) -> dict[str, int]:
    values = arrays[ARGUMENT_VALUE].tolist() if ARGUMENT_VALUE in arrays else [0] * len(ARGUMENTS)
    return dict(zip(ARGUMENTS, values, strict=True))


class MatrixProduct:
    """A contraction whose loops are folded into four: batch, rows, terms and columns."""

    def __init__(self, nest: LoopNest, lhs: np.ndarray, rhs: np.ndarray) -> None:
        self._shape = nest.shape
        larger = max(lhs, rhs, key=np.size)

        def kept(side: np.ndarray, moves: tuple[bool, bool]) -> list[int]:
            return [
                axis
                for axis in memory_order(side.strides)
                if axis not in nest.reduced and (lhs.shape[axis] > 1, rhs.shape[axis] > 1) == moves
            ]

        self._batch = kept(larger, (True, True))
        self._rows, self._columns = kept(lhs, (True, False)), kept(rhs, (False, True))
        self._terms = [axis for axis in memory_order(larger.strides) if axis in nest.reduced]
        self.term_count = prod(nest.shape[axis] for axis in self._terms)
        self.lhs, self.rhs = self.left(lhs), self.right(rhs)

    def left(self, side: np.ndarray) -> np.ndarray:
        """Fold an array that lies like the left operand."""
        return self._folded(side, self._rows, self._terms)

    def right(self, side: np.ndarray) -> np.ndarray:
        """Fold an array that lies like the right operand."""
        return self._folded(side, self._terms, self._columns)

    def multiply(self, dtype: DType, skips_zeros: bool = False) -> np.ndarray:
        if not dtype.is_float and self.lhs.dtype in (np.int8, np.uint8):
            return self._multiply_bytes().astype(dtype.numpy)
        sides = self.lhs.astype(dtype.numpy, copy=False), self.rhs.astype(dtype.numpy, copy=False)
        return skipping_zeros(np.matmul, *sides) if skips_zeros else np.matmul(*sides)

    def _multiply_bytes(self) -> np.ndarray:
        """Multiply in fp32, as BLAS has no integers, in runs so short that every sum is exact."""
        length = 2**24 // (2**14 if self.lhs.dtype == np.int8 else 2**16)
        runs = (slice(first, first + length) for first in range(0, self.term_count, length))
        parts = (self.lhs[:, :, r].astype("f") @ self.rhs[:, r].astype("f") for r in runs)
        return reduce(np.add, (part.astype(np.int64) for part in parts))

    def unfolded(self, sums: np.ndarray) -> np.ndarray:
        """Give a product of folded arrays an axis for each loop again."""
        axes = [*self._batch, *self._rows, *self._columns]
        others = [axis for axis in range(len(self._shape)) if axis not in axes]
        sums = sums.reshape([self._shape[axis] for axis in axes] + [1] * len(others))
        return sums.transpose(np.argsort(axes + others).tolist())

    def _folded(self, side: np.ndarray, first: list[int], second: list[int]) -> np.ndarray:
        def least_stride(axes: list[int]) -> float:
            return min((abs(side.strides[a]) for a in axes if side.shape[a] > 1), default=np.inf)

        is_swapped = least_stride(first) < least_stride(second)  # BLAS takes either order
        groups = [self._batch, *((second, first) if is_swapped else (first, second))]
        axes = [axis for group in groups for axis in group]
        side = side.transpose(axes + [axis for axis in range(side.ndim) if axis not in axes])
        # A reduced loop that this side does not move along still repeats it.
        whole = [self._shape[axis] for axis in axes] + [1] * (side.ndim - len(axes))
        sizes = [prod(self._shape[axis] for axis in group) for group in groups]
        folded = np.broadcast_to(side, whole).reshape(sizes)
        pitch, step = folded.strides[1:]
        if step != folded.itemsize or pitch < sizes[2] * step:
            folded = np.ascontiguousarray(folded)
        return folded.swapaxes(1, 2) if is_swapped else folded


def _strided(
    stored: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> np.ndarray:
    size = stored.itemsize
    raw = np.ascontiguousarray(stored).reshape(-1).view(np.uint8)
    if 0 in shape:
        return np.empty(shape, stored.dtype)
    return np.ndarray(shape, stored.dtype, raw, offset * size, [s * size for s in strides])
