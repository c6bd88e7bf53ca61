"""Expert parallelism: each chip holds some of the experts, and rows travel to theirs and back.

A chip's rows are sorted by expert, so those for one chip lie together. It sends a fixed capacity
of them to each. They stay where they arrive for as long as ops treat each row alone.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from math import ceil

from npucc.compiler.frontend.builder import at
from npucc.compiler.frontend.row_bounds import rows_bound
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.compiler.parallel import cuts
from npucc.compiler.parallel.cuts import Cut
from npucc.compiler.parallel.moves import flat
from npucc.compiler.parallel.partition import Axis, Partitioner
from npucc.errors import Error
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access, Bound, Generic, Graph, Lookup
from npucc.ir.isa import Pattern
from npucc.ir.manifest import Draw
from npucc.ir.scalar import Combiner
from npucc.ir.view import Value, View

OVER_CAPACITY = "rows beyond --expert-capacity"  # the layer that stops if there are any


@dataclass(frozen=True)
class _Route:
    """Where the rows of one mixture go. As a layout, it means that a value's rows have gone."""

    rows: int  # at home
    capacity: int  # for each chip
    sent: View  # [chip, place]: the row that goes there
    returned: View  # for each row at home, where it comes back
    arrived: View  # [expert of this chip, row of that expert]: where it arrives
    bound: Bound


def _routing(op: Generic) -> Bound | None:
    return next((each for each in op.bounds if each.live_entries and each.table_loops), None)


