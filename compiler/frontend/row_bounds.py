"""The bound on the rows of each group in a grouped product."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from npucc.compiler.frontend.builder import at
from npucc.ir.affine import Affine
from npucc.ir.graph import ENTRY, Bound
from npucc.ir.view import View

# A schedule suits groups of so many times the mean size, since routing is uneven.
LIKELY_SHARES = (0.8, 1.25, 2.5)


def rows_bound(counts: View, totals: Sequence[int], picks: int) -> Bound:
    """Bound each group's rows by `counts`. `totals` are three likely sums of those, or just one."""
    (count,), totals = counts.shape, [*totals] * (len(LIKELY_SHARES) // len(totals))
    live = [count * (1 - (1 - picks / count) ** (each / picks)) for each in totals]
    typical = (
        ceil(max(each / max(groups, 1) - 1, 0) * share + 1)
        for each, groups, share in zip(totals, live, LIKELY_SHARES, strict=True)
    )
    bound = Bound("r", Affine.of(ENTRY), at(counts, "g"), typical=tuple(typical))
    bound = replace(bound, live_entries=ceil(live[-1]))
    return bound.rewrite({"g": Affine()}, {}) if count == 1 else bound
