"""Gradients that chips average together, grouped as PyTorch's DistributedDataParallel does."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from npucc.compiler.frontend.builder import Builder
from npucc.ir.dtypes import DType
from npucc.ir.graph import Exchange, Graph, Kernel
from npucc.ir.isa import Pattern
from npucc.ir.view import Value, View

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


def with_averaging(
    graph: Graph, gradients: Mapping[Value, tuple[int, ...]], bucket_mib: float | None
) -> Graph:
    """Average each gradient along its mesh axes, or over all chips if it has none.

    Only the update may read these whole values. One that is exchanged already is copied first.
    """
    b, exchanged, copies = Builder.after(graph), graph.exchanged_values(), dict[Value, Value]()
    tasks = {}
    for op in graph.ops():
        b.ops.append(op if copies.keys().isdisjoint(op.reads()) else op.renamed(copies))
        tasks[op.result] = op.location.task
        if op.result in gradients and op.result in exchanged:
            b.location, b.name_stem = op.location, op.result.name
            copies[op.result] = b.copy(View.of(op.result)).value
    alike: dict[tuple[tuple[int, ...], int], list[tuple[str, DType, int]]] = defaultdict(list)
    for value, axes in (pair for pair in gradients.items() if pair[0].size):
        alike[axes, tasks[value]].append(
            (copies.get(value, value).name, value.dtype, value.size_bytes)
        )
    exchanges = (
        Exchange(Pattern.ALL_REDUCE, tuple(bucket), averages=True, axes=axes)
        for (axes, _), tensors in alike.items()
        for bucket in assign_buckets(tensors, bucket_mib)
    )
    kernels = tuple(map(Kernel.of, b.ops))
    return replace(graph, kernels=kernels, exchanges=(*graph.exchanges, *exchanges))