def expert_cuts(graph: Graph, leaves: set[Value], parts: int) -> dict[Value, Cut]:
    """Cut each weight of which the groups of a grouped product use one matrix each."""
    ops, found = list(graph.ops()), {}
    sources = cuts.weight_sources(ops, leaves)
    for op in (op for op in ops if op.is_contraction and _routing(op)):
        experts = dict(op.loops)["g"]
        for weight in (sources[each.value] for each in op.inputs if each.value in sources):
            if experts % parts:
                raise Error(
                    f"The {experts} experts of '{op.location.module}' do not divide among "
                    f"ep={parts}. Use a divisor of {experts}."
                )
            found[weight] = Cut(weight.size // parts, parts)
    if not found:
        raise Error(
            "ep is for a mixture of experts that uses torch._grouped_mm, and this model has none. "
            "Use dp or fsdp."
        )
    return found


class ExpertPartitioner(Partitioner):
    def __init__(
        self,
        graph: Graph,
        axis: Axis,
        stored: Mapping[Value, Cut],
        gradients: dict[str, Value],
        capacity_factor: float,
    ) -> None:
        super().__init__(graph, axis, stored, gradients)
        self._factor, self._draws = capacity_factor, {draw.name: draw for draw in graph.draws}
        self._routes: dict[Value, _Route] = {}
        self._sent: dict[tuple[Value, _Route], Value] = {}
        self._by_rows: dict[Value, Value] = {}  # the values with an axis of each expert's rows

    def place(self, op: Generic) -> None:
        if (bound := _routing(op)) and bound.table:
            if op.result.dtype.is_float:
                self._on_own_experts(op, self._route(bound.table.value, op))
        elif not self._on_arrived_rows(op):
            super().place(op)

    def move(self, value: Value, local: Value, layout: Hashable, wanted: Cut | None) -> Value:
        if not isinstance(layout, _Route):
            return super().move(value, local, layout, wanted)
        back = self.b.copy(View.of(local)).value
        self.mover.exchange(Pattern.ALL_TO_ALL, back)
        return self._rows_of(back, self.axis.size * layout.capacity, layout.returned, value.shape)

    def _rows_of(self, matrix: Value, count: int, places: View, shape: tuple[int, ...]) -> Value:
        width, result = matrix.size // count, self.b.new(shape, matrix.dtype).value
        lookup = Lookup(at(flat(places.value, places.size), "i"), width, count)
        source = replace(at(flat(matrix, count, width).select(0, 0), "j"), lookup=lookup)
        target = at(flat(result, places.size, width), "ij")
        self.b.generic({"i": places.size, "j": width}, lambda x: x, [source], target)
        return result

    def _arrived(self, value: Value, route: _Route) -> Value:
        if self.layouts.get(value) == route:
            return self.locals[value]
        if (value, route) not in self._sent:
            shape = route.sent.size, value.size // route.rows
            sent = self._rows_of(self.get(value, None), route.rows, route.sent, shape)
            self.mover.exchange(Pattern.ALL_TO_ALL, sent)
            self._sent[value, route] = sent
        return self._sent[value, route]

    def _route(self, table: Value, op: Generic) -> _Route:
        if table in self._routes:
            return self._routes[table]
        b, chips, draw = self.b, self.axis.size, self._draws[table.name]
        own, rows = table.size // chips, draw.rows * draw.picks
        capacity = max(min(ceil(self._factor * rows / chips), draw.rows * min(draw.picks, own)), 1)
        counts = flat(table, chips, own)
        starts = self._sums_before(flat(table, 1, table.size), 1).reshape((chips, own))
        assert starts
        firsts, loops = starts.select(1, 0), {"c": chips, "p": capacity}
        sent = b.new((chips, capacity), DType.I32)
        operands: list[Access | Affine] = [at(firsts, "c"), Affine.of("p")]
        b.generic(
            loops, lambda first, p: apply("min", first + p, rows - 1), operands, at(sent, "cp")
        )

        def way_back(
            start: Scalar, count: Scalar, first: Scalar, chip: Scalar, row: Scalar
        ) -> Scalar:
            place = select(row - first < capacity, chip * capacity + row - first, -1)
            return select((start <= row) & (row < start + count), place, 0)

        totals = b.reduce(Combiner.ADD, lambda n: n, counts, axes=[1], dtype=DType.I32).select(1, 0)
        returned = b.new((rows,), DType.I32)
        operands = [
            at(firsts, "c"),
            at(totals, "c"),
            at(firsts, "c"),
            Affine.of("c"),
            Affine.of("r"),
        ]
        b.generic({"r": rows, "c": chips}, way_back, operands, at(returned, "r"), Combiner.ADD)
        self._stop_beyond(totals, capacity)
        arrived, bound = self._arrivals(counts, capacity, min(draw.rows, capacity) * chips, rows)
        self._routes[table] = _Route(rows, capacity, sent, returned, arrived, bound)
        return self._routes[table]

    def _stop_beyond(self, totals: View, capacity: int) -> None:
        """Look each chip's count up in a table of the capacity's size, in a layer that is named."""
        b, location = self.b, self.b.location
        b.location = replace(location, module=OVER_CAPACITY)
        ramp = b.new((capacity + 1,), DType.I32)
        b.generic({"p": capacity + 1}, lambda p: p, [Affine.of("p")], at(ramp, "p"))
        self._checked = self._rows_of(ramp.value, capacity + 1, totals, (totals.size,))
        b.location = location

    def _arrivals(self, counts: View, capacity: int, most: int, rows: int) -> tuple[View, Bound]:
        b, (chips, own) = self.b, counts.shape
        checked = flat(self._checked, chips, 1)
        theirs = b.pointwise(
            lambda n, total: apply("min", n, total), counts, checked, dtype=DType.I32, order=(0, 1)
        )
        self.mover.exchange(Pattern.ALL_TO_ALL, theirs.value)
        within, before = self._sums_before(theirs, 1), self._sums_before(theirs, 0)
        totals = b.new((own,), DType.I32)
        b.generic(
            {"g": own, "c": chips}, lambda n: n, [at(theirs, "cg")], at(totals, "g"), Combiner.ADD
        )
        b.draws[totals.value.name] = Draw(name=totals.value.name, rows=rows)
        bound, arrived = rows_bound(totals, [rows], 1), b.new((own, max(most, 2)), DType.I32)

        def place(
            count: Scalar, within: Scalar, before: Scalar, chip: Scalar, row: Scalar
        ) -> Scalar:
            is_theirs = (before <= row) & (row < before + count)
            return select(is_theirs, chip * capacity + within + row - before, 0)

        operands = [*(at(each, "cg") for each in (theirs, within, before)), *map(Affine.of, "cr")]
        loops = {"g": own, "r": arrived.shape[1], "c": chips}
        b.generic(loops, place, operands, at(arrived, "gr"), Combiner.ADD)  # type: ignore[arg-type]
        b.ops[-1] = replace(b.ops[-1], bounds=(bound,))
        return arrived, bound

    def _sums_before(self, counts: View, axis: int) -> View:
        result, other = self.b.new(counts.shape, DType.I32), "kj" if axis == 0 else "ik"
        loops = dict(zip("ijk", (*counts.shape, counts.shape[axis]), strict=True))
        operands: list[Access | Affine] = [at(counts, other), Affine.of("k"), Affine.of("ij"[axis])]
        return self.b.generic(
            loops, lambda n, k, own: select(k < own, n, 0), operands, at(result, "ij"), Combiner.ADD
        )

    def _on_own_experts(self, op: Generic, route: _Route) -> None:
        extents, (own, most) = dict(op.loops), route.arrived.shape

        def local(access: Access) -> Access:
            view, value, is_result = access.view, access.value, access is op.output
            if access.lookup:
                if access.lookup.stride * route.rows != value.size or op.init:
                    raise Error(
                        f"ep cannot split {op.location}, whose rows are not its slowest axis."
                    )
                rows = self._rows_result(value, route) if is_result else self._arrived(value, route)
                lookup = Lookup(at(route.arrived, "gr"), access.lookup.stride, route.sent.size)
                return replace(access, view=replace(view, value=rows), lookup=lookup)
            if "r" in cuts.loops_of(access):
                width = value.size // (extents["g"] * extents["r"])
                by_rows = self._by_rows.setdefault(value, replace(value, shape=(own, most, width)))
                axes: dict[tuple[str, ...], tuple[int, int]] = {
                    ("g",): (own, most * width),
                    ("r",): (most, width),
                }
                old = zip(access.coords, view.shape, view.strides, strict=True)
                shape, strides = zip(
                    *(axes.get(c.variables, (n, s)) for c, n, s in old), strict=True
                )
                return replace(access, view=View(by_rows, view.offset, shape, strides))
            if "g" not in cuts.loops_of(access):
                return access.rewrite({}, {value: self.get(value, None)})
            cut = Cut(value.size // self.axis.size, self.axis.size)
            if is_result:
                self.locals[value], self.layouts[value] = (
                    replace(value, shape=cut.local_shape(value)),
                    cut,
                )
            elif self.layouts.get(value) != cut:
                raise Error(f"ep cannot split {op.location}, whose experts are not plain weights.")
            return cuts.local_access(access, cut, extents, self.locals[value])

        loops = {name: {"g": own, "r": most}.get(name, extent) for name, extent in op.loops}
        inputs, output = tuple(map(local, op.inputs)), local(op.output)
        self.b.add(replace(op, inputs=inputs, output=output, bounds=(route.bound,)), loops)

    def _rows_result(self, value: Value, route: _Route) -> Value:
        self.locals[value] = replace(value, shape=(route.sent.size, value.size // route.rows))
        self.layouts[value] = route
        return self.locals[value]

    def _on_arrived_rows(self, op: Generic) -> bool:
        """Run an op where its rows are, if it treats each alone."""
        route = next((x for v in op.reads() if isinstance(x := self.layouts.get(v), _Route)), None)
        if not route or op.indices or op.bounds or any(x.lookup for x in (*op.inputs, op.output)):
            return False
        if op.result.size % route.rows or (op.init and self.layouts.get(op.init) != route):
            return False
        extents, count = dict(op.loops), route.sent.size

        def by_row(access: Access) -> Cut:
            return Cut(access.value.size // route.rows, route.rows)

        loop_cut = cuts.loop_cut_of(op.output, by_row(op.output), extents)
        if not loop_cut or extents[loop_cut.loop] != route.rows:
            return False
        loop = loop_cut.loop
        if any(
            self.layouts.get(x.value) != route
            or cuts.loop_cut_of(x, by_row(x), extents) != loop_cut
            for x in op.inputs
        ):
            return False

        def local(access: Access) -> Access:
            row = cuts.local_access(access, by_row(access), extents, self.locals[access.value])
            axes = zip(row.coords, row.view.shape, row.view.strides, strict=True)
            width = by_row(access).stride
            pairs = ((count, width) if loop in at.variables else (n, s) for at, n, s in axes)
            shape, strides = zip(*pairs, strict=True)
            return replace(row, view=replace(row.view, shape=shape, strides=strides))

        self._rows_result(op.result, route)
        inputs, init = tuple(map(local, op.inputs)), op.init and self.locals[op.init]
        self.b.add(
            replace(op, inputs=inputs, output=local(op.output), init=init), extents | {loop: count}
        )
        return True
