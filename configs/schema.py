"""The hardware that a program is compiled for and timed on."""

import re
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from npucc.configs.costs import Area, Energy, Technology
from npucc.configs.dram import Dram
from npucc.configs.fitted import Fitted
from npucc.configs.kinds import MAIN, CoreKind
from npucc.configs.physical import derived_tables
from npucc.configs.units import (
    SIZE,
    AnyCase,
    Bytes,
    BytesPerSecond,
    Count,
    Hertz,
    Number,
    Seconds,
    Section,
)

FORMAT_VERSION = 1
ArrayDtype = Literal["fp32", "bf16", "fp16", "int8", "fp8", "int4", "mxfp8", "mxfp4", "nvfp4"]
Dataflow = Literal["ws", "os", "is"]

_Cycles = Annotated[Count, Field(ge=0, le=10**9)]
_Slots = Annotated[Number, Field(ge=1 / 1024, le=4096)]
_Width = Annotated[Number, Field(ge=1 / 1024, le=2**24)]
_Rate = Annotated[Number, Field(ge=1 / 1024, le=1024)]


_SMALL_GRID_SITES = 16
_COMMON_PATTERNS = "1:8,1:4,2:8,2:4,4:8,3:4"
_MOST_KEPT, _GROUP_SIZES = 8, (2, 4, 8, 16)


def parse_sparsity(text: str) -> tuple[int, int]:
    """Read N:M, which keeps N of every M weights."""
    found = re.fullmatch(r"\s*([0-9]{1,2})\s*[:/]\s*([0-9]{1,2})\s*", text)
    kept, among = map(int, found.groups()) if found else (0, 0)
    if among not in _GROUP_SIZES or not 0 < kept < min(among, _MOST_KEPT + 1):
        raise ValueError(
            f"expected N:M, such as 2:4, with M of 2, 4, 8 or 16, and N < M up to {_MOST_KEPT}"
        )
    return kept, among


