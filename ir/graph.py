"""The graph level: immutable tensors, and one structured op over them.

A convolution is `y[n, h, w, o] += x[n, 2h + r - 3, 2w + s - 3, c] * k[o, c, r, s]`, and every other
operator is a few ops of the same form. Passes read the coordinates, never an operator's name.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.isa import Pattern
from npucc.ir.scalar import Body, Combiner
from npucc.ir.schedule import Schedule
from npucc.ir.view import Value, View

# Gives a constant's elements when they are first needed; None when there are no weights.
LazyArray = Callable[[], np.ndarray] | None

# The launch argument, which an op's `indices` may use beside its loops. See `Port.argument`.
ARGUMENT = "argument"


@dataclass(frozen=True, slots=True)
class Location:
    """Where in the model an op came from."""

    module: str = ""
    operator: str = ""  # several that were merged are joined by "+"
    file: str = ""
    line: int = 0
    phase: str = ""  # of a training step: forward, backward or update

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
class Generic:
    """An op, which computes output = body(inputs) at every point of its loops.

    With a combiner, points that share an output element are merged. The result starts as `init`
    if there is one; otherwise elements that no point writes are undefined. The output access stays
    inside its view, and its points overlap only by leaving loops out or through a lookup.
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
        """The value of each access, lookup and `init`, in an order that `form` fixes."""
        values = [self.init] if self.init else []
        access: Access | None
        for access in (*self.inputs, self.output):
            while access:
                values.append(access.view.value)
                access = access.lookup.indices if access.lookup else None
        return values

    @property
    def result(self) -> Value:
        return self.output.view.value

    @property
    def uses_argument(self) -> bool:
        return any(ARGUMENT in index.variables for index in self.indices)

    def reads(self) -> Iterator[Value]:
        """Yield every value that this op needs."""
        for access in self.inputs:
            yield access.view.value
        for access in (*self.inputs, self.output):
            if access.lookup:
                yield access.lookup.indices.value
        if self.init:
            yield self.init

    def rewrite(self, loops: Mapping[str, Affine], values: Mapping[Value, Value]) -> Generic:
        """Return the op with some loops and values replaced in its accesses, but not in `loops`."""
        return replace(
            self,
            inputs=tuple(access.rewrite(loops, values) for access in self.inputs),
            output=self.output.rewrite(loops, values),
            init=self.init and values.get(self.init, self.init),
            indices=tuple(index.substitute(loops) for index in self.indices),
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


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[Value, LazyArray]
    kernels: tuple[Kernel, ...]  # in the order in which they run
    addresses: Mapping[Value, int] = field(default_factory=dict)  # of the values kept on chip
    exchanges: tuple[Exchange, ...] = ()

    @property
    def updates(self) -> dict[Value, Value]:
        """For each value that is the new content of an input, that input."""
        inputs = {port.name: port.view.value for port in self.inputs}
        return {port.view.value: inputs[port.updates] for port in self.outputs if port.updates}

    def lasting_values(self) -> set[Value]:
        """Return the values that must lie whole in DRAM, as outputs or for other chips."""
        return {port.view.value for port in self.outputs} | self.exchanged_values()

    def exchanged_values(self) -> set[Value]:
        names = {name for exchange in self.exchanges for name in exchange.values}
        return {op.result for op in self.ops() if op.result.name in names} if names else set()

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
