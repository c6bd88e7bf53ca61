"""Mapping files: each layer's schedule, in a form for people to edit and give back."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import Annotated, Any

import yaml
from pydantic import Field

from npucc.compiler.scheduling.structure import Structure
from npucc.configs.documents import read_yaml
from npucc.configs.units import AnyCase, Count, Section
from npucc.configs.validation import validate
from npucc.errors import Error, suggestion
from npucc.files import PathLike
from npucc.ir.graph import Graph, Kernel
from npucc.ir.schedule import Engine, Nest, Schedule
from npucc.ir.taps import tap_loops

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**23  # a large model has thousands of layers
_LOAD_LISTS = {"retain": "retained", "pack": "packed", "slide": "sliding", "share": "shared"}


class LayerMapping(Section):
    name: str
    loops: dict[str, Count] | None = None  # extents; checked against the layer if given
    tiles: dict[str, Count] = Field(default_factory=dict)
    order: list[str] | None = None  # outermost first; that of `tiles` if not given
    cores: dict[str, Annotated[Count, Field(ge=1)]] = Field(default_factory=dict)
    depth: Count = 2
    engines: list[Annotated[Engine, AnyCase]] | None = None  # of the contractions
    retain: list[str] = Field(default_factory=list)
    pack: list[str] = Field(default_factory=list)
    slide: list[str] = Field(default_factory=list)
    share: list[str] = Field(default_factory=list)
    skip_masked: bool = False
    skew: bool = False
    single_results: bool = False
    step: list[str] = Field(default_factory=list)
    per_tap: bool = False  # short for stepping all of a convolution's taps


class _File(Section):
    format_version: Count = FORMAT_VERSION
    layers: list[LayerMapping]


@dataclass(frozen=True)
class MappingFile:
    path: str
    layers: tuple[LayerMapping, ...]


def read_mapping(path: PathLike) -> MappingFile:
    document = read_yaml(path, limit_bytes=MAX_FILE_BYTES)
    return MappingFile(str(path), tuple(validate(_File, document).layers))


def mapping_text(graph: Graph) -> str:
    """Return the schedules of a graph, as a mapping file."""
    pairs = zip(graph.layer_names(), graph.kernels, strict=True)
    layers = [{"name": name, **_described(kernel)} for name, kernel in pairs]
    data = {"format_version": FORMAT_VERSION, "layers": layers}
    return yaml.safe_dump(data, sort_keys=False, default_flow_style=None, width=100)


def _described(kernel: Kernel) -> dict[str, Any]:
    structure, schedule = Structure(kernel), kernel.schedule
    assert schedule is not None
    names, engines = _load_names(structure), zip(schedule.engines, kernel.stages, strict=True)
    entry = {
        "loops": structure.extents,
        "tiles": dict(schedule.tiles),
        "order": [loop for nest in schedule.nests for loop in nest.loops],
        "cores": {nest.loops[0]: nest.cores for nest in schedule.nests if nest.cores > 1},
        "depth": schedule.depth,
        "engines": [engine.value for engine, op in engines if op.is_contraction],
        **{key: [names[n] for n in getattr(schedule, field)] for key, field in _LOAD_LISTS.items()},
        "skip_masked": schedule.skips_masked,
        "skew": schedule.is_skewed,
        "single_results": schedule.has_single_results,
        "step": list(schedule.stepped),
    }
    return {key: value for key, value in entry.items() if value or key == "tiles"}


def _load_names(structure: Structure) -> list[str]:
    """Return each load's tensor, under the name it has wherever it lies; numbered if it is read
    twice.
    """
    names = [box.value.name.partition(".on_chip")[0] for box in structure.numbered_loads]
    counts = (names[: number + 1].count(name) for number, name in enumerate(names))
    return [name if n == 1 else f"{name}#{n}" for name, n in zip(names, counts, strict=True)]


def schedule_of(entry: LayerMapping, kernel: Kernel) -> Schedule:
    """Read a kernel's schedule from its entry.

    Raises an Error that gives only the cause. The result still has to be checked.
    """
    structure = Structure(kernel)
    if entry.loops is not None and entry.loops != structure.extents:
        raise Error(f"its loops are now {structure.extents}; save the mapping again")
    order = list(entry.tiles) if entry.order is None else entry.order
    for loop in (*entry.tiles, *order, *entry.cores, *entry.step):
        _position(loop, list(structure.extents), "loop")
    # A loop that is ordered or split but given no size is one tile.
    tiles = entry.tiles | {x: structure.extents[x] for x in order if x not in entry.tiles}
    if unordered := [loop for loop in entry.cores if loop not in order]:
        raise Error(
            f"'{unordered[0]}' is split across cores, so give it a tile and a place in order"
        )
    group_of = {loop: group for group in structure.groups for loop in group.loops}
    runs = [tuple(run) for _, run in groupby(order, group_of.get)]
    contractions = [op for op in kernel.stages if op.is_contraction]
    engines = [Engine.ARRAY] * len(contractions) if entry.engines is None else list(entry.engines)
    if len(engines) != len(contractions):
        raise Error(f"it has {len(contractions)} contractions, and needs one engine for each")
    names = _load_names(structure)
    retained, packed, sliding, shared = (
        tuple(sorted({_position(name, names, "operand") for name in getattr(entry, key)}))
        for key in _LOAD_LISTS
    )
    return Schedule(
        tiles=tuple(tiles.items()),
        nests=tuple(Nest(run, prod(entry.cores.get(loop, 1) for loop in run)) for run in runs),
        engines=tuple(
            engines.pop(0) if op.is_contraction else Engine.VECTOR for op in kernel.stages
        ),
        depth=entry.depth,
        retained=retained,
        packed=packed,
        sliding=sliding,
        shared=shared,
        skips_masked=entry.skip_masked,
        is_skewed=entry.skew,
        has_single_results=entry.single_results,
        stepped=tuple(sorted({*entry.step, *(tap_loops(kernel.stages) if entry.per_tap else ())})),
    )


def _position(name: str, names: Sequence[str], kind: str) -> int:
    if name not in names:
        hint = suggestion(name, names) or f" It has {', '.join(names)}."
        raise Error(f"it has no {kind} '{name}'.{hint.removesuffix('.')}")
    return names.index(name)
