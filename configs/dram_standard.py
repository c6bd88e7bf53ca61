"""DRAM standards: the built-in ones in `dram_standards/`, and those in users' files."""

import os
from functools import cache
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from npucc.configs.documents import Document, merge_into, read_yaml
from npucc.configs.units import Bytes, Count, Hertz, Joules, Number, Section
from npucc.configs.validation import normalise_keys, validate
from npucc.errors import Error, suggestion

FORMAT_VERSION = 1
MAX_BANK_GROUPS = 8
MAX_BANKS_PER_GROUP = 8

_STANDARDS = Path(__file__).with_name("dram_standards")
_Delay = Annotated[Count, Field(ge=1, le=10**6)]


class CommandTiming(Section):
    """Least distances between commands, in cycles, under their JEDEC names."""

    cl: _Delay
    cwl: _Delay
    rcd_read: _Delay
    rcd_write: _Delay
    rp: _Delay
    ras: _Delay
    rtp: _Delay
    wr: _Delay
    rtw: _Delay
    wtr_s: _Delay
    wtr_l: _Delay
    rrd_s: _Delay
    rrd_l: _Delay
    faw: _Delay
    rfc: _Delay
    refi: _Delay

    def require_time_between_refreshes(self, burst_cycles: int) -> None:
        """Refuse delays with which a request could lose its row to every refresh."""
        needed_cycles = sum(cycles for _, cycles in self) - self.refi + 4 * burst_cycles
        if self.refi <= needed_cycles:
            raise ValueError(
                f"timing.refi ({self.refi} cycles) leaves no time between refreshes. It must be "
                f"more than {needed_cycles}, the other delays and four bursts together"
            )


class Standard(Section):
    """One channel of a kind of DRAM. Bursts of one bank group are two burst times apart."""

    format_version: Count = FORMAT_VERSION
    description: str = Field("", max_length=200)
    clock_hz: Hertz = Field(alias="clock", ge=1e6, le=1e11)
    burst_bytes: Bytes = Field(alias="burst", ge=16, le=1024)
    row_bytes: Bytes = Field(alias="row", ge=256, le=65536)
    bank_groups: Count = Field(ge=2, le=MAX_BANK_GROUPS)
    banks_per_group: Count = Field(ge=1, le=MAX_BANKS_PER_GROUP)
    burst_cycles: Count = Field(ge=1, le=1024)
    # These are driven in lockstep, and each moves a part of a burst.
    pseudo_channels: Count = Field(1, ge=1, le=16)
    timing: CommandTiming
    bit_joules: Joules = Field(5e-12, alias="bit_energy", ge=0, le=1e-6)
    interface_mm2: Number = Field(1.5, ge=0, le=1000)  # the channel's controller and PHY

    @property
    def peak_bytes_per_second(self) -> float:
        return self.burst_bytes / self.burst_cycles * self.clock_hz

    @field_validator(
        "burst_bytes", "row_bytes", "bank_groups", "banks_per_group", "pseudo_channels"
    )
    @classmethod
    def _is_power_of_two(cls, count: int) -> int:
        if count.bit_count() != 1:
            raise ValueError("it must be a power of two")
        return count

    @model_validator(mode="after")
    def _can_move_data(self) -> Self:
        if self.burst_bytes > self.row_bytes:
            raise ValueError("a row must hold at least one burst")
        self.timing.require_time_between_refreshes(self.burst_cycles)
        return self


class _StandardFile(Standard):
    """The keys of a file, which may leave out what the standard that it extends has."""

    extends: str


def standard_names() -> list[str]:
    """List the built-in standards."""
    return sorted(path.stem for path in _STANDARDS.glob("*.yaml"))


@cache
def load_standard(name: str) -> Standard:
    return validate(Standard, _built_in(name))


def _built_in(name: str) -> Document:
    return read_yaml(_STANDARDS / f"{name}.yaml")


def standard_from(document: Document) -> Standard:
    """Check a user's standard, and fill it in from the built-in one that it extends."""
    document = normalise_keys(_StandardFile, document)
    if "extends" not in document.data:
        return validate(Standard, document)
    name, names = str(document.data.pop("extends")).strip().lower(), standard_names()
    if name not in names:
        raise Error(
            f"{document.place(('extends',))}: there is no built-in standard '{name}'."
            f"{suggestion(name, names)} Extend one of {', '.join(names)}."
        )
    data = _built_in(name).data | {"description": ""}
    merge_into(data, document.data)
    return validate(Standard, Document(data, document.source, document.places))


def own_standard(document: Document, folder: Path) -> Standard | None:
    """Read the standard that a config writes out, or names as a file relative to `folder`."""
    given = document.data
    if isinstance(given, dict):
        return standard_from(document)
    if not isinstance(given, str | os.PathLike) or str(given).strip().lower() in standard_names():
        return None
    path = folder / os.path.expanduser(given)
    if os.path.isfile(path):
        return standard_from(read_yaml(path))
    if path.suffix or os.sep in os.fspath(given):
        raise Error(f"{document.source}: the DRAM standard's file {path} does not exist.")
    return None
