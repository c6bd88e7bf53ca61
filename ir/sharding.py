"""Cutting a whole tensor into the parts that the chips of a mesh hold, and joining these again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npucc.ir.manifest import Mesh, Shard, Tensor


def whole(tensor: Tensor, mesh: Mesh) -> Tensor:
    """Describe the tensor of all chips together. Its stacked axes come first."""
    stack, shape = [], list(tensor.shape)
    for shard in tensor.sharding:
        if shard.axis is None:
            stack.append(_parts(shard, mesh))
        else:
            shape[shard.axis] *= _parts(shard, mesh)
    return tensor.model_copy(update={"shape": (*stack, *shape)})


def unstacked(tensor: Tensor) -> Tensor:
    """Keep only the shards that cut the tensor, so that it is replicated along the others."""
    cuts = tuple(shard for shard in tensor.sharding if shard.axis is not None)
    return tensor.model_copy(update={"sharding": cuts})


def part_of(array: np.ndarray, tensor: Tensor, mesh: Mesh, rank: int) -> np.ndarray:
    """Give a view of the part of the whole `array` that the chip of this rank holds."""
    if not tensor.sharding:
        return array
    starts = [0] * len(tensor.shape)
    for shard in unstacked(tensor).sharding:
        assert shard.axis is not None
        starts[shard.axis] = starts[shard.axis] * _parts(shard, mesh) + _part(shard, mesh, rank)
    cuts = (slice(n * size, (n + 1) * size) for n, size in zip(starts, tensor.shape, strict=True))
    index: Any = (*stack_position(tensor, mesh, rank), *cuts, ...)
    return array[index]


def join(parts: Sequence[tuple[int, np.ndarray]], tensor: Tensor, mesh: Mesh) -> np.ndarray:
    """Make the whole tensor from pairs of a rank and its part. Of copies, the first is taken."""
    if not tensor.sharding:
        return parts[0][1]
    array = np.empty(whole(tensor, mesh).shape, tensor.dtype.numpy)
    for rank, part in reversed(parts):
        part_of(array, tensor, mesh, rank)[...] = part
    return array


def stack_position(tensor: Tensor, mesh: Mesh, rank: int) -> tuple[int, ...]:
    """Give the chip's index along each stacked axis of the whole tensor."""
    return tuple(_part(shard, mesh, rank) for shard in tensor.sharding if shard.axis is None)


def offset(tensor: Tensor, mesh: Mesh, rank: int) -> int:
    """Give what the chip of this rank adds to the state that is written to all."""
    total = 0
    for shard in (each for each in tensor.sharding if each.adds_position):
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
