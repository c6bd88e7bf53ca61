"""The `dram` section of a config, and the DRAM devices that belong to no chip."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from npucc.configs.documents import Document, read_yaml
from npucc.configs.dram_standard import (
    CommandTiming,
    Standard,
    load_standard,
    standard_from,
    standard_names,
)
from npucc.configs.units import (
    FREQUENCY,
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
from npucc.configs.validation import validate
from npucc.errors import Error, suggestion

ADDRESS_FIELDS = ("channel", "bank_group", "column", "bank", "row")

_DEVICES = Path(__file__).with_name("dram_devices")
_IDEAL_KEYS = ("bandwidth", "latency")
_BANKED_KEYS = (
    "controller_latency",
    "address_map",
    "interleave",
    "hash_channels",
    "hash_banks",
    "queue_bursts",
    "run_bursts",
    "protect_row_hits",
    "write_high",
    "write_low",
    "starvation_limit",
)
# Much slower, and rounding to whole cycles would leave no time between refreshes.
_MAX_SLOWDOWN = 16


class Dram(Section):
    """The off-chip memory that all cores share."""

    model: Annotated[Literal["banked", "ideal"], AnyCase] = Field(
        description="Channels, banks, rows and refresh, or a plain bandwidth and latency"
    )
    standard: str | Standard = Field(
        description=f"The kind of DRAM: {', '.join(standard_names())}, or a file of your own"
    )
    channels: Count = Field(ge=1, le=1024, description="Independent channels")
    clock_hz: Hertz | None = Field(
        None, alias="clock", ge=1e6, le=1e11, description="Overrides the standard's clock"
    )
    capacity_bytes: Bytes = Field(alias="capacity", ge=1024, le=2**48, description="Total size")
    bandwidth_bytes_per_second: BytesPerSecond | None = Field(
        None,
        alias="bandwidth",
        ge=1e3,
        le=1e18,
        description="Ideal model only; the channels' peak if unset",
    )
    latency_seconds: Seconds = Field(
        0.0, alias="latency", ge=0, le=1, description="Ideal model only; added to every request"
    )
    controller_latency_seconds: Seconds = Field(
        50e-9,
        alias="controller_latency",
        ge=0,
        le=1,
        description="Banked model only; added to every request, beyond the network's latency",
    )
    address_map: str = Field(
        "-".join(ADDRESS_FIELDS),
        description="Banked model only; the fields of an address, lowest first and `row` last",
    )
    interleave_bytes: Bytes = Field(
        512,
        alias="interleave",
        description="Banked model only; contiguous bytes that stay in one row, below the map",
    )
    hash_channels: bool = Field(
        True, description="Banked model only; whether upper address bits shuffle the channels"
    )
    hash_banks: bool = Field(
        True, description="Banked model only; whether upper address bits shuffle the banks"
    )
    queue_bursts: Count = Field(
        128,
        ge=1,
        le=4096,
        description="Banked model only; bursts in a channel's read queue, and in its write queue",
    )
    run_bursts: Count = Field(
        32,
        ge=1,
        le=4096,
        description="Banked model only; the most bursts simulated as one step; 1 is the reference",
    )
    protect_row_hits: bool = Field(
        True, description="Banked model only; whether a row stays open while queued bursts hit it"
    )
    write_high: Number = Field(
        0.8,
        gt=0,
        le=1,
        description="Banked model only; the fill of the write queue at which writes take the bus",
    )
    write_low: Number = Field(
        0.0,
        ge=0,
        lt=1,
        description="Banked model only; the fill of the write queue at which reads take it back",
    )
    starvation_seconds: Seconds = Field(
        500e-9,
        alias="starvation_limit",
        ge=0,
        le=1,
        description="Banked model only; how long a queued read or write waits for the bus to turn",
    )

    @field_validator("standard", mode="before")
    @classmethod
    def _known_standard(cls, value: Any) -> Any:
        if isinstance(value, Standard):
            return value
        if isinstance(value, Mapping):  # a user's own, as binaries store it
            return standard_from(Document(value, "dram.standard"))
        if (name := str(value).strip().lower()) not in standard_names():
            raise ValueError(f"expected one of {', '.join(standard_names())}, or a YAML file")
        return name

    @field_validator("address_map", mode="before")
    @classmethod
    def _every_field_once(cls, value: Any) -> str:
        text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        names = re.findall(r"\w+", text.lower())
        if sorted(names) != sorted(ADDRESS_FIELDS) or names[-1] != "row":
            raise ValueError(
                f"name each field once, lowest first and row last, as in {'-'.join(ADDRESS_FIELDS)}"
            )
        return "-".join(names)

    @model_validator(mode="after")
    def _suits_the_standard(self) -> Self:
        device, size = self.device, self.interleave_bytes
        if not (size.bit_count() == 1 and device.burst_bytes <= size <= device.row_bytes):
            raise ValueError(
                f"interleave ({SIZE.format(size)}) must be a power of two from one burst "
                f"({SIZE.format(device.burst_bytes)}) to one row ({SIZE.format(device.row_bytes)})"
            )
        if self.bus_clock_hz < device.clock_hz / _MAX_SLOWDOWN:
            slowest = FREQUENCY.format(device.clock_hz / _MAX_SLOWDOWN)
            raise ValueError(
                f"this standard needs a clock of at least {slowest}; for less bandwidth, use "
                "fewer channels or the ideal model"
            )
        self.timing.require_time_between_refreshes(device.burst_cycles)
        return self

    @model_validator(mode="after")
    def _watermarks_in_order(self) -> Self:
        if self.write_low >= self.write_high:
            raise ValueError(
                f"write_low ({self.write_low:g}) must be less than write_high ({self.write_high:g})"
            )
        return self

    def unused_keys(self) -> Mapping[str, str]:
        return dict.fromkeys(_IDEAL_KEYS if self.model == "banked" else _BANKED_KEYS, "model")

    @property
    def device(self) -> Standard:
        """The standard of the channels, whether it is built in or the user's own."""
        return load_standard(self.standard) if isinstance(self.standard, str) else self.standard

    @property
    def bus_clock_hz(self) -> float:
        """The clock that the channels run at."""
        return self.clock_hz or self.device.clock_hz

    @property
    def timing(self) -> CommandTiming:
        """The standard's timing in cycles of this clock. The cells keep their own speed."""
        ratio = self.bus_clock_hz / self.device.clock_hz
        cycles = {name: math.ceil(round(value * ratio, 6)) for name, value in self.device.timing}
        return CommandTiming.model_construct(None, **cycles)

    @property
    def peak_bytes_per_second(self) -> float:
        """What all channels together can carry."""
        bytes_per_clock = self.burst_bytes / self.device.burst_cycles
        channels_peak = self.channels * bytes_per_clock * self.bus_clock_hz
        return self.bandwidth_bytes_per_second or channels_peak

    @property
    def burst_bytes(self) -> int:
        """The smallest transfer on the bus."""
        return self.device.burst_bytes

    @property
    def fixed_latency_seconds(self) -> float:
        """What a core waits for each request, beyond the time that the request spends in DRAM."""
        return self.latency_seconds if self.model == "ideal" else self.controller_latency_seconds


def device_names() -> list[str]:
    """List the built-in DRAM systems that belong to no chip."""
    return sorted(path.stem for path in _DEVICES.glob("*.yaml"))


def load_device(name: str) -> Dram:
    """Load one of the DRAM systems that `device_names` lists."""
    names = device_names()
    if name.strip().lower() not in names:
        raise Error(
            f"There is no DRAM device '{name}'.{suggestion(name, names)} "
            f"Devices: {', '.join(names)}."
        )
    return validate(Dram, device_document(name.strip().lower()))


def device_document(name: str) -> Document:
    return read_yaml(_DEVICES / f"{name}.yaml")
