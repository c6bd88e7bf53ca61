"""Gives the products that sum a large tensor along different axes a copy each of how it is made.

In attention's backward pass, the queries' gradient sums the scores' gradient over the keys, and the
keys' and values' gradients sum over the queries. No loop nest keeps both sums on chip, so each gets
a kernel that makes the scores again, tile by tile.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from npucc.compiler.graph_passes.align import join
from npucc.compiler.graph_passes.fusion_groups import readers_of
from npucc.ir.box import box_of
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.view import Value

_MAX_OPS = 12  # that make one tensor


class _Family(NamedTuple):
    makers: dict[Value, Generic]  # the ops that make some large tensors
    products: dict[int, list[Generic]]  # that read those, by the stride of the axis that they sum


def with_products_recomputed(graph: Graph, large: set[Value]) -> Graph:
    """Rewrite the products that read `large` tensors."""
    lone = (k.stages[0] for k in graph.kernels if len(k.stages) == 1 and not k.schedule)
    writers = {op.result: op for op in lone}
    positions = {op.result: n for n, kernel in enumerate(graph.kernels) for op in kernel.stages}
    replaced: dict[Value, list[Kernel]] = {}
    families = [family for family in _families(writers, large) if len(family.products) > 1]
    readers, lasting = (readers_of(graph), graph.lasting_values()) if families else ({}, set())
    for makers, by_axis in families:
        members = {*makers, *(op.result for products in by_axis.values() for op in products)}
        is_private = all(readers[value] <= members and value not in lasting for value in makers)
        if not is_private or not members.isdisjoint(replaced):
            continue
        kernels = [
            _kernel(products, makers, f".again{number}" * bool(number), positions)
            for number, products in enumerate(by_axis.values())
        ]
        if None not in kernels:
            for kernel in filter(None, kernels):
                replaced |= {value: [] for value in kernel.results}
                replaced[kernel.results[0]] = [kernel]
            replaced |= {value: [] for value in makers}
    kept = (new for old in graph.kernels for new in replaced.get(old.results[0], [old]))
    return replace(graph, kernels=tuple(kept)) if replaced else graph


def _families(writers: Mapping[Value, Generic], large: set[Value]) -> list[_Family]:
    families: list[_Family] = []
    for op in (op for op in writers.values() if op.is_contraction and not op.is_one_hot):
        for access in op.inputs:
            if makers := _makers(access.value, op, writers, large):
                family = next((f for f in families if f.makers.keys() & makers.keys()), None)
                if family is None:
                    families.append(family := _Family({}, defaultdict(list)))
                family.makers.update(makers)
                family.products[_summed_stride(op, access)].append(op)
                break
    return families


def _summed_stride(op: Generic, access: Access) -> int:
    extents = dict(op.loops)
    kept, axes = box_of(op.output, extents).loops, box_of(access, extents).axes
    return min((axis.stride for axis in axes if kept.isdisjoint(axis.coord.variables)), default=0)


def _makers(
    value: Value, product: Generic, writers: Mapping[Value, Generic], large: set[Value]
) -> dict[Value, Generic]:
    """Return the pointwise ops and products that make `value` from smaller tensors, if such do."""
    found: dict[Value, Generic] = {}
    wanted = [value]
    while wanted:
        op = writers.get(wanted.pop())
        if (
            not op
            or op.init
            or op.location.phase != product.location.phase
            or len(found) > _MAX_OPS
        ):
            return {}
        same_size = [each for each in op.reads() if each.size >= value.size]
        if op.combiner and (same_size or not op.is_contraction):
            return {}
        found[op.result] = op
        wanted += [each for each in same_size if each not in found]
    return found if any(op.is_contraction and op.result in large for op in found.values()) else {}


def _kernel(
    products: Sequence[Generic],
    makers: Mapping[Value, Generic],
    suffix: str,
    positions: Mapping[Value, int],
) -> Kernel | None:
    """Join the products with their makers, which are copies if there is a `suffix`."""
    first, *others = products
    given = {v for op in (*makers.values(), *products) for v in op.reads() if v not in makers}
    if any(positions.get(value, -1) >= positions[first.result] for value in given):
        return None
    names = {value: replace(value, name=value.name + suffix) for value in makers}
    stages: tuple[Generic, ...] | None = (first.renamed(names),)
    # With the products first, the work goes from the array to the vector unit and back only once.
    for op in sorted(makers.values(), key=lambda op: (op.is_contraction, -positions[op.result])):
        copy = replace(op.renamed(names), is_recomputed=bool(suffix))
        if stages and not any(copy.result in stage.reads() for stage in stages):
            return None
        stages = stages and join([copy], stages)
    for op in others:
        stages = stages and join(stages, [op.renamed(names)])
    return Kernel(stages, tuple(op.result for op in products)) if stages else None
