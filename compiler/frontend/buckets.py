"""Gradients that chips average together, grouped as PyTorch's DistributedDataParallel does."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from npucc.ir.dtypes import DType
from npucc.ir.graph import Exchange, Graph
from npucc.ir.isa import Pattern
from npucc.ir.view import View

DEFAULT_BUCKET_MIB = 25
_FIRST_BUCKET_MIB = 1  # only when no size is given, as with `bucket_cap_mb=None`


def assign_buckets(
    tensors: Iterable[tuple[str, DType, int]], bucket_mib: float | None
) -> list[list[str]]:
    """Group gradients into buckets, from their names, types and bytes in the order that they are
    ready.

    Each type fills its own bucket with whole tensors, until it is at or over the limit.
    """
    first, later = (
        int((bucket_mib or mib) * 2**20) for mib in (_FIRST_BUCKET_MIB, DEFAULT_BUCKET_MIB)
    )
    closed: list[list[str]] = []
    filling: dict[DType, list[str]] = {}
    room_bytes: dict[DType, int] = {}
    for name, dtype, size_bytes in tensors:
        filling.setdefault(dtype, []).append(name)
        room_bytes[dtype] = room_bytes.get(dtype, first) - size_bytes
        if room_bytes[dtype] <= 0:
            closed.append(filling.pop(dtype))
            room_bytes[dtype] = later
    return closed + list(filling.values())


def with_averaging(graph: Graph, gradients: Mapping[str, View], bucket_mib: float | None) -> Graph:
    """Add an all-reduce for each bucket. Only the update may read these whole values."""
    values = {name: view.value for name, view in gradients.items() if view.value.size}
    sizes = ((name, v.dtype, v.size * v.dtype.size_bytes) for name, v in values.items())
    exchanges = (
        Exchange(Pattern.ALL_REDUCE, tuple(values[name].name for name in bucket), averages=True)
        for bucket in assign_buckets(sizes, bucket_mib)
    )
    return replace(graph, exchanges=(*graph.exchanges, *exchanges))
