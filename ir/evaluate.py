"""The meaning of the graph level, in numpy. It folds constants, and is the oracle for passes."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from npucc.errors import Error
from npucc.ir import scalar
from npucc.ir.affine import Affine
from npucc.ir.box import Box, box_of
from npucc.ir.dtypes import DType
from npucc.ir.graph import ARGUMENT, Generic, Graph
from npucc.ir.products import skipping_zeros
from npucc.ir.view import Value, View, memory_order

Arrays = Mapping[Value, np.ndarray]
_ARGUMENT = Value(f"%{ARGUMENT}", (), DType.I64)  # where `Arrays` keep it


def evaluate_graph(graph: Graph, inputs: Sequence[np.ndarray]) -> dict[Value, np.ndarray]:
    """Every value of the graph. State that `inputs` leaves out has its initial content."""
    arrays = {}
    for value, load in graph.constants.items():
        if load is None:
            raise Error(f"'{value.name}' has no weights, so no values can be computed.")
        arrays[value] = load()
    initial = [port.initial() for port in graph.inputs[len(inputs) :] if port.initial]
    for port, array in zip(graph.inputs, [*inputs, *initial], strict=True):
        stored = np.transpose(array, memory_order(port.view.strides))
        arrays[port.view.value] = np.ascontiguousarray(stored).reshape(port.view.value.shape)
        if port.argument is not None:
            arrays[_ARGUMENT] = array
    for kernel in graph.kernels:
        arrays.update({copy: arrays[constant] for constant, copy in kernel.prefetches})
        for op in kernel.stages:
            arrays[op.result] = evaluate_op(op, arrays)
    return arrays


def view_array(view: View, arrays: Arrays) -> np.ndarray:
    return _strided(arrays[view.value], view.offset, view.shape, view.strides)


def evaluate_op(op: Generic, arrays: Arrays) -> np.ndarray:
    extents = dict(op.loops)
    inputs = [_read(box_of(access, extents), extents, arrays) for access in op.inputs]
    box = box_of(op.output, extents)
    reduced = tuple(axis for axis, loop in enumerate(extents) if loop not in box.loops)
    dtype = op.result.dtype
    if op.is_contraction:
        multiply = partial(_contract, tuple(extents.values()), reduced, dtype.numpy)
        values = skipping_zeros(multiply, *inputs) if op.is_one_hot else multiply(*inputs)
    else:
        given = {ARGUMENT: Affine(np.asarray(arrays.get(_ARGUMENT, 0)).item())}
        indices = [_positions(index.substitute(given), extents) for index in op.indices]
        (values,) = scalar.evaluate(op.body, inputs, indices)
        values = np.broadcast_to(values, tuple(extents.values()))
        if op.combiner:
            with np.errstate(all="ignore"):
                values = op.combiner.ufunc.reduce(values, axis=reduced, keepdims=True)
    result = arrays[op.init].copy() if op.init else np.zeros(op.result.shape, dtype.numpy)
    where, values = np.broadcast_arrays(_addresses(box, extents, arrays), values)
    with np.errstate(all="ignore"):
        if op.combiner and op.init:
            op.combiner.ufunc.at(result.reshape(-1), where, values.astype(dtype.numpy))
        else:
            result.reshape(-1)[where] = values.astype(dtype.numpy)
    return result


def _contract(
    shape: tuple[int, ...], reduced: tuple[int, ...], dtype: np.dtype, *inputs: np.ndarray
) -> np.ndarray:
    axes = list(range(len(shape)))
    # A reduced loop that neither side moves along still repeats the product.
    summed = [size if axis in reduced else 1 for axis, size in enumerate(shape)]
    lhs, rhs = (np.broadcast_arrays(side.astype(dtype), np.empty(summed))[0] for side in inputs)
    kept = [axis for axis in axes if axis not in reduced]
    return np.expand_dims(np.einsum(lhs, axes, rhs, axes, kept, optimize=True), reduced)


def _read(box: Box, extents: Mapping[str, int], arrays: Arrays) -> np.ndarray:
    """The accessed elements, with one axis for each loop (of size 1 where it does not move)."""
    stored = np.ascontiguousarray(arrays[box.value]).reshape(-1)
    if box.is_plain:
        strides = {axis.coord.variables[0]: axis.stride for axis in box.axes}
        shape = [extent if loop in strides else 1 for loop, extent in extents.items()]
        return _strided(stored, box.offset, shape, [strides.get(loop, 0) for loop in extents])
    is_inside = np.asarray(True)
    for axis in box.axes:
        positions = _positions(axis.coord, extents)
        is_inside = is_inside & (positions >= 0) & (positions < axis.limit)
    padded = np.append(stored, scalar.from_literal(box.fill, box.value.dtype))
    return padded[np.where(is_inside, _addresses(box, extents, arrays), -1)]


def _addresses(box: Box, extents: Mapping[str, int], arrays: Arrays) -> np.ndarray:
    flat = Affine.sum([box.offset, *(axis.coord * axis.stride for axis in box.axes)])
    addresses = _positions(flat, extents)
    if box.indices is None:
        return addresses
    indices = _read(box.indices, extents, arrays).astype(np.int64)
    if outside := indices[(indices < 0) | (indices >= box.index_limit)].tolist():
        raise Error(
            f"Index {outside[0]} into '{box.value.name}' is outside 0..{box.index_limit - 1}."
        )
    return addresses + indices * box.index_stride


def _positions(expression: Affine, extents: Mapping[str, int]) -> np.ndarray:
    axes = {loop: axis for axis, loop in enumerate(extents)}
    coefficients = [0] * len(axes)
    for loop, coefficient in expression.terms:
        coefficients[axes[loop]] = coefficient
    return scalar.ramp(expression.constant, coefficients, list(extents.values()))


def _strided(
    stored: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> np.ndarray:
    size = stored.itemsize
    raw = np.ascontiguousarray(stored).reshape(-1).view(np.uint8)
    if 0 in shape:
        return np.empty(shape, stored.dtype)
    return np.ndarray(shape, stored.dtype, raw, offset * size, [s * size for s in strides])
