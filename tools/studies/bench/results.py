"""The results of a suite, in the layout that other runners of `benchmarks.yml` write."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, Self
from xml.etree import ElementTree

from rich.console import Group, RenderableType
from rich.text import Text

from npucc.tools.reports.run import Report
from npucc.tools.reports.sheets import csv_text
from npucc.tools.reports.terminal import literal, table
from npucc.tools.studies.bench.records import (
    Record,
    figure,
    metrics_of,
    records_of,
    shown,
    tally,
    verdict,
)

FORMAT_VERSION = 1


def json_text(data: Mapping[str, Any]) -> str:
    return json.dumps(data, indent=2, allow_nan=False) + "\n"


class BenchReport(Report):
    """Each benchmark's name, with a record for each of its variants."""

    @classmethod
    def of(cls, records: Iterable[Record]) -> Self:
        data = defaultdict(list)
        for record in records:
            data[record["benchmark_name"]].append(record)
        return cls(data)

    @property
    def passed(self) -> bool:
        return not any(record["exitcode"] for record in records_of(self._data))

    def to_csv(self) -> str:
        """A row for each variant."""
        rows = []
        for record in records_of(self._data):
            row = {
                "benchmark name": record["benchmark_name"],
                "Variant name": record["variant_name"],
            }
            row |= {"throughput": None, "latency": None, "result": verdict(record)}
            row |= {"reason": record["reason"], "test_duration": record["test_duration"]}
            for name, value in metrics_of(record).items():
                row[name if row.get(name) is None and name != "reason" else f"data.{name}"] = value
            rows.append(row)
        return csv_text(rows)

    def to_junit(self) -> str:
        root = ElementTree.Element("testsuites", _counts(records_of(self._data)))
        for name, records in self._data.items():
            suite = ElementTree.SubElement(root, "testsuite", _counts(records), name=_xml(name))
            for record in records:
                case = ElementTree.SubElement(
                    suite,
                    "testcase",
                    classname=_xml(name),
                    name=_xml(record["variant_name"]),
                    time=record["test_duration"],
                )
                if record["exitcode"]:
                    ElementTree.SubElement(case, "failure", message=_xml(record["reason"]))
                lines = (f"{label}: {figure(value)}" for label, value in shown(record).items())
                ElementTree.SubElement(case, "system-out").text = "\n".join(map(_xml, lines))
        ElementTree.indent(root)
        return ElementTree.tostring(root, "unicode", xml_declaration=False) + "\n"

    def summary(self) -> RenderableType:
        records = records_of(self._data)
        parts: list[RenderableType] = []
        for labels, alike in groupby(records, lambda record: list(shown(record))):
            rows = [
                (
                    record["variant_name"],
                    Text(verdict(record), "red" if record["exitcode"] else "green"),
                    *map(figure, shown(record).values()),
                )
                for record in alike
            ]
            headings: list[Any] = ["Variant", "Result", *map(literal, labels)]
            parts += [table(headings, rows, numeric=range(2, len(headings))), Text()]
        failed = [record for record in records if record["exitcode"]]
        parts += [literal(f"FAILED {each['variant_name']}: {each['reason']}") for each in failed]
        return Group(*parts, Text(tally(records)))


def _counts(records: list[Record]) -> dict[str, str]:
    return {
        "tests": str(len(records)),
        "failures": str(sum(bool(record["exitcode"]) for record in records)),
        "time": f"{sum(float(record['test_duration']) for record in records):.3f}",
    }


def _xml(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return literal(text).plain
