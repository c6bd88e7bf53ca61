"""The ops and collectives that take a value from one layout along a mesh axis to another."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.compiler.parallel.cuts import Cut, loops_of
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access, Exchange, Generic, Lookup, Port
from npucc.ir.isa import Pattern
from npucc.ir.scalar import Combiner, Step
from npucc.ir.view import Value, View

POSITION = "mesh."  # and an axis's name: the state that holds each chip's place along it


def flat(value: Value, *shape: int) -> View:
    view = View.of(value).reshape(shape)
    assert view
    return view


class Mover:
    def __init__(self, builder: Builder, name: str, number: int, parts: int) -> None:
        self._b, self._name, self._number, self._parts = builder, name, number, parts
        self.ports: list[Port] = []

    @cached_property
    def position(self) -> View:
        view = self._b.new((), DType.I32, name=POSITION + self._name)
        zero = partial(np.zeros, (), np.int32)
        self.ports.append(Port(view.value.name, view, is_state=True, initial=zero))
        return view

    def exchange(self, pattern: Pattern, value: Value, averages: bool = False) -> None:
        self._b.exchanges.append(
            Exchange(pattern, (value.name,), (), averages, axes=(self._number,))
        )

    def own_part(self, value: Value, cut: Cut, shape: tuple[int, ...]) -> Value:
        rows = flat(value, value.size // cut.period, cut.parts, cut.stride).select(1, 0)
        result = self._b.new(shape, value.dtype).value
        self._copy(self._own(rows, cut.stride), at(flat(result, *rows.shape), "ij"))
        return result

    def gathered(self, part: Value, cut: Cut, shape: tuple[int, ...]) -> Value:
        b, rows = self._b, flat(part, part.size // cut.stride, cut.stride)
        parts = flat(b.new(shape, part.dtype).value, cut.parts, *rows.shape)
        self._copy(at(rows, "ij"), self._own(parts.select(0, 0), part.size))
        self.exchange(Pattern.ALL_GATHER, parts.value)
        if rows.shape[0] == 1:
            return parts.value
        whole = flat(b.new(shape, part.dtype).value, rows.shape[0], cut.parts, cut.stride)
        return b.update(None, whole, parts.permute([1, 0, 2])).value

    def summed(self, term: Value, dtype: DType, cut: Cut | None, averages: bool = False) -> Value:
        """Add up all chips' terms in `dtype`, and keep the whole sum or a part of it."""
        b, view = self._b, View.of(term)
        if cut and cut.period < term.size:
            view = flat(term, term.size // cut.period, cut.parts, cut.stride).permute([1, 0, 2])
        sent = b.pointwise(lambda x: x, view, dtype=dtype, order=range(view.rank)).value
        self.exchange(Pattern.REDUCE_SCATTER if cut else Pattern.ALL_REDUCE, sent, averages)
        if cut:
            sent = self.own_part(
                sent, Cut(term.size // cut.parts, cut.parts), cut.local_shape(term)
            )
        return b.cast(View.of(sent), term.dtype).value

    def merged(self, term: Value, combiner: Combiner) -> Value:
        """Merge all chips' terms in a way that links cannot, such as by their maximum."""
        terms = self.gathered(term, Cut(term.size, self._parts), (self._parts, *term.shape))
        result = self._b.new(term.shape, term.dtype).value
        source, target = (
            at(flat(terms, self._parts, term.size), "ij"),
            at(flat(result, term.size), "j"),
        )
        self._b.generic({"i": self._parts, "j": term.size}, lambda x: x, [source], target, combiner)
        return result

    def looked_up(
        self, access: Access, part: Value, cut: Cut, op: Generic, indices: Access
    ) -> View:
        """Read what a lookup finds in this chip's rows of a table, and 0 for the other rows."""
        b, lookup = self._b, access.lookup
        assert lookup
        rows, names = lookup.limit // cut.parts, [name for name, _ in op.loops]
        used = {name: extent for name, extent in op.loops if name in loops_of(indices)}
        indices = indices.rewrite({name: Affine() for name in names if name not in used}, {})

        def own_row(index: Scalar, position: Scalar) -> Scalar:
            is_valid = (index >= 0) & (index < lookup.limit)  # others must still be an error
            return select(
                is_valid, apply("min", apply("max", index - position * rows, 0), rows - 1), -1
            )

        places, position = at(b.new(tuple(used.values()), DType.I32), used), at(self.position, ())
        b.generic(used, own_row, [indices, position], places)
        strides = tuple(map(cut.local_stride, access.view.strides))
        view = View(part, cut.local(access.view.offset), access.view.shape, strides)
        source = replace(access, view=view, lookup=Lookup(places, lookup.stride, rows))
        return b.generic(
            dict(op.loops),
            lambda x, index, position: select((index // rows).eq(position), x, 0),
            [source, indices, position],
            at(b.new([extent for _, extent in op.loops], part.dtype), names),
        )

    def renumbered(self, op: Generic, loop: str, block: int) -> Generic:
        """Let the indices of an op count a loop from the start of this chip's block."""
        shifts = [dict(index.terms).get(loop, 0) * block for index in op.indices]
        if not any(shifts):
            return op
        steps = [Step("input", DType.I32, literal=len(op.inputs)), Step("cast", DType.I64, (0,))]
        places: list[int] = []
        for step in op.body.steps:
            steps.append(replace(step, arguments=tuple(places[n] for n in step.arguments)))
            if step.operation == "index" and (shift := shifts[step.literal]):
                last = len(steps) - 1
                steps.append(Step("constant", DType.I64, literal=shift))
                steps.append(Step("mul", DType.I64, (1, last + 1)))
                steps.append(Step("add", DType.I64, (last, last + 2)))
            places.append(len(steps) - 1)
        body = replace(
            op.body, steps=tuple(steps), results=tuple(places[n] for n in op.body.results)
        )
        return replace(op, inputs=(*op.inputs, at(self.position, ())), body=body)

    def _own(self, rows: View, stride: int) -> Access:
        return replace(at(rows, "ij"), lookup=Lookup(at(self.position, ()), stride, self._parts))

    def _copy(self, source: Access, target: Access) -> None:
        self._b.generic(
            dict(zip("ij", source.view.shape, strict=True)), lambda x: x, [source], target
        )
