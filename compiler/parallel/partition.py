"""Splitting a graph along one axis of a mesh.

Only the layouts of weights and state are given. Each op follows the cut of one of its operands, and
wherever an operand does not lie as the op needs it, a collective takes it there.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.graph_passes.dead_code import without_dead_code
from npucc.compiler.parallel import cuts
from npucc.compiler.parallel.cuts import Cut, Partial, Split
from npucc.compiler.parallel.moves import Mover
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access, Generic, Graph, Kernel, Port
from npucc.ir.scalar import Combiner
from npucc.ir.view import Value, View

_WEIGHTS_AHEAD = 4  # so many gathers of weights, and sums of gradients, overlap the layers


@dataclass(frozen=True)
class Axis:
    name: str
    number: int  # in the mesh
    size: int
    has_own_batches: bool  # if not, its chips share the work on one batch
    cuts_tokens: bool = False  # sums are scattered, so that the ops between products are cut too


class Partitioner:
    """Rewrites a graph. The values of `gradients`, by parameter, become those of the new one."""

    def __init__(
        self, graph: Graph, axis: Axis, stored: Mapping[Value, Cut], gradients: dict[str, Value]
    ) -> None:
        self.graph, self.axis, self._gradients = graph, axis, gradients
        self.b = Builder.after(graph)
        self.mover = Mover(self.b, axis.name, axis.number, axis.size)
        self.layouts: dict[Value, Hashable] = dict(stored)  # of all that are not whole
        self.locals = {v: replace(v, shape=cut.local_shape(v)) for v, cut in stored.items()}
        self._stored, self._moved = stored, dict[Hashable, Value]()
        self._states = {port.name: port.view.value for port in graph.inputs if port.is_state}
        self._ops, leaves = list(graph.ops()), {*graph.constants, *self._states.values()}
        self._weights, self._volatile = (
            cuts.weight_sources(self._ops, leaves),
            graph.volatile_values(),
        )
        self._readers = Counter(value for op in self._ops for value in set(op.reads()))
        # How to make each value that no input affects.
        self._recipes: dict[Value, Generic | None] = dict.fromkeys(leaves)
        self._saved = {op.result for op in self._ops if op.location.phase == "forward"}
        self._link_types: dict[Value, DType] = {}
        self._gathers: list[range] = []  # of weights, among the new ops
        self._late: list[Generic] = []

    def run(self) -> Graph:
        b, names = self.b, {value: name for name, value in self._gradients.items()}
        updates = self.graph.updates
        wanted = {
            p.view.value: self._stored.get(updates.get(p.view.value, p.view.value))
            for p in self.graph.outputs
        }
        results = {}
        for op in self._ops:
            self._catch_up(_WEIGHTS_AHEAD if op.location.task == b.location.task else 0, op)
            b.location, b.name_stem = op.location, op.result.name
            self.place(op)
            if op.result in wanted:
                results[op.result] = self.get(op.result, wanted[op.result])
            if name := names.get(op.result):
                self._gradients[name] = self._settle(
                    op.result, self._stored.get(self._states[name])
                )
        self._catch_up(0)
        graph = self.graph
        outputs = [
            self._port(p, wanted[p.view.value], results.get(p.view.value)) for p in graph.outputs
        ]
        inputs = [self._port(port, self._stored.get(port.view.value)) for port in graph.inputs]
        constants = {self.locals.get(v, v): load for v, load in graph.constants.items()}
        return without_dead_code(
            replace(
                graph,
                inputs=(*inputs, *self.mover.ports),
                outputs=tuple(outputs),
                constants=constants,
                kernels=tuple(map(Kernel.of, self._with_gathers_ahead())),
                exchanges=(*graph.exchanges, *b.exchanges),
                draws=(*graph.draws, *b.draws.values()),
            )
        )

    def place(self, op: Generic) -> None:
        """Add this chip's share of an op."""
        reads = list(op.reads())
        is_plain = not (op.combiner or op.init or op.result in self._volatile)
        if is_plain and all(value in self._recipes for value in reads):
            self._recipes[op.result] = op
        if not any(value in self.layouts for value in reads):
            self.b.ops.append(
                op.renamed(self.locals) if any(v in self.locals for v in reads) else op
            )
        elif self._adds_terms(op):
            self.b.ops.append(op.renamed({value: self._term(value) for value in reads}))
            self.layouts[op.result] = Partial()
            if types := [self._link_types[value] for value in reads if value in self._link_types]:
                self._link_types[op.result] = max(types, key=lambda dtype: dtype.size_bytes)
        elif self._may_split(op) and (split := self._chosen_split(op)):
            self.locals[op.result], self.layouts[op.result] = self._emit(op, split), split.result
            if op.is_contraction and op.operand_dtype.is_float:
                self._link_types[op.result] = op.operand_dtype
        elif not (self._may_split(op) and self._look_up_in_parts(op)):
            self.b.ops.append(op.renamed({value: self.get(value, None) for value in reads}))

    def get(self, value: Value, wanted: Cut | None) -> Value:
        """Give this chip's part of a value under a cut, or the whole of it."""
        layout, local = self.layouts.get(value), self.locals.get(value, value)
        if layout == wanted:
            return local
        # The backward pass gathers again, so that what it needs is not kept whole meanwhile.
        key = (
            value,
            wanted,
            isinstance(layout, Cut) and (self.b.location.phase, self.b.location.task),
        )
        if key not in self._moved:
            self._moved[key] = self.move(value, local, layout, wanted)
        return self._moved[key]

    def move(self, value: Value, local: Value, layout: Hashable, wanted: Cut | None) -> Value:
        if layout == Partial():
            return self.mover.summed(local, self._link_types.get(value, value.dtype), wanted)
        if wanted:
            recipe = self._recipes.get(value) if layout is None else None
            loop_cut = recipe and cuts.loop_cut_of(recipe.output, wanted, dict(recipe.loops))
            if recipe and loop_cut and (split := cuts.split_of(recipe, loop_cut)):
                return self._emit(replace(recipe, location=self.b.location), split, is_again=True)
            return self.mover.own_part(self.get(value, None), wanted, wanted.local_shape(value))
        if isinstance(layout, Partial):
            return self.mover.merged(local, layout.combiner)
        assert isinstance(layout, Cut)
        first, whole = len(self.b.ops), self.mover.gathered(local, layout, value.shape)
        if value in self._weights or (self.b.location.phase == "backward" and value in self._saved):
            self._gathers.append(range(first, first + 1))
        return whole

    def _may_split(self, op: Generic) -> bool:
        """Chips with batches of their own can share only the work on weights."""
        if op.result in self._volatile:
            return False
        return (
            not self.axis.has_own_batches
            or op.location.phase == "update"
            or cuts.is_elementwise(op)
        )

    def _chosen_split(self, op: Generic) -> Split | None:
        offers: list[tuple[Access, Cut]] = []
        for access in (*cuts.accesses_of(op), *([op.output] if op.init else [])):
            value = op.init if op.init and access is op.output else access.value
            layout = self.layouts.get(value)
            if layout == Partial() and self.axis.cuts_tokens and not value.size % self.axis.size:
                layout = Cut(value.size // self.axis.size, self.axis.size, gives_way=True)
            if isinstance(layout, Cut):
                offers.append((access, layout))
        offers.sort(
            key=lambda x: (x[1].gives_way, x[0].value not in self._weights, -x[0].value.size)
        )
        for access, cut in offers:
            loop_cut = cuts.loop_cut_of(access, cut, dict(op.loops))
            if loop_cut and (split := cuts.split_of(op, loop_cut)):
                if isinstance(split.result, Cut):
                    return split._replace(result=replace(split.result, gives_way=cut.gives_way))
                return split
        return None

    def _emit(self, op: Generic, split: Split, is_again: bool = False) -> Value:
        (loop, block, parts), extents = split.loop_cut, dict(op.loops)
        cut = split.result if isinstance(split.result, Cut) else None
        result = replace(op.result, shape=cut.local_shape(op.result)) if cut else op.result
        result = self.b.new(result.shape, result.dtype).value if is_again else result

        def local(access: Access) -> Access:
            own = cut if access is op.output else split.operands[access]
            value = result if access is op.output else self.get(access.value, own)
            lookup = access.lookup
            if own:
                access = cuts.local_access(access, own, extents, value)
            access = replace(access, view=replace(access.view, value=value))
            if lookup and access.lookup:
                return replace(access, lookup=replace(access.lookup, indices=local(lookup.indices)))
            return access

        loops = {**extents, loop: extents[loop] // parts}
        made = replace(
            op,
            loops=tuple(pair for pair in loops.items() if pair[1] > 1),
            inputs=tuple(map(local, op.inputs)),
            output=local(op.output),
            init=op.init and self.get(op.init, cut),
            bounds=tuple(
                b.rewrite({}, {v: self.get(v, None) for v in op.tables}) for b in op.bounds
            ),
        )
        self.b.add(self.mover.renumbered(made, loop, block), loops)
        return result

    def _adds_terms(self, op: Generic) -> bool:
        """Say whether an op only copies and adds partial sums, which can then be sent once."""
        if op.combiner or op.init or op.indices or op.result in self._volatile:
            return False
        return all(step.operation in ("input", "cast", "add") for step in op.body.steps) and all(
            (
                not (each.lookup or each.fill)
                and each.value.dtype.is_float
                and op.result.dtype.is_float
                and (
                    (self.layouts.get(each.value) == Partial() and self._readers[each.value] == 1)
                    or (op.result.size == 1 and each.value not in self.layouts)
                )
                and each.value.size == op.result.size
            )
            or (op.bounds and self.layouts.get(each.value) == Partial())
            for each in op.inputs
        )

    def _term(self, value: Value) -> Value:
        if self.layouts.get(value) == Partial():
            return self.locals.get(value, value)
        whole = View.of(self.get(value, None))
        if not value.dtype.is_float:
            return whole.value
        return self.b.pointwise(lambda x: x / self.axis.size, whole, dtype=value.dtype).value

    def _look_up_in_parts(self, op: Generic) -> bool:
        """Gather from a table whose rows are cut. Each chip gives its own, and 0 for others."""
        access = next((x for x in op.inputs if x.lookup and x.value in self.layouts), None)
        if not (access and access.lookup) or op.combiner or op.bounds or op.output.lookup:
            return False
        cut, lookup = self.layouts[access.value], access.lookup
        if not isinstance(cut, Cut) or lookup.stride * lookup.limit != cut.period:
            return False
        axes = zip(access.view.shape, access.view.strides, strict=True)
        reach = sum((size - 1) * abs(stride) for size, stride in axes if stride % cut.period)
        if cut.stride % lookup.stride or access.view.offset % cut.period + reach >= lookup.stride:
            return False
        indices = lookup.indices.rewrite({}, {(v := lookup.indices.value): self.get(v, None)})
        found = self.mover.looked_up(access, self.locals[access.value], cut, op, indices)
        self.layouts[found.value], self._readers[found.value] = Partial(Combiner.ADD), 1
        inputs = (at(found, dict(op.loops)) if each is access else each for each in op.inputs)
        self.place(replace(op, inputs=tuple(inputs)))
        return True

    def _settle(self, gradient: Value, cut: Cut | None) -> Value:
        """Lay a gradient out as its parameter lies, as soon as it is there."""
        b, local = self.b, self.locals.get(gradient, gradient)
        if not (cut and self.axis.has_own_batches):
            local = self.get(gradient, cut)
        elif gradient in self.layouts:  # it already holds the terms of all batches
            summed = View.of(self.get(gradient, cut))
            local = b.pointwise(lambda x: x / cut.parts, summed, dtype=gradient.dtype).value
        else:
            local = self.mover.summed(local, gradient.dtype, cut, averages=True)
            self._late.append(b.ops.pop())
        self.locals[gradient] = local
        self.layouts.pop(gradient, None)
        self.layouts.update({gradient: cut} if cut else {})
        return local

    def _catch_up(self, lag: int, op: Generic | None = None) -> None:
        while len(self._late) > (lag if op and op.location.phase == "backward" else 0):
            self.b.ops.append(self._late.pop(0))

    def _with_gathers_ahead(self) -> list[Generic]:
        """Start each gather of a weight or a saved value some gathers early, within its pass."""
        ops, places = self.b.ops, {}
        backwards = reversed(list(enumerate(ops)))
        firsts = {(op.location.phase, op.location.task): [number] for number, op in backwards}
        for (number,) in self._gathers:
            earlier = firsts[ops[number].location.phase, ops[number].location.task]
            earlier.append(number)
            places[number] = earlier[max(len(earlier) - 1 - _WEIGHTS_AHEAD, 0)]
        # The casts before a gather come forward with it.
        made = {op.result: number for number, op in enumerate(ops)}
        for number in sorted(places, reverse=True):
            place, source = places[number], made.get(ops[number].inputs[0].value)
            while source is not None and places.get(source, source) > place:
                places[source], source = place, made.get(ops[source].inputs[0].value)
        return [ops[n] for n in sorted(range(len(ops)), key=lambda n: (places.get(n, n), n))]

    def _port(self, port: Port, cut: Cut | None, value: Value | None = None) -> Port:
        view, value = port.view, value or self.get(port.view.value, cut)
        if cut is None:
            return replace(port, view=replace(view, value=value))
        axis = cut.axis_of(view)
        shape = tuple(n // cut.parts if at == axis else n for at, n in enumerate(view.shape))
        return replace(port, view=View(value, 0, shape, tuple(map(cut.local_stride, view.strides))))
