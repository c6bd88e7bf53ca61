"""The work that each layer has to do whatever its schedule, from which its lower bound follows.

Work that the compiler brought on itself is left out, so that a layer which it made slow lies far
from its bound: one-hot products, copies, masks, and an operator's temporaries and repeated passes.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import prod

from npucc.compiler.scheduling import bounds, estimates
from npucc.compiler.scheduling.stage import Stage
from npucc.compiler.scheduling.structure import Structure
from npucc.configs.schema import Config
from npucc.ir.dtypes import DType
from npucc.ir.graph import REPEATED, Graph, Kernel, Location
from npucc.ir.scalar import OPERATIONS
from npucc.ir.space import Space
from npucc.ir.view import Value

# A tensor that is so many times as large as what it is made from could be made where it is used.
_MAX_EXPANSION = 4


@dataclass(frozen=True)
class LeastWork:
    """The least work of a layer on each resource."""

    array_steps: dict[DType, int]  # one array's cycles at rate 1, by operand type
    vector_slots: int  # one ALU's cycles in one lane
    dram_bytes: int
    encoded_array_cycles: int


@dataclass(frozen=True)
class _KernelWork:
    """The part of a layer's work that the kernel alone decides, so that equal kernels share it."""

    array_steps: dict[DType, int]
    vector_slots: int
    touched_bytes: tuple[int, ...]  # of each of the kernel's parameters
    is_copy: bool  # it only moves data, or makes a piece of a concatenation element by element
    encoded_array_cycles: int = 0


class WorkCounter:
    """Gives the least work of a graph's kernels, which must be asked for in order."""

    def __init__(self, graph: Graph, config: Config) -> None:
        self._config = config
        inputs = (port.view.value for port in graph.inputs)
        self._models_own = {*graph.constants, *inputs, *graph.lasting_values()}
        self._on_chip_bytes = max(config.scratchpad.size_bytes, config.shared_memory.size_bytes)
        self._users: dict[Value, set[Location]] = defaultdict(set)
        for op in graph.ops():
            for value in (op.result, *op.reads()):
                self._users[value].add(op.location)
        self._by_form: dict[Hashable, _KernelWork] = {}
        self._needed_bytes: dict[Value, int] = {}  # of the values that kernels make
        self._copied_bytes: dict[Value, int] = {}
        self._costliest_pass: dict[tuple[Location, Value], int] = {}

    def least_work(self, kernel: Kernel, form: Hashable) -> LeastWork:
        """Count the next kernel. Kernels of one `form` are equal but for their names."""
        if (work := self._by_form.get(form)) is None:
            work = self._by_form[form] = _kernel_work(kernel, self._config)
        operands = kernel.operands
        self._weigh_results(kernel, operands, work)
        touched = dict(zip(kernel.parameters, work.touched_bytes, strict=True))
        vector_slots = work.vector_slots
        if operands and not any(op.is_contraction for op in kernel.stages):
            # Of an operator's passes over one tensor, only the costliest counts.
            key = kernel.location, max(operands, key=touched.__getitem__)
            if (before := self._costliest_pass.get(key)) is not None:
                touched[key[1]], vector_slots = 0, max(vector_slots - before, 0)
            self._costliest_pass[key] = max(before or 0, work.vector_slots)
        for value in operands:  # what a copy has read, the next reader could have shared
            copied_bytes = self._copied_bytes.pop(value, 0)
            if work.is_copy:
                self._copied_bytes[value] = max(copied_bytes, touched[value])
            touched[value] = max(touched[value] - copied_bytes, 0)
        moved = (min(size, self._bytes_to_move(value)) for value, size in touched.items())
        prefetched = (constant.size_bytes for constant, _ in kernel.prefetches)
        dram_bytes = sum(moved) + sum(prefetched)
        return LeastWork(work.array_steps, vector_slots, dram_bytes, work.encoded_array_cycles)

    def _weigh_results(
        self, kernel: Kernel, operands: tuple[Value, ...], work: _KernelWork
    ) -> None:
        known = {} if any(op.is_contraction for op in kernel.stages) else self._needed_bytes
        source_bytes = sum(known.get(value) or value.size_bytes for value in operands)
        for value in kernel.results:
            is_temporary = work.is_copy or len(self._users[value]) == 1
            is_expanded = value.size_bytes > _MAX_EXPANSION * source_bytes
            needed_bytes = source_bytes if is_expanded else value.size_bytes
            self._needed_bytes[value] = 0 if is_temporary else needed_bytes

    def _bytes_to_move(self, value: Value) -> int:
        if value.space is not Space.DRAM:
            return 0
        if value in self._models_own:
            return value.size_bytes
        is_saved = len({location.phase for location in self._users[value]}) > 1
        is_off_chip = is_saved or value.size_bytes > self._on_chip_bytes
        return self._needed_bytes.get(value, 0) if is_off_chip else 0


