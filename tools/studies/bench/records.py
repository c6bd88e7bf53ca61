"""Reading the record of a variant, whichever runner wrote it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]

_DIRECTIONS = {
    "lower": {"latency", "loss", "error", "time", "seconds", "cycles", "bytes", "memory"},
    "higher": {"throughput", "speedup", "accuracy", "acc"},
}


def is_bench_report(data: Mapping[str, Any]) -> bool:
    """Recognise a suite's results by their layout.

    Its keys are the users' names for benchmarks, so none of them can say what it is.
    """
    if not all(isinstance(records, list) for records in data.values()):
        return False
    records = records_of(data)
    return bool(records) and all(isinstance(r, dict) and "variant_name" in r for r in records)


def records_of(data: Mapping[str, Any]) -> list[Record]:
    return [record for records in data.values() for record in records]


def metrics_of(record: Record) -> dict[str, float | None]:
    return {name: next(iter(result.values())) for name, result in record["results"].items()}


def direction(record: Record, metric: str) -> str | None:
    """Say whether higher or lower is better: as the suite says, or as a word of the name does."""
    words = set(re.split(r"[\W_]", metric.lower()))
    named = [way for way, marks in _DIRECTIONS.items() if words & marks]
    is_clear = len(named) == 1 and "per" not in words
    return record.get("better", {}).get(metric, named[0] if is_clear else None)


def shown(record: Record) -> dict[str, float | str | None]:
    """Return what `output` asks for, by its labels; then the other metrics, by their names."""
    metrics = metrics_of(record)
    values = {**record["params"], **metrics}
    labels = {name: label for label, name in record.get("output", ()) if name in values}
    labels |= {name: name for name in metrics if name not in labels}
    repeated = [label for label in labels.values() if list(labels.values()).count(label) > 1]
    return {
        f"{label} ({name})" if label in repeated else label: values[name]
        for name, label in labels.items()
    }


def figure(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or "–"
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:,.6g}"


def verdict(record: Record) -> str:
    return "FAILED" if record["exitcode"] else "PASSED"


def tally(records: Sequence[Record]) -> str:
    failed = sum(bool(record["exitcode"]) for record in records)
    return f"{len(records) - failed} passed, {failed} failed."
