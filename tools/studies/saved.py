"""Reading back what --json wrote."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from npucc import files
from npucc.configs.documents import parse_json
from npucc.errors import Error, require_version
from npucc.tools.reports.report import FORMAT_VERSION, Report, ReportKind
from npucc.tools.reports.run import RUN
from npucc.tools.studies.bench.records import records_of
from npucc.tools.studies.bench.results import BENCH
from npucc.tools.studies.colocation.report import COLOCATION
from npucc.tools.studies.planning.report import PLAN
from npucc.tools.studies.scaling.report import SCALING
from npucc.tools.studies.search.report import SEARCH
from npucc.tools.studies.serving.report import SERVING
from npucc.tools.studies.sweep.results import SWEEP
from npucc.tools.studies.validation.views import VALIDATION

# Every kind that has a page or a comparison of its own.
KINDS = (RUN, SERVING, COLOCATION, SWEEP, SEARCH, PLAN, SCALING, BENCH, VALIDATION)
ADVICE = "Give a file that --json wrote."


def kind_of(report: Mapping[str, Any]) -> ReportKind | None:
    """Find a report's kind. One that is named but not listed is compared number by number."""
    if BENCH.is_unnamed(report):  # its keys are the user's names, of which one may be "kind"
        return BENCH
    if name := str(report.get("kind", "")):
        return next((kind for kind in KINDS if kind.name == name), ReportKind(name))
    return next((kind for kind in KINDS if kind.is_unnamed(report)), None)


def page_of_file(path: files.PathLike) -> str:
    report = read_report(path)
    if not (kind := kind_of(report)) or not kind.page:
        names = ", ".join(each.name for each in KINDS if each.page)
        raise Error(f"{path} is no report of a kind that has a page ({names}). {ADVICE}")
    with using_report(path):
        return Report(report, kind).to_html()


def read_report(path: files.PathLike) -> dict[str, Any]:
    try:
        report = parse_json(files.read_text(path), str(path))
    except ValueError as error:
        raise Error(f"{path} is not JSON: {error}. {ADVICE}") from None
    if not isinstance(report, dict):
        raise Error(f"{path} is no report. {ADVICE}")
    versioned = records_of(report)[0] if BENCH.is_unnamed(report) else report
    require_version(path, versioned.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return report


@contextmanager
def using_report(path: files.PathLike) -> Iterator[None]:
    """Turn a field that is missing or of the wrong type into an error about the file."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise Error(f"{path} is damaged: {cause}. {ADVICE}") from error
