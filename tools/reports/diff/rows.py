"""What a report is reduced to, and pairing two such reductions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import isfinite
from numbers import Real
from typing import Any, NamedTuple

from npucc.tools.reports.sheets import flat

_SETTINGS = ("npucc_version", "model", "seed", "options", "config")


def plain(number: float) -> str:
    return f"{number:,.0f}" if number == int(number) and abs(number) < 1e15 else f"{number:.4g}"


@dataclass(frozen=True)
class Figure:
    value: float | None  # None if the row failed, or has no such figure
    form: Callable[[float], str] = plain
    is_judged: bool = False  # whether a threshold applies to it
    higher_is_better: bool = False

    def __post_init__(self) -> None:
        value: Any = self.value
        is_number = isinstance(value, Real) and not isinstance(value, bool) and isfinite(value)
        if value is not None and not is_number:
            raise ValueError(f"{str(value)[:40]!r} stands where a number belongs")


class Row(NamedTuple):
    section: str  # rows of one section make one table
    name: str
    figures: Mapping[str, Figure]


class Change(NamedTuple):
    baseline: Figure
    test: Figure

    @property
    def percent(self) -> float | None:
        """The change, with the sign of PyTorch's diff.py: negative if the test is worse."""
        before, after = self.baseline.value, self.test.value
        if before is None or after is None or (before == 0 and after != 0):
            return None
        sign = 1 if self.baseline.higher_is_better else -1
        return sign * 100 * (after - before) / abs(before) if after != before else 0.0

    @property
    def is_judged(self) -> bool:
        return self.baseline.is_judged and self.baseline.value is not None

    def regresses(self, threshold_percent: float) -> bool:
        """Say whether the test is worse by more than the threshold, or has lost the figure."""
        if not self.is_judged:
            return False
        if self.percent is None:
            after = self.test.value
            return after is None or (after > 0) != self.baseline.higher_is_better
        return round(self.percent, 9) < -threshold_percent


class Pair(NamedTuple):
    section: str
    name: str
    changes: Mapping[str, Change]

    @property
    def differs(self) -> bool:
        return any(each.baseline.value != each.test.value for each in self.changes.values())


class Pairing(NamedTuple):
    pairs: list[Pair]
    only_baseline: list[Row]
    only_test: list[Row]


def shared_settings(report: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give those of the usual settings that a report has."""
    return {key: report[key] for key in _SETTINGS if key in report}


def number_rows(report: Mapping[str, Any]) -> Iterator[Row]:
    """Give a row for each number but the host's. Rates are better when high, the rest when low."""
    left_out = ("format_version", "host", *_SETTINGS)
    for key, value in flat({key: value for key, value in report.items() if key not in left_out}):
        if type(value) in (int, float):
            is_rate = key.endswith(("_per_s", "_per_second", "_rate", "utilization"))
            is_judged = key in ("seconds", "cycles")
            yield Row(
                "Field",
                key,
                {"value": Figure(value, is_judged=is_judged, higher_is_better=is_rate)},
            )


def paired(baseline: Iterable[Row], test: Iterable[Row]) -> Pairing:
    """Pair rows by section and name, in the baseline's order. Rows of one name pair in turn."""
    ours, theirs, missing = _keyed(baseline), _keyed(test), Figure(None)
    pairs = []
    for key, row in ours.items():
        if other := theirs.get(key):
            changes = {
                name: Change(row.figures.get(name, missing), other.figures.get(name, missing))
                for name in {**row.figures, **other.figures}
            }
            pairs.append(Pair(row.section, row.name, changes))
    return Pairing(
        pairs,
        [row for key, row in ours.items() if key not in theirs],
        [row for key, row in theirs.items() if key not in ours],
    )


def _keyed(rows: Iterable[Row]) -> dict[tuple[str, str, int], Row]:
    seen: Counter[tuple[str, str]] = Counter()
    keyed = {}
    for row in rows:
        seen[row.section, row.name] += 1
        keyed[row.section, row.name, seen[row.section, row.name]] = row
    return keyed
