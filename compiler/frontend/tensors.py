"""Between torch's tensors and types and ours."""

import numpy as np
import torch

from npucc.compiler.frontend.builder import Unsupported
from npucc.errors import Error
from npucc.ir.dtypes import DType

_DTYPES = {getattr(torch, dtype.numpy_name): dtype for dtype in DType}


# The types that numpy lacks cross over as integers.
_BITS = {own: torch.int8 for own, dtype in _DTYPES.items() if dtype.is_fp8}
_BITS[torch.bfloat16] = torch.int16


def from_torch(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Unsupported(f"on {str(dtype).removeprefix('torch.')} values")
    return _DTYPES[dtype]


def to_torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.numpy_name)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Give a complex tensor as the chip holds it: with a last axis of its two parts."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def to_array(tensor: torch.Tensor | np.ndarray) -> np.ndarray:
    """Return the tensor's elements, without a copy where possible."""
    if isinstance(tensor, np.ndarray):
        return tensor
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"A tensor or numpy array is needed, not {type(tensor).__name__}.")
    if tensor.is_meta:
        raise Error("A tensor on the meta device has no values. Give a real one.")
    tensor = as_real(tensor)
    if bits := _BITS.get(tensor.dtype):
        return tensor.detach().view(bits).numpy(force=True).view(_DTYPES[tensor.dtype].numpy)
    return tensor.numpy(force=True)


def to_tensor(array: np.ndarray, is_complex: bool = False) -> torch.Tensor:
    if is_complex:
        return torch.complex(*to_tensor(array).unbind(-1))
    if (dtype := getattr(torch, array.dtype.name, None)) and dtype in _BITS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


def overwrite(target: torch.Tensor | np.ndarray, array: np.ndarray) -> None:
    if isinstance(target, np.ndarray):
        target[...] = array
    else:
        target.detach().copy_(to_tensor(array))
