"""What makes a graph well formed, on any chip. Passes and the evaluator rely on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import prod

import numpy as np

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.box import Box, box_of
from npucc.ir.dtypes import DType
from npucc.ir.faults import (
    MAX_MAGNITUDE,
    Fault,
    faults_of,
    port_faults,
    repeated,
    step_faults,
    update_faults,
    value_faults,
)
from npucc.ir.formats import encoding_fault
from npucc.ir.graph import ARGUMENTS, ENTRY, SIZES, Access, Generic, Graph, Kernel
from npucc.ir.scalar import Body, Combiner
from npucc.ir.space import Space
from npucc.ir.verify_code import unit_faults
from npucc.ir.view import Value

Extents = Mapping[str, int]

_MAX_TRACKED_ELEMENTS = 2**27


def graph_faults(graph: Graph) -> Iterator[Fault]:
    """Take only the first: later checks assume that earlier ones passed."""
    yield from _definition_faults(graph)
    yield from port_faults(graph.inputs, "input")
    yield from port_faults(graph.outputs, "output")
    yield from update_faults(graph.inputs, graph.outputs)
    unused = {op.result for op in graph.ops()}
    for port in (port for port in graph.outputs if port.updates):
        if port.view.value not in unused:
            yield Fault(port, "an update needs a value of its own, which an op makes")
        unused.remove(port.view.value)
    for kernel in graph.kernels:
        for op in kernel.stages:
            yield from _op_faults(op)
        yield from _kernel_faults(kernel)
        yield from _prefetch_faults(kernel, graph)
    yield from _unwritten_faults(graph)
    yield from _control_faults(graph)
    for value in graph.constants:
        if value.space is not Space.DRAM and value not in graph.addresses:
            yield Fault(value, "a constant must lie in DRAM, unless it has an address on chip")
    for value, address in graph.addresses.items():
        if value.space is Space.DRAM or not 0 <= address < MAX_MAGNITUDE:
            yield Fault(value, "only a value on chip has an address here, which is not negative")


def _definition_faults(graph: Graph) -> Iterator[Fault]:
    names: set[str] = set()

    def define(value: Value, subject: object) -> Iterator[Fault]:
        yield from faults_of(subject, value_faults(value))
        if value.name in names:
            yield Fault(subject, f"%{value.name} is defined twice")
        names.add(value.name)

    def undefined(value: Value, subject: object) -> Fault:
        return Fault(subject, f"%{value.name} is not defined here, or not with this type")

    for port in graph.inputs:
        yield from define(port.view.value, port)
    for number, port in enumerate(p for p in graph.inputs if p.argument is not None):
        is_scalar = port.view.size == 1 and port.view.dtype is DType.I64 and not port.is_state
        if number or not is_scalar or not 0 <= (port.argument or 0) <= isa.MAX_ARGUMENT:
            yield Fault(port, "the launch argument is one scalar i64 input, from 0 to 2^31 - 1")
    for value in graph.constants:
        yield from define(value, value)
    visible = {*graph.constants, *(port.view.value for port in graph.inputs)}
    for kernel in graph.kernels:
        own: set[Value] = set()
        for op in kernel.stages:
            yield from (undefined(v, op) for v in op.reads() if v not in visible and v not in own)
            yield from define(op.result, op)
            own.add(op.result)
        if not kernel.results or not own.issuperset(kernel.results):
            yield Fault(
                kernel, "a kernel needs a result, and each must come from one of its stages"
            )
        for pair in kernel.prefetches:
            yield from define(pair[1], pair)
        visible.update(kernel.results, (copy for _, copy in kernel.prefetches))
    yield from (undefined(p.view.value, p) for p in graph.outputs if p.view.value not in visible)


def _control_faults(graph: Graph) -> Iterator[Fault]:
    if len(graph.sizes) > len(SIZES):
        yield Fault(graph, f"a graph may have {len(SIZES)} sizes")
    ops = {op.result.name: op for op in graph.ops()} if graph.while_loops else {}
    for loop in graph.while_loops:
        for carry in loop.carries:
            for source, copy in ((carry.start, carry.inside), (carry.next, carry.after)):
                if copy not in ops or source not in {value.name for value in ops[copy].reads()}:
                    yield Fault(graph, f"an op must copy %{source} to %{copy}")
            inside, after = ops[carry.inside].result, ops[carry.after].result
            if replace(after, name=inside.name) != inside:
                yield Fault(graph, f"%{after.name} needs the type of %{inside.name}")
        if not loop.carries or ops[loop.condition.after].result.size != 1:
            yield Fault(graph, "a while loop's last carry is its condition, a scalar")
    if not all(graph.loop_ranges()):
        yield Fault(graph, "a while loop must end after it starts")


def _bound_faults(op: Generic) -> Iterator[str]:
    extents, written = dict(op.loops), box_of(op.output, dict(op.loops)).loops
    if name := repeated(bound.loop for bound in op.bounds if bound.loop):
        yield f"loop '{name}' has two bounds"
    ragged = {bound.loop for bound in op.bounds if bound.table_loops}
    for bound in op.bounds:
        if bound.loop and extents.get(bound.loop, 0) < 2:
            yield f"a bound needs a loop of two iterations or more, and '{bound.loop}' is none"
        known = dict.fromkeys((*ARGUMENTS, *[ENTRY] * bool(bound.table)), 1)
        yield from chain(_sum_faults(bound.size, known), _sum_faults(bound.factor, known))
        if bound.divisor < 1 or min(bound.typical, default=0) < 0 or bound.live_entries < 0:
            yield "a bound's divisor must be positive, and its likely sizes not negative"
        if table := bound.table:
            yield from _access_faults(table, extents)
            if table.view.dtype.is_float or not box_of(table, extents).is_plain:
                yield "a bound's table holds integers, and is not padded or looked up"
            if not bound.table_loops <= written - ragged or table.value.size > isa.MAX_TABLE:
                yield "a table must be small, and follow only output loops that no other bounds"


def _op_faults(op: Generic) -> Iterator[Fault]:
    extents = dict(op.loops)
    yield from faults_of(op, _loop_faults(op))
    readers = {step.literal: step for step in op.body.steps if step.operation == "input"}
    for number, access in enumerate(op.inputs):
        subject = op if op.is_contraction else readers.get(number, op)
        yield from faults_of(subject, _access_faults(access, extents))
    yield from faults_of(op, _access_faults(op.output, extents))
    for index in op.indices:
        yield from faults_of(op, _sum_faults(index, extents | dict.fromkeys(ARGUMENTS, 1)))
    yield from faults_of(op, _bound_faults(op))
    if op.is_contraction:
        yield from faults_of(op, _contraction_type_faults(op))
    yield from step_faults(op.body, [each.view.dtype for each in op.inputs], len(op.indices))
    yield from faults_of(op, _result_faults(op))
    yield from faults_of(op, _extension_faults(op))
    yield from faults_of(op, _write_faults(op, box_of(op.output, extents)))


def _extension_faults(op: Generic) -> Iterator[str]:
    yield from filter(None, [encoding_fault(op.encoding)])
    if op.unit:
        yield from unit_faults(op.unit, len(op.loops), len(op.inputs))
    if op.nonzero:
        if not (op.is_contraction and op.nonzero.table) or len(op.nonzero.typical) != 1:
            yield "only a contraction skips zeros, by a table, with one likely percentage"
        else:
            yield from _access_faults(op.nonzero.table, dict(op.loops))


def _loop_faults(op: Generic) -> Iterator[str]:
    if name := repeated(loop for loop, _ in op.loops):
        yield f"there are two loops called '{name}'"
    for name in (loop for loop, _ in op.loops if loop in ARGUMENTS):
        yield f"'{name}' is the launch argument, and cannot name a loop"
    sizes = [extent for _, extent in op.loops]
    if any(size < 1 for size in sizes) or prod(sizes) >= MAX_MAGNITUDE:
        yield "each loop needs at least 1 iteration, and together they must have under 2^56"
    if sum(size > 1 for size in sizes) > isa.MAX_LOOPS or len(op.indices) > isa.MAX_LOOPS:
        yield f"an op may have {isa.MAX_LOOPS} loops, and as many positions"
    if len(op.inputs) >= isa.MAX_OPERANDS:
        yield f"an op may read {isa.MAX_OPERANDS - 1} tensors"


def _sum_faults(total: Affine, extents: Extents) -> Iterator[str]:
    for loop in total.variables:
        if loop not in extents:
            yield f"there is no loop '{loop}'; this op's are ({', '.join(extents)})"
    numbers = (*total.bounds(extents), *(coefficient for _, coefficient in total.terms))
    if max(map(abs, numbers)) >= MAX_MAGNITUDE:
        yield f"{total} is too large"


def _access_faults(access: Access, extents: Extents) -> Iterator[str]:
    view, lookup, name = access.view, access.lookup, f"%{access.value.name}"
    if len(view.strides) != view.rank or any(size < 0 for size in view.shape):
        yield f"the view of {name} needs a stride for each size, and no negative size"
    if any(abs(number) >= MAX_MAGNITUDE for number in (view.offset, *view.shape, *view.strides)):
        yield f"the view of {name} is too large"
    if len(access.coords) != view.rank:
        yield f"{name} takes {view.rank} coordinates here, not {len(access.coords)}"
    for coord in access.coords:
        yield from _sum_faults(coord, extents)
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    if lookup:
        yield from _access_faults(lookup.indices, extents)
        if lookup.indices.view.dtype not in (DType.I32, DType.I64) or lookup.limit < 1:
            yield "a lookup takes indices of i32 or i64, and a positive limit"
        if not box_of(lookup.indices, extents).is_plain:
            yield "a lookup's indices cannot be padded, overlap or be looked up themselves"
        reaches.append((lookup.limit - 1) * lookup.stride)
    lowest = view.offset + sum(reach for reach in reaches if reach < 0)
    highest = view.offset + sum(reach for reach in reaches if reach > 0)
    if view.size and (lowest < 0 or highest >= view.value.size):
        yield f"this view spans elements {lowest} to {highest}, and {name} has {view.value.size}"
    if len(box_of(access, extents).axes) > isa.MAX_LOOPS:
        yield f"a transfer of {name} would need more than {isa.MAX_LOOPS} axes"


def _contraction_type_faults(op: Generic) -> Iterator[str]:
    if len(op.inputs) != 2 or op.combiner is not Combiner.ADD:
        yield "a contraction reads two tensors, and its combiner is add"
    lhs, rhs = (access.view.dtype for access in op.inputs)
    if lhs is not rhs:
        yield f"the two sides must have one type, not {lhs.value} and {rhs.value}"
    if op.result.dtype is not lhs.accumulator or lhs is DType.BOOL:
        wanted = "nothing" if lhs is DType.BOOL else lhs.accumulator.value
        yield f"products of {lhs.value} are summed in {wanted}, not in {op.result.dtype.value}"


def _result_faults(op: Generic) -> Iterator[str]:
    body, result = op.body, op.result
    if len(body.results) != 1 or not 0 <= body.results[0] < len(body.steps):
        yield "the body must yield one value"
    if (made := body.steps[body.results[0]].dtype).compute is not result.dtype.compute:
        yield f"the body yields {made.value}, and %{result.name} holds {result.dtype.value}"
    if op.is_contraction and not _is_product(body, result.dtype):
        yield "a contraction's body must multiply its two inputs, and do nothing else"
    if op.is_one_hot and not op.is_contraction:
        yield "only a contraction can be one-hot"
    if (init := op.init) and (init.shape, init.dtype) != (result.shape, result.dtype):
        yield f"init %{init.name} must have the result's shape and element type"


def _is_product(body: Body, dtype: DType) -> bool:
    def source(position: int) -> int:
        step = body.steps[position]
        if step.operation == "cast" and step.dtype is dtype:
            step = body.steps[step.arguments[0]]
        return step.literal if step.operation == "input" else -1

    last = body.steps[body.results[0]]
    return last.operation == "mul" and sorted(map(source, last.arguments)) == [0, 1]


def _write_faults(op: Generic, box: Box) -> Iterator[str]:
    if any(axis.is_window for axis in box.axes):
        yield "the output's coordinates must stay inside it, and two points may not share one"
    span = 0
    for axis in sorted((axis for axis in box.axes if axis.stride), key=lambda a: abs(a.stride)):
        if abs(axis.stride) <= span:
            yield "the output's strides make two points write one element"
        span += abs(axis.stride) * (axis.limit - 1)
    left_out = [loop for loop, extent in op.loops if extent > 1 and loop not in box.loops]
    if left_out and not op.combiner:
        yield f"loop '{left_out[0]}' is not in the output, so the op needs a combiner"
    if box.indices and op.combiner and not op.init:
        yield "an output with a lookup and a combiner needs an init to start from"


def _kernel_faults(kernel: Kernel) -> Iterator[Fault]:
    if name := repeated(value.name for value in kernel.results):
        yield Fault(kernel, f"%{name} is a result twice")
    extents: dict[str, int] = {}
    writers: dict[Value, Generic] = {}
    for op in kernel.stages:
        for loop, extent in op.loops:
            if extents.setdefault(loop, extent) != extent:
                cause = f"loop '{loop}' has {extents[loop]} iterations in an earlier stage"
                yield Fault(op, cause)
        yield from faults_of(op, _handover_faults(op, writers))
        if op.unit and len(kernel.stages) > 1:
            yield Fault(op, "the op of a unit is a kernel of its own")
        loops = {"", *dict(op.loops)}
        if {bound for bound in kernel.bounds if bound.loop in loops} != set(op.bounds):
            yield Fault(op, "the stages of a kernel must bound their shared loops alike")
        if op.init and op.result not in kernel.results:
            yield Fault(op, "a stage with an init must be one of the kernel's results")
        writers[op.result] = op


def _handover_faults(op: Generic, writers: Mapping[Value, Generic]) -> Iterator[str]:
    """Check each value that one stage of a kernel hands to another.

    Between the stages of a kernel only a tile is passed, so both must mean the same one.
    """
    lookups = (access.lookup for access in (*op.inputs, op.output) if access.lookup)
    for value in (op.init, *op.tables, *(lookup.indices.value for lookup in lookups)):
        if value and value in writers:
            yield f"%{value.name} is an init or holds indices, so an earlier kernel must make it"
    for access in op.inputs:
        if writer := writers.get(access.value):
            written = box_of(writer.output, dict(writer.loops))
            if writer.init or not written.is_plain:
                yield f"%{access.value.name} is updated in place; only a later kernel can read it"
            if box_of(access, dict(op.loops)) != written:
                yield (
                    f"within a kernel, %{access.value.name} must be read just where it is written, "
                    "by the same loops; move this op to a later kernel"
                )


def _prefetch_faults(kernel: Kernel, graph: Graph) -> Iterator[Fault]:
    for pair in kernel.prefetches:
        constant, copy = pair
        if constant not in graph.constants:
            yield Fault(pair, f"only constants are prefetched, and %{constant.name} is not one")
        if constant in kernel.operands:
            yield Fault(pair, f"a kernel cannot both read and prefetch %{constant.name}")
        if (copy.shape, copy.dtype) != (constant.shape, constant.dtype) or copy.space is Space.DRAM:
            yield Fault(pair, f"the copy needs the type of %{constant.name}, in a space on chip")


def _unwritten_faults(graph: Graph) -> Iterator[Fault]:
    """Find reads of values that have too few writes to be full, and that touch one of the gaps."""
    writes: dict[Value, list[Box]] = {}  # of those values only
    for op in graph.ops():
        extents = dict(op.loops)
        lookups = (access.lookup for access in (*op.inputs, op.output) if access.lookup)
        reads = [*op.inputs, *(lookup.indices for lookup in lookups)]
        reads += [op.output] if op.init and op.combiner else []
        for access in reads:
            value = op.init if access is op.output else access.value
            if (
                value
                and value in writes
                and _has_gap(box_of(access, extents), extents, writes[value])
            ):
                yield Fault(op, f"this reads elements of %{value.name} that nothing writes")
        if not op.init or op.init in writes:
            boxes = [*(writes[op.init] if op.init else ()), box_of(op.output, extents)]
            if sum(prod(axis.limit for axis in box.axes) for box in boxes) < op.result.size:
                writes[op.result] = boxes
    for port in (port for port in graph.outputs if port.view.value in writes):
        yield Fault(port, f"only some elements of %{port.view.value.name} are written")


def _has_gap(read: Box, extents: Extents, writes: Sequence[Box]) -> bool:
    if read.value.size > _MAX_TRACKED_ELEMENTS or any(box.indices for box in (read, *writes)):
        return False  # left to the hazard checker
    is_written = np.zeros(read.value.size, bool)

    def part(box: Box, loops: Extents | None) -> np.ndarray:
        offset, shape = box.offset, []
        for axis in box.axes:
            lowest, highest = axis.coord.bounds(loops) if loops else (0, axis.limit - 1)
            first = lowest % axis.step if lowest < 0 else lowest
            shape.append(len(range(first, min(highest + 1, axis.limit), axis.step)))
            offset += first * axis.stride
        strides = [axis.stride * axis.step for axis in box.axes]
        return (
            np.ndarray(shape, bool, is_written, offset, strides) if all(shape) else is_written[:0]
        )

    for box in writes:
        part(box, None)[...] = True
    return not part(read, extents).all()
