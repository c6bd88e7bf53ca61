"""Simulated memories: bytes at the program's own addresses, with every access bounds-checked."""

from collections.abc import Sequence

import numpy as np

from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.ir.manifest import Tensor
from npucc.ir.space import Space

POISON = 0xFF  # NaN in every float type, so that a read of unwritten memory shows


class Memory:
    def __init__(self, name: str, data: np.ndarray, first_address: int = 0) -> None:
        self.name, self.data, self.first_address = name, data, first_address

    @staticmethod
    def fresh(name: str, size_bytes: int, first_address: int = 0) -> "Memory":
        try:
            return Memory(name, np.full(size_bytes, POISON, np.uint8), first_address)
        except MemoryError as error:
            raise Error(
                f"This computer cannot hold the {size_bytes:,} bytes of {name} that executing "
                "takes. Time the program without values (--no-weights)."
            ) from error

    def array(
        self, address: int, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> np.ndarray:
        """Return a window on this memory; strides are in elements."""
        if 0 in shape:
            return np.empty(shape, dtype)
        # numpy's own bounds check is in 64 bits, which huge strides wrap around.
        low = high = offset = address - self.first_address
        stride_bytes = []
        for size, stride in zip(shape, strides, strict=True):
            stride_bytes.append(pitch := stride * dtype.itemsize if size > 1 else 0)
            if pitch < 0:
                low += pitch * (size - 1)
            else:
                high += pitch * (size - 1)
        if low >= 0 and high + dtype.itemsize <= len(self.data):
            try:
                return np.ndarray(shape, dtype, self.data, offset, stride_bytes)
            except ValueError:
                raise Error(f"an access of shape {list(shape)} has too many elements") from None
        last_address = self.first_address + len(self.data) - 1
        raise Error(
            f"an access of shape {list(shape)} at address {address:,} leaves {self.name} "
            f"({self.first_address:,} to {last_address:,})"
        )


class Memories:
    """The memories of one job. Its DRAM is the binary's constants, then what is written."""

    def __init__(self, binary: Binary) -> None:
        manifest = binary.manifest
        if binary.constants is None:
            raise Error(
                "This program was compiled without weights, so it can be timed but not executed. "
                "Compile it again with weights."
            )
        self._constants = Memory("the constants", binary.constants)
        writable_bytes = manifest.dram_bytes - manifest.constant_bytes
        self._dram = Memory.fresh("writable DRAM", writable_bytes, manifest.constant_bytes)
        self._shared = Memory.fresh("the shared memory in use", manifest.shared_bytes)
        cut = [each for each in manifest.allocations if each.space is Space.DISTRIBUTED]
        lowest = min((each.address for each in cut), default=0)
        size_bytes = max((each.address + each.size_bytes - lowest for each in cut), default=0)
        self._distributed = Memory.fresh("the distributed memory in use", size_bytes, lowest)
        self._scratchpad_bytes = binary.config.scratchpad.size_bytes
        kinds = binary.config.by_kind()
        self._own_bytes = [x.config.scratchpad.size_bytes for x in kinds for _ in x.numbers]
        self._core_count = binary.config.cores
        self.rank = self.micro_batch = 0  # whose work they hold
        self.on_host: dict[tuple[str, int], np.ndarray] = {}  # by label and micro-batch
        self.unit_functions = binary.unit_functions
        self.counts_zeros = binary.config.array.zeros is not None
        self._scratchpads: dict[int, Memory] = {}
        for each in (each for each in manifest.allocations if each.source_address is not None):
            memory = self.holding(each.space, each.address)
            place = memory.array(each.address, np.dtype(np.uint8), [each.size_bytes], [1])
            place[...] = binary.constants[each.source_address :][: each.size_bytes]
        for tensor in manifest.state:
            self.tensor(tensor)[...] = binary.initial_state[tensor.name]

    def move_into(self, dram: np.ndarray, shared: np.ndarray) -> None:
        """Move these memories to the start of the given bytes of a chip that other jobs use too."""
        for memory, chips in ((self._constants, dram), (self._dram, dram), (self._shared, shared)):
            part = chips[memory.first_address :][: len(memory.data)]
            part[...] = memory.data
            memory.data = part

    def scratchpad(self, core: int) -> Memory:
        if core not in self._scratchpads:
            self._scratchpads[core] = Memory.fresh("the scratchpad", self._own_bytes[core])
        return self._scratchpads[core]

    def holding(self, space: Space, address: int, is_write: bool = False) -> Memory:
        if space is Space.SCRATCHPADS:
            core = min(max(address // self._scratchpad_bytes, 0), self._core_count - 1)
            data = self.scratchpad(core).data
            return Memory(f"the scratchpad of core {core}", data, core * self._scratchpad_bytes)
        if space is Space.DISTRIBUTED:
            return self._distributed
        if space is Space.SHARED:
            return self._shared
        return self._dram if is_write or address >= self._dram.first_address else self._constants

    def tensor(self, tensor: Tensor) -> np.ndarray:
        return self._dram.array(tensor.address, tensor.dtype.numpy, tensor.shape, tensor.strides)
