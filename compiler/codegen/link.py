"""Puts code, manifest and weights together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import JsonValue

from npucc.compiler.codegen.index_flow import find_index_flow
from npucc.compiler.codegen.instructions import argument_register, generate_code
from npucc.compiler.codegen.tasks import find_tasks
from npucc.compiler.tile_passes.allocate import (
    buffer_lifetimes,
    resident_copies,
    room_for_tiles,
    tile_bytes_used,
)
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.ir.evaluate import padded_to
from npucc.ir.graph import SIZES, Port
from npucc.ir.isa import MAX_ARGUMENT
from npucc.ir.manifest import (
    BUBBLE,
    Allocation,
    Argument,
    Layer,
    Manifest,
    Mesh,
    Origin,
    Shard,
    Tensor,
    Work,
)
from npucc.ir.space import Space
from npucc.ir.tile import TileProgram
from npucc.ir.verify_code import verify_code
from npucc.version import VERSION


@dataclass(frozen=True)
class Metadata:
    """What a binary says about its model beyond the IR. The manifest describes each field."""

    origin: Origin = field(default_factory=Origin)
    input_nesting: JsonValue = None
    output_nesting: JsonValue = None
    example_inputs: Sequence[np.ndarray] | None = None  # one chip's, for each input but state
    has_weights: bool = True
    mesh: Mesh = field(default_factory=Mesh)
    shardings: Mapping[str, tuple[Shard, ...]] = field(default_factory=dict)  # by port
    most_argument: int = MAX_ARGUMENT
    work: Work = field(default_factory=Work)
    casts_inputs: bool = False
    warnings: tuple[str, ...] = ()


def link(program: TileProgram, config: Config, metadata: Metadata) -> Binary:
    addresses = {}
    for buffer in program.buffers:
        if buffer.address is None:
            raise Error(f"'{buffer.name}' has no address. Run the pass 'allocate-dram' first.")
        addresses[buffer.name] = buffer.address
    affects, index_buffers = find_index_flow(program)
    parameters = {function.name: function.parameters for function in program.functions}
    layers = tuple(
        launch.layer.model_copy(
            update={
                "affects_addresses": is_affecting,
                "tensors": dict(zip(parameters[launch.function], launch.arguments, strict=True)),
            }
        )
        for launch, is_affecting in zip(program.launches, affects, strict=True)
    )
    code = generate_code(program, addresses, config.scratchpad.size_bytes)
    pipeline = metadata.mesh.pipeline
    if pipeline and pipeline.stages > 1:
        layers += (Layer(name=BUBBLE, has_variable_work=True),)
    copies, copies_end = resident_copies(program)
    allocations, in_image = _allocations(program, addresses, copies), addresses | copies
    state = [port for port in program.inputs if port.is_state]
    manifest = Manifest(
        npucc_version=VERSION,
        origin=metadata.origin,
        config=config.to_dict(derived=False),
        inputs=tuple(
            _tensor(port, addresses, metadata) for port in program.inputs if not port.is_state
        ),
        outputs=tuple(_tensor(port, addresses, metadata) for port in program.outputs),
        state=tuple(_tensor(port, addresses, metadata) for port in state),
        arguments=_arguments(program, metadata),
        draws=tuple(draw for draw in program.draws if draw.name in addresses),
        mesh=metadata.mesh,
        tasks=tuple(find_tasks(program)) if pipeline else (),
        work=metadata.work,
        casts_inputs=metadata.casts_inputs,
        warnings=metadata.warnings,
        input_nesting=metadata.input_nesting,
        output_nesting=metadata.output_nesting,
        layers=layers or (Layer(name="main"),),
        allocations=allocations,
        constant_bytes=max((in_image[v.name] + v.size_bytes for v in program.constants), default=0),
        dram_bytes=max(_end(allocations, Space.DRAM), copies_end),
        scratchpad_bytes=_scratchpad_bytes(program, config),
        shared_bytes=_end(allocations, Space.SHARED),
    )
    verify_code(code, len(manifest.layers))
    if not metadata.has_weights or None in (
        *program.constants.values(),
        *(port.initial for port in state),
    ):
        return Binary(manifest, code)
    examples = zip(program.inputs, metadata.example_inputs or (), strict=False)
    example_inputs = {
        port.name: padded_to(array, port.view.shape).copy()
        for port, array in examples
        if port.view.value.name in index_buffers
    }
    constants = _pack(program, in_image, manifest.constant_bytes)
    initial_state = {port.name: port.initial().copy() for port in state if port.initial}
    return Binary(manifest, code, constants, example_inputs, initial_state)


def _arguments(program: TileProgram, metadata: Metadata) -> tuple[Argument, ...]:
    carried = (
        Argument(name=port.name, default=port.argument, most=metadata.most_argument)
        for port in program.inputs
        if port.argument is not None
    )
    sizes = (
        size.model_copy(update={"register_number": argument_register(name)})
        for name, size in zip(SIZES, program.sizes, strict=False)
    )
    return (*carried, *sizes)


def _tensor(port: Port, addresses: Mapping[str, int], metadata: Metadata) -> Tensor:
    view = port.view
    address = addresses[view.value.name]
    return Tensor(
        name=port.name,
        dtype=view.dtype,
        shape=view.shape,
        strides=view.strides,
        address=address,
        updates=port.updates,
        sharding=metadata.shardings.get(port.name, ()),
        sizes=port.sizes,
        is_complex=port.is_complex,
    )


def _allocations(
    program: TileProgram, addresses: Mapping[str, int], copies: Mapping[str, int]
) -> tuple[Allocation, ...]:
    lives = buffer_lifetimes(program)
    return tuple(
        Allocation(
            name=buffer.name,
            space=buffer.value.space,
            address=addresses[buffer.name],
            size_bytes=buffer.value.size_bytes,
            first_layer=lives[buffer.name][0],
            last_layer=lives[buffer.name][1],
            source_address=copies.get(buffer.name),
        )
        for buffer in program.buffers
    )


def _end(allocations: Sequence[Allocation], space: Space) -> int:
    return max((a.address + a.size_bytes for a in allocations if a.space is space), default=0)


def _scratchpad_bytes(program: TileProgram, config: Config) -> int:
    tiles = {function.name: tile_bytes_used(function.body) for function in program.functions}
    rooms = zip(program.launches, room_for_tiles(program, config), strict=True)
    size_bytes = config.scratchpad.size_bytes
    return max((tiles[launch.function] + size_bytes - room for launch, room in rooms), default=0)


def _pack(program: TileProgram, addresses: Mapping[str, int], size_bytes: int) -> np.ndarray:
    image = np.zeros(size_bytes, np.uint8)
    for value, load in program.constants.items():
        assert load is not None
        start = addresses[value.name]
        image[start : start + value.size_bytes].view(value.dtype.numpy).reshape(value.shape)[
            ...
        ] = load()
    return image
