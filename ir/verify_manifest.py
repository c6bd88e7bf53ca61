"""What makes a manifest agree with itself and with its chip."""

from collections.abc import Iterator
from math import prod
from typing import Any

from npucc.configs.schema import Config
from npucc.configs.topology import MAX_CHIPS, load_topology
from npucc.errors import Error
from npucc.ir.faults import repeated
from npucc.ir.manifest import Manifest, Step, Tensor
from npucc.ir.space import Space


def manifest_faults(manifest: Manifest, config: Config) -> Iterator[str]:
    for what, used_bytes, size_bytes in (
        ("constant_bytes is above dram_bytes", manifest.constant_bytes, manifest.dram_bytes),
        ("the scratchpad is too small", manifest.scratchpad_bytes, config.scratchpad.size_bytes),
        ("the shared memory is too small", manifest.shared_bytes, config.shared_memory.size_bytes),
    ):
        if used_bytes > size_bytes:
            yield f"{what}: {used_bytes:,} bytes do not fit in {size_bytes:,}"
    for each in manifest.allocations:
        if each.source_address is None:
            continue
        if (
            each.space is Space.DRAM
            or each.source_address + each.size_bytes > manifest.constant_bytes
        ):
            yield f"'{each.name}' must lie on chip, and its source among the constants"
    given = (*manifest.inputs, *manifest.state)
    for tensor in (*given, *manifest.outputs):
        yield from _tensor_faults(tensor, manifest)
    for tensors in (given, manifest.outputs):
        if (name := repeated(tensor.name for tensor in tensors)) is not None:
            yield f"two tensors are named '{name}'"
    types = {tensor.name: (tensor.shape, tensor.dtype) for tensor in given}
    for output in manifest.outputs:
        if output.updates and types.get(output.updates) != (output.shape, output.dtype):
            yield f"'{output.name}' updates '{output.updates}', which is no input of its type"
    yield from _launch_faults(manifest)
    yield from _mesh_faults(manifest)
    yield from _task_faults(manifest)

    for key, nesting, count in (
        ("input_nesting", manifest.input_nesting, len(manifest.inputs)),
        ("output_nesting", manifest.output_nesting, len(manifest.results)),
    ):
        if nesting is not None and not _is_nesting(nesting, count):
            yield f"{key} is no nesting of {count} tensor(s)"


def _tensor_faults(tensor: Tensor, manifest: Manifest) -> Iterator[str]:
    if len(tensor.shape) != len(tensor.strides):
        yield f"'{tensor.name}' needs one stride for each axis"
    elif tensor.size_bytes:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
        end = tensor.address + max((last + 1) * tensor.dtype.size_bytes, tensor.size_bytes)
        if tensor.address < manifest.constant_bytes or end > manifest.dram_bytes:
            yield f"'{tensor.name}' lies outside the program's writable DRAM"


def _launch_faults(manifest: Manifest) -> Iterator[str]:
    arguments, inputs = manifest.arguments, {tensor.name: tensor for tensor in manifest.inputs}
    for kind, records in (("arguments", arguments), ("entries", manifest.entries)):
        if (name := repeated(each.name for each in records)) is not None:
            yield f"two {kind} are named '{name}'"
    if len({each.register_number for each in arguments}) < len(arguments):
        yield "two arguments have the same register"
    for each in arguments:
        if not each.least <= each.default <= each.most:
            yield f"the default of '{each.name}' is outside its range"
        tensor = inputs.get(each.name)
        if tensor and (tensor.dtype.numpy.kind != "i" or prod(tensor.shape) != 1):
            yield f"the input '{each.name}' carries an argument, so it must be one integer"
    names = {"", *(each.name for each in arguments)}
    counts = {t.name for t in manifest.outputs if not t.shape and t.dtype.numpy.kind == "i"}
    for tensors, known in ((manifest.inputs, names), (manifest.outputs, names | counts)):
        for tensor in (each for each in tensors if each.sizes):
            if len(tensor.sizes) != len(tensor.shape) or not known.issuperset(tensor.sizes):
                yield f"each size of '{tensor.name}' must be empty, an argument or a scalar output"
    for draw in manifest.draws:
        if not (names - {""}).issuperset(draw.rows_times):
            yield f"the draw of '{draw.name}' names an argument that there is not"


def _task_faults(manifest: Manifest) -> Iterator[str]:
    pipeline, tasks = manifest.mesh.pipeline, manifest.tasks
    if bool(pipeline) != bool(tasks):
        yield "a pipeline needs tasks, and tasks need a pipeline"
    elif pipeline:
        names, numbers = {each.name for each in manifest.allocations}, [t.number for t in tasks]
        if numbers != sorted(set(numbers)) or numbers[-1] >= len(Step) * pipeline.chunks:
            yield "tasks are numbered in order, within the pipeline's"
        if pipeline.interleave > 1 and pipeline.micro_batches % pipeline.stages:
            yield "an interleaved pipeline needs a multiple of its stages as micro-batches"
        for task in tasks:
            is_inside = 0 <= task.first_layer <= task.last_layer < len(manifest.layers)
            if not is_inside or not names.issuperset((*task.reads, *task.writes)):
                yield f"task {task.number} names a layer or an allocation that there is not"


def _mesh_faults(manifest: Manifest) -> Iterator[str]:
    mesh, most = manifest.mesh, MAX_CHIPS
    sizes = {axis.name: axis.size for axis in mesh.axes}
    try:
        most = most if mesh.topology is None else load_topology(mesh.topology).all_chips
    except Error as error:
        yield f"its topology is wrong: {str(error).rstrip('.')}"
    if len(sizes) < len(mesh.axes) or mesh.all_chips > most:
        yield f"the mesh needs axes with names of their own, and at most {most:,} chips"
    for tensor in (*manifest.inputs, *manifest.state, *manifest.outputs):
        if repeated(shard.mesh_axis for shard in tensor.sharding) is not None:
            yield f"'{tensor.name}' is sharded twice along one axis of the mesh"
        for shard in tensor.sharding:
            if shard.mesh_axis not in sizes or sizes[shard.mesh_axis] % (shard.parts or 1):
                yield f"the mesh has no axis '{shard.mesh_axis}' that can share '{tensor.name}'"
            if shard.axis is not None and (
                shard.axis >= len(tensor.shape) or tensor.shape[shard.axis] % shard.sections
            ):
                yield f"'{tensor.name}' has no axis {shard.axis} to cut"


def _is_nesting(nesting: Any, count: int) -> bool:
    match list(nesting.items()) if isinstance(nesting, dict) else None:
        case [("tensor", int(position))]:
            return 0 <= position < count
        case [("strided", [int(position), list(strides), int() | None])]:
            return 0 <= position < count and all(isinstance(s, int | None) for s in strides)
        case [("value", _)]:
            return True
        case [("tuple" | "list", list(children))]:
            return all(_is_nesting(child, count) for child in children)
        case [("dict", list(pairs))]:
            return all(
                isinstance(pair, list)
                and len(pair) == 2
                and isinstance(pair[0], str | int)
                and _is_nesting(pair[1], count)
                for pair in pairs
            )
    return False
