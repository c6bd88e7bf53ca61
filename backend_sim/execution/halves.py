"""Conversions between fp16 and fp32, with numpy's results at many times its speed.

numpy converts one element at a time, and is slowest on the subnormal numbers of which fp16
gradients are full. These loops have no branch, so they compile to vector instructions.
"""

import numpy as np

from npucc.backend_sim.jit import jit

_LEAST_ELEMENTS = 512  # fewer are not worth the call
_U = np.uint32
_SHIFT = 13  # the mantissa bits that fp16 lacks
_REBIAS = (127 - 15) << 23
_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F800000, 0x7C00, 0x7E00
_LEAST_NORMAL, _HALF_LEAST_NORMAL = 0x38800000, 0x0400  # 2 ** -14
_ONE_HALF = 0x3F000000  # from 0.5 up, fp32's spacing is that of fp16's subnormals


def convert(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Give the array in `dtype`, as `numpy.asarray(array, dtype)` does."""
    loop = _LOOPS.get((array.dtype.char, dtype.char))
    if loop is None or array.size < _LEAST_ELEMENTS:
        return np.asarray(array, dtype)
    target = np.empty_like(array, dtype)  # dense, with its axes in the array's order
    if array.flags.aligned and (array.flags.c_contiguous or array.flags.f_contiguous):
        source = array
    else:
        source = np.empty_like(array)
        source[...] = array
    loop(_bits(source), _bits(target))
    return target


def store(target: np.ndarray, array: np.ndarray) -> None:
    """Do `target[...] = array`, converting straight into the target where both are dense."""
    loop = _LOOPS.get((array.dtype.char, target.dtype.char))
    is_dense = all(each.flags.c_contiguous and each.flags.aligned for each in (array, target))
    is_alike = is_dense and array.shape == target.shape and array.size >= _LEAST_ELEMENTS
    if loop and is_alike and not np.may_share_memory(array, target):
        loop(_bits(array), _bits(target))
    else:
        target[...] = convert(array, target.dtype)


def _bits(dense: np.ndarray) -> np.ndarray:
    """View a dense array's memory as one row of unsigned integers."""
    return dense.ravel("K").view(np.uint16 if dense.itemsize == 2 else _U)


@jit
def _widen(halves: np.ndarray, singles: np.ndarray) -> None:
    for n in range(len(halves)):
        size = _U(halves[n] & _U(0x7FFF))
        subnormal = np.float32(np.float32(np.int32(size)) * np.float32(2.0**-24)).view(_U)
        normal = _U((size << _U(_SHIFT)) + _U(_REBIAS))
        bits = _U(normal + _U(_REBIAS)) if size >= _U(_HALF_INFINITY) else normal
        bits = subnormal if size < _U(_HALF_LEAST_NORMAL) else bits
        singles[n] = bits | _U((halves[n] & _U(0x8000)) << _U(16))


@jit
def _narrow(singles: np.ndarray, halves: np.ndarray) -> None:
    for n in range(len(singles)):
        size = _U(singles[n] & _U(0x7FFFFFFF))
        subnormal = _U(np.float32(size.view(np.float32) + np.float32(0.5)).view(_U) - _U(_ONE_HALF))
        to_even = _U(_U(2 ** (_SHIFT - 1) - 1) + ((size >> _U(_SHIFT)) & _U(1)))
        normal = min(_U(_U(size + to_even - _U(_REBIAS)) >> _U(_SHIFT)), _U(_HALF_INFINITY))
        bits = subnormal if size < _U(_LEAST_NORMAL) else normal
        bits = _U(_HALF_NAN) if size > _U(_INFINITY) else bits
        halves[n] = bits | _U((singles[n] >> _U(16)) & _U(0x8000))


_LOOPS = {("e", "f"): _widen, ("f", "e"): _narrow}
