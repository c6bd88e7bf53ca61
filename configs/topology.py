"""How chips are joined: the keys of a topology, and loading one."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from npucc.configs.documents import MAX_FILE_BYTES, Document, merge_into, parse_yaml
from npucc.configs.fitted import Fitted, drop_changed
from npucc.configs.nvidia_smi import Matrix, has_matrix, parse_matrix
from npucc.configs.schema import Config
from npucc.configs.units import AnyCase, BytesPerSecond, Count, Joules, Seconds, Section
from npucc.configs.validation import normalise_keys, validate
from npucc.errors import Error, suggestion
from npucc.files import PathLike, read_text

FORMAT_VERSION = 1
MAX_CHIPS = 16_384
# With more, collectives go along the network's dimensions, and are not simulated event by event.
MAX_RING_CHIPS = 1024

_PRESETS = Path(__file__).with_name("topologies")
# The keys that only some kinds have.
_KINDS_OF = {
    "chips": ("ring", "switch"),
    "shape": ("mesh", "torus"),
    "one_way": ("ring",),
    "exceptions": ("ring", "mesh", "torus"),
    **dict.fromkeys(("matrix", "nvswitch", "pcie", "sockets"), ("matrix",)),
}
_NEEDED = ("chips", "shape", "matrix")


def _sizes(value: Any) -> Any:
    return re.findall(r"[^\s,x×X*\[\]]+", value) if isinstance(value, str) else value


_Bandwidth = Annotated[BytesPerSecond, Field(ge=1e6, le=1e15)]
_Latency = Annotated[Seconds, Field(ge=0, le=1)]
_Size = Annotated[Count, Field(ge=1, le=MAX_CHIPS)]


class Link(Section):
    """A link between two chips, of which each direction has the whole bandwidth."""

    bandwidth_bytes_per_second: _Bandwidth = Field(25e9, alias="bandwidth")
    latency_seconds: _Latency = Field(2e-6, alias="latency")


class OddLink(Section):
    between: Annotated[tuple[Count, Count], BeforeValidator(_sizes)]
    bandwidth_bytes_per_second: _Bandwidth = Field(alias="bandwidth")


class Nics(Section):
    count: Annotated[Count, Field(ge=1, le=64)] | None = None  # one, or those of the matrix
    bandwidth_bytes_per_second: _Bandwidth = Field(12.5e9, alias="bandwidth")
    latency_seconds: _Latency = Field(5e-6, alias="latency")


class Topology(Section):
    """A set of equal machines, each of chips joined as `kind` says.

    Ranks count machine by machine.
    """

    format_version: Count = FORMAT_VERSION
    name: str = "topology"
    description: str = ""
    kind: Annotated[Literal["ring", "mesh", "torus", "switch", "matrix"], AnyCase] = Field(
        description="ring, mesh, torus, switch or matrix"
    )
    chips: _Size | None = None
    shape: Annotated[tuple[_Size, ...], BeforeValidator(_sizes)] | None = None
    one_way: bool = False
    matrix: str | None = None
    nvswitch: bool | None = None  # None tells it from the matrix
    link: Link = Link.model_validate({})
    exceptions: tuple[OddLink, ...] = ()
    pcie: Link = Link.model_validate({})
    sockets: Link = Link.model_validate({})
    machines: _Size = 1
    nics: Nics = Nics.model_validate({})
    host: Link = Link.model_validate({"bandwidth": 32e9})  # each chip's own; PCIe 4 x16
    issue_seconds: _Latency = Field(0.0, alias="issue_time")
    bit_joules: Annotated[Joules, Field(ge=0, le=1e-6)] = Field(1e-11, alias="bit_energy")  # guess
    fitted: Fitted | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for key, kinds in _KINDS_OF.items():
            if self.kind not in kinds and key in self.model_fields_set:
                raise ValueError(f"'{key}' has no effect on a {self.kind}. Remove it")
            if self.kind in kinds and key in _NEEDED and not getattr(self, key):
                raise ValueError(f"a {self.kind} needs '{key}'. Add it")
        if self.fitted:
            self.fitted.require_keys_of(Topology)
        if self.all_chips > MAX_CHIPS:
            raise ValueError(f"it has {self.all_chips:,} chips. Use at most {MAX_CHIPS:,}")
        for link in self.exceptions:
            one, other = sorted(link.between)
            is_inside = one >= 0 and other < self.machine_chips
            if not is_inside or other not in self.neighbours(one):
                raise ValueError(f"no link joins chips {one} and {other}. Name two neighbours")
        if self.nvswitch and len(self.nvlink_counts) > 1:
            raise ValueError("'nvswitch' needs the same NV# between all GPUs. Remove it")
        return self

    @cached_property
    def paths(self) -> Matrix:
        return parse_matrix(self.matrix or "")

    @property
    def nvlink_counts(self) -> set[int]:
        chips = range(self.machine_chips)
        return {self.paths.nvlinks(one, other) for one in chips for other in chips[:one]}

    @property
    def grid(self) -> tuple[int, ...]:
        """The chips of a machine along each dimension; the last counts fastest."""
        return self.shape or (self.chips or len(self.paths.gpus),)

    @property
    def machine_chips(self) -> int:
        return prod(self.grid)

    @property
    def all_chips(self) -> int:
        return self.machine_chips * self.machines

    @property
    def nic_count(self) -> int:
        return self.nics.count or (len(self.paths.nics[0]) if self.matrix else 0) or 1

    def neighbours(self, chip: int) -> list[int]:
        """List the chips that a link of a ring, mesh or torus joins to this one, either way."""
        found = []
        for axis, size in enumerate(self.grid):
            stride = prod(self.grid[axis + 1 :])
            at = chip // stride % size
            steps = (to for to in (at + 1, at - 1) if self.kind != "mesh" or 0 <= to < size)
            found += [chip + (to % size - at) * stride for to in steps if size > 1]
        return list(dict.fromkeys(found))

    def to_dict(self) -> dict[str, Any]:
        """Give plain data that loads to an equal topology."""
        unused = {key for key, kinds in _KINDS_OF.items() if self.kind not in kinds}
        return self.model_dump(mode="json", by_alias=True, exclude=unused, exclude_none=True)


TopologySource = PathLike | Mapping[str, Any] | Topology


def topology_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def load_topology(
    source: TopologySource, overrides: Mapping[str, object] | None = None
) -> Topology:
    """Load a preset, a file of YAML, a pasted matrix or plain data, with dotted overrides."""
    document = normalise_keys(Topology, _document(source))
    changes = normalise_keys(Topology, Document(overrides or {}, "--set topology"))
    merge_into(document.data, changes.data)
    drop_changed(document.data, (document.places, changes.places))
    if "matrix" in document.data:
        document.data.setdefault("kind", "matrix")
        try:
            document.data["matrix"] = str(parse_matrix(str(document.data["matrix"])))
        except ValueError as error:
            raise Error(f"{document.place(('matrix',))}: in the matrix, {error}.") from None
    places = {**document.places, **changes.places}
    return validate(Topology, Document(document.data, document.source, places))


def chip_topology(
    config: Config, chips: int, overrides: Mapping[str, object] | None = None
) -> Topology:
    """Join `chips` chips by the config's own links, and apply overrides by dotted key.

    They form the grid that is nearest to a cube. An odd count, which no ring could cover in a
    mesh, forms a ring, and so do chips whose arrangement the overrides change.
    """
    if chips > MAX_CHIPS:
        raise Error(f"--chips is {chips:,}. Use at most {MAX_CHIPS:,}.")
    links = config.links
    shape = [side for side in _most_even_shape(chips, links.dimensions) if side > 1]
    data: dict[str, Any] = {"name": f"ring-{chips}", "kind": "ring", "chips": chips}
    is_rearranged = {"kind", "chips", "one_way"} & set(overrides or ())
    if len(shape) > 1 and chips % 2 == 0 and not is_rearranged:
        is_closed = len(shape) == links.dimensions and not any(n % links.wraparound for n in shape)
        kind = "torus" if is_closed else "mesh"
        data = {"name": f"{kind}-{'x'.join(map(str, shape))}", "kind": kind, "shape": shape}
    data["description"] = f"The links of {config.name}"
    data["link"] = {"bandwidth": links.bandwidth_bytes_per_second, "latency": links.latency_seconds}
    data["host"] = {"bandwidth": links.host_bytes_per_second}
    return load_topology(data, overrides)


def _most_even_shape(chips: int, axes: int) -> tuple[int, ...]:
    """Factor `chips` into `axes` sides with the least sum, shortest first."""
    if axes == 1:
        return (chips,)
    sides = (n for n in range(1, chips + 1) if n**axes <= chips and chips % n == 0)
    return min(((n, *_most_even_shape(chips // n, axes - 1)) for n in sides), key=sum)


def _document(source: TopologySource) -> Document:
    if isinstance(source, Topology):
        return Document(source.to_dict(), source.name)
    if isinstance(source, Mapping):
        return Document(source, "topology")
    if not isinstance(source, str | os.PathLike):
        raise Error(
            f"A topology is a preset's name, a file or a dict, not {type(source).__name__}."
        )
    name, path = os.fspath(source).strip().lower(), Path(os.path.expanduser(source))
    if name in topology_names():
        path, source = _PRESETS / f"{name}.yaml", f"topology {name}"
    elif not name or not os.path.exists(path):
        raise Error(
            f"'{source}' is neither a topology nor a file.{suggestion(name, topology_names())} "
            f"Topologies: {', '.join(topology_names())}."
        )
    text = read_text(path, limit_bytes=MAX_FILE_BYTES)
    is_keyed = re.search(r"""(?im)^[ \t{]*+["']?matrix["']?\s*:\s*["|]""", text)
    if not is_keyed and (has_matrix(text) or re.search(r"GPU0\s+GPU1|CPU Affinity", text)):
        return Document({"name": path.stem, "matrix": text}, str(source))
    # YAML takes a block's indent from its first line, and a matrix's header is indented further.
    text = re.sub(r"(?im)^(matrix\s*:\s*\|.*\n)[ \t]*(.*\n)([ \t]+)", r"\1\3\2\3", text)
    document = normalise_keys(Topology, parse_yaml(text, str(source)))
    document.data.setdefault("name", path.stem)
    return document
