"""The keys of a scenario file."""

import re
from dataclasses import fields
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, Self, get_type_hints

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    create_model,
    field_validator,
    model_validator,
)

from npucc.configs.units import (
    Bytes,
    BytesPerSecond,
    Count,
    Dimension,
    Number,
    Seconds,
    Section,
)
from npucc.configs.validation import canonical_key
from npucc.tools.run.options import Options

FORMAT_VERSION = 1
MAX_REQUESTS = 10**7
MAX_SECONDS = 10**4  # so that no clock takes an arrival beyond the engine's range
OPTION_NAMES = frozenset(field.name for field in fields(Options))

_RATE = Dimension(
    "rate",
    "200/s",
    {"/s": 1, "/sec": 1, "Hz": 1, "rps": 1, "qps": 1, "/ms": 1000, "/min": Fraction(1, 60)},
    ("/s",),
)


def _numbers(value: Any) -> Any:
    """Read a list in which `0-3` is a range. One number alone could be a count, and is refused."""
    if isinstance(value, int | str) and str(value).strip().isdigit():
        raise ValueError(f"expected a list of numbers from 0, such as [{value}] or [0-3]")
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple | range):
        return value
    numbers: list[Any] = []
    for item in items:
        span = re.fullmatch(r"\s*(\d{1,4})\s*(?:-|–|\.\.)\s*(\d{1,4})\s*", str(item))
        if span and int(span[1]) > int(span[2]):
            raise ValueError("a range goes upwards")
        numbers += range(int(span[1]), int(span[2]) + 1) if span else [item]
    if not numbers:
        raise ValueError("give at least one number")
    return numbers


_Rate = Annotated[float, BeforeValidator(_RATE.parse), PlainSerializer(_RATE.format), _RATE]
_Time = Annotated[Seconds, Field(ge=0, le=MAX_SECONDS)]
_Numbers = Annotated[tuple[Count, ...], BeforeValidator(_numbers)]
_Policy = Annotated[str, BeforeValidator(canonical_key)]


class Arrivals(Section):
    """The times at which requests come. Without any key, they come all at once."""

    closed: bool | None = None
    every: _Time | None = None
    poisson: _Rate | None = Field(None, ge=1e-3, le=1e12)
    file: str | None = None
    at: tuple[_Time, ...] | None = Field(None, min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _from_a_word(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        words = {"closed": {"closed": True}, "closed_loop": {"closed": True}}
        words |= {"at_once": {}, "all_at_once": {}}
        if canonical_key(value) not in words:
            raise ValueError(
                "expected at_once, closed, {every: 5ms}, {poisson: 200/s} or {file: times.csv}"
            )
        return words[canonical_key(value)]

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(given := [name for name, value in self if value is not None]) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        if self.at and list(self.at) != sorted(self.at):
            raise ValueError("give the times in order")
        return self


class Batching(Section):
    max_size: Count = Field(ge=2, le=4096, description="the most requests in one run")
    max_wait: _Time = 0.0


if TYPE_CHECKING:
    _ModelOptions = Section
else:
    _ModelOptions = create_model(
        "_ModelOptions",
        __base__=Section,
        **{f.name: (get_type_hints(Options)[f.name], f.default) for f in fields(Options)},
    )


class Tenant(_ModelOptions):
    """One model of a scenario. Beside these keys it has every field of `Options`."""

    name: str = Field(min_length=1, max_length=200, description="any text, for the report")
    model: str = Field(min_length=1, description="a MODEL or a .npu file")
    cores: _Numbers | None = None
    kind: str | None = None  # in place of `cores`: all those of this kind
    requests: Count | None = Field(None, ge=1, le=MAX_REQUESTS)
    arrivals: Arrivals = Arrivals.model_validate({})
    batching: Batching | None = None
    deadline: _Time | None = None
    priority: Count | None = Field(None, ge=-(10**6), le=10**6)
    channels: _Numbers | None = None
    dram_weight: Number | None = Field(None, ge=1e-3, le=1e3)
    dram_cap: BytesPerSecond | None = Field(None, ge=1e3, le=1e18)
    shared_memory: Bytes | None = Field(None, ge=0)

    @property
    def given_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in sorted(OPTION_NAMES & self.model_fields_set)}


class ScenarioFile(Section):
    format_version: Count = FORMAT_VERSION
    folder: str | None = None  # where relative paths start; the file's own by default
    config: Any = None
    alone: Any = None
    time_slicing: _Policy | None = None
    quantum: _Time | None = None
    repeat: bool = False
    tenants: tuple[Tenant, ...] = Field(description="a list, each with a name and a model")

    @field_validator("tenants")
    @classmethod
    def _some_tenants(cls, tenants: tuple[Tenant, ...]) -> tuple[Tenant, ...]:
        if not 1 <= len(tenants) <= 1024:
            raise ValueError("list from 1 to 1,024 tenants")
        return tenants
