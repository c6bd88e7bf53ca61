"""Reports as web pages. A page is drawn from the JSON report alone, and needs nothing else."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from npucc import files
from npucc.configs.documents import parse_json
from npucc.errors import Error
from npucc.tools.bench.records import is_bench_report
from npucc.tools.reports.pages.bench import bench_page
from npucc.tools.reports.pages.colocation import colocation_page
from npucc.tools.reports.pages.ddp import ddp_page
from npucc.tools.reports.pages.parts import Page
from npucc.tools.reports.pages.run import run_page
from npucc.tools.reports.pages.sweep import sweep_page
from npucc.version import VERSION

NEWEST_FORMAT = 1
PAGES: dict[str, Callable[[Mapping[str, Any]], Page]] = {
    "run": run_page,
    "colocate": colocation_page,
    "sweep": sweep_page,
    "ddp": ddp_page,
    "bench": bench_page,
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(report: Mapping[str, Any]) -> str:
    content = PAGES[kind_of(report)](report)
    version = report.get("npucc_version", VERSION)
    return _TEMPLATES.get_template("page.html.j2").render(page=content, version=version)


def kind_of(report: Mapping[str, Any]) -> str:
    """The reports of PyTorch's own DDP benchmark name no kind, nor do a suite's results."""
    if is_bench_report(report):
        return "bench"
    return str(report.get("kind", "ddp" if "benchmark_results" in report else ""))


def page_of_file(path: files.PathLike) -> str:
    advice = "Give a file that --json wrote."
    try:
        report = parse_json(files.read_text(path), str(path))
    except ValueError as error:
        raise Error(f"{path} is not JSON: {error}. {advice}") from None
    if not isinstance(report, dict) or kind_of(report) not in PAGES:
        raise Error(f"{path} is no report of a kind that has a page ({', '.join(PAGES)}). {advice}")
    if (version := report.get("format_version", NEWEST_FORMAT)) != NEWEST_FORMAT:
        raise Error(
            f"{path} has format version {version}, and this npucc reads version {NEWEST_FORMAT}. "
            "Use the npucc that wrote it."
        )
    try:
        return page(report)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise Error(f"{path} is damaged: {cause}. {advice}") from error
