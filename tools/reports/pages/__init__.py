"""Reports as web pages. A page is drawn from the JSON report alone, and needs nothing else."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from npucc import files
from npucc.errors import Error
from npucc.tools.reports.pages.parts import Page
from npucc.tools.reports.pages.run import run_page
from npucc.tools.reports.saved import ADVICE, kind_of, read_report, using_report
from npucc.tools.studies.bench.page import bench_page
from npucc.tools.studies.colocation.page import colocation_page
from npucc.tools.studies.scaling.page import ddp_page
from npucc.tools.studies.sweep.page import sweep_page
from npucc.version import VERSION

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


def page_of_file(path: files.PathLike) -> str:
    report = read_report(path)
    if kind_of(report) not in PAGES:
        raise Error(f"{path} is no report of a kind that has a page ({', '.join(PAGES)}). {ADVICE}")
    with using_report(path):
        return page(report)
