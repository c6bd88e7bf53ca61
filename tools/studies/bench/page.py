"""The page of a benchmark suite's results."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import PurePath
from typing import Any

from npucc.quantities import duration
from npucc.tools.reports.pages.parts import Bar, Bars, Card, Cell, Page, Table, cell
from npucc.tools.studies.bench.records import Record, figure, metrics_of, records_of, shown, verdict


def bench_page(report: Mapping[str, Any]) -> Page:
    records = records_of(report)
    failed = [record for record in records if record["exitcode"]]
    seconds = sum(float(record["test_duration"]) for record in records)
    cards = [
        Card("Passed", f"{len(records) - len(failed):,}", f"of {len(records):,} variants"),
        Card("Failed", f"{len(failed):,}"),
        Card("Time on the host", duration(seconds)),
    ]
    parts: list[Table | Bars] = [*_tables(records), *_comparisons(records)]
    if failed:
        rows = [
            (Cell(r["variant_name"]), Cell(r.get("reason") or f"exit status {r['exitcode']}"))
            for r in failed
        ]
        parts.insert(0, Table("Failures", ("Variant", "Reason"), rows))
    suites = dict.fromkeys(PurePath(record["benchmark_path"]).name for record in records)
    commands = {record["variant_name"]: record["command"] for record in records}
    return Page(f"Benchmarks of {', '.join(suites)}", cards, parts, settings=commands)


def _tables(records: Sequence[Record]) -> Iterator[Table]:
    """Yield a table for each run of variants that have the same columns."""
    for labels, group in groupby(records, lambda record: list(shown(record))):
        alike = list(group)
        rows = [
            (
                Cell(record["variant_name"], detail=record.get("description", "")),
                Cell(verdict(record), tone="red" if record["exitcode"] else "green"),
                *(
                    Cell(v) if isinstance(v, str) else cell(v, figure)
                    for v in shown(record).values()
                ),
                cell(float(record["test_duration"]), duration),
            )
            for record in alike
        ]
        names = list(dict.fromkeys(record["benchmark_name"] for record in alike))
        title = names[0] if len(names) == 1 else f"{len(names)} benchmarks"
        yield Table(title, ("Variant", "Result", *labels, "Host time"), rows)


def _comparisons(records: Sequence[Record]) -> Iterator[Bars]:
    """Yield a chart of each metric that several variants have."""
    bars = defaultdict(list)
    for record in records:
        for name, value in metrics_of(record).items():
            if value is not None:
                bars[name].append(Bar(record["variant_name"], {name: value}, figure(value)))
    for name, each in bars.items():
        if len(each) > 1 and all(bar.amounts[name] >= 0 for bar in each):
            yield Bars(name, {name: "blue"}, each)
