"""Cutting a whole tensor into the parts that the chips of a mesh hold, and joining these again."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from npucc.ir.manifest import Mesh, Shard, Tensor


def whole(tensor: Tensor, mesh: Mesh) -> Tensor:
    """Describe the tensor of all chips together. Its stacked axis comes first."""
    stack, shape = [], list(tensor.shape)
    for shard in tensor.sharding:
        if shard.axis is None:
            stack.append(_parts(shard, mesh))
        else:
            shape[shard.axis] *= _parts(shard, mesh)
    return tensor.model_copy(update={"shape": (*[prod(stack)] * bool(stack), *shape)})


def unstacked(tensor: Tensor) -> Tensor:
    """Keep only the shards that cut the tensor, so that it is replicated along the others."""
    cuts = tuple(shard for shard in tensor.sharding if shard.axis is not None)
    return tensor.model_copy(update={"sharding": cuts})


def is_stacked(tensor: Tensor) -> bool:
    return any(shard.axis is None for shard in tensor.sharding)


def part_of(array: np.ndarray, tensor: Tensor, mesh: Mesh, rank: int) -> np.ndarray:
    """Give the part of the whole `array` that the chip of this rank holds."""
    return array[_place(tensor, mesh, rank)] if tensor.sharding else array


def of_all_micro_batches(tensor: Tensor, mesh: Mesh) -> Tensor:
    """Describe an input or a result of a whole step. Micro-batches divide its first axis."""
    if tensor.updates or not tensor.shape or mesh.micro_batches == 1:
        return tensor
    shape = (tensor.shape[0] * mesh.micro_batches, *tensor.shape[1:])
    return tensor.model_copy(update={"shape": shape})


def micro_batch_of(array: np.ndarray, tensor: Tensor, mesh: Mesh, number: int) -> np.ndarray:
    """Take one micro-batch of a whole input or result."""
    if of_all_micro_batches(tensor, mesh) is tensor:
        return array
    return np.split(array, mesh.micro_batches, int(is_stacked(tensor)))[number]


def inputs_of(
    arrays: Sequence[np.ndarray], tensors: Sequence[Tensor], mesh: Mesh, rank: int, micro_batch: int
) -> list[np.ndarray]:
    pairs = zip(arrays, tensors, strict=True)
    return [part_of(micro_batch_of(a, t, mesh, micro_batch), t, mesh, rank) for a, t in pairs]


def join(parts: Sequence[tuple[int, np.ndarray]], tensor: Tensor, mesh: Mesh) -> np.ndarray:
    """Make the whole tensor from pairs of a rank and its part. Of copies, the first is taken."""
    if not tensor.sharding:
        return parts[0][1]
    array = np.empty(whole(tensor, mesh).shape, tensor.dtype.numpy)
    for rank, part in reversed(parts):
        array[_place(tensor, mesh, rank)] = part
    return array


def _place(tensor: Tensor, mesh: Mesh, rank: int) -> Any:
    """Index a rank's part. Each shard cuts what those before it leave."""
    own = unstacked(tensor)
    kept = [np.arange(size) for size in whole(own, mesh).shape] if own.sharding else []
    for shard in own.sharding:
        assert shard.axis is not None
        runs = kept[shard.axis].reshape(shard.sections, _parts(shard, mesh), -1)
        kept[shard.axis] = runs[:, _part(shard, mesh, rank)].ravel()
    stack = stack_position(tensor, mesh, rank)
    if all(len(each) and each[-1] - each[0] < len(each) for each in kept):
        return (*stack, *(slice(each[0], each[-1] + 1) for each in kept), ...)
    return (*stack, *np.ix_(*kept))


def stack_position(tensor: Tensor, mesh: Mesh, rank: int) -> tuple[int, ...]:
    """Give the chip's index along the stacked axis of the whole tensor, if that has one."""
    stacked = [shard for shard in tensor.sharding if shard.axis is None]
    return (_position(stacked, mesh, rank),) * bool(stacked)


def offset(tensor: Tensor, mesh: Mesh, rank: int) -> int:
    """Give what the chip of this rank adds to the state that is written to all."""
    return _position([each for each in tensor.sharding if each.adds_position], mesh, rank)


def _position(shards: Sequence[Shard], mesh: Mesh, rank: int) -> int:
    total = 0
    for shard in shards:
        total = total * _parts(shard, mesh) + _part(shard, mesh, rank)
    return total


def _parts(shard: Shard, mesh: Mesh) -> int:
    return shard.parts or next(axis.size for axis in mesh.axes if axis.name == shard.mesh_axis)


def _part(shard: Shard, mesh: Mesh, rank: int) -> int:
    for axis in reversed(mesh.axes):
        rank, position = divmod(rank, axis.size)
        if axis.name == shard.mesh_axis:
            return position * _parts(shard, mesh) // axis.size
    raise KeyError(shard.mesh_axis)
