"""The instruction set. `INSTRUCTIONS` is the one table behind encoding and decoding.

Every core runs the same code, and starts at the launch's entry, with its number in r0 and each
launch argument in the register that the manifest names (r255 in compiled code). Its sequencer
carries out the control instructions itself and hands the others to five in-order queues, which run
side by side.
An instruction sees the effects of all earlier ones on its own queue; across queues only WAIT and
BARRIER give an order. An instruction with an extent of 0 or less does nothing.

A field of type `Affine` is a sum of registers times constants, read when the instruction is
handed to its queue. The tile level uses the same queue instructions, with names for registers.

Control follows data through the sequencer's table: a LOAD can append integers to it, SET can read
one into a register, and a barrier empties it. All cores of a job must load the same tables.

A chip has one more in-order queue, for the links to other chips. COLLECTIVE fills it, and it runs
on across barriers: only AWAIT and the end of the program wait for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import Enum, IntEnum
from typing import Any, ClassVar, TypeVar

from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.formats import Encoding
from npucc.ir.scalar import Body, Combiner
from npucc.ir.space import Space

REGISTER_COUNT = 256
COUNTER_COUNT = 128  # and one more, the custom queue's
FIRST_SIGNAL = 4  # the counters below belong to the other queues
MAX_INSTRUCTIONS = 2**20
MAX_LAG = 7
MAX_LOOPS = 12  # axes of a transfer, loops of a MATMUL or VECTOR, ramps of a VECTOR
MAX_OPERANDS = 12
MAX_SHARED_DIGITS = 3
MAX_NESTING = 32  # loops and calls open at once
MAX_ITERATIONS = 2**36  # of a loop, times those of the loops around it
MAX_POINTS = 2**46  # of one MATMUL or VECTOR: the product of its extents
MAX_ELEMENTS = 2**34  # likewise, of one LOAD or STORE
# Sizes, strides and offsets stay below this, so that sums of a few of them fit in 64 bits.
MAX_MAGNITUDE = 2**56
CORE_REGISTER = "r0"
ARGUMENT_REGISTER = "r255"
MAX_ARGUMENT = 2**31 - 1
MAX_TABLE = 2**20  # integers in the sequencer's table


def register_name(number: int) -> str:
    return f"r{number}"


def register_number(name: str) -> int:
    return int(name[1:])


class Queue(IntEnum):
    LOAD = 0
    MATRIX = 1
    VECTOR = 2
    STORE = 3
    CUSTOM = 4  # of the units that plugins add

    @property
    def counter(self) -> int:
        return COUNTER_COUNT if self is Queue.CUSTOM else int(self)


QUEUES_BY_COUNTER = {queue.counter: queue for queue in Queue}


class Role(Enum):
    """What a loop is to the product result[m, n] += lhs[m, k] * rhs[k, n]."""

    BATCH = "b"
    M = "m"
    N = "n"
    K = "k"


class Arithmetic(Enum):
    """What SET does with its two fields. DIV and MOD round towards minus infinity.

    READ gives the table's element number left + right. WITHIN gives left, and is a fault if that
    is above right.
    """

    ADD = "add"
    MIN = "min"
    MAX = "max"
    DIV = "div"
    MOD = "mod"
    MUL = "mul"
    READ = "read"
    WITHIN = "within"


class Pattern(Enum):
    """What a COLLECTIVE does. Of E elements and N chips, part i starts at element i * E // N."""

    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_GATHER = "all_gather"
    BROADCAST = "broadcast"
    ALL_TO_ALL = "all_to_all"
    TO_HOST = "to_host"
    FROM_HOST = "from_host"

    @property
    def is_with_host(self) -> bool:
        return self in (Pattern.TO_HOST, Pattern.FROM_HOST)

    @property
    def reduces(self) -> bool:
        return self in (Pattern.ALL_REDUCE, Pattern.REDUCE_SCATTER)


@dataclass(frozen=True, slots=True)
class Operand:
    """Strided memory: one stride, in elements, for each loop or axis of the instruction.

    At the tile level `address` counts from the start of `buffer`. In code it is the whole address
    (in the scratchpad, or a transfer's space), and `buffer` is only a label for people and checks.
    """

    buffer: str
    address: Affine  # bytes
    dtype: DType
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Axis:
    """One axis of a transfer: position i of the tile is position start + step * i of the tensor.

    Tensor positions outside 0..limit-1 are padding, and cause no traffic.
    """

    extent: Affine
    start: Affine
    step: int
    limit: int


@dataclass(frozen=True, slots=True)
class Gather:
    """Adds index * stride elements to each tensor address; the indices lie in the scratchpad.

    An index outside 0..limit-1 is a fault.
    """

    indices: Operand
    stride: int
    limit: int


