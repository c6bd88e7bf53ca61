"""Rewrites a captured graph so that its products read operands in the chosen formats."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from npucc.compiler.formats import activations, weights
from npucc.compiler.formats.caches import Peak, cache_versions, with_narrow_caches
from npucc.compiler.formats.choice import Checkpoint, Choice, Rule, Storage, choice_for, is_layer
from npucc.compiler.formats.sides import Side, finish, with_sides
from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.graph_passes.dead_code import without_dead_code
from npucc.compiler.graph_passes.fold_constants import folded
from npucc.errors import Error
from npucc.ir.dtypes import DType
from npucc.ir.formats import Encoding, Format
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.view import Value, View


def quantized(graph: Graph, rules: Sequence[Rule], peak: Peak, checkpoint: Checkpoint) -> Graph:
    """Apply the rules. `peak` measures values on the example, and only if a scale is asked for."""
    choose = cache(partial(choice_for, rules=rules))
    rewriter = _Rewriter(graph, peak, checkpoint)
    for op in graph.ops():
        rewriter.add(op, choose(op.location.module) if op.is_contraction else Choice())
    writers = {op.result: op.location.module for op in graph.ops()}
    caches = {
        port.name: form
        for port, versions in cache_versions(graph)
        if (form := choose(writers.get(versions[-1], port.name)).cache)
    }
    _refuse_idle(rules, graph, rewriter.encoded, bool(caches))
    b = rewriter.b
    constants = {**graph.constants, **b.constants}
    graph = replace(graph, constants=constants, kernels=tuple(map(Kernel.of, b.ops)))
    return without_dead_code(with_narrow_caches(graph, caches, peak) if caches else graph)


def _refuse_idle(rules: Sequence[Rule], graph: Graph, encoded: set[str], has_caches: bool) -> None:
    modules = {op.location.module for op in graph.ops()}
    for rule in (each for each in rules if each.place):
        if not any(map(rule.matches, modules)):
            some = ", ".join(sorted({op.location.module for op in graph.ops() if is_layer(op)})[:3])
            raise Error(f"{rule.place}: no module is called '{rule.pattern}'. Name one, as {some}.")
        if rule.changes.get("cache") and not has_caches:
            raise Error(
                f"{rule.place}: the model keeps no cache. That is state with a name such as keys, "
                "values, k_cache or cache_v. Give a language model's --phase, or leave it out."
            )
        asks_for_weights = rule.changes.get("weights") or rule.changes.get("sparsity")
        if asks_for_weights and "activations" not in rule.changes and not encoded:
            raise Error(f"{rule.place}: the model multiplies by no weights. Leave it out.")


class _Rewriter:
    def __init__(self, graph: Graph, peak: Peak, checkpoint: Checkpoint) -> None:
        self.b, self._peak, self._checkpoint = Builder.after(graph), peak, checkpoint
        self.encoded: set[str] = set()  # the modules with a weight that got a format
        self._weights = dict(graph.constants)  # with what is made of them alone
        self._given = {port.view.value for port in graph.inputs if not port.is_state}
        self._caches = {value for _, versions in cache_versions(graph) for value in versions}
        self._routers = _routers(graph)
        self._made: dict[Any, Any] = {}

    def add(self, op: Generic, choice: Choice) -> None:
        self.b.location, self.b.name_stem = op.location, f"{op.result.name}.encoded"
        is_fixed = op.inputs and all(value in self._weights for value in op.reads())
        if is_fixed and not (op.is_contraction or op.uses_argument):
            self._weights[op.result] = folded(op, self._weights)
        if not op.is_contraction or not (choice.activations or choice.weights or choice.sparsity):
            self.b.ops.append(op)
        elif is_layer(op) and op.result not in self._routers:
            self._product(op, self._settled(op, choice))
        elif choice.activations is Format.INT8 and op.operand_dtype.is_float:
            self._product(op, Choice(Format.INT8, Storage(Format.INT8)))
        else:
            self.b.ops.append(op)

    def _settled(self, op: Generic, choice: Choice) -> Choice:
        """Leave out what does not apply. Attention stays wide, unless all is to be int8."""
        values = [each.value for each in op.inputs]
        is_attention = not any(v in self._weights or v in self._given for v in values)
        is_attention |= "attention" in op.location.operator
        if not op.operand_dtype.is_float:
            return Choice(sparsity=choice.sparsity)
        if not self._caches.isdisjoint(values):
            return Choice()
        return Choice() if is_attention and choice.activations is not Format.INT8 else choice

    def _product(self, op: Generic, choice: Choice) -> None:
        sides, form = [Side.of(op, 0), Side.of(op, 1)], choice.activations
        bounded = {bound.loop for bound in op.bounds}
        is_weight = [s.source.value in self._weights and bool(s.summed) for s in sides]
        is_weight[0] &= not is_weight[1]  # of two weights, the first is taken as an activation
        stored = [side for side, flag in zip(sides, is_weight, strict=True) if flag]
        cut = sides if form and form.block else stored
        shared = [
            x for x in {**sides[0].loops, **sides[1].loops} if all(x in s.summed for s in cut)
        ]
        along = max(set(shared) - bounded, key=lambda x: (dict(op.loops).get(x, 0), x), default="")
        if not (cut and along):
            is_weight, form = [False, False], form if form and not form.block else None
        if not (form or (any(is_weight) and (choice.weights or choice.sparsity))):
            self.b.ops.append(op)
            return
        storage = choice.weights or (form and Storage(form))
        if form is Format.INT8 and storage == Storage(Format.INT8_GROUPS):
            storage = Storage(form)
        sparsity = choice.sparsity if any(is_weight) else ()
        is_direct = bool(
            form and not form.block and (storage == Storage(form) or not any(is_weight))
        )
        length = extent = dict(op.loops).get(along, 1)
        blocks = [
            weights.block_of(extent, storage, *sparsity[1:])
            if flag
            else weights.block_of(extent, Storage(form) if form else None)
            for flag in is_weight
        ]
        for number in (n for n in (0, 1) if is_weight[n] or (form and form.block)):
            length += -length % blocks[number]
        if cut and along and any(length % size for size in blocks if size < extent):
            length += -length % (blocks[0] * blocks[1])
        dtype = form.element.dtype if form and is_direct else op.operand_dtype
        inputs, scales, formats = list(op.inputs), [], []
        for number, side in enumerate(sides):
            block = length if blocks[number] >= extent else blocks[number]
            if is_weight[number]:
                layout = weights.Layout(storage, sparsity, length, block)
                weight = self._weight(side, along, layout)
                inputs[number] = weights.expanded(self.b, weight, side, along, dtype)
                scales += [weights.scales_of(weight, side)] if is_direct else []
                formats += [storage.format] if storage else []
                sparsity = ()  # only one side can be sparse
            elif form and form.block:
                made = self._once(activations.in_blocks, side, along, block, length, form)
                inputs[number] = activations.from_blocks(self.b, side, along, made, dtype)
                formats.append(form)
            elif form:
                inputs[number], scale = self._scaled(side, form, dtype)
                scales += [at(scale, [])] * is_direct
                formats.append(form)
        sparsity = choice.sparsity if any(is_weight) else ()
        encoding = Encoding(() if is_direct else tuple(formats), sparsity)
        loops = tuple((x, length if x == along else n) for x, n in op.loops)
        product = replace(op, loops=loops, encoding=encoding if encoding != Encoding() else None)
        if is_direct:
            product, sums = with_sides(product, inputs), dtype.accumulator
            finish(self.b, product, sums, lambda x, by: x * by, [self._both(scales)], op)
        else:
            self.b.ops.append(replace(product, inputs=tuple(inputs)))

    def _once(self, make: Callable[..., Any], side: Side, *arguments: Any) -> Any:
        """Encode a tensor once for all the layers that read it alike."""
        key = make, side.source, side.summed, side.bounds, *arguments
        if key not in self._made:
            self._made[key] = make(self.b, side, *arguments)
        return self._made[key]

    def _weight(self, side: Side, along: str, layout: weights.Layout) -> weights.Weight:
        value, given = side.source.value, None
        if layout.storage and layout.storage.block and self._checkpoint:
            parts = value.name.split(".")
            names = (".".join(parts[first:]) for first in range(len(parts)))
            given = next(filter(None, map(self._checkpoint.get, names)), None)
        self.encoded.add(self.b.location.module)
        return self._once(weights.encode_weight, side, along, layout, self._weights[value], given)

    def _scaled(self, side: Side, form: Format, dtype: DType) -> tuple[Access, View]:
        value = side.source.value
        if (key := (value, form)) not in self._made:
            data = activations.scale_for(self._peak([value]), form.element)
            self._made[key] = self.b.constant((), DType.F32, data, f"{value.name}.scale")
        scale = self._made[key]
        codes = self._once(activations.with_one_scale, side, form, scale)
        if dtype is not codes.dtype:
            codes = activations.rescaled(self.b, side, at(codes, side.loops), scale, form, dtype)
        return side.read(codes), scale

    def _both(self, scales: Sequence[Access]) -> Access:
        """Multiply the two sides' scales ahead of time."""
        single, other = sorted(scales, key=lambda each: each.value.size)
        factor = View(single.value, 0, (), ())
        both = self.b.pointwise(lambda x, y: x * y, View.of(other.value), factor, dtype=DType.F32)
        return other.rewrite({}, {other.value: both.value})


def _routers(graph: Graph) -> set[Value]:
    """Find the products that choose experts. They are small, and a wrong choice costs much."""
    needed = {value for op in graph.ops() for value in op.tables}
    found = set()
    for op in reversed(list(graph.ops())):
        if op.result in needed and is_layer(op):
            found.add(op.result)
        elif op.result in needed:
            needed.update(op.reads())
    return found
