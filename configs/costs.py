"""The `energy` and `area` sections of a config. Their defaults describe a 7 nm chip with HBM2.

[T] Jouppi et al., "Ten Lessons From Three Generations Shaped Google's TPUv4i", ISCA 2021, Table 2
[S] PyTorchSim, configs/energy_tables/hbm2.yml at 28ba2d4
"""

from typing import Annotated

from pydantic import Field

from npucc.configs.units import Joules, Number, Section, Watts

# The limit catches a number that was meant in pJ and given without its unit.
_Event = Annotated[Joules, Field(ge=0, le=1e-6)]
_Area = Annotated[Number, Field(ge=0, le=1000)]


class MacEnergy(Section):
    """A multiplication in the type, and an addition in its accumulator's [T]."""

    fp32: _Event = Field(1.69e-12, description="Energy of an fp32 multiply-accumulate")
    bf16: _Event = Field(0.59e-12, description="Energy of a bf16 multiply-accumulate")
    fp16: _Event = Field(0.72e-12, description="Energy of an fp16 multiply-accumulate")
    int8: _Event = Field(0.1e-12, description="Energy of an int8 multiply-accumulate")


class Energy(Section):
    """What each counted event costs."""

    mac: MacEnergy = MacEnergy.model_validate({})
    # [T]: the mean of an fp32 addition and multiplication.
    vector_op: _Event = Field(0.845e-12, description="Energy of a vector operation on one element")
    # [T]: 14 pJ for 64 bits of a 1 MB SRAM.
    scratchpad_byte: _Event = Field(1.75e-12, description="Energy of a byte of scratchpad traffic")
    shared_byte: _Event = Field(1.75e-12, description="Energy of a byte of shared-memory traffic")
    network_byte: _Event = Field(2e-12, description="Energy of a byte on the network")  # guess
    dram_activation: _Event = Field(909e-12, description="Energy of opening a DRAM row")  # [S]
    dram_bit: _Event = Field(3.48e-12, description="Energy of a bit on the DRAM's bus")  # [S]
    static_per_core: Watts = Field(
        0.0, ge=0, le=10_000, description="Power of the idle chip and DRAM, divided by the cores"
    )


class Area(Section):
    """Guesses, good for ranking designs only."""

    pe_mm2: _Area = Field(0.0006, description="Area of one PE")
    alu_mm2: _Area = Field(0.004, description="Area of one vector ALU with its registers")
    sram_mib_mm2: _Area = Field(0.85, description="Area of a MiB of scratchpad or shared memory")
    channel_mm2: _Area = Field(1.5, description="Area of a DRAM channel's controller and PHY")
