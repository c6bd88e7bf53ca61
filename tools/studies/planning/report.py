"""The report of `npucc plan`: a row for each layout."""

from collections import Counter
from typing import Any

from rich.console import Group, RenderableType

from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.quantities import duration, percent, size
from npucc.tools.reports.pages.parts import Card, Cell, Page, Table, cell, settings_of
from npucc.tools.reports.report import Data, ReportKind
from npucc.tools.reports.terminal import literal, table
from npucc.tools.workloads.layouts import Candidate

_SHOWN = 12
_FIGURES = (
    "seconds",
    "samples_per_second",
    "tokens_per_second",
    "model_flops_utilization",
    "bubble_seconds",
)
_HEADINGS = ("Layout", "Batch", "Step", "Samples/s", "MFU", "Memory", "Status")


def row_of(candidate: Candidate, found: Any, best_rate: float, chip: Config) -> dict[str, Any]:
    figures = found if isinstance(found, dict) else {}
    status = "simulated" if figures else "not tried"
    if isinstance(found, Error):
        status = "refused"
    elif candidate.memory_bytes > chip.dram.capacity_bytes:
        status = "too large"
    elif not figures and candidate.samples <= best_rate * candidate.bound_seconds:
        status = "pruned"
    return {
        "flags": candidate.flags,
        **candidate.options,
        "batch": candidate.batch,
        "status": status,
        "reason": str(found) if status == "refused" else None,
        "bound_seconds": candidate.bound_seconds,
        "memory_bytes": sum(figures["memory_bytes"].values())
        if figures
        else candidate.memory_bytes,
        **{name: figures.get(name) for name in _FIGURES},
        "exposed_seconds": sum(figures["exposed_seconds"].values()) if figures else None,
    }


def _cells(row: Data) -> list[Cell]:
    bound = Cell(f"≥ {duration(row['bound_seconds'])}", row["bound_seconds"])
    is_known = row["status"] == "simulated"
    return [
        Cell(row["flags"].removeprefix("--parallel ")),
        cell(row["batch"]),
        cell(row["seconds"], duration) if is_known else bound,
        cell(row["samples_per_second"], "{:,.1f}".format),
        cell(row["model_flops_utilization"], percent),
        Cell("~" * (not is_known) + size(row["memory_bytes"]), row["memory_bytes"]),
        Cell(row["status"], detail=row["reason"] or ""),
    ]


def _sentences(report: Data) -> list[str]:
    counts, best = Counter(row["status"] for row in report["rows"]), report["best"]
    reasons = [f"{row['flags']}: {row['reason']}" for row in report["rows"] if row["reason"]]
    return [
        f"{len(report['rows']):,} layouts: "
        f"{', '.join(f'{n:,} {status}' for status, n in counts.items())}. "
        "The others' memory is an estimate, and their time a bound; --trials simulates more.",
        *reasons[:2],
        f"The best is {best['flags']}, with a batch of {best['batch']:,} a data-parallel rank."
        if best
        else "None was found to fit. Use more --chips, or a smaller batch or --seq.",
    ]


def _title(report: Data) -> str:
    return f"{report['model']} on {report['chips']:,} chips of {report['config']['name']}"


def _summary(report: Data) -> RenderableType:
    rows = ([each.text for each in _cells(row)] for row in report["rows"][:_SHOWN])
    sentences = map(literal, _sentences(report))
    return Group(
        literal(_title(report), "bold"), "", table(_HEADINGS, rows, range(1, 6)), "", *sentences
    )


def _page(report: Data) -> Page:
    best = report["best"]
    cards = [Card("Best step", duration(best["seconds"]), best["flags"])] if best else []
    layouts = Table("Layouts", _HEADINGS, list(map(_cells, report["rows"])))
    settings = settings_of(report, ("global_batch", "options", "config"))
    return Page(_title(report), cards, [layouts], _sentences(report), settings)


PLAN = ReportKind("plan", _summary, lambda report: report["rows"], _page)
