"""Simulated memories: bytes at the program's own addresses, with every access bounds-checked."""

from collections.abc import Sequence

import numpy as np

from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.ir.manifest import Tensor

_POISON = 0xFF  # NaN in every float type, so that a read of unwritten memory shows


class Memory:
    def __init__(self, name: str, data: np.ndarray, first_address: int = 0) -> None:
        self.name, self.data, self.first_address = name, data, first_address

    @staticmethod
    def fresh(name: str, size_bytes: int, first_address: int = 0) -> "Memory":
        try:
            return Memory(name, np.full(size_bytes, _POISON, np.uint8), first_address)
        except MemoryError as error:
            raise Error(
                f"This computer cannot hold the {size_bytes:,} bytes of {name} that executing "
                "takes. Time the program without values (--no-weights)."
            ) from error

    def array(
        self, address: int, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> np.ndarray:
        """A window on this memory; strides are in elements."""
        if 0 in shape:
            return np.empty(shape, dtype)
        stride_bytes = [stride * dtype.itemsize for stride in strides]
        try:
            if len(self.data):  # numpy skips its bounds check on an empty buffer
                offset = address - self.first_address
                return np.ndarray(shape, dtype, self.data, offset, stride_bytes)
        except (TypeError, ValueError, OverflowError):
            pass
        last_address = self.first_address + len(self.data) - 1
        raise Error(
            f"an access of shape {list(shape)} at address {address:,} leaves {self.name} "
            f"({self.first_address:,} to {last_address:,})"
        )


class Dram:
    """A job's address space: the binary's constants, then everything that is written."""

    def __init__(self, binary: Binary) -> None:
        manifest = binary.manifest
        if binary.constants is None:
            raise Error(
                "This program was compiled without weights, so it can be timed but not executed. "
                "Compile it again with weights."
            )
        self._constants = Memory("the constants", binary.constants)
        writable_bytes = manifest.dram_bytes - manifest.constant_bytes
        self.writable = Memory.fresh("writable DRAM", writable_bytes, manifest.constant_bytes)

    def holding(self, address: int) -> Memory:
        return self._constants if address < self.writable.first_address else self.writable

    def tensor(self, tensor: Tensor) -> np.ndarray:
        return self.writable.array(tensor.address, tensor.dtype.numpy, tensor.shape, tensor.strides)
