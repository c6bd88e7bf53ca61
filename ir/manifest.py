"""What a binary says about itself."""

from enum import IntEnum
from math import prod
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from npucc.configs.topology import MAX_CHIPS
from npucc.ir.dtypes import DType
from npucc.ir.isa import MAX_ARGUMENT, MAX_INSTRUCTIONS, MAX_MAGNITUDE, MAX_TABLE, REGISTER_COUNT
from npucc.ir.space import Space

FORMAT_VERSION = 2
MAX_LAYERS = 2**18
MAX_RANK = 32
MAX_INTERLEAVE = 64
MAX_MICRO_BATCHES = 4096
MAIN_ENTRY = "main"
BUBBLE = "pipeline bubble"  # a last layer without code, for the time in which stages wait
TENSOR_AXIS = "tp"  # of a mesh. Along all the others, each chip has a batch of its own
_MAX_BOUND = 2**900  # a float holds it. Bounds are worked out before a model is found too large

_Size = Annotated[int, Field(ge=0, lt=MAX_MAGNITUDE)]
_Sizes = Annotated[tuple[_Size, ...], Field(max_length=MAX_RANK)]
_Count = Annotated[int, Field(ge=1, lt=MAX_MAGNITUDE)]
_ArgumentValue = Annotated[int, Field(ge=0, le=MAX_ARGUMENT)]
_LayerNumber = Annotated[int, Field(ge=-1, le=MAX_LAYERS)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class MeshAxis(_Record):
    name: str
    size: int = Field(ge=1, le=MAX_CHIPS)


class Step(IntEnum):
    """What a task of a pipeline does. Only the two passes run once for each micro-batch."""

    PREPARE = 0  # casts weights
    FORWARD = 1
    BACKWARD = 2
    REDUCE = 3  # measures gradients, as for their norm
    SHARE = 4  # works out what all parameters' updates need
    UPDATE = 5


class Pipeline(_Record):
    """A model cut into chunks of layers, of which chunk c lies on stage c % stages."""

    SUMS: ClassVar[str] = "sum."  # begins the names of state that adds up over micro-batches

    stages: int = Field(default=1, ge=1, le=MAX_CHIPS)
    interleave: int = Field(default=1, ge=1, le=MAX_INTERLEAVE)  # chunks on each stage
    micro_batches: int = Field(default=1, ge=1, le=MAX_MICRO_BATCHES)

    @property
    def chunks(self) -> int:
        return self.stages * self.interleave

    def task(self, step: Step, chunk: int) -> int:
        """Number the tasks in an order in which one chip could run them for one micro-batch."""
        return step * self.chunks + (self.chunks - 1 - chunk if step is Step.BACKWARD else chunk)

    def step_of(self, task: int) -> Step:
        return Step(task // self.chunks)

    def stage_of(self, task: int) -> int:
        return self.task(self.step_of(task), task % self.chunks) % self.stages

    def repeats(self, task: int) -> bool:
        return self.step_of(task) in (Step.FORWARD, Step.BACKWARD)


class Task(_Record):
    """Consecutive layers that one stage of a pipeline runs as a whole."""

    number: _Size
    first_layer: _LayerNumber
    last_layer: _LayerNumber
    # The allocations that it takes from outside, and those that it leaves for later tasks or steps.
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()


class Mesh(_Record):
    """The chips that run a binary, as a grid with named axes. Ranks count the last axis fastest.

    A mesh without axes is one chip that has no links. Each stage of a pipeline has such a grid.
    """

    axes: tuple[MeshAxis, ...] = Field(default=(), max_length=MAX_RANK)
    topology: dict[str, JsonValue] | None = None  # None joins the chips by their own links
    algorithm: Literal["ring", "tree", "hierarchical"] = "ring"  # of all-reduce
    has_weights_by_rank: bool = False  # whether each chip has weights and state of its own

    pipeline: Pipeline | None = None

    @property
    def chips(self) -> int:
        """The chips of one stage."""
        return prod(axis.size for axis in self.axes)

    @property
    def all_chips(self) -> int:
        return self.chips * (self.pipeline.stages if self.pipeline else 1)

    @property
    def micro_batches(self) -> int:
        return self.pipeline.micro_batches if self.pipeline else 1

    @property
    def data_ranks(self) -> int:
        """How many batches its chips work on."""
        return prod(axis.size for axis in self.axes if axis.name != TENSOR_AXIS)

    def group(self, axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
        """List the ranks that differ from this one only along these axes."""
        ranks = [rank]
        for number in axes:
            size, stride = self.axes[number].size, self.stride(number)
            ranks = [r + (at - r // stride % size) * stride for r in ranks for at in range(size)]
        return tuple(ranks)

    def stride(self, axis: int) -> int:
        return prod(each.size for each in self.axes[axis + 1 :])


class Shard(_Record):
    """How a tensor differs along one axis of the mesh. Along the other axes it is replicated."""

    mesh_axis: str
    # The tensor's axis that is cut. If None, each chip has a tensor of its own, and the whole
    # tensor is their stack, along one axis for all such shards.
    axis: int | None = Field(default=None, ge=0, lt=MAX_RANK)
    parts: _Count | None = None  # of a cut, if fewer than the chips: neighbours then hold copies
    adds_position: bool = False  # state that is written gets the chip's position added, as a seed
    sections: _Count = 1  # the axis is so many runs, each of which is cut, as fused projections are


class Argument(_Record):
    """A whole number that a launch puts in a register of every core.

    A launch on inputs takes it from the scalar input of the same name, or from the axis of an input
    whose `sizes` name it.
    """

    name: str
    default: _ArgumentValue = 0
    least: _ArgumentValue = 0
    most: _ArgumentValue = MAX_ARGUMENT
    register_number: int = Field(default=REGISTER_COUNT - 1, ge=1, lt=REGISTER_COUNT)


class Draw(_Record):
    """What timing assumes of a tensor that decides how long loops run, if it has no values.

    Its loads find `values`, one after another and round again. Without those, each element counts
    the rows that pick it: every row picks `picks` different elements at random.
    """

    name: str
    values: Annotated[tuple[_ArgumentValue, ...], Field(max_length=MAX_TABLE)] = ()
    rows: _ArgumentValue = 1
    rows_times: tuple[str, ...] = ()  # arguments by which `rows` is multiplied
    picks: int = Field(default=1, ge=1, le=MAX_TABLE)
    skew: float = Field(default=0, ge=0, le=16)  # the nth likeliest has the weight n ** -skew


class Entry(_Record):
    """An instruction at which a launch may start. All entries share the binary's tensors."""

    name: str
    pc: int = Field(default=0, ge=0, lt=MAX_INSTRUCTIONS)


class Work(_Record):
    """What one launch does on one chip, so that reports can give figures by sample and token."""

    batch: _Count | None = None  # samples in one pass
    passes: _Count = 1  # whose gradients make one update; inputs have an axis for them if several
    seq: _Count | None = None  # new tokens in each sample
    phase: Literal["prefill", "decode"] | None = None  # of a language model
    context: _Count | None = None  # tokens that its cache holds
    positions: tuple[_ArgumentValue, ...] = ()  # of the example, if each sequence has its own
    distinct_mac_share: float = Field(default=1, ge=0, le=1)  # the rest repeat other chips' MACs

    @property
    def samples(self) -> int:
        """The samples of all passes. A model without a batch size counts as one a pass."""
        return (self.batch or 1) * self.passes


class Tensor(_Record):
    """A dense tensor in one chip's DRAM."""

    name: str
    dtype: DType
    shape: _Sizes
    strides: _Sizes  # in elements
    address: _Size
    updates: str = ""  # of an output: the input or state whose new content it is, in its place
    sharding: tuple[Shard, ...] = ()
    # If `shape` is only a capacity: for each axis, the argument or output that is its size, or "".
    sizes: tuple[str, ...] = ()
    is_complex: bool = False  # of a result: its last axis has the real and the imaginary part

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
    # Of a weight that is on the chip before a launch begins: where its bytes lie in the constants.
    source_address: _Size | None = None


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
    affects_addresses: bool = False  # it gathers or scatters, or computes the indices of one
    tensors: dict[str, str] = {}  # the allocation that each of these operand labels stands for
    vector_slots: int = Field(default=0, ge=0, lt=_MAX_BOUND)  # for its bound: one ALU's cycles
    has_variable_work: bool = False  # data or arguments decide it, so its bound says little
    # One array's cycles for products with an encoding, on the chip that it was compiled for.
    encoded_array_cycles: int = Field(default=0, ge=0, lt=_MAX_BOUND)
    task: _Size = 0  # of a pipeline

    @field_validator("array_steps")
    @classmethod
    def _in_range(cls, steps: dict[DType, int]) -> dict[DType, int]:
        if not all(0 <= count < _MAX_BOUND for count in steps.values()):
            raise ValueError("a count is negative, or too large")
        return steps


class Origin(_Record):
    """What the user asked for. It is only ever displayed, and decides nothing."""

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
    arguments: tuple[Argument, ...] = ()
    draws: tuple[Draw, ...] = ()
    # A launch starts at the first, unless it names another.
    entries: tuple[Entry, ...] = Field(default=(Entry(name=MAIN_ENTRY),), min_length=1)
    mesh: Mesh = Mesh()
    tasks: tuple[Task, ...] = ()  # if the mesh has a pipeline
    work: Work = Work()
    casts_inputs: bool = False  # floating inputs of any type are cast to the program's
    warnings: tuple[str, ...] = ()  # about how the model was captured; every report repeats them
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

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The outputs that the model returns. The others are updates, or the sizes of results."""
        sizes = {name for tensor in self.outputs for name in tensor.sizes}
        return tuple(each for each in self.outputs if not each.updates and each.name not in sizes)
