"""The keys of one benchmark."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from npucc.configs.units import AnyCase, Count, Seconds, Section
from npucc.tools.studies.bench.arithmetic import Expression

_Direction = Annotated[Literal["higher", "lower"], AnyCase]


class Measured(Section):
    """A metric that is read from the command's output."""

    regexp: str = Field(description="a pattern with the number in brackets")
    reduction_type: Annotated[Literal["mean", "final", "value", "min", "max"], AnyCase] = "mean"
    skip: Count = Field(0, ge=0)
    better: _Direction | None = None

    @field_validator("regexp")
    @classmethod
    def _finds_one_number(cls, pattern: str) -> str:
        try:
            groups = re.compile(pattern).groups
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        if groups > 1:
            raise ValueError(f"it has {groups} groups; write (?:...) for all but the number")
        return pattern


class Derived(Section):
    """A metric that is worked out from others. Its reduction is only a label."""

    expr: str = Field(description="arithmetic, such as '1000 * {batch} / {throughput}'")
    reduction_type: str = "mean"
    better: _Direction | None = None

    @field_validator("expr")
    @classmethod
    def _is_arithmetic(cls, text: str) -> str:
        Expression(text)
        return text


class Entry(Section):
    cmd: str = Field(description="the command; or put 'options' in the name of a template")
    description: str = ""
    env: dict[str, str | None] = Field(default_factory=dict)
    parameters: Any = None
    data: dict[str, Any] = Field(default_factory=dict)
    derived: dict[str, Any] = Field(default_factory=dict)
    output: tuple[tuple[str, str], ...] = ()
    location: str = ""
    reference_directory: str = ""
    timeout: Seconds | None = Field(None, gt=0, le=1e9)
    # They say that no data set is needed. Here that shows in the variables that `cmd` uses.
    generated: Any = None
    synthetic: Any = None

    @field_validator("output", mode="before")
    @classmethod
    def _pairs(cls, rows: Any) -> Any:
        if not isinstance(rows, list) or not all(type(r) is list and len(r) == 2 for r in rows):
            raise ValueError("expected a list of pairs, such as - [samples/sec, throughput]")
        return rows

    @field_validator("env")
    @classmethod
    def _settable(cls, variables: dict[str, str | None]) -> dict[str, str | None]:
        for name, value in variables.items():
            if not name or "=" in name or "\0" in f"{name}{value}":
                raise ValueError(f"{name!r} cannot be an environment variable")
        return variables
