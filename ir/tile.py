"""The tile level: buffers, loops and copies, around the queue instructions of the ISA.

Index values have names instead of registers, and operands name buffers instead of addresses.
Every core runs every function, and knows its number as `core` and the launch's arguments by the
names in `graph.ARGUMENTS`. A transfer within the scratchpads may name a tile as its tensor; a
transfer's tile may be a buffer in this core's own scratchpad.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import ARGUMENTS, Exchange, LazyArray, Port
from npucc.ir.manifest import Argument, Draw, Layer
from npucc.ir.view import Value

CORE = "core"
GIVEN_INDICES = (CORE, *ARGUMENTS)
SCRATCHPAD_ALIGNMENT_BYTES = 64


@dataclass(frozen=True, slots=True)
class Alloc:
    """A tile in the scratchpad, live to the end of the block.

    It is a ring of `depth` slots, and each execution takes the next one. That is all there is to
    double buffering: the queue that fills it runs ahead as far as the ring allows.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DType
    depth: int = 1
    address: int | None = None
    previous: str = ""  # if set, a name for the slot that the execution before this one took

    @property
    def slot_bytes(self) -> int:
        size_bytes = prod(self.shape) * self.dtype.size_bytes
        return size_bytes + -size_bytes % SCRATCHPAD_ALIGNMENT_BYTES

    @property
    def size_bytes(self) -> int:
        return self.slot_bytes * self.depth


@dataclass(frozen=True, slots=True)
class For:
    counter: str
    start: Affine
    stop: Affine
    step: int
    body: tuple[Statement, ...]


Statement = Alloc | For | isa.Set | isa.Signal | isa.Wait | isa.Command
Block = tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Function:
    """A kernel's code. Its parameters are buffers, so equal layers share one function."""

    name: str
    parameters: tuple[str, ...]
    body: Block


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    """Run a function on all cores, and wait until it is finished on all of them."""

    function: str
    arguments: tuple[str, ...]
    layer: Layer


@dataclass(frozen=True, slots=True)
class Buffer:
    """A whole tensor, in its value's space."""

    value: Value
    address: int | None = None

    @property
    def name(self) -> str:
        return self.value.name


@dataclass(frozen=True, slots=True)
class LaunchLoop:
    """The launches numbered `first` to `last`, which repeat while buffer `condition` is true."""

    first: int
    last: int
    condition: str


@dataclass(frozen=True)
class TileProgram:
    inputs: tuple[Port, ...]  # ports and constants are those of the buffers of the same names
    outputs: tuple[Port, ...]
    constants: Mapping[Value, LazyArray]
    buffers: tuple[Buffer, ...]
    functions: tuple[Function, ...]
    launches: tuple[KernelLaunch, ...]
    exchanges: tuple[Exchange, ...] = ()  # of buffers
    sizes: tuple[Argument, ...] = ()
    draws: tuple[Draw, ...] = ()
    while_loops: tuple[LaunchLoop, ...] = ()

    def map_functions(self, rewrite: Callable[[Function], Block]) -> TileProgram:
        """Return the program with each function's body replaced."""
        return replace(self, functions=tuple(replace(f, body=rewrite(f)) for f in self.functions))


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    """Yield every statement in program order; a loop comes before its body."""
    for statement in block:
        yield statement
        if isinstance(statement, For):
            yield from walk(statement.body)


def commands(block: Sequence[Statement]) -> Iterator[isa.Command]:
    return (statement for statement in walk(block) if isinstance(statement, isa.Command))


def names_defined(statement: Statement) -> tuple[str, ...]:
    """Return the tiles or indices that a statement brings into scope."""
    match statement:
        case Alloc(name=name, previous=previous):
            return (name, previous) if previous else (name,)
        case For(name) | isa.Set(name):
            return (name,)
    return ()
