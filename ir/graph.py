"""The graph level: immutable tensors, and one structured op over them.

A convolution is `y[n, h, w, o] += x[n, 2h + r - 3, 2w + s - 3, c] * k[o, c, r, s]`, and every other
operator is a few ops of the same form. Passes read the coordinates, never an operator's name.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.formats import Encoding
from npucc.ir.isa import Pattern, Unit
from npucc.ir.manifest import Argument, Draw
from npucc.ir.scalar import Body, Combiner
from npucc.ir.schedule import Schedule
from npucc.ir.view import Value, View

# Gives a constant's elements when they are first needed; None when there are no weights.
LazyArray = Callable[[], np.ndarray] | None

# The launch argument, which an op's `indices` may use beside its loops. See `Port.argument`.
ARGUMENT = "argument"
SIZES = tuple(f"size{number}" for number in range(7))  # further arguments, as in `Graph.sizes`
ARGUMENTS = (ARGUMENT, *SIZES)  # in the registers from the last one down
REPEATED = ".repeated"  # in the name of a value that the user asked to have made again
ENTRY = "entry"  # in a bound, the element of its table


@dataclass(frozen=True, slots=True)
class Location:
    """Where in the model an op came from."""

    module: str = ""
    operator: str = ""  # several that were merged are joined by "+"
    file: str = ""
    line: int = 0
    phase: str = ""  # of a training step: forward, backward or update
    task: int = 0  # of a pipeline, as `Pipeline.task` numbers them

    @property
    def operators(self) -> list[str]:
        return self.operator.split("+") if self.operator else []

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    def __str__(self) -> str:
        module = f" in module '{self.module}'" if self.module else ""
        return f"{self.operator or 'an op'}{module}" + (f" ({self.source})" if self.file else "")


@dataclass(frozen=True, slots=True)
class Lookup:
    """Moves an access by index * stride elements. An index outside 0..limit-1 is an error."""

    indices: Access
    stride: int
    limit: int


@dataclass(frozen=True, slots=True)
class Access:
    """The element of a view that each iteration touches. Reads outside the view give `fill`."""

    view: View
    coords: tuple[Affine, ...]
    fill: int = 0  # a literal of the view's type
    lookup: Lookup | None = None

    @property
    def value(self) -> Value:
        return self.view.value

    def rewrite(self, loops: Mapping[str, Affine], values: Mapping[Value, Value]) -> Access:
        """Return the access with some loops and values replaced."""
        view, lookup = self.view, self.lookup
        if value := values.get(view.value):
            view = View(value, view.offset, view.shape, view.strides)
        elif not loops and not lookup:
            return self
        if lookup:
            lookup = replace(lookup, indices=lookup.indices.rewrite(loops, values))
        coords = tuple(coord.substitute(loops) for coord in self.coords) if loops else self.coords
        return Access(view, coords, self.fill, lookup)


@dataclass(frozen=True, slots=True)
class Bound:
    """Stops a loop after `size * factor // divisor` iterations. Its extent is then a capacity.

    The two sums are over the launch's arguments and `ENTRY`, the element of `table` at the other
    loops. A bound on no loop guards the whole op, which runs only if the bound is positive.
    """

    loop: str
    size: Affine
    table: Access | None = None
    factor: Affine = Affine(1)  # noqa: RUF009
    divisor: int = 1
    may_be_empty: bool = True
    # What schedules are chosen for: some likely sizes, and how many entries are not 0.
    typical: tuple[int, ...] = ()
    live_entries: int = 0

    @property
    def table_loops(self) -> frozenset[str]:
        coords = self.table.coords if self.table else ()
        return frozenset(loop for coord in coords for loop in coord.variables)

    def times(self, count: int) -> Bound:
        typical = tuple(size * count for size in self.typical)
        return replace(self, size=self.size * count, typical=typical)

    def divided(self, count: int) -> Bound | None:
        """Return the bound in whole runs of `count` iterations; None if it may cut one short."""
        numbers = [self.size.constant, *(coefficient for _, coefficient in self.size.terms)]
        if count > 1 and (self.divisor > 1 or any(number % count for number in numbers)):
            return None
        size = Affine(numbers[0] // count, tuple((n, c // count) for n, c in self.size.terms))
        return replace(self, size=size, typical=tuple(each // count for each in self.typical))

    def rewrite(self, loops: Mapping[str, Affine], values: Mapping[Value, Value]) -> Bound:
        """Replace some loops and values. Of a split loop, the slower part has the bound."""
        bound: Bound | None = replace(self, table=self.table and self.table.rewrite(loops, values))
        if bound and self.loop in loops:
            loop, count = max(loops[self.loop].terms, key=lambda term: term[1])
            bound = replace(bound, loop=loop).divided(count)
        assert bound is not None
        return bound


@dataclass(frozen=True, slots=True)
class Generic:
    """An op, which computes output = body(inputs) at every point of its loops.

    With a combiner, points that share an output element are merged. The result starts as `init`
    if there is one; otherwise elements that no point writes are undefined. The output access stays
    inside its view, and its points overlap only by leaving loops out or through a lookup.
    Points beyond a bound do not exist.
    """

    loops: tuple[tuple[str, int], ...]  # name and extent
    inputs: tuple[Access, ...]
    output: Access
    body: Body
    combiner: Combiner | None = None
    init: Value | None = None
    indices: tuple[Affine, ...] = ()  # what the body's `index` steps number
    is_contraction: bool = False  # output += inputs[0] * inputs[1]; counts as the model's MACs
    is_one_hot: bool = False  # unless it only picks and sums rows; then 0 * anything is 0
    location: Location = field(default_factory=Location)
    is_recomputed: bool = False  # it repeats another op's work, and so counts no MACs
    bounds: tuple[Bound, ...] = ()
    encoding: Encoding | None = None  # of a contraction's operands, or of what this op expands
    # Of a contraction: where its table has 0, all products are 0, and the array leaves them out.
    # Its likely size is the percentage of the others.
    nonzero: Bound | None = None
    unit: Unit | None = None  # which computes it; the body then means nothing
    _form: str = field(default="", init=False, repr=False, compare=False)  # kept once it is known

    @property
    def form(self) -> str:
        """A text that two ops share if they differ only in their values and locations."""
        if not self._form:
            blank = self.renamed(dict.fromkeys(self.mentioned, _NO_VALUE), _NOWHERE)
            object.__setattr__(self, "_form", _spelling(blank))
        return self._form

    @property
    def mentioned(self) -> list[Value]:
        """The value of each access, lookup, table and `init`, in an order that `form` fixes."""
        values = [self.init] if self.init else []
        access: Access | None
        for access in (*self.inputs, self.output):
            while access:
                values.append(access.view.value)
                access = access.lookup.indices if access.lookup else None
        return values + self.tables if self.bounds or self.nonzero else values

    @property
    def tables(self) -> list[Value]:
        return [each.table.value for each in (*self.bounds, self.nonzero) if each and each.table]

    @property
    def operand_dtype(self) -> DType:
        """The type of a contraction's sides."""
        return self.inputs[0].view.dtype

    @property
    def result(self) -> Value:
        return self.output.view.value

    @property
    def uses_argument(self) -> bool:
        """Whether it depends on the launch, through its indices or its bounds."""
        names = (name for index in self.indices for name in index.variables)
        return bool(self.bounds) or any(name in ARGUMENTS for name in names)

    def reads(self) -> Iterator[Value]:
        """Yield every value that this op needs."""
        for access in self.inputs:
            yield access.view.value
        for access in (*self.inputs, self.output):
            if access.lookup:
                yield access.lookup.indices.value
        if self.init:
            yield self.init
        if self.bounds or self.nonzero:
            yield from self.tables

    def rewrite(self, loops: Mapping[str, Affine], values: Mapping[Value, Value]) -> Generic:
        """Return the op with some loops and values replaced in its accesses, but not in `loops`."""
        return replace(
            self,
            inputs=tuple(access.rewrite(loops, values) for access in self.inputs),
            output=self.output.rewrite(loops, values),
            init=self.init and values.get(self.init, self.init),
            indices=tuple(index.substitute(loops) for index in self.indices),
            bounds=tuple(bound.rewrite(loops, values) for bound in self.bounds),
            nonzero=self.nonzero and self.nonzero.rewrite(loops, values),
        )

    def renamed(self, values: Mapping[Value, Value], location: Location | None = None) -> Generic:
        """Return the same op on other values, and at `location` if one is given."""
        op = Generic(
            self.loops,
            tuple([access.rewrite({}, values) for access in self.inputs]),
            self.output.rewrite({}, values),
            self.body,
            self.combiner,
            self.init and values.get(self.init, self.init),
            self.indices,
            self.is_contraction,
            self.is_one_hot,
            location or self.location,
            self.is_recomputed,
            self.bounds and tuple([bound.rewrite({}, values) for bound in self.bounds]),
            self.encoding,
            self.nonzero and self.nonzero.rewrite({}, values),
            self.unit,
        )
        object.__setattr__(op, "_form", self._form)
        return op


