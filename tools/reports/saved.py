"""Reading back what --json wrote."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from npucc import files
from npucc.configs.documents import parse_json
from npucc.errors import Error, require_version
from npucc.tools.studies.bench.records import is_bench_report, records_of

NEWEST_FORMAT = 1
ADVICE = "Give a file that --json wrote."


def kind_of(report: Mapping[str, Any]) -> str:
    """The reports of PyTorch's own DDP benchmark name no kind, nor do a suite's results."""
    if is_bench_report(report):
        return "bench"
    return str(report.get("kind", "ddp" if "benchmark_results" in report else ""))


def read_report(path: files.PathLike) -> dict[str, Any]:
    try:
        report = parse_json(files.read_text(path), str(path))
    except ValueError as error:
        raise Error(f"{path} is not JSON: {error}. {ADVICE}") from None
    if not isinstance(report, dict):
        raise Error(f"{path} is no report. {ADVICE}")
    versioned = records_of(report)[0] if is_bench_report(report) else report
    require_version(path, versioned.get("format_version", NEWEST_FORMAT), NEWEST_FORMAT)
    return report


@contextmanager
def using_report(path: files.PathLike) -> Iterator[None]:
    """A field that is missing or of the wrong type becomes an error about the file."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise Error(f"{path} is damaged: {cause}. {ADVICE}") from error