@dataclass(frozen=True, slots=True)
class Transfer:
    """What LOAD and STORE share. Axes are walked in order, the last one fastest.

    Elements travel together only while they are adjacent in the tensor and the last axis is
    contiguous in the tile, so a transfer that transposes pays a burst for each element.
    """

    axes: tuple[Axis, ...]
    tensor: Operand  # in `space`
    tile: Operand  # in this core's scratchpad
    gather: Gather | None
    space: Space = field(default=Space.DRAM, kw_only=True)

    @property
    def extents(self) -> tuple[Affine, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def starts(self) -> tuple[Affine, ...]:
        return tuple(axis.start for axis in self.axes)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.tensor, self.tile, *([self.gather.indices] if self.gather else []))


@dataclass(frozen=True, slots=True)
class Load(Transfer):
    """Copy a box of a tensor into a tile. Padding reads as `fill`.

    With `to_table`, its integers are also appended to the sequencer's table, in the order of the
    axes, and no later instruction of any queue starts before they have arrived.

    With `sharers`, a set of cores loads the same tile together. It starts when all have reached it;
    each fetches a part and sends that to the others, by multicast or by forwarding; and it is done
    when all parts have arrived. The set is given by pairs of a stride and a count: it is the cores
    whose numbers differ only in the digits `number // stride % count`.
    """

    queue: ClassVar[Queue] = Queue.LOAD
    fill: int = 0  # a literal of the tile's type
    to_table: bool = False
    block_bytes: int = 0  # of a distributed tensor, on each core
    sharers: tuple[int, ...] = ()

    def group(self, core: int) -> list[int]:
        """List the cores that load the tile with this one."""
        cores = [core]
        for stride, count in zip(self.sharers[::2], self.sharers[1::2], strict=True):
            cores = [c + (n - c // stride % count) * stride for n in range(count) for c in cores]
        return cores

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.tensor, *self.operands[2:])

    @property
    def writes(self) -> tuple[Operand, ...]:
        return (self.tile,)


@dataclass(frozen=True, slots=True)
class Store(Transfer):
    """Copy a tile into a box of a tensor. Padding is dropped.

    With a combiner, each element is read, merged and written back, in order.
    """

    queue: ClassVar[Queue] = Queue.STORE
    combiner: Combiner | None = None
    block_bytes: int = 0  # as for LOAD

    @property
    def reads(self) -> tuple[Operand, ...]:
        return self.operands[1:]

    @property
    def writes(self) -> tuple[Operand, ...]:
        return (self.tensor,)


@dataclass(frozen=True, slots=True)
class Matmul:
    """result = lhs * rhs, summed over the K loops, on the systolic arrays.

    The hardware flattens the loops of each role and folds the product onto the arrays. The result
    is added to what the tile held if `accumulate` is not 0. Without `counts_macs`, as in a one-hot
    gather, a product with a zero is skipped, so it is 0 even if the other side is not finite.
    """

    queue: ClassVar[Queue] = Queue.MATRIX
    extents: tuple[Affine, ...]
    roles: tuple[Role, ...]
    result: Operand
    lhs: Operand
    rhs: Operand
    accumulate: Affine
    counts_macs: bool = True  # whether these are multiply-accumulates of the model
    encoding: Encoding | None = None  # from which its sides were expanded

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.result, self.lhs, self.rhs)

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.lhs, self.rhs)

    @property
    def writes(self) -> tuple[Operand, ...]:
        return (self.result,)


@dataclass(frozen=True, slots=True)
class Ramp:
    """The integer start + sum(slope * position along the loop)."""

    start: Affine
    slopes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Unit:
    """A unit of a plugin, with all that timing needs. Only the plugin knows what it computes.

    It sees the last `whole` loops uncut. If `in_dram` numbers an input, there is such a unit beside
    each DRAM channel, and they read that input, a constant, where it lies.
    """

    name: str
    points_per_kilocycle: int
    latency_cycles: int = 0
    point_attojoules: int = 0
    area_um2: int = 0
    whole: int = 0
    in_dram: int | None = None


@dataclass(frozen=True, slots=True)
class Vector:
    """Apply a scalar body at every point of the loops, on the vector unit.

    An output with a combiner is reduced over the loops where its stride is 0, and merged with what
    the tile held if `accumulate` is not 0. The body's `index` steps read the `ramps`. With a
    `unit`, that one does the work in place of the body, on the custom queue.
    """

    extents: tuple[Affine, ...]
    outputs: tuple[Operand, ...]
    combiners: tuple[Combiner | None, ...]
    inputs: tuple[Operand, ...]
    ramps: tuple[Ramp, ...]
    body: Body
    accumulate: Affine
    counts_macs: bool = False  # whether each point is a multiply-accumulate of the model
    encoding: Encoding | None = None  # which it expands
    unit: Unit | None = None

    @property
    def queue(self) -> Queue:
        return Queue.CUSTOM if self.unit else Queue.VECTOR

    @property
    def in_dram(self) -> int | None:
        """The position among its operands of the one that lies in DRAM."""
        number = self.unit.in_dram if self.unit else None
        return None if number is None else len(self.outputs) + number

    @property
    def starts(self) -> tuple[Affine, ...]:
        return tuple(ramp.start for ramp in self.ramps)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.outputs + self.inputs

    @property
    def reads(self) -> tuple[Operand, ...]:
        return self.inputs

    @property
    def writes(self) -> tuple[Operand, ...]:
        return self.outputs


