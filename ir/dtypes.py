"""Element types."""

from enum import Enum
from functools import cached_property

import numpy as np

from npucc.errors import Error


class DType(Enum):
    """An element type, valued by its MLIR spelling. Binaries store the position: only append."""

    F32 = "f32"
    BF16 = "bf16"
    F16 = "f16"
    F64 = "f64"
    BOOL = "i1"
    I8 = "i8"
    U8 = "ui8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    F8E4M3 = "f8E4M3FN"
    F8E5M2 = "f8E5M2"
    F8E8M0 = "f8E8M0FNU"  # a power of two, for scales

    __hash__ = object.__hash__  # Enum's own is Python code, and whole kernels are hashed often

    @classmethod
    def from_numpy(cls, dtype: np.dtype) -> "DType":
        for member in cls:
            if member.numpy_name == dtype.name and member.numpy == dtype:
                return member
        raise Error(f"The NPU has no {dtype} type. Use one of {', '.join(d.label for d in cls)}.")

    @cached_property
    def numpy(self) -> np.dtype:
        if self.value in _NOT_IN_NUMPY:
            import ml_dtypes  # a third of the time of `import torch`, and timing never needs it

            return np.dtype(getattr(ml_dtypes, self.numpy_name))
        return np.dtype(self.numpy_name)

    @property
    def numpy_name(self) -> str:
        """This is the type's name in numpy and in PyTorch."""
        return _NUMPY_NAMES[self.value]

    @cached_property
    def size_bytes(self) -> int:
        return _NOT_IN_NUMPY[self.value][1] if self.value in _NOT_IN_NUMPY else self.numpy.itemsize

    @cached_property
    def is_fp8(self) -> bool:
        return self.is_float and self.size_bytes == 1

    @cached_property
    def is_float(self) -> bool:
        return "f" in self.value

    @cached_property
    def label(self) -> str:
        """The name in configs and on the command line."""
        if self.value in _NOT_IN_NUMPY:
            return _NOT_IN_NUMPY[self.value][0]
        return self.numpy_name.replace("float", "fp")

    @property
    def rate_key(self) -> str:
        """Its key under `array.rates`."""
        return "fp8" if self.is_fp8 else self.label

    @cached_property
    def compute(self) -> "DType":
        """The type the vector unit works in: narrow floats widen when read, and round again."""
        return DType.F32 if self.is_float and self.size_bytes < 4 else self

    @cached_property
    def accumulator(self) -> "DType":
        """The type in which products of this type are summed."""
        return DType.I32 if self in (DType.I8, DType.U8, DType.I16) else self.compute


_NUMPY_NAMES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "f64": "float64",
    "i1": "bool",
    "i8": "int8",
    "ui8": "uint8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E5M2": "float8_e5m2",
    "f8E8M0FNU": "float8_e8m0fnu",
}
_NOT_IN_NUMPY = {  # their labels and bytes
    "bf16": ("bf16", 2),
    "f8E4M3FN": ("fp8", 1),
    "f8E5M2": ("fp8e5m2", 1),
    "f8E8M0FNU": ("e8m0", 1),
}
