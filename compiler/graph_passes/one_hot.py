"""A gather, or a scatter that adds, as a product with a matrix of zeros and ones.

    y[e, d] = x[i[e], d]      is      y[e, d] += hot[e, row] * x[row, d]
    y[i[e], d] += x[e, d]     is      y[row, d] += hot[e, row] * x[e, d]

where hot[e, row] = (i[e] == row).
"""

from dataclasses import dataclass, replace
from functools import cached_property

from npucc.compiler.frontend.builder import Builder, at, axis_loops
from npucc.compiler.frontend.scalars import Scalar, select
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.box import Box, box_of
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access, Generic, Lookup
from npucc.ir.scalar import Combiner, Step
from npucc.ir.view import View

_ROW = "picked_row"


@dataclass(frozen=True)
class Selection:
    """What a one-hot matrix is made from. Ops with equal selections share the matrix."""

    indices: View
    rows: int
    dtype: DType

    def matrix(self, b: Builder) -> View:
        """Return the matrix, with the rows along a further, last axis."""
        loops = axis_loops(self.indices.shape)
        return b.generic(
            loops | {_ROW: self.rows},
            lambda index, row, one: select(index.eq(row), one, 0.0),
            [at(self.indices, loops), Affine.of(_ROW), at(self._checked_one(b), ())],
            at(b.new((*self.indices.shape, self.rows), self.dtype), [*loops, _ROW]),
        )

    def _checked_one(self, b: Builder) -> View:
        """Fetch the number 1 by the worst index, so that a bad index faults as in any gather."""

        def if_outside(index: Scalar) -> Scalar:
            return select((index < 0) | (index >= self.rows), index, self.rows - 1)

        def worst(lowest: Scalar, highest: Scalar) -> Scalar:
            return select(lowest < 0, lowest, highest)

        dtype, axes = self.indices.dtype, range(self.indices.rank)
        marked = b.pointwise(if_outside, self.indices, dtype=dtype)
        ends = (
            b.reduce(end, lambda index: index, marked, axes=axes, dtype=dtype)
            for end in (Combiner.MIN, Combiner.MAX)
        )
        index = b.reshape(b.pointwise(worst, *ends, dtype=dtype), ())
        ones = b.constant((), self.dtype, lambda: self.dtype.numpy.type(1)[...])
        source = replace(at(ones, ()), lookup=Lookup(at(index, ()), 0, self.rows))
        return b.generic({}, lambda one: one, [source], at(b.new((), self.dtype), ()))


@dataclass(frozen=True)
class Indexed:
    """An op that only moves floats, to or from the places that a lookup gives."""

    op: Generic

    @staticmethod
    def of(op: Generic) -> "Indexed | None":
        """Return the one-hot form of `op`, or None if it has none."""
        if len(op.inputs) != 1 or not (dtype := op.inputs[0].value.dtype).is_float:
            return None
        results = (dtype, dtype.compute) if op.combiner else (dtype,)  # sums are kept wide
        if op.body.steps != (Step("input", dtype),) or op.result.dtype not in results:
            return None
        is_gather = op.inputs[0].lookup and not (op.output.lookup or op.combiner)
        is_sum = op.output.lookup and op.combiner is Combiner.ADD and not op.inputs[0].lookup
        if not (is_gather or is_sum) or len(op.loops) >= isa.MAX_LOOPS:
            return None
        indexed = Indexed(op)
        return indexed if indexed._has_distinct_rows() else None

    @property
    def is_scatter(self) -> bool:
        return self.op.output.lookup is not None

    @cached_property
    def selection(self) -> Selection:
        box = self._indices
        shape, strides = (axis.limit for axis in box.axes), (axis.stride for axis in box.axes)
        indices = View(box.value, box.offset, tuple(shape), tuple(strides))
        return Selection(indices, self._picked.index_limit, self.op.inputs[0].value.dtype)

    @cached_property
    def _picked(self) -> Box:
        op = self.op
        return box_of(op.output if self.is_scatter else op.inputs[0], dict(op.loops))

    @property
    def _indices(self) -> Box:
        assert self._picked.indices is not None
        return self._picked.indices

    @cached_property
    def _table(self) -> Access:
        """The indexed tensor, with a loop over its rows in place of the lookup."""
        box = self._picked
        axes = [(axis.stride, axis.limit, axis.coord) for axis in box.axes if axis.stride]
        axes.append((box.index_stride, box.index_limit, Affine.of(_ROW)))
        strides, shape, coords = zip(*sorted(axes, key=lambda a: -abs(a[0])), strict=True)
        return Access(View(box.value, box.offset, shape, strides), coords)

    def _has_distinct_rows(self) -> bool:
        if any(axis.is_window for axis in self._picked.axes):
            return False
        span, view = 0, self._table.view
        for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
            if size > 1 and abs(stride) <= span:
                return False
            span += abs(stride) * (size - 1)
        return True

    def multiply(self, b: Builder, matrix: View) -> None:
        """Add the ops that give the same result from the selection's `matrix`."""
        op = self.op
        loops = dict(op.loops) | {_ROW: self.selection.rows}
        hot = at(matrix, [*(axis.coord for axis in self._indices.axes), _ROW])
        dense, output = (op.inputs[0], self._table) if self.is_scatter else (self._table, op.output)
        written = box_of(output, loops)
        kept = {axis.coord.variables[0]: axis.limit for axis in written.axes}
        kept |= {_ROW: self.selection.rows} if self.is_scatter else {}  # there may be only one
        sums = at(b.new(tuple(kept.values()), op.result.dtype.accumulator), kept)
        b.contract(loops, hot, dense, sums)
        b.ops[-1] = replace(b.ops[-1], is_one_hot=True)
        if self.is_scatter and written.is_whole and op.init:
            before = output.rewrite({}, {op.result: op.init})
            b.generic(kept, lambda before, added: before + added, [before, sums], output)
        else:
            b.generic(kept, lambda total: total, [sums], output, op.combiner, op.init)
