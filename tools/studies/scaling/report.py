"""The kind of a scaling report, ours or PyTorch's. A diff has the layout of its diff.py."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from npucc.quantities import duration
from npucc.tools.reports.diff.rows import Figure, Pair, Row
from npucc.tools.reports.diff.tables import signed
from npucc.tools.reports.report import Data, ReportKind
from npucc.tools.studies.scaling.iterations import decimals_for, heading, percentiles
from npucc.tools.studies.scaling.page import ddp_page
from npucc.tools.studies.scaling.text import report_text

_PERCENTILES = (75, 95)


def _diff_rows(report: Data) -> Iterator[Row]:
    """Give a row for each result. A model's first is the one without DDP."""
    for benchmark in report["benchmark_results"]:
        for number, result in enumerate(benchmark["result"]):
            figures = {}
            for name, seconds in percentiles(result["measurements"], _PERCENTILES).items():
                figures[name] = Figure(seconds, duration, is_judged=True)
                rate = Figure(int(benchmark["batch_size"] / seconds), higher_is_better=True)
                figures[f"{name} ex/sec"] = rate
            name = f"{len(result['ranks'])} GPUs" if number else "no ddp"
            yield Row(heading(benchmark), name, figures)


def _diff_settings(report: Data) -> dict[str, Any]:
    return {
        key: value
        for key, value in report.items()
        if key not in ("benchmark_results", "host", "warnings")
    }


def _diff_layout(pairs: Sequence[Pair]) -> str:
    lines = []
    for section, group in groupby(pairs, lambda pair: pair.section):
        own = list(group)
        decimals = decimals_for([min(pair.changes["p75"].test.value or 1 for pair in own)])
        width = max(7, *(len(str(pair.changes["p75 ex/sec"].test.value)) for pair in own))
        columns = f"{'sec/iter':>{13 + decimals}}{'ex/sec':>{width + 3}}{'diff':>10}"
        lines += [section, "", " " * 10 + columns * len(_PERCENTILES)]
        for pair in own:
            line = f"{pair.name:>9}:"
            for name in (f"p{each}" for each in _PERCENTILES):
                change, rate = pair.changes[name], pair.changes[f"{name} ex/sec"].test.value
                line += f"  {name}: {change.test.value:{5 + decimals}.{decimals}f}s"
                line += f" {rate:{width}d}/s {signed(change):>9}"
            lines.append(line)
        lines.append("")
    return "\n".join(lines[:-1])


def _csv_rows(report: Data) -> Iterator[Data]:
    for each in report["benchmark_results"]:
        for row in each["result"]:
            yield {
                "model": each["model"],
                "batch_size": each["batch_size"],
                "chips": len(row["ranks"]),
                **{key: v for key, v in row.items() if key not in ("ranks", "measurements")},
            }


SCALING = ReportKind(
    "ddp",
    summary=report_text,
    csv_rows=_csv_rows,
    page=ddp_page,
    diff_rows=_diff_rows,
    diff_settings=_diff_settings,
    diff_layout=_diff_layout,
    is_unnamed=lambda report: "benchmark_results" in report,
)
