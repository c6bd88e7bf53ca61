"""What a binary says about itself."""

from math import prod
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from npucc.ir.dtypes import DType
from npucc.ir.isa import MAX_ARGUMENT, MAX_MAGNITUDE
from npucc.ir.space import Space

FORMAT_VERSION = 1
MAX_LAYERS = 2**18
MAX_RANK = 32
_MAX_BOUND = 2**900  # a float holds it. Bounds are worked out before a model is found too large

_Size = Annotated[int, Field(ge=0, lt=MAX_MAGNITUDE)]
_Sizes = Annotated[tuple[_Size, ...], Field(max_length=MAX_RANK)]
_LayerNumber = Annotated[int, Field(ge=-1, le=MAX_LAYERS)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Tensor(_Record):
    """A dense tensor in the job's DRAM."""

    name: str
    dtype: DType
    shape: _Sizes
    strides: _Sizes  # in elements
    address: _Size
    updates: str = ""  # of an output: the input or state whose new content it is, in its place
    # Of the scalar input that is the launch argument: its value when no inputs are given.
    argument: int | None = Field(None, ge=0, le=MAX_ARGUMENT)

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.size_bytes


class Allocation(_Record):
    """Where a tensor lies, and the first and last layer during which it is live."""

    name: str
    space: Space = Space.DRAM
    address: _Size
    size_bytes: _Size
    first_layer: _LayerNumber
    last_layer: _LayerNumber


class Layer(_Record):
    """One run of one kernel."""

    name: str  # the module path
    operators: tuple[str, ...] = ()
    source: str = ""  # file and line
    phase: str = ""  # of a training step: forward, backward or update
    schedule: str = ""
    # For its lower bound: one array's cycles at rate 1 by operand type, and the least traffic.
    array_steps: dict[DType, int] = {}
    least_dram_bytes: int = Field(default=0, ge=0, lt=_MAX_BOUND)
    steers_addresses: bool = False  # it gathers or scatters, or computes indices for one that does
    tensors: dict[str, str] = {}  # the allocation that each of these operand labels stands for
    vector_slots: int = Field(default=0, ge=0, lt=_MAX_BOUND)  # for its bound: one ALU's cycles

    @field_validator("array_steps")
    @classmethod
    def _in_range(cls, steps: dict[DType, int]) -> dict[DType, int]:
        if not all(0 <= count < _MAX_BOUND for count in steps.values()):
            raise ValueError("a count is negative, or too large")
        return steps


class Origin(_Record):
    """Enough to compile the model again."""

    model: str = ""
    options: dict[str, JsonValue] = {}
    seed: int | None = None


class Manifest(_Record):
    format_version: int = FORMAT_VERSION
    npucc_version: str
    origin: Origin = Origin()
    config: dict[str, JsonValue]  # the chip it was compiled for
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    state: tuple[Tensor, ...] = ()  # stays in DRAM from one run to the next
    # If chips each hold a part of the model: the second axis of all state is cut into so many, and
    # rank r has part r * state_parts // chips. 0 for a model that is whole on each chip.
    state_parts: _Size = 0
    # How the module nests its tensors, in the form of `npucc.compiler.frontend.nesting`.
    input_nesting: JsonValue = None
    output_nesting: JsonValue = None
    layers: tuple[Layer, ...] = Field(
        default=(Layer(name="main"),), min_length=1, max_length=MAX_LAYERS
    )
    allocations: tuple[Allocation, ...] = ()
    constant_bytes: _Size = 0  # weights lie at the start of DRAM and are read-only
    dram_bytes: _Size  # all the DRAM it uses, weights included
    scratchpad_bytes: _Size  # the most it uses at once on any core
    shared_bytes: _Size = 0  # the end of the last shared on-chip memory that it uses
