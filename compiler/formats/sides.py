"""Putting an op before one input of another op, or after its output, over that op's own loops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from npucc.compiler.frontend.builder import Builder, ElementFunction, at
from npucc.ir.affine import Affine
from npucc.ir.box import box_of
from npucc.ir.dtypes import DType
from npucc.ir.formats import Encoding
from npucc.ir.graph import Access, Bound, Generic
from npucc.ir.scalar import Body, Combiner, Step
from npucc.ir.view import View


@dataclass(frozen=True)
class Side:
    """All that one input of an op touches, with a loop for each axis, the slowest first."""

    loops: Mapping[str, int]
    source: Access
    places: Mapping[str, Affine]  # where the op reads along each loop
    summed: tuple[str, ...]  # the loops that a sum runs along
    bounds: tuple[Bound, ...]

    @staticmethod
    def of(op: Generic, number: int) -> "Side":
        access, extents = op.inputs[number], dict(op.loops)
        box, kept = box_of(access, extents), box_of(op.output, extents).loops
        axes = {
            f"window{n}" if axis.is_window else axis.coord.variables[0]: axis
            for n, axis in enumerate(box.axes)
        }
        loops = {name: axis.limit for name, axis in axes.items()}
        view = View(box.value, box.offset, (*loops.values(),), tuple(a.stride for a in box.axes))
        return Side(
            loops,
            replace(at(view, loops), lookup=access.lookup),
            {name: axis.coord for name, axis in axes.items()},
            tuple(name for name in loops if name in extents and name not in kept),
            _bounds_on(op, loops),
        )

    def read(self, view: View, order: Sequence[str] | None = None) -> Access:
        """Give the op's access to a tensor that has an axis for each of these loops."""
        return at(view, [self.places[name] for name in order or self.loops])

    def mapped(
        self,
        b: Builder,
        function: ElementFunction,
        operands: Sequence[Any],
        dtype: DType,
        encoding: Encoding | None = None,
    ) -> View:
        """Add an op over these loops, whose result is dense."""
        output = at(b.new([*self.loops.values()], dtype), self.loops)
        return add(b, self.loops, function, operands, output, self.bounds, encoding)


def add(
    b: Builder,
    loops: Mapping[str, int],
    function: ElementFunction,
    operands: Sequence[Any],
    output: Access,
    bounds: tuple[Bound, ...] = (),
    encoding: Encoding | None = None,
    combiner: Combiner | None = None,
) -> View:
    view = b.generic(loops, function, operands, output, combiner)
    b.ops[-1] = replace(b.ops[-1], bounds=bounds, encoding=encoding)
    return view


def finish(
    b: Builder,
    op: Generic,
    dtype: DType,
    function: ElementFunction,
    operands: Sequence[Access],
    last: Generic,
) -> None:
    """Add `op` with a dense result of `dtype`, then one that writes `last` from it."""
    extents = dict(op.loops)
    kept = {x: extents[x] for axis in box_of(op.output, extents).axes for x in axis.coord.variables}
    made = at(b.new([*kept.values()], dtype), kept)
    reduces = op.is_contraction or any(n > 1 and x not in kept for x, n in op.loops)
    b.ops.append(replace(op, output=made, init=None, combiner=op.combiner if reduces else None))
    output = last.output.rewrite({x: Affine() for x in extents if x not in kept}, {})
    add(b, kept, function, [made, *operands], output, _bounds_on(op, kept))
    b.ops[-1] = replace(b.ops[-1], init=last.init, combiner=last.combiner if last.init else None)


def with_sides(op: Generic, sides: Sequence[Access], sums: DType | None = None) -> Generic:
    """Give a contraction other inputs, which may have another type."""
    dtype = sides[0].view.dtype
    sums = sums or dtype.accumulator
    steps = [Step("input", dtype, (), 0), Step("input", dtype, (), 1)]
    if dtype.compute is not sums:
        steps += [Step("cast", sums, (0,)), Step("cast", sums, (1,))]
    steps.append(Step("mul", sums, (len(steps) - 2, len(steps) - 1)))
    return replace(op, inputs=tuple(sides), body=Body(tuple(steps), (len(steps) - 1,)))


def _bounds_on(op: Generic, loops: Mapping[str, int]) -> tuple[Bound, ...]:
    return tuple(bound for bound in op.bounds if not bound.loop or bound.loop in loops)
