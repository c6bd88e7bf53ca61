"""Running variants one after another, into a folder of logs and results."""

import hashlib
import os
import re
import shlex
import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from time import monotonic

from npucc import files, progress
from npucc.tools.reports.report import FORMAT_VERSION, json_text
from npucc.tools.studies.bench.commands import mpi_processes, words_of
from npucc.tools.studies.bench.metrics import lines_of, measure
from npucc.tools.studies.bench.processes import run_process
from npucc.tools.studies.bench.records import Record
from npucc.tools.studies.bench.results import bench_report, junit_text
from npucc.tools.studies.bench.schema import Derived, Measured
from npucc.tools.studies.bench.suite import Variant
from npucc.version import VERSION

RESULTS_STEM = "benchmark_results"

_MAX_FOLDER_NAME = 120


def make_log_folder(path: str | None) -> Path:
    """Make the folder that is named, or else a new one that is named by the time."""
    if path is not None:
        with files.os_errors("create the folder", path):
            Path(path).mkdir(parents=True, exist_ok=True)
        files.check_writable(Path(path, f"{RESULTS_STEM}.json"))
        return Path(path)
    stem = f"log_{datetime.now():%Y-%m-%d-%H.%M.%S}"
    for attempt in count(1):
        folder = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        with files.os_errors("create the folder", folder):
            try:
                folder.mkdir()
            except FileExistsError:
                continue
        break
    return folder


def run_variants(
    variants: Sequence[Variant], log_folder: Path, timeout_seconds: float | None = None
) -> Iterator[Record]:
    """Run the variants, and yield each result once the files in `log_folder` hold it."""
    records = []
    for number, variant in enumerate(variants, 1):
        folder = log_folder / _folder_name(variant.name)
        with files.os_errors("create the folder", folder):
            folder.mkdir(exist_ok=True)
            (folder / "variant_result.json").unlink(missing_ok=True)  # it was of other logs
        with progress.task(f"{number}/{len(variants)} {variant.name}"):
            records.append(record := _run(variant, folder, timeout_seconds))
        files.write_text(folder / "variant_result.json", json_text(record))
        report = bench_report(records)
        junit = junit_text(report.to_dict())
        for suffix, text in {
            "json": report.to_json(),
            "csv": report.to_csv(),
            "xml": junit,
        }.items():
            files.write_text(log_folder / f"{RESULTS_STEM}.{suffix}", text)
        yield record


def _folder_name(name: str) -> str:
    """Return the name itself if it is harmless, or else one that a hash keeps apart."""
    plain = re.sub(r"^[.-]|^(?=benchmark_results\.)|[^\w.,=+-]", "_", name, flags=re.ASCII)
    if plain == name and 0 < len(name) <= _MAX_FOLDER_NAME:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    return f"{plain[:_MAX_FOLDER_NAME]}-{digest[:8]}"


def _run(variant: Variant, folder: Path, timeout_seconds: float | None) -> Record:
    benchmark, entry = variant.benchmark, variant.benchmark.entry
    logs = [folder.absolute() / "stdout", folder.absolute() / "stderr"]
    # Unbuffered, the logs grow as it runs, and hold everything if it is killed.
    environment = {"PYTHONUNBUFFERED": "1", **os.environ}
    environment |= {name: value or "" for name, value in entry.env.items()}
    limit = min(filter(None, (timeout_seconds, entry.timeout)), default=None)
    command, status = variant.command, 1
    values: dict[str, float] = {}
    started, start_seconds = datetime.now(), monotonic()
    for log in logs:
        files.write_text(log, "")
    try:
        if not benchmark.folder.is_dir():
            raise ValueError(f"its folder {benchmark.folder} does not exist; see --cwd")
        words = words_of(variant.command, environment, benchmark.folder)
        command = shlex.join(words)
        if status := run_process(words, benchmark.folder, environment, logs, limit):
            reasons = [_why_it_ended(status, logs)]
        else:
            values, reasons = measure(variant, logs, mpi_processes(words))
    except subprocess.TimeoutExpired:
        reasons = [f"stopped at the timeout of {limit:g} s"]
    except ValueError as error:
        reasons = [str(error)]
    metrics: dict[str, Measured | Derived] = {**benchmark.measured, **benchmark.derived}
    return {
        "format_version": FORMAT_VERSION,
        "npucc_version": VERSION,
        "benchmark_path": os.path.abspath(benchmark.path),
        "benchmark_name": benchmark.name,
        "variant_name": variant.name,
        "description": " ".join(entry.description.split()),
        "params": dict(variant.parameters),
        "command": command,
        "cwd": str(benchmark.folder),
        "results": {name: {m.reduction_type: values.get(name)} for name, m in metrics.items()},
        "better": {name: metric.better for name, metric in metrics.items() if metric.better},
        "output": [list(pair) for pair in entry.output],
        "start_time": str(started),
        "end_time": str(datetime.now()),
        "test_duration": f"{monotonic() - start_seconds:.3f}",
        "exitcode": status or int(bool(reasons)),
        "reason": "; ".join(reasons) or None,
        "log_paths": {"out": str(logs[0]), "err": str(logs[1])},
    }


def _why_it_ended(status: int, logs: Sequence[Path]) -> str:
    cause = f"exit status {status}" if status > 0 else f"killed by signal {-status}"
    last = deque(filter(str.strip, lines_of(logs)), maxlen=1)
    return f"{cause}: {last[0].strip()[:300]}" if last else cause
