"""Telling attention how much of a cache is live, where a mask of positions cannot say so."""

from collections.abc import Sequence

from torch import Tensor

from npucc.compiler.frontend.bounding import ROW, DynamicAxis
from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.frontend.ops.registry import ResultType, lowers, own_operator
from npucc.ir.affine import Affine
from npucc.ir.graph import ARGUMENT, ENTRY, Bound
from npucc.ir.manifest import Draw
from npucc.ir.view import View


@own_operator("(Tensor cache, Tensor last, int[] example) -> Tensor")
def live_through(cache: Tensor, last: Tensor, example: Sequence[int]) -> Tensor:
    """Give a cache of (batch, heads, slots, size), whose slots after `last` masks must hide.

    `last` is the launch argument, or has an element for each sequence, like `example`.
    """
    return cache.clone()


@lowers(live_through)
def _live_through(b: Builder, _: ResultType, cache: View, last: View, example: list[int]) -> View:
    bound = Bound("", Affine.of(ARGUMENT) + 1, may_be_empty=False, typical=cache.shape[2:3])
    is_ragged = last.size > 1
    if last.rank:
        name, mean = last.value.name, sum(example) // len(example) + 1
        b.draws[name] = Draw(name=name, values=tuple(example))
        table = at(last, [ROW if is_ragged else 0])
        bound = Bound("", Affine.of(ENTRY) + 1, table, may_be_empty=False, typical=(mean,))
    if cache.shape[2] > 1:
        b.made_once[cache.value] = DynamicAxis.of(cache, 2, bound, 0 if is_ragged else None)
    return cache
