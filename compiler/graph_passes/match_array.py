"""Fits products to what the array takes, in ways that change no value."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

import numpy as np

from npucc.compiler.context import Context
from npucc.compiler.formats import weights
from npucc.compiler.formats.choice import is_layer
from npucc.compiler.formats.sides import Side, add, with_sides
from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.optimizations import Optimization
from npucc.configs.schema import Array
from npucc.ir.affine import Affine
from npucc.ir.box import box_of
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import view_array
from npucc.ir.formats import Encoding, Format
from npucc.ir.graph import ENTRY, Access, Bound, Generic, Graph, Kernel
from npucc.ir.isa import MAX_TABLE
from npucc.ir.manifest import Draw
from npucc.ir.scalar import Combiner

_MOST_DENSE = 0.8  # with fewer zeros than this leaves, nothing is gained
_SAMPLE_STEP = 97


def _rebuilt(graph: Graph, b: Builder, rewrite: Callable[[Generic], Generic]) -> Graph:
    """Rewrite each lone product. `b` takes the ops that must go before it."""
    kernels: list[Kernel] = []
    for kernel in graph.kernels:
        op = kernel.stages[0]
        if len(kernel.stages) == 1 and not kernel.schedule and op.is_contraction:
            b.location, b.name_stem = op.location, f"{op.result.name}.side"
            kernel = kernel if (new := rewrite(op)) is op else Kernel.of(new)
        kernels += [*map(Kernel.of, b.ops), kernel]
        b.ops.clear()
    constants, draws = {**graph.constants, **b.constants}, (*graph.draws, *b.draws.values())
    return replace(graph, kernels=tuple(kernels), constants=constants, draws=draws)


@dataclass(frozen=True)
class MatchTypes:
    """Multiply fp8 as it is where the array can, and expand it on chip where it cannot."""

    name: ClassVar[str] = "match-types"

    def run(self, graph: Graph, context: Context) -> Graph:
        if not any(each.view.dtype.is_fp8 for op in graph.ops() for each in op.inputs):
            return graph
        b, rates = Builder.after(graph), context.config.array.rates
        makers = {op.result: op for op in graph.ops()}
        wide = next((t for t in (DType.BF16, DType.F16) if t.label in rates), DType.F32)

        def rewrite(op: Generic) -> Generic:
            if "fp8" in rates:
                first, second = (_before_cast(each, makers.get(each.value)) for each in op.inputs)
                is_narrow = first.view.dtype is second.view.dtype and first.view.dtype.is_fp8
                return with_sides(op, [first, second]) if is_narrow else op
            if not op.operand_dtype.is_fp8:
                return op
            sides, encoding = [Side.of(op, 0), Side.of(op, 1)], Encoding((Format.FP8,))
            made = [s.read(s.mapped(b, lambda x: x, [s.source], wide, encoding)) for s in sides]
            return with_sides(op, made)

        return _rebuilt(graph, b, rewrite)


def _before_cast(access: Access, maker: Generic | None) -> Access:
    """Read the source of a value that is only a cast of it."""
    if maker and len(maker.inputs) == 1 and not (maker.encoding or maker.init or maker.combiner):
        source, made = (box_of(each, dict(maker.loops)) for each in (*maker.inputs, maker.output))
        is_cast = [step.operation for step in maker.body.steps] == ["input"]
        if is_cast and source.is_whole and replace(source, value=made.value) == made:
            return access.rewrite({}, {access.value: source.value})
    return access


@dataclass(frozen=True)
class SkipZeros:
    """Use the zeros in weights: as N:M, or as whole blocks. Some arrays skip activations' too."""

    name: ClassVar[str] = "skip-zeros"
    switches: ClassVar = {Optimization.SKIP_ZEROS}

    def run(self, graph: Graph, context: Context) -> Graph:
        b, array = Builder.after(graph), context.config.array
        # Chips that share a model must run the same code, whatever their weights.
        loaders = {} if graph.exchanges else graph.constants

        def rewrite(op: Generic) -> Generic:
            if not is_layer(op) or op.encoding or op.bounds or op.nonzero:
                return op
            for number in (1, 0):
                load = loaders.get(op.inputs[number].value)
                if load and _is_sparse(data := load()):
                    new = _by_pattern(b, op, number, data, array) or _by_blocks(
                        b, op, number, data, array
                    )
                    if new:
                        return new
            is_computed = array.zeros == "skip" and op.inputs[0].value not in graph.constants
            return (is_computed and _by_activations(b, op, array)) or op

        return _rebuilt(graph, b, rewrite)


def _is_sparse(data: np.ndarray) -> bool:
    sample = data.flat[:: _SAMPLE_STEP if data.size > _SAMPLE_STEP**2 else 1]
    return bool(np.count_nonzero(sample) < _MOST_DENSE * sample.size)