@dataclass(frozen=True, slots=True)
class Set:
    """target = arithmetic(left, right)."""

    target: str
    arithmetic: Arithmetic
    left: Affine
    right: Affine


@dataclass(frozen=True, slots=True)
class Loop:
    """Run up to the matching END with `counter` at start, start + step, ... while below stop."""

    counter: str
    start: Affine
    stop: Affine
    step: int = 1


@dataclass(frozen=True, slots=True)
class End:
    """Close the innermost open LOOP."""


@dataclass(frozen=True, slots=True)
class Call:
    """Run the code at instruction number `target` up to its RETURN. Registers are shared."""

    target: int


@dataclass(frozen=True, slots=True)
class Return:
    """Go back to the caller. With no caller, the core ends once its queues are empty."""


@dataclass(frozen=True, slots=True)
class Signal:
    """Add a mark to `counter`. The mark is reached when all that `queue` holds so far is done."""

    counter: int
    queue: Queue


@dataclass(frozen=True, slots=True)
class Wait:
    """Hold back later instructions of `queue` until all but the last `lag` marks are reached.

    Counters 0 to 3 and 128 belong to the queues: each instruction on one adds a mark to its
    counter. Only earlier marks can be waited for, so a core cannot deadlock itself.
    """

    queue: Queue
    counter: int
    lag: int = 0


@dataclass(frozen=True, slots=True)
class Barrier:
    """Stop until this core's queues are empty and every core of the job has got this far."""


@dataclass(frozen=True, slots=True)
class Layer:
    """Count what follows towards layer `number` of the manifest."""

    number: int


@dataclass(frozen=True, slots=True)
class Collective:
    """A BARRIER, after which the chip's link queue exchanges tensors with other chips, in place.

    The tensors lie in DRAM and count as one row of elements, of which the group's i-th chip owns
    part i. `all_reduce` leaves the sum on every chip; `reduce_scatter` leaves each chip the sum of
    its part, and the rest undefined; `all_gather` copies each part from its owner; `broadcast`
    copies all from the group's first chip; `all_to_all` swaps part j of chip i with part i of chip
    j. `to_host` copies a tensor to the chip's host, and `from_host` fetches the one whose label is
    the same up to its last dot. A chip outside the group does nothing. Registers are read on core
    0. No core may touch the tensors until an AWAIT has waited for them.
    """

    pattern: Pattern
    tensors: tuple[Operand, ...]  # dense, without strides, and of one type
    sizes: tuple[Affine, ...]  # in elements, for each tensor
    ranks: tuple[int, ...] = ()  # the group of chips; all of them if empty
    averages: bool = False  # whether sums are divided by the number of chips
    # In place of `ranks`: a chip's group is those that differ from it only along these mesh axes.
    axes: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Await:
    """A BARRIER that also waits until all but the last `lag` COLLECTIVEs are done on this chip."""

    lag: int = 0


@dataclass(frozen=True, slots=True)
class Break:
    """Leave the innermost LOOP unless `stays` is positive, which in its last round is a fault."""

    stays: Affine


Command = Load | Store | Matmul | Vector
Linking = Collective | Await
Control = Set | Loop | End | Break | Call | Return
Instruction = Command | Control | Signal | Wait | Barrier | Layer | Linking
InstructionT = TypeVar("InstructionT", bound=Instruction)

# An instruction's opcode is its position: only append.
INSTRUCTIONS: tuple[type[Instruction], ...] = (
    Load,
    Store,
    Matmul,
    Vector,
    Set,
    Loop,
    End,
    Call,
    Return,
    Signal,
    Wait,
    Barrier,
    Layer,
    Collective,
    Await,
    Break,
)
OPCODES = {kind: opcode for opcode, kind in enumerate(INSTRUCTIONS)}


def map_fields(
    part: InstructionT, affine: Callable[[Affine], Affine], operand: Callable[[Operand], Operand]
) -> InstructionT:
    """Return an instruction with `operand` applied to its operands, and `affine` to its other
    Affines.
    """

    def mapped(value: Any) -> Any:
        if isinstance(value, Affine):
            return affine(value)
        if isinstance(value, Operand):
            return operand(value)
        if isinstance(value, tuple):
            return tuple(map(mapped, value))
        if isinstance(value, Instruction | Axis | Gather | Ramp):
            return replace(value, **{f.name: mapped(getattr(value, f.name)) for f in fields(value)})
        return value

    return mapped(part)
