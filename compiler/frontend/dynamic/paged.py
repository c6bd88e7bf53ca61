"""Attention over a paged cache, for the tokens of many sequences on one axis.

The decodes come first, with the same number of tokens each. The other tokens are listed in chunks
of one sequence each. A decode or chunk reads just the pages that its table names.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
from torch import Tensor

from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.frontend.dynamic.calls import Call, Dynamic, always, rule
from npucc.compiler.frontend.ops.registry import own_operator
from npucc.compiler.frontend.scalars import Scalar, apply, select
from npucc.ir.affine import Affine
from npucc.ir.graph import ENTRY, Access, Bound, Lookup
from npucc.ir.manifest import Draw
from npucc.ir.scalar import Combiner
from npucc.ir.view import Value, View

# What schedules are chosen for: so many keys, decodes, and chunks with such shares of their rows.
_KEYS, _DECODES, _CHUNKS, _ROW_SHARES = (400, 1200, 3600), (3, 16, 48), (2, 4, 8), (0.4, 1, 1)


@own_operator(
    "(Tensor query, Tensor[] cache, Tensor reach, Tensor[] decodes, Tensor[] chunks, "
    "Tensor? sinks, int page_size, int decode_rows, int window, float scale, float cap) -> Tensor"
)
def paged_attention(query: Tensor, cache: Sequence[Tensor], *_: Any) -> Tensor:
    """Attend from (tokens, heads, size) to keys and values of (slots, key heads, size).

    `decodes` are their count, each one's count of pages, and those pages. `chunks` have the same,
    and each one's count of tokens and those tokens. A token sees the keys up to number `reach` in
    its pages, and at most `window` of them. Only the chip computes this; here it has just a shape.
    """
    return query.new_zeros(*query.shape[:2], cache[1].shape[2])


@dataclass(frozen=True)
class _Runs:
    """Runs of tokens. Loop `s` goes over the runs, `r` over their tokens and `p` their pages."""

    pages: View
    row_count: int
    bounds: tuple[Bound, ...]
    tokens: View | None = None  # if they are not consecutive

    def along(self, tensor: View, coords: Sequence[Affine | str] = ()) -> Access:
        """Access a tensor whose first axis is that of the tokens."""
        if self.tokens is None:
            return at(tensor, [Affine.of("s") * self.row_count + Affine.of("r"), *coords])
        lookup = Lookup(at(self.tokens, "sr"), tensor.strides[0], tensor.shape[0])
        return replace(at(tensor.select(0, 0), coords), lookup=lookup)


def _bound(b: Builder, loop: str, table: View, typical: Sequence[int]) -> Bound:
    b.draws[table.value.name] = Draw(name=table.value.name, values=(1,))
    entry = at(table, "s" * table.rank)
    return Bound(loop, Affine.of(ENTRY), entry, may_be_empty=loop == "s", typical=tuple(typical))


@rule(paged_attention, when=always)
def _paged_attention(call: Call, query: Dynamic, *arguments: Any) -> View:
    cache, reach, decodes, chunks, sinks, page_size, decode_rows, window, scale, cap = arguments
    b, result, lowest = call.builder, None, float(np.finfo(np.float32).min)
    keys, values = (each.view.split_axis(0, each.view.shape[0] // page_size) for each in cache)
    key_heads, wide = keys.shape[2], call.dtype.accumulator
    group = query.view.shape[1] // key_heads
    head, likely_pages = (
        Affine.of("h") * group + Affine.of("g"),
        [-(-n // page_size) for n in _KEYS],
    )

    def score(raw: Scalar, reach: Scalar, place: Scalar) -> Scalar:
        scaled = apply("tanh", raw * (scale / cap)) * cap if cap else raw * scale
        is_seen = (place <= reach) & (place > reach - window) if window else place <= reach
        return select(is_seen, scaled, -inf)

    def share(total: Scalar, sink: Scalar | None, peak: Scalar | None) -> Scalar:
        return 1 / (total if sink is None or peak is None else total + apply("exp", sink - peak))

    def attend(runs: _Runs, init: Value | None) -> View:
        extents = dict(zip("sp", runs.pages.shape, strict=True))
        extents |= {"h": key_heads, "g": group, "r": runs.row_count, "j": page_size}
        extents |= {"d": keys.shape[3], "e": values.shape[3]}

        def loops(names: str) -> dict[str, int]:
            return {name: extents[name] for name in names}

        def new(names: str, dtype: Any = wide) -> Access:
            return at(b.new([*loops(names).values()], dtype), names)

        def paged(pool: View, last: str) -> Access:
            lookup = Lookup(at(runs.pages, "sp"), pool.strides[0], pool.shape[0])
            return replace(at(pool.select(0, 0), f"jh{last}"), lookup=lookup)

        def add(names: str, body: Callable[..., Any], output: Access, *operands: Any) -> Access:
            combiner = merges.get(output)
            b.generic(loops(names), body, operands, output, combiner)
            return output

        first, every, each = len(b.ops), "shgrpj", "shgr"
        raw, peak, total, sums = new(every), new(each), new(each), new(f"{each}e")
        merges = {peak: Combiner.MAX, total: Combiner.ADD}
        b.contract(loops(f"{every}d"), runs.along(query.view, [head, "d"]), paged(keys, "d"), raw)
        place = Affine.of("p") * page_size + Affine.of("j")
        scores = add(every, score, new(every), raw, runs.along(reach.view), place)
        add(every, (lambda x: apply("max", x, lowest)) if window else lambda x: x, peak, scores)
        weights = add(every, lambda x, y: apply("exp", x - y), new(every, call.dtype), scores, peak)
        add(every, lambda x: x, total, weights)
        b.contract(loops(f"{every}e"), weights, paged(values, "e"), sums)
        sunk = (at(sinks.view, [head]), peak) if sinks else (None, None)
        shares = add(each, share, new(each), total, *sunk)
        output = b.new(call.shape, call.dtype)
        target = runs.along(output, [head, "e"])
        b.generic(loops(f"{each}e"), lambda x, y: x * y, [sums, shares], target, init=init)
        for number, op in enumerate(b.ops[first:], first):
            own = tuple(bound for bound in runs.bounds if bound.loop in dict(op.loops))
            b.ops[number] = replace(op, bounds=own)
        return output

    for tables, likely in ((decodes, _DECODES), (chunks, _CHUNKS)):
        count, page_counts, pages, *listed = (each.view for each in tables)
        bounds = _bound(b, "p", page_counts, likely_pages), _bound(b, "s", count, likely)
        runs = _Runs(pages, decode_rows, bounds)
        if listed:
            rows = listed[1].shape[1]
            by_rows = _bound(b, "r", listed[0], [int(rows * part) for part in _ROW_SHARES])
            runs = _Runs(pages, rows, (bounds[0], by_rows, bounds[1]), listed[1])
        result = attend(runs, None if result is None else result.value)
    call.bound([])
    assert result is not None
    return result