class Array(Section):
    """The systolic arrays of one core."""

    rows: Count = Field(ge=1, le=4096, description="Rows of processing elements (PEs)")
    cols: Count = Field(ge=1, le=4096, description="Columns of PEs")
    count: Count = Field(ge=1, le=256, description="Arrays in a core")
    dataflow: Annotated[Dataflow, AnyCase] = Field(
        description="What stays in the PEs: weights, outputs or inputs"
    )
    overlap_loads: bool = Field(
        description="Whether a fold's weight load and fill overlap the previous fold"
    )
    rates: dict[str, _Rate] = Field(
        description="MACs per PE per cycle for each of `fp32`, `bf16`, `fp16`, `int8`, `fp8`, "
        "`int4`, `mxfp8`, `mxfp4` and `nvfp4` that the chip has; `null` removes an inherited one",
        json_schema_extra={"keys": list(get_args(ArrayDtype))},
    )
    efficiency: Number = Field(
        1, ge=1 / 1024, le=1, description="The share of those rates that a long product sustains"
    )

    sparsity: str | None = Field(
        None, description="The N:M weights whose zeros it skips, such as `2:4`, `1:4,2:4` or `any`"
    )
    zeros: Annotated[Literal["gate", "skip"], AnyCase] | None = Field(
        None,
        description="What it does on a zero: `gate` saves a product's energy, and `skip` also the "
        "time of a block of zero activations",
    )

    @field_validator("sparsity")
    @classmethod
    def _known_patterns(cls, text: str | None) -> str | None:
        if text is None or text.strip().lower() == "any":
            return text and "any"
        return ",".join("{}:{}".format(*parse_sparsity(each)) for each in text.split(","))

    @property
    def sparsity_patterns(self) -> list[tuple[int, int]]:
        """The patterns that it takes, sparsest first."""
        listed = _COMMON_PATTERNS if self.sparsity == "any" else self.sparsity
        patterns = map(parse_sparsity, listed.split(",") if listed else ())
        return sorted(patterns, key=lambda pattern: pattern[0] / pattern[1])

    def density_of(self, kept: int, among: int) -> float:
        """Give the share of the terms that it multiplies, for weights of this pattern."""
        if self.sparsity == "any":
            return kept / among
        fitting = (n / m for n, m in self.sparsity_patterns if kept * -(-m // among) <= n)
        return next(fitting, 1.0) if among & (among - 1) == 0 else 1.0

    @field_validator("rates")
    @classmethod
    def _known_dtypes(cls, rates: dict[str, float]) -> dict[str, float]:
        dtypes = get_args(ArrayDtype)
        if not rates or not set(rates) <= set(dtypes):
            raise ValueError(f"give the rate of at least one of {', '.join(dtypes)}, and no other")
        return {dtype: rates[dtype] for dtype in dtypes if dtype in rates}

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # `rates` is a dict, and configs key caches


class VectorCosts(Section):
    """The ALU slots that one element takes, by kind of operation."""

    simple: _Slots = Field(description="ALU slots per add, compare, select, cast or bit operation")
    multiply: _Slots = Field(description="ALU slots per multiplication")
    divide: _Slots = Field(description="ALU slots per division")
    transcendental: _Slots = Field(description="ALU slots per exp, log, tanh, erf or root")
    cross_lane: _Slots = Field(description="ALU slots per element that is reduced across lanes")
    transpose: _Slots = Field(description="ALU slots per element that is transposed on chip")


class Vector(Section):
    """The vector unit of one core."""

    lanes: Count = Field(ge=1, le=2**20, description="Elements worked on side by side")
    alus: Count = Field(ge=1, le=64, description="ALUs in a lane")
    latency_cycles: _Cycles = Field(description="Pipeline latency of a vector instruction")
    costs: VectorCosts


class Scratchpad(Section):
    """The on-chip memory of one core."""

    size_bytes: Bytes = Field(alias="size", ge=64, le=2**32, description="Capacity per core")
    bytes_per_cycle: Count = Field(
        ge=1, le=2**24, description="What each engine can move to or from it in a cycle"
    )


class Dma(Section):
    """The load and store queues of one core."""

    issue_cycles: _Cycles = Field(description="Cost of starting one transfer")
    in_flight_bytes: Bytes = Field(
        alias="in_flight", ge=1, le=2**30, description="Bytes that a queue may have under way"
    )


class SharedMemory(Section):
    """An on-chip memory beside the cores, which all of them reach over the network."""

    size_bytes: Bytes = Field(0, alias="size", ge=0, le=2**36, description="Capacity; 0 for none")
    bytes_per_cycle: _Width = Field(
        1024, description="What it reads and writes in a cycle, for all cores together"
    )
    latency_cycles: _Cycles = Field(32, description="Added to every request, beyond the network's")

    def unused_keys(self) -> Mapping[str, str]:
        keys = () if self.size_bytes else ("bytes_per_cycle", "latency_cycles")
        return dict.fromkeys(keys, "size")


def _grid_text(value: Any) -> str:
    sides = re.findall(r"[^\s,x×X*\[\]()]+", str(value))
    if len(sides) != 2 or not all(re.fullmatch(r"[1-9][0-9]{0,3}", side) for side in sides):
        raise ValueError("give the rows and the columns, as in 4x8")
    return "x".join(sides)


class Network(Section):
    """What joins the cores to DRAM, to the shared memory and to each other."""

    topology: Annotated[Literal["crossbar", "mesh", "torus"], AnyCase] = Field(
        "crossbar",
        description="One hop to everywhere; a grid of cores and channels; or a grid that wraps",
    )
    shape: Annotated[str, BeforeValidator(_grid_text)] | None = Field(
        None, description="The grid's rows and columns, such as `4x8`; about square if unset"
    )
    multicast: bool = Field(
        False, description="Whether it copies data to many cores; otherwise the cores forward it"
    )
    latency_cycles: _Cycles = Field(0, description="Of one hop, one way")
    link_bytes_per_cycle: _Width | None = Field(
        None, description="What a link carries each way; no limit if unset"
    )
    chiplets: Count = Field(
        1, ge=1, le=64, description="Dies that the cores and DRAM channels are divided among"
    )
    chiplet_latency_cycles: _Cycles = Field(16, description="Of a hop between chiplets, one way")
    chiplet_bytes_per_cycle: _Width | None = Field(
        None, description="What a link between chiplets carries each way; as other links if unset"
    )

    def unused_keys(self) -> Mapping[str, str]:
        keys = () if self.chiplets > 1 else ("chiplet_latency_cycles", "chiplet_bytes_per_cycle")
        return dict.fromkeys(keys, "chiplets") | (
            {"shape": "topology"} if self.topology == "crossbar" else {}
        )

    def grid(self, cores: int) -> tuple[int, int]:
        """Give the rows and columns of sites. Some may have no core, but DRAM and links."""
        if self.shape and self.topology != "crossbar":
            rows, columns = map(int, self.shape.split("x"))
            return rows, columns
        sites = -(-cores // self.chiplets) * self.chiplets
        columns = next(n for n in range(1, sites + 1) if sites % n == 0 and n * n >= sites)
        is_regular = sites <= _SMALL_GRID_SITES and columns**2 <= 4 * sites
        if self.chiplets == 1 and self.topology != "crossbar" and not is_regular:
            columns = 2 ** (sites.bit_length() // 2)  # so that cores which share a tile lie in line
        return -(-sites // columns), columns


class Links(Section):
    """The links that join this chip to others of its kind when no topology is named."""

    bandwidth_bytes_per_second: BytesPerSecond = Field(
        50e9,
        alias="bandwidth",
        ge=1e6,
        le=1e15,
        description="What a link to another chip carries each way; 50GB/s if unset",
    )
    latency_seconds: Seconds = Field(
        1e-6, alias="latency", ge=0, le=1, description="Of a hop to another chip; 1us if unset"
    )
    dimensions: Count = Field(
        1, ge=1, le=6, description="Axes of the grid that chips form; 1, a ring, if unset"
    )
    wraparound: Count = Field(
        1,
        ge=1,
        le=1024,
        description="The grid is a torus if all its sides are multiples of this, and else a mesh",
    )
    host_bytes_per_second: BytesPerSecond = Field(
        32e9,
        alias="host_bandwidth",
        ge=1e6,
        le=1e15,
        description="What the link to the host carries, for --offload; 32GB/s if unset",
    )

    def unused_keys(self) -> Mapping[str, str]:
        return {} if self.dimensions > 1 else {"wraparound": "dimensions"}


class Xla(Section):
    """The thresholds of `--mimic xla`. They steer the compiler, and are no part of the chip."""

    tensor_share: Number = Field(
        0,
        ge=0,
        le=0.875,
        description="With `--mimic xla`, the share of the shared memory, or else of a scratchpad, "
        "that whole tensors may take",
    )
    tile_size_bytes: Bytes = Field(
        2**20,
        alias="tile_size",
        ge=64,
        le=2**32,
        description="With `--mimic`, the largest tile",
    )
    score_passes: Count = Field(
        4,
        ge=3,
        le=4,
        description="With `--mimic xla`, how often attention scores that do not fit cross the bus",
    )


class Cores(NamedTuple):
    """The cores of one kind."""

    name: str
    numbers: range
    config: "Config"  # of a chip that has only these


class Config(Section):
    """One chip. Build it with `npucc.configs.load.load_config`."""

    format_version: Count = Field(FORMAT_VERSION, description="Version of this file format")
    name: str = Field(
        "custom",
        min_length=1,
        max_length=200,
        description="Shown in reports; a file's name if unset, and never inherited",
    )
    description: str = Field("", max_length=2000, description="Free text; never inherited")
    cores: Count = Field(ge=1, le=1024, description="Cores, which share the DRAM")
    clock_hz: Hertz = Field(alias="clock", ge=1e6, le=1e11, description="Core clock")
    launch_cycles: _Cycles = Field(description="Fixed cost of starting a job")
    barrier_cycles: _Cycles = Field(description="Cost of a barrier, after the last core arrives")
    queue_depth: Count = Field(ge=1, le=4096, description="Instructions in each engine's queue")
    array: Array
    vector: Vector
    scratchpad: Scratchpad
    kinds: tuple[CoreKind, ...] = Field((), max_length=8)  # which are the last of the cores
    shared_memory: SharedMemory = SharedMemory.model_validate({})
    dma: Dma
    network: Network = Network.model_validate({})
    dram: Dram
    links: Links = Links.model_validate({})
    technology: Technology = Technology.model_validate({})
    energy: Energy = Energy.model_validate({})
    area: Area = Area.model_validate({})
    xla: Xla = Xla.model_validate({})
    fitted: Fitted | None = None

    @model_validator(mode="after")
    def _fitted_keys_exist(self) -> Self:
        if self.fitted:
            self.fitted.require_keys_of(Config)
        return self

    @model_validator(mode="after")
    def _kinds_leave_main_cores(self) -> Self:
        names = [MAIN, *(kind.name for kind in self.kinds)]
        if len(set(names)) < len(names):
            raise ValueError(f"give each of 'kinds' a name of its own, other than '{MAIN}'")
        if (others := sum(kind.cores for kind in self.kinds)) >= self.cores:
            raise ValueError(
                f"'kinds' take {others} of the {self.cores} cores, and leave no main one; "
                "'cores' counts them all, so raise it"
            )
        for kind in self.kinds:
            if (kind.scratchpad.size_bytes or 0) > self.scratchpad.size_bytes:
                raise ValueError(
                    f"the kind '{kind.name}' has a larger scratchpad than the main cores; "
                    "make the cores with the largest the main ones"
                )
        return self

    @model_validator(mode="after")
    def _the_grid_holds_the_cores(self) -> Self:
        sites, chiplets = prod(self.network.grid(self.cores)), self.network.chiplets
        if not self.cores <= sites <= 4096 or sites % chiplets:
            raise ValueError(
                f"network.shape ({self.network.shape}) must have a site for each of the "
                f"{self.cores} cores, 4,096 at most, and as many on each chiplet"
            )
        return self

    @model_validator(mode="after")
    def _a_burst_fits_in_flight(self) -> Self:
        if self.dma.in_flight_bytes < self.dram.burst_bytes:
            raise ValueError(
                f"dma.in_flight ({SIZE.format(self.dma.in_flight_bytes)}) is less than one burst "
                f"of dram.standard ({SIZE.format(self.dram.burst_bytes)}), so no transfer could "
                "start; raise it"
            )
        return self

    @model_validator(mode="after")
    def _costs_follow_the_design(self) -> Self:
        area, energy = derived_tables(self)
        vars(self).update(area=area, energy=energy)  # a frozen model allows no assignment
        return self

    def by_kind(self) -> list[Cores]:
        """List the cores of each kind, the main ones first."""
        first = self.cores - sum(kind.cores for kind in self.kinds)
        main = self.model_copy(update={"cores": first, "kinds": ()}) if self.kinds else self
        found = [Cores(MAIN, range(first), main)]
        for kind in self.kinds:
            numbers = range(found[-1].numbers.stop, found[-1].numbers.stop + kind.cores)
            found.append(Cores(kind.name, numbers, main.model_copy(update=kind.changes(main))))
        return found

    def with_only(self, cores: Sequence[int]) -> "Config":
        """Give a chip of just these cores. The first kind among them becomes its main one."""
        if not self.kinds:
            return self.model_copy(update={"cores": len(cores)})
        counts = ((each, sum(n in each.numbers for n in cores)) for each in self.by_kind())
        (main, _), *others = (pair for pair in counts if pair[1])
        kinds = tuple(_kind_like(each, count, main.config) for each, count in others)
        return main.config.model_copy(update={"cores": len(cores), "kinds": kinds})

    def per_cycle(self, amount: Callable[["Config"], float]) -> float:
        """Add up what each core does in a cycle of its own, for a cycle of the chip's clock."""
        configs = (each.config for each in self.by_kind())
        return sum(x.cores * amount(x) * x.clock_hz / self.clock_hz for x in configs)

    def architecture(self) -> dict[str, int | str]:
        """Give the keys that a binary is compiled for. Others may change without recompiling."""
        return {
            "cores": self.cores,
            "array.rows": self.array.rows,
            "array.cols": self.array.cols,
            "array.count": self.array.count,
            "array.dataflow": self.array.dataflow,
            "vector.lanes": self.vector.lanes,
            "scratchpad.size": self.scratchpad.size_bytes,
            "shared_memory.size": self.shared_memory.size_bytes,
            "kinds": ", ".join(
                "{cores} with {array.count} x {array.rows}x{array.cols}, {vector.lanes} lanes and "
                "{scratchpad.size_bytes} B".format_map(vars(each.config))
                for each in self.by_kind()[1:]
            )
            or "none",
        }

    def to_dict(self, *, derived: bool = True) -> dict[str, Any]:
        """Give plain data, under the file's keys, that `load_config` turns into an equal config.

        Without the `derived` energies and areas, those go on following changes to the design.
        """
        unused = {
            name: {
                attribute
                for attribute, field in type(section).model_fields.items()
                if (field.alias or attribute) in section.unused_keys()
            }
            for name, section in self
            if isinstance(section, Section)
        }
        data = self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=unused)
        if not self.kinds:
            del data["kinds"]
        for name in () if derived else ("energy", "area"):
            data[name] = getattr(self, name).model_dump(mode="json", exclude_unset=True)
        return data


def _kind_like(cores: Cores, count: int, main: Config) -> CoreKind:
    own = cores.config
    return CoreKind.model_validate(
        {
            "name": cores.name,
            "cores": count,
            "clock": own.clock_hz,
            "array": own.array.model_dump(include={"rows", "cols", "count"}),
            "vector": own.vector.model_dump(include={"lanes", "alus"}),
            "scratchpad": {"size": min(own.scratchpad.size_bytes, main.scratchpad.size_bytes)},
        }
    )
