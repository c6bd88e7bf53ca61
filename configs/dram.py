"""The `dram` section of a config."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from npucc.configs.units import AnyCase, Bytes, BytesPerSecond, Count, Hertz, Seconds, Section

# Standard -> (bytes per channel and DRAM clock, default clock in Hz, bytes per burst)
_STANDARDS = {"hbm2": (32, 1e9, 64), "lpddr5": (16, 800e6, 32)}


class Dram(Section):
    """The off-chip memory that all cores share."""

    model: Annotated[Literal["banked", "ideal"], AnyCase] = Field(
        description="Channels, banks, rows and refresh, or a plain bandwidth and latency"
    )
    standard: Annotated[Literal["hbm2", "lpddr5"], AnyCase] = Field(description="DRAM standard")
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
        0.0, alias="latency", ge=0, le=1, description="Ideal model only"
    )

    def unused_keys(self) -> Mapping[str, str]:
        return {"bandwidth": "model", "latency": "model"} if self.model == "banked" else {}

    @property
    def peak_bytes_per_second(self) -> float:
        """What all channels together can carry."""
        bytes_per_clock, clock_hz, _ = _STANDARDS[self.standard]
        channels_peak = self.channels * bytes_per_clock * (self.clock_hz or clock_hz)
        return self.bandwidth_bytes_per_second or channels_peak

    @property
    def burst_bytes(self) -> int:
        """The smallest transfer on the bus."""
        return _STANDARDS[self.standard][2]
