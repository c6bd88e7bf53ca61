"""Two report files, compared."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from npucc.errors import Error
from npucc.files import PathLike
from npucc.tools.reports.diff.rows import Change, Pair, Pairing, Row, paired
from npucc.tools.reports.diff.tables import shown, signed
from npucc.tools.reports.report import ReportKind, json_text
from npucc.tools.reports.sheets import flat
from npucc.tools.reports.terminal import literal
from npucc.tools.studies.saved import ADVICE, kind_of, read_report, using_report

_HEADER = (("baseline", "test"), ("-" * 20, "-" * 20))
_LONGEST_SETTING = 40


@dataclass(frozen=True)
class Diff:
    kind: ReportKind
    settings: Mapping[str, tuple[Any, Any]]  # the baseline's and the test's
    pairing: Pairing
    threshold_percent: float | None

    @property
    def regressions(self) -> list[tuple[Pair, str, Change]]:
        if (threshold := self.threshold_percent) is None:
            return []
        changes = ((p, name, c) for p in self.pairing.pairs for name, c in p.changes.items())
        return [each for each in changes if each[2].regresses(threshold)]

    def to_text(self) -> str:
        width = max([20, *(len(key) + 1 for key in self.settings)])
        header = [f"{'':{width}} {one:>20}      {other:>20}" for one, other in _HEADER]
        for key, values in self.settings.items():
            one, other = map(_short, values)
            header.append(literal(f"{key + ':':{width}} {one:>20}  vs  {other:>20}").plain)
        notes = "\n".join(literal(note).plain for note in self._notes())
        parts = ("\n".join(header), self.kind.diff_layout(self.pairing.pairs), notes)
        return "\n\n".join(filter(None, parts)) + "\n"

    def _notes(self) -> Iterator[str]:
        _, only_baseline, only_test = self.pairing
        for side, rows in (("baseline", only_baseline), ("test", only_test)):
            yield from (f"Only in the {side}: {row.section}: {row.name}" for row in rows)
        for pair, name, change in self.regressions:
            yield (
                f"REGRESSED: {pair.section}: {pair.name}: {name} went from "
                f"{shown(change.baseline)} to {shown(change.test)} ({signed(change)})"
            )
        if self.threshold_percent is not None:
            count = len(self.regressions)
            yield f"{count} figure(s) regressed by more than {self.threshold_percent:g}%."

    def to_json(self) -> str:
        pairs, only_baseline, only_test = self.pairing
        data = {
            **ReportKind("diff").header,
            "compared": self.kind.name,
            "settings": {k: {"baseline": a, "test": b} for k, (a, b) in self.settings.items()},
            "rows": [
                _named(pair) | {"figures": {n: _figure(c) for n, c in pair.changes.items()}}
                for pair in pairs
            ],
            "only_baseline": list(map(_named, only_baseline)),
            "only_test": list(map(_named, only_test)),
            "threshold_percent": self.threshold_percent,
            "regressions": [_named(pair) | {"figure": name} for pair, name, _ in self.regressions],
        }
        return json_text(data)


def _short(value: object) -> str:
    text = "-" if value is None else " ".join(str(value).split())
    return text if len(text) <= _LONGEST_SETTING else f"{text[: _LONGEST_SETTING - 3]}..."


def _named(row: Row | Pair) -> dict[str, Any]:
    return {"section": row.section, "name": row.name}


def _figure(change: Change) -> dict[str, Any]:
    values = {"baseline": change.baseline.value, "test": change.test.value}
    return values | {"diff_percent": change.percent}


def compare_files(baseline: PathLike, test: PathLike, threshold_percent: float | None) -> Diff:
    (kind, rows, ours), (other, other_rows, theirs) = _reduced(baseline), _reduced(test)
    if kind.name != other.name:
        raise Error(
            f"{baseline} is a {kind.name} report, and {test} a {other.name} report. Give two of "
            "one kind."
        )
    pairing = paired(rows, other_rows)
    changes = (change for pair in pairing.pairs for change in pair.changes.values())
    if threshold_percent is not None and not any(change.is_judged for change in changes):
        raise Error(
            f"{baseline} and {test} share no figure that --threshold judges. Leave it out to see "
            "which rows have no partner."
        )
    return Diff(kind, _settings(ours, theirs), pairing, threshold_percent)


def _reduced(path: PathLike) -> tuple[ReportKind, list[Row], Mapping[str, Any]]:
    report = read_report(path)
    with using_report(path):
        if (kind := kind_of(report)) is None:
            raise Error(f"{path} is no report of npucc or of PyTorch's DDP benchmark. {ADVICE}")
        return kind, list(kind.diff_rows(report)), kind.diff_settings(report)


def _settings(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Pair all plain settings of two reports, and those nested ones that differ."""
    settings: dict[str, tuple[Any, Any]] = {}
    for key in sorted({*ours, *theirs}):
        values = ours.get(key), theirs.get(key)
        if all(isinstance(value, Mapping) for value in values):
            one, other = (dict(flat({key: value})) for value in values)
            leaves = {name: (one.get(name), other.get(name)) for name in sorted({*one, *other})}
            settings |= {name: (a, b) for name, (a, b) in leaves.items() if a != b}
        else:
            first, second = (v.get("name", "...") if isinstance(v, Mapping) else v for v in values)
            settings[key] = first, second
    return settings