def _matrix(op: Generic, number: int) -> tuple[Side, str, str] | None:
    """Give a plain side with its longest summed loop, and the longest that the other side lacks."""
    side, other = Side.of(op, number), box_of(op.inputs[1 - number], dict(op.loops)).loops
    own = [x for x in side.loops if x not in other and x not in side.summed]
    if not (box_of(op.inputs[number], dict(op.loops)).is_plain and side.summed and own):
        return None
    return side, max(side.summed, key=side.loops.__getitem__), max(own, key=side.loops.__getitem__)


def _nonzeros(side: Side, data: np.ndarray) -> np.ndarray:
    return view_array(side.source.view, {side.source.value: data}) != 0


def _by_pattern(
    b: Builder, op: Generic, number: int, data: np.ndarray, array: Array
) -> Generic | None:
    if not (found := _matrix(op, number)):
        return None
    side, along, _ = found
    for kept, among in (
        each for each in array.sparsity_patterns if side.loops[along] % each[1] == 0
    ):
        rows = np.moveaxis(_nonzeros(side, data), [*side.loops].index(along), -1)
        if rows.reshape(-1, among).sum(1).max() <= kept:
            layout = weights.Layout(None, (kept, among), side.loops[along], side.loops[along])
            weight, inputs = (
                weights.encode_weight(b, side, along, layout, lambda: data),
                [*op.inputs],
            )
            inputs[number] = weights.expanded(b, weight, side, along, op.operand_dtype)
            return replace(op, inputs=tuple(inputs), encoding=Encoding((), layout.sparsity))
    return None


def _by_blocks(
    b: Builder, op: Generic, number: int, data: np.ndarray, array: Array
) -> Generic | None:
    if not (found := _matrix(op, number)):
        return None
    side, along, across = found
    if not (sizes := _block_sizes(side, {along: array.rows, across: array.cols})):
        return None
    shape = [
        part for x, n in side.loops.items() for part in (n // sizes.get(x, 1), sizes.get(x, 1))
    ]
    mask = _nonzeros(side, data).reshape(shape).any(tuple(range(1, len(shape), 2)))
    if mask.mean() > _MOST_DENSE:
        return None
    table = b.constant(mask.shape, DType.I8, lambda: np.asarray(mask, np.int8))
    b.draws[table.value.name] = Draw(name=table.value.name, values=tuple(map(int, mask.flat)))
    return _skipping(op, sizes, at(table, side.loops), round(100 * mask.mean()))


def _by_activations(b: Builder, op: Generic, array: Array) -> Generic | None:
    if not (found := _matrix(op, 0)):
        return None
    side, along, across = found
    # With fewer rows than this, a block would not cover the loading of its weights.
    least_rows = min(array.rows * array.count, side.loops[across])
    if not (sizes := _block_sizes(side, {along: array.rows, across: least_rows})):
        return None
    counts = {x: n // sizes.get(x, 1) for x, n in side.loops.items()}
    table = at(b.new([*counts.values()], DType.I32), counts)
    loops, source = counts | _inner_loops(sizes), side.source.rewrite(_positions(sizes), {})
    add(b, loops, lambda x: x.ne(0), [source], table, combiner=Combiner.MAX)
    b.draws[table.value.name] = Draw(name=table.value.name, values=(1,))
    return _skipping(op, sizes, table, 100)


def _block_sizes(side: Side, wanted: dict[str, int]) -> dict[str, int] | None:
    """Give the sizes nearest to the wanted ones that divide their loops, if any are near."""
    sizes = {
        x: next((n for n in range(most, most // 2, -1) if side.loops[x] % n == 0), 0)
        for x, most in wanted.items()
    }
    blocks = all(sizes.values()) and prod(side.loops.values()) // prod(sizes.values())
    return sizes if 1 < blocks <= MAX_TABLE else None


def _inner_loops(sizes: dict[str, int]) -> dict[str, int]:
    return {f"{loop}_inner": size for loop, size in sizes.items()}


def _positions(sizes: dict[str, int]) -> dict[str, Affine]:
    return {x: Affine.of(x) * size + Affine.of(f"{x}_inner") for x, size in sizes.items()}


def _skipping(op: Generic, sizes: dict[str, int], table: Access, percent: int) -> Generic:
    loops = {x: n // sizes.get(x, 1) for x, n in op.loops} | _inner_loops(sizes)
    nonzero = Bound("", Affine.of(ENTRY), table, typical=(percent,))
    return replace(op.rewrite(_positions(sizes), {}), loops=tuple(loops.items()), nonzero=nonzero)
