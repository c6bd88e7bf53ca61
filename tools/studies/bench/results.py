"""The results of a suite, in the layout that other runners of `benchmarks.yml` write."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any
from xml.etree import ElementTree

from rich.console import Group, RenderableType
from rich.text import Text

from npucc.tools.reports.diff.rows import Figure, Row, shared_settings
from npucc.tools.reports.report import Data, Report, ReportKind
from npucc.tools.reports.terminal import literal, table
from npucc.tools.studies.bench.page import bench_page
from npucc.tools.studies.bench.records import (
    Record,
    direction,
    figure,
    is_bench_report,
    metrics_of,
    records_of,
    shown,
    tally,
    verdict,
)


def bench_report(records: Iterable[Record]) -> Report:
    """Give each benchmark's name with a record for each of its variants."""
    data = defaultdict(list)
    for record in records:
        data[record["benchmark_name"]].append(record)
    return Report(data, BENCH)


def junit_text(report: Data) -> str:
    root = ElementTree.Element("testsuites", _counts(records_of(report)))
    for name, records in report.items():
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


def _csv_rows(report: Data) -> Iterator[Data]:
    for record in records_of(report):
        row = {"benchmark name": record["benchmark_name"], "Variant name": record["variant_name"]}
        row |= {"throughput": None, "latency": None, "result": verdict(record)}
        row |= {"reason": record["reason"], "test_duration": record["test_duration"]}
        for name, value in metrics_of(record).items():
            row[name if row.get(name) is None and name != "reason" else f"data.{name}"] = value
        yield row


def _summary(report: Data) -> RenderableType:
    records = records_of(report)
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


def _diff_rows(report: Data) -> Iterator[Row]:
    for record in records_of(report):
        figures = {"result": Figure(int(not record["exitcode"]), _verdict, True, True)}
        for name, value in metrics_of(record).items():
            way = direction(record, name)
            judged = Figure(value, figure, way is not None, way != "lower")
            figures[f"data.{name}" if name in figures else name] = judged
        yield Row(str(record["benchmark_name"]), str(record["variant_name"]), figures)


def _verdict(passed: float) -> str:
    return verdict({"exitcode": not passed})


def _counts(records: list[Record]) -> dict[str, str]:
    return {
        "tests": str(len(records)),
        "failures": str(sum(bool(record["exitcode"]) for record in records)),
        "time": f"{sum(float(record['test_duration']) for record in records):.3f}",
    }


def _xml(text: str) -> str:
    """Remove control characters, which XML cannot hold even when escaped."""
    return literal(text).plain


BENCH = ReportKind(
    "bench",
    summary=_summary,
    csv_rows=_csv_rows,
    page=bench_page,
    passed=lambda report: not any(record["exitcode"] for record in records_of(report)),
    diff_rows=_diff_rows,
    diff_settings=lambda report: shared_settings(records_of(report)[0]),
    is_unnamed=is_bench_report,
)