_NO_VALUE, _NOWHERE = Value("", (), DType.BOOL), Location()
# Equal ops get the very same string, which is hashed once and compared by its address.
_spelling = lru_cache(maxsize=16384)(repr)


@dataclass(frozen=True, slots=True)
class Kernel:
    """Ops that run together, tile by tile. Loops of the same name are the same loop.

    A stage reads an earlier stage's result at exactly the elements where that one writes it. Only
    `results` outlive the kernel.
    """

    stages: tuple[Generic, ...]
    results: tuple[Value, ...]
    schedule: Schedule | None = None
    # Constants that it copies on chip for later kernels as it goes, each with the copy's name.
    prefetches: tuple[tuple[Value, Value], ...] = ()

    @staticmethod
    def of(op: Generic) -> Kernel:
        return Kernel((op,), (op.result,))

    def renamed(self, values: Mapping[Value, Value]) -> Kernel:
        return replace(
            self,
            stages=tuple(op.renamed(values) for op in self.stages),
            results=tuple(values.get(value, value) for value in self.results),
            prefetches=tuple((values.get(a, a), values.get(b, b)) for a, b in self.prefetches),
        )

    @property
    def parameters(self) -> tuple[Value, ...]:
        """Every tensor that it reads or writes."""
        prefetched = (value for pair in self.prefetches for value in pair)
        return tuple(dict.fromkeys((*self.operands, *self.results, *prefetched)))

    @property
    def extents(self) -> dict[str, int]:
        return {name: extent for stage in self.stages for name, extent in stage.loops}

    @property
    def bounds(self) -> tuple[Bound, ...]:
        """The bounds of its stages, which agree on the loops that they share."""
        return tuple(dict.fromkeys(bound for stage in self.stages for bound in stage.bounds))

    @property
    def operands(self) -> tuple[Value, ...]:
        """The values that it takes from outside."""
        own = {stage.result for stage in self.stages}
        return tuple({v: None for stage in self.stages for v in stage.reads() if v not in own})

    @property
    def location(self) -> Location:
        """A kernel is located at its contraction, or else at its reduction or first stage."""
        return max(self.stages, key=lambda s: (s.is_contraction, s.combiner is not None)).location


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of the model: a whole value, with its axes in any order.

    State is an input that the caller does not give: it stays in DRAM from one run to the next.
    State comes after the other inputs, and updates after the other outputs.
    """

    name: str
    view: View
    updates: str = ""  # of an output: the input, laid out alike, whose new content it is
    is_state: bool = False
    initial: LazyArray = field(default=None, compare=False)  # what state holds at first
    # If set, this scalar input is the launch argument, which decides how long loops run. The
    # number is the value that the program is timed with when it is given no inputs.
    argument: int | None = None
    sizes: tuple[str, ...] = ()  # these two as in `manifest.Tensor`
    is_complex: bool = False


@dataclass(frozen=True, slots=True)
class Exchange:
    """Values that chips exchange in place, as `isa.Collective` does, before anything reads them.

    Exchanges start in order, each once its values are complete, and overlap the kernels up to the
    first that needs one of them.
    """

    pattern: Pattern
    values: tuple[str, ...]  # the names of whole values of one type, which kernels write
    ranks: tuple[int, ...] = ()
    averages: bool = False
    size: Affine | None = None  # if only a start of its one value is live: so many elements
    axes: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Carry:
    """The names of the values by which a while loop hands a tensor from round to round.

    One op copies `start` to `inside`, which the rounds read. Another copies `next` to `after`, and
    so in place over `inside`.
    """

    start: str
    inside: str
    next: str
    after: str


@dataclass(frozen=True, slots=True)
class WhileLoop:
    """Kernels that repeat while the last carry, a scalar, is true.

    They lie after the op that makes that carry's `inside`, up to the one that makes its `after`.
    """

    carries: tuple[Carry, ...]

    @property
    def condition(self) -> Carry:
        return self.carries[-1]


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[Value, LazyArray]
    kernels: tuple[Kernel, ...]  # in the order in which they run
    addresses: Mapping[Value, int] = field(default_factory=dict)  # of the values kept on chip
    exchanges: tuple[Exchange, ...] = ()
    sizes: tuple[Argument, ...] = ()  # of the inputs' dynamic axes; ops name them as in SIZES
    draws: tuple[Draw, ...] = ()  # for the tables of bounds, and the conditions of while loops
    while_loops: tuple[WhileLoop, ...] = ()

    @property
    def updates(self) -> dict[Value, Value]:
        """For each value that is the new content of an input, that input."""
        inputs = {port.name: port.view.value for port in self.inputs}
        return {port.view.value: inputs[port.updates] for port in self.outputs if port.updates}

    def lasting_values(self) -> set[Value]:
        """Return the values that must lie whole in DRAM: outputs, and the volatile ones."""
        return {port.view.value for port in self.outputs} | self.volatile_values()

    def volatile_values(self) -> set[Value]:
        """Return the values that are read or changed outside ops: by other chips or by a loop."""
        return self.exchanged_values() | self.carried_values()

    def exchanged_values(self) -> set[Value]:
        return self._named({name for exchange in self.exchanges for name in exchange.values})

    def carried_values(self) -> set[Value]:
        carries = (carry for loop in self.while_loops for carry in loop.carries)
        return self._named({name for carry in carries for name in astuple(carry)})

    def _named(self, names: set[str]) -> set[Value]:
        return {op.result for op in self.ops() if op.result.name in names} if names else set()

    def loop_ranges(self) -> list[range]:
        """Return the numbers of the kernels in each while loop."""
        kernels = enumerate(self.kernels if self.while_loops else ())
        ends = {op.result.name: number + 1 for number, kernel in kernels for op in kernel.stages}
        conditions = (loop.condition for loop in self.while_loops)
        return [range(ends[each.inside], ends[each.after]) for each in conditions]

    def segments(self) -> list[int]:
        """Number each kernel by the starts and ends of while loops and tasks before it."""
        edges = Counter(edge for span in self.loop_ranges() for edge in (span.start, span.stop))
        tasks = pairwise(kernel.stages[0].location.task for kernel in self.kernels)
        edges.update(number for number, (one, other) in enumerate(tasks, 1) if one != other)
        return list(accumulate(edges[number] for number in range(len(self.kernels))))

    def layer_names(self) -> list[str]:
        """Name each kernel by its module's path and its phase, with a number if that is taken."""
        uses: Counter[str] = Counter()
        names = []
        for location in (kernel.location for kernel in self.kernels):
            name = location.module or location.operator or "kernel"
            name += f"/{location.phase}" * (location.phase not in ("", "forward"))
            uses[name] += 1
            names.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
        return names

    def ops(self) -> Iterator[Generic]:
        return (stage for kernel in self.kernels for stage in kernel.stages)
