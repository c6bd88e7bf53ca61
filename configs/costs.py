"""The `technology`, `energy` and `area` sections of a config.

Each key of `energy` and `area` that a config leaves out follows its design: see `physical.py`.
"""

from typing import Annotated

from pydantic import Field

from npucc.configs.units import Joules, Number, Section, Watts

# The limit catches a number that was meant in pJ and given without its unit.
_Event = Annotated[Joules, Field(ge=0, le=1e-6)]
_Area = Annotated[Number, Field(ge=0, le=1000)]


class Technology(Section):
    """The process that the chip is made in."""

    node_nm: Number = Field(7, ge=3, le=65, description="Process node; 7 if unset")
    volts: Number | None = Field(
        None, ge=0.2, le=2, description="Supply, on the 7 nm scale; what the clock needs if unset"
    )
    static_watts_per_mm2: Watts = Field(
        0.2,
        alias="static_per_mm2",
        ge=0,
        le=10,
        description="Idle power of a mm² at 0.54 V; 200mW if unset",
    )


class MacEnergy(Section):
    """A multiplication in the type, and an addition in its accumulator's."""

    fp32: _Event = Field(0, description="Energy of an fp32 multiply-accumulate")
    bf16: _Event = Field(0, description="Energy of a bf16 multiply-accumulate")
    fp16: _Event = Field(0, description="Energy of an fp16 multiply-accumulate")
    int8: _Event = Field(0, description="Energy of an int8 multiply-accumulate")
    fp8: _Event = Field(0, description="Energy of an fp8 multiply-accumulate")
    int4: _Event = Field(0, description="Energy of an int4 multiply-accumulate")
    mxfp8: _Event = Field(0, description="Energy of an MXFP8 multiply-accumulate")
    mxfp4: _Event = Field(0, description="Energy of an MXFP4 multiply-accumulate")
    nvfp4: _Event = Field(0, description="Energy of an NVFP4 multiply-accumulate")


class Energy(Section):
    """What each counted event costs."""

    mac: MacEnergy = MacEnergy.model_validate({})
    vector_op: _Event = Field(0, description="Energy of a vector operation on one element")
    scratchpad_byte: _Event = Field(0, description="Energy of a byte of scratchpad traffic")
    shared_byte: _Event = Field(0, description="Energy of a byte of shared-memory traffic")
    network_byte: _Event = Field(0, description="Energy of a byte on the network")
    dram_activation: _Event = Field(0, description="Energy of opening a DRAM row")
    dram_bit: _Event = Field(0, description="Energy of a bit on the DRAM's bus")
    static_per_core: Watts = Field(
        0, ge=0, le=10_000, description="Power of the idle chip and DRAM, divided by the cores"
    )


class Area(Section):
    """What each part takes of the die."""

    pe_mm2: _Area = Field(0, description="Area of one PE")
    alu_mm2: _Area = Field(0, description="Area of one vector ALU with its registers")
    sram_mib_mm2: _Area = Field(0, description="Area of a MiB of scratchpad or shared memory")
    channel_mm2: _Area = Field(0, description="Area of a DRAM channel's controller and PHY")


_ON_CHIP_ENERGIES = (
    *(("energy", "mac", dtype) for dtype in ("fp32", "bf16", "fp16", "int8")),
    *(("energy", key) for key in ("vector_op", "scratchpad_byte", "network_byte")),
    ("energy", "static_per_core"),
)
# The keys that each key of `technology` acts through.
FOLLOWERS = {
    "node_nm": (*_ON_CHIP_ENERGIES, *(("area", k) for k in ("pe_mm2", "alu_mm2", "sram_mib_mm2"))),
    "volts": _ON_CHIP_ENERGIES,
    "static_per_mm2": (("energy", "static_per_core"),),
}
