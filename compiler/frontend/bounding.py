"""Finds the loops of freshly lowered ops that run along a dynamic axis, and bounds them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from npucc.compiler.frontend.builder import Builder, Unsupported
from npucc.ir.affine import Affine
from npucc.ir.box import Box, box_of
from npucc.ir.graph import Bound, Generic
from npucc.ir.view import Value, View

ROW = "row"  # the loop of a table's access, while its bound is on no op
_MIXED = "along an axis whose size is dynamic"


@dataclass(frozen=True)
class DynamicAxis:
    """An axis of a value, in memory, of which only the start is live."""

    value: Value
    stride: int
    capacity: int
    bound: Bound
    row_stride: int = 0  # of the axis that the bound's table follows, if it has several entries

    @staticmethod
    def of(view: View, axis: int, bound: Bound, row_axis: int | None = None) -> "DynamicAxis":
        row_stride = 0 if row_axis is None else view.strides[row_axis]
        return DynamicAxis(view.value, view.strides[axis], view.shape[axis], bound, row_stride)


def bound_loops(
    builder: Builder,
    first: int,
    operands: Iterable[DynamicAxis],
    results: Iterable[DynamicAxis] = (),
    may_reduce: bool = True,
) -> None:
    """Bound the builder's ops from number `first` on, by the axes of their operands and results.

    Without `may_reduce`, a dynamic axis must be one that they treat as a batch.
    """
    ops = builder.ops[first:]
    known: dict[Value, set[DynamicAxis]] = defaultdict(set)
    for axis in (each for each in operands if each.stride):
        known[axis.value].add(axis)
    found: list[dict[str, Bound]] = [{each.loop: each for each in op.bounds} for op in ops]
    for op, bounds in zip(ops, found, strict=True):
        *reads, written = _boxes(op)
        for box in reads:
            _match(box, known[box.value], bounds, is_needed=box.indices is None)
        if not may_reduce and not bounds.keys() <= written.loops - _counted(op):
            raise Unsupported(_MIXED)
        known[op.result].update(_axes_of(written, bounds))
    # What only a result's live part needs is not worked out beyond that.
    wanted: dict[Value, set[DynamicAxis]] = defaultdict(set)
    for axis in (each for each in results if each.stride):
        wanted[axis.value].add(axis)
    readers = Counter(value for op in ops for value in op.reads())
    for op, bounds in zip(reversed(ops), reversed(found), strict=True):
        *reads, written = _boxes(op)
        _match(written, wanted[op.result], bounds, is_needed=False)
        for box in (each for each in reads if readers[each.value] == 1 and each.is_whole):
            wanted[box.value].update(_axes_of(box, bounds))
    builder.ops[first:] = [
        replace(op, bounds=tuple(bounds[loop] for loop in sorted(bounds))) if bounds else op
        for op, bounds in zip(ops, found, strict=True)
    ]


def _boxes(op: Generic) -> list[Box]:
    """List what an op reads, and last what it writes."""
    boxes = [box_of(access, dict(op.loops)) for access in (*op.inputs, op.output)]
    return [*(box.indices for box in boxes if box.indices), *boxes]


def _counted(op: Generic) -> set[str]:
    return {loop for index in op.indices for loop in index.variables}


def _match(
    box: Box, axes: Iterable[DynamicAxis], bounds: dict[str, Bound], is_needed: bool
) -> None:
    """Bound the loops that run along these axes of the box's value."""
    plain = [each for each in box.axes if not each.is_window]
    for axis in axes:
        # A loop may also run along the axis and the whole ones inside it.
        covering = (
            each
            for each in plain
            if each.stride * each.limit == axis.stride * axis.capacity
            and not axis.stride % each.stride
        )
        if (along := next(covering, None)) is None or axis.stride < 0:
            if is_needed:
                raise Unsupported(_MIXED)
            continue
        loop, count = along.coord.variables[0], axis.stride // along.stride
        if count > 1 and axis.bound.divisor > 1:
            raise Unsupported(_MIXED)
        bound = replace(axis.bound.times(count), loop=loop)
        if axis.row_stride and bound.table:
            row = next((each.coord for each in plain if each.stride == axis.row_stride), None)
            if row is None:
                raise Unsupported(_MIXED)
            bound = replace(bound, table=bound.table.rewrite({ROW: row}, {}))
        if bounds.setdefault(loop, bound) != bound and is_needed:
            raise Unsupported("on two dynamic sizes that are not known to be equal")


def _axes_of(box: Box, bounds: dict[str, Bound]) -> Iterator[DynamicAxis]:
    strides: dict[str, Sequence[int]] = {
        axis.coord.variables[0]: (axis.stride, axis.limit)
        for axis in box.axes
        if axis.stride and not axis.is_window
    }
    for loop in bounds.keys() & strides.keys():
        bound, row_stride = replace(bounds[loop], loop=""), 0
        for row in bound.table_loops:
            bound, row_stride = bound.rewrite({row: Affine.of(ROW)}, {}), strides[row][0]
        stride, limit = strides[loop]
        yield DynamicAxis(box.value, stride, limit, bound, row_stride)