def _kernel_work(kernel: Kernel, config: Config) -> _KernelWork:
    if kernel.bounds or kernel.stages[0].unit:  # a launch may leave it nothing to do
        return _KernelWork({}, 0, (0,) * len(kernel.parameters), is_copy=False)
    structure = Structure(kernel)
    # The bound holds for every launch argument, so what that may leave out does not count.
    optional = bounds.argument_loops(structure)
    masked = {group.loops[0] for group in structure.groups if group.skippable}
    live_share = bounds.live_share(structure) if masked else 1
    one_hot = {stage.inputs[0].value for stage in structure.stages if stage.op.is_one_hot}
    array_steps: Counter[DType] = Counter()
    vector_slots = narrow_slots = narrow_cycles = encoded_cycles = 0.0
    for stage in structure.stages:
        is_extra = stage.op.is_recomputed and REPEATED not in stage.op.result.name
        is_added = stage.op.is_one_hot or is_extra or stage.output.value in one_hot
        if is_added or optional & {*stage.loops} or estimates.is_free(stage.op, config):
            continue
        share = live_share if masked & {*stage.loops} else 1
        slots = _arithmetic_slots(stage, config) * share
        if not stage.op.is_contraction:
            vector_slots += slots
            continue
        count_steps = bounds.unpadded_steps if config.kinds else bounds.array_steps
        if share < 1 and not config.kinds:  # a fold that the mask's border crosses is run whole
            longest = max(structure.extents.values())
            share = min(share + (min(config.array.rows, config.array.cols) - 1) / (2 * longest), 1)
        dtype, steps = stage.inputs[0].value.dtype, count_steps(stage, config) * share
        array_cycles = steps / (config.array.count * estimates.peak_rate(stage.op, config))
        if stage.op.encoding or stage.op.nonzero:
            encoded_cycles += config.array.count * min(
                array_cycles, slots / (config.vector.lanes * config.vector.alus)
            )
        elif array_cycles <= slots / (config.vector.lanes * config.vector.alus):
            array_steps[dtype] += int(steps)
        elif slots > narrow_slots:  # it may yet run on the array, beside the other vector work
            narrow_slots, narrow_cycles = slots, array_cycles
    if narrow_cycles * config.vector.lanes * config.vector.alus >= vector_slots + narrow_slots:
        vector_slots += narrow_slots  # the array would be slower than all of it
    touched = _touched_bytes(structure, optional)
    makes_piece = not any(op.combiner for op in kernel.stages) and any(
        stage.is_stored and not stage.output.is_whole for stage in structure.stages
    )
    return _KernelWork(
        array_steps=dict(array_steps),
        vector_slots=int(max(vector_slots, narrow_slots)),
        touched_bytes=tuple(touched.get(value, 0) for value in kernel.parameters),
        is_copy=makes_piece or not (array_steps or vector_slots or narrow_slots or encoded_cycles),
        encoded_array_cycles=int(encoded_cycles),
    )


def _touched_bytes(structure: Structure, optional: set[str]) -> Mapping[Value, int]:
    touched = bounds.touched_by_value(structure.stages)
    for stage in (stage for stage in structure.stages if stage.op.is_one_hot):
        # A gather needs only the rows that it picks.
        hot, table = (box.value for box in stage.inputs)
        picked_bytes = stage.output.value.size * table.dtype.size_bytes
        touched |= {hot: 0, table: min(touched.get(table, 0), picked_bytes)}
    for loop in (group.loops[0] for group in structure.groups if group.skippable):
        for value in {box.value for box in structure.loads if loop in box.loops}:
            touched[value] = int(touched[value] * bounds.live_span(structure, loop))
    return touched | {box.value: 0 for box in structure.loads if box.loops & optional}


def _arithmetic_slots(stage: Stage, config: Config) -> float:
    """Count each operation on data once for each distinct set of arguments that it gets.

    Moving, widening and selecting are free, and so is whatever follows from positions alone.
    """
    op, extents = stage.op, dict(stage.op.loops)
    counted: list[tuple[str, frozenset[str]]] = []
    for step, loops in zip(op.body.steps, _data_loops(stage), strict=True):
        given = {op.body.steps[number].dtype.is_float for number in step.arguments}
        is_resizing = step.operation == "cast" and given == {step.dtype.is_float}
        if loops is not None and step.operation not in ("input", "select") and not is_resizing:
            counted.append((step.operation, loops))
    if op.combiner and stage.reduced:  # a scatter's combiner is applied by the DMA
        counted.append((op.combiner.value, frozenset(stage.loops)))
    return sum(
        getattr(config.vector.costs, OPERATIONS[name].cost) * prod(extents[loop] for loop in loops)
        for name, loops in counted
    )


def _data_loops(stage: Stage) -> list[frozenset[str] | None]:
    """Return, for each step, the loops along which its data varies; None if it reads no data."""
    found: list[frozenset[str] | None] = []
    for step in stage.op.body.steps:
        given = [loops for number in step.arguments if (loops := found[number]) is not None]
        if step.operation == "input":
            given = [stage.inputs[step.literal].loops]
        found.append(frozenset().union(*given) if given else None)
    return found
