"""Element types."""

from enum import Enum
from functools import cached_property

import ml_dtypes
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

    __hash__ = object.__hash__  # Enum's own is Python code, and whole kernels are hashed often

    @classmethod
    def from_numpy(cls, dtype: np.dtype) -> "DType":
        for member in cls:
            if member.numpy == dtype:
                return member
        raise Error(f"The NPU has no {dtype} type. Use one of {', '.join(d.label for d in cls)}.")

    @cached_property
    def numpy(self) -> np.dtype:
        return np.dtype(_NUMPY[self.value])

    @cached_property
    def size_bytes(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "f" in self.value

    @cached_property
    def label(self) -> str:
        """The name in configs and on the command line."""
        return self.numpy.name.replace("bfloat", "bf").replace("float", "fp")

    @cached_property
    def compute(self) -> "DType":
        """The type the vector unit works in: half floats widen when read and round when written."""
        return DType.F32 if self in (DType.BF16, DType.F16) else self

    @cached_property
    def accumulator(self) -> "DType":
        """The type in which products of this type are summed."""
        return DType.I32 if self in (DType.I8, DType.U8, DType.I16) else self.compute


_NUMPY = {
    "f32": np.float32,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f64": np.float64,
    "i1": np.bool_,
    "i8": np.int8,
    "ui8": np.uint8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
}
