"""Cores that differ from a chip's main ones."""

from typing import Any

from pydantic import Field

from npucc.configs.units import Bytes, Count, Hertz, Section

MAIN = "main"


class KindArray(Section):
    rows: Count | None = Field(None, ge=1, le=4096, description="Their rows of PEs")
    cols: Count | None = Field(None, ge=1, le=4096, description="Their columns of PEs")
    count: Count | None = Field(None, ge=0, le=256, description="Their arrays; 0 for none")


class KindVector(Section):
    lanes: Count | None = Field(None, ge=1, le=2**20, description="Their vector lanes")
    alus: Count | None = Field(None, ge=1, le=64, description="Their ALUs in a lane")


class KindScratchpad(Section):
    size_bytes: Bytes | None = Field(
        None, alias="size", ge=64, le=2**32, description="Their capacity, at most the main cores'"
    )


class CoreKind(Section):
    """Some of a chip's cores. A key that is left out has the main cores' value."""

    name: str = Field(min_length=1, max_length=200, description="Names these cores")
    cores: Count = Field(ge=1, le=1023, description="How many of the chip's cores they are")
    clock_hz: Hertz | None = Field(
        None, alias="clock", ge=1e6, le=1e11, description="Of their arrays and vector unit"
    )
    array: KindArray = KindArray.model_validate({})
    vector: KindVector = KindVector.model_validate({})
    scratchpad: KindScratchpad = KindScratchpad.model_validate({})

    def changes(self, main: Any) -> dict[str, Any]:
        """Give the attributes of the `main` cores' config in which these cores differ."""
        changes = {"cores": self.cores, "clock_hz": self.clock_hz or main.clock_hz}
        for name in ("array", "vector", "scratchpad"):
            given = {key: value for key, value in getattr(self, name) if value is not None}
            changes[name] = getattr(main, name).model_copy(update=given)
        return changes
