"""Paired rows as tables."""

from collections.abc import Sequence
from itertools import groupby

from npucc.tools.reports.diff.rows import Change, Figure, Pair
from npucc.tools.reports.terminal import literal, plain_text, table


def tables(pairs: Sequence[Pair]) -> str:
    """Lay out a table for each section. Equal rows that no threshold judges are only counted."""
    parts = []
    for section, group in groupby(pairs, lambda pair: pair.section):
        every = list(group)
        shown = [p for p in every if p.differs or any(c.is_judged for c in p.changes.values())]
        names = list(dict.fromkeys(name for pair in shown for name in pair.changes))
        headings = [section, *(each for name in names for each in (name, "test", "diff"))]
        rows = [
            [pair.name, *(cell for name in names for cell in _cells(pair.changes.get(name)))]
            for pair in shown
        ]
        shape = table([*map(literal, headings)], rows, range(1, len(headings)))
        lines = [plain_text(shape)] if shown else []
        if equal := len(every) - len(shown):
            lines.append(literal(f"{section}: {equal:,} of {len(every):,} row(s) are equal.").plain)
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def _cells(change: Change | None) -> tuple[str, str, str]:
    if change is None:
        return "", "", ""
    return shown(change.baseline), shown(change.test), signed(change)


def shown(figure: Figure) -> str:
    return "-" if figure.value is None else figure.form(figure.value)


def signed(change: Change) -> str:
    return "-" if change.percent is None else f"{change.percent:+.1f}%"
