"""A binary's instructions as the tables that the engine reads."""

import hashlib
from collections.abc import Iterable
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NONE, Record
from npucc.backend_sim.timing.state import MAC_KINDS, MEETING_PLACES, OPERATION, ROLES, SPACES
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir import cycles, isa
from npucc.ir.binary import Binary
from npucc.ir.dtypes import DType
from npucc.ir.formats import Format
from npucc.ir.scalar import OPERATIONS
from npucc.ir.space import Space


class Tables(NamedTuple):
    code: sequencer.Code
    operations: np.ndarray


# Studies time one binary many times. Each keeps its last tables, with the costs they were made for.
_last_tables: WeakKeyDictionary[Binary, tuple[object, Tables]] = WeakKeyDictionary()


def tables(binary: Binary, config: Config) -> Tables:
    costs = (config.array, config.vector.costs, binary.units and config.dram.channels)
    if binary not in _last_tables or _last_tables[binary][0] != costs:
        operations = np.zeros(len(binary.code), OPERATION)
        for pc, instruction in enumerate(binary.code):
            match instruction:
                case isa.Transfer(space=Space.SHARED) if not config.shared_memory.size_bytes:
                    raise Error(
                        f"Instruction {pc} uses the shared memory, and '{config.name}' has none. "
                        "Set shared_memory.size."
                    )
                case isa.Load() | isa.Store():
                    _describe_transfer(operations[pc], instruction)
                    operations[pc]["space_bytes"] = space_bytes(binary, instruction.space)
                case isa.Matmul() | isa.Vector():
                    _describe_compute(operations[pc], instruction, config)
                case isa.Collective() | isa.Await():
                    operations[pc]["uses_links"] = True
                case isa.Layer(number) if not 0 <= number < len(binary.manifest.layers):
                    raise Error(f"Instruction {pc} names layer {number}. Add it to the manifest.")
            if isinstance(instruction, isa.Command):
                fields = bytes([instruction.queue]) + operations[pc].tobytes()
                digest = hashlib.blake2b(fields, digest_size=7).digest()
                operations[pc]["signature"] = int.from_bytes(digest)
        shared = np.flatnonzero(operations["sharers"] > 1)
        operations["meeting_place"][shared] = np.arange(len(shared)) % MEETING_PLACES
        if len(shared) and operations["digits"].reshape(-1, 2).prod(1).max() > binary.config.cores:
            raise Error("A LOAD has sharers beyond the program's cores. Name fewer.")
        _last_tables[binary] = costs, Tables(sequencer.tabulate(binary.code), operations)
    return _last_tables[binary][1]


def space_bytes(binary: Binary, space: Space) -> int:
    """Return how much of a memory the binary's transfers may address."""
    if space is Space.DRAM:
        return binary.manifest.dram_bytes
    config = binary.config
    if space is not Space.SHARED:
        return config.cores * config.scratchpad.size_bytes
    return config.shared_memory.size_bytes


def _describe_transfer(operation: Record, transfer: isa.Load | isa.Store) -> None:
    axes, element_bytes = len(transfer.axes), transfer.tensor.dtype.size_bytes
    operation["loops"] = axes
    operation["space"] = SPACES.index(transfer.space)
    operation["element_bytes"] = element_bytes
    operation["tile_element_bytes"] = transfer.tile.dtype.size_bytes
    operation["read_first"] = isinstance(transfer, isa.Store) and transfer.combiner is not None
    operation["steps"][:axes] = [axis.step for axis in transfer.axes]
    operation["limits"][:axes] = [axis.limit for axis in transfer.axes]
    operation["tensor_strides_bytes"][:axes] = [s * element_bytes for s in transfer.tensor.strides]
    operation["tile_strides"][:axes] = transfer.tile.strides
    if transfer.block_bytes:
        operation["block_bytes"] = transfer.block_bytes
        operation["offset_bytes"] = transfer.tensor.address.constant
    if isinstance(transfer, isa.Load) and transfer.sharers:
        operation["digits"][: len(transfer.sharers)] = transfer.sharers
        operation["sharers"] = prod(transfer.sharers[1::2])
    if gather := transfer.gather:
        operation["index_loops"] = _bits(gather.indices.strides)
        operation["gather_stride_bytes"] = gather.stride * element_bytes
        operation["gather_limit"] = max(gather.limit, 1)


def _describe_compute(operation: Record, command: isa.Matmul | isa.Vector, config: Config) -> None:
    operands = command.operands
    operation["loops"] = len(command.extents)
    operation["operands"] = len(operands)
    operation["operand_loops"][: len(operands)] = [_bits(each.strides) for each in operands]
    operation["operand_bytes"][: len(operands)] = [each.dtype.size_bytes for each in operands]
    multiplied: DType | Format = (dtype := (command.reads or operands)[0].dtype)
    operation["density"] = 1
    if isinstance(command, isa.Matmul):
        multiplied, rate, operation["density"] = cycles.multiplication(
            config, dtype, command.encoding
        )
        operation["rate"] = rate * config.array.efficiency
        operation["role_loops"] = [_bits(each is role for each in command.roles) for role in ROLES]
    operation["mac_dtype"] = MAC_KINDS.index(multiplied) if command.counts_macs else NONE
    if isinstance(command, isa.Matmul):
        return
    if unit := command.unit:
        operation["rate"] = cycles.unit_rate(config, unit)
        operation["latency_cycles"] = unit.latency_cycles
        operation["point_femtojoules"] = unit.point_attojoules / 1000
        if command.in_dram is not None:
            operation["operand_bytes"][command.in_dram] = 0
    elif not command.counts_macs and cycles.is_in_array(config, command.encoding):
        operation["operand_bytes"] = 0
    else:
        operation["is_expansion"] = bool(command.encoding) and not command.counts_macs
        body, combiners = command.body, command.combiners
        strides = [operand.strides for operand in operands]
        operation["slots_per_point"] = cycles.vector_slots(config, body, combiners, strides)
        steps = sum(OPERATIONS[step.operation].cost != "free" for step in body.steps)
        operation["operations_per_point"] = max(steps + sum(map(bool, combiners)), 1)


def _bits(flags: Iterable[object]) -> int:
    return sum(1 << position for position, flag in enumerate(flags) if flag)
