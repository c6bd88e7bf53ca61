"""How each kind of report is compared. A new kind is one more entry in `KINDS`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from npucc.quantities import duration, joules, percent, size
from npucc.tools.reports.diff.rows import Figure, Pair, Row
from npucc.tools.reports.diff.tables import tables
from npucc.tools.reports.saved import kind_of
from npucc.tools.reports.sheets import flat
from npucc.tools.studies.bench import records as bench
from npucc.tools.studies.scaling import diff as ddp

Data = Mapping[str, Any]

_SETTINGS = ("npucc_version", "model", "seed", "options", "config")


def _settings(report: Data) -> Data:
    return {key: report[key] for key in _SETTINGS if key in report}


@dataclass(frozen=True)
class Kind:
    name: str
    rows: Callable[[Data], Iterable[Row]]
    settings: Callable[[Data], Data] = _settings  # nested ones show where they differ
    layout: Callable[[Sequence[Pair]], str] = tables


def _run_rows(report: Data) -> Iterator[Row]:
    def figures(part: Data, is_judged: bool) -> dict[str, Figure]:
        return {
            "time": Figure(part["seconds"], duration, is_judged),
            "DRAM": Figure(part["dram"]["read_bytes"] + part["dram"]["write_bytes"], size),
            "energy": Figure(part["energy"]["total_joules"], joules),
        }

    for layer in report["layers"]:
        yield Row("Layer", str(layer["name"]), figures(layer, False))
    for name, phase in (report.get("training") or {}).get("phases", {}).items():
        yield Row("Part", name, {"time": Figure(phase["seconds"], duration)})
    if cluster := report.get("cluster"):
        exposed = Figure(cluster["exposed_seconds"], duration)
        yield Row("Part", "exposed communication", {"time": exposed})
    yield Row("Run", "total", figures(report, True))


def _colocation_rows(report: Data) -> Iterator[Row]:
    for tenant in report["tenants"]:
        for mode in ("alone", "shared"):
            run = tenant[mode]
            figures = {
                "mean latency": Figure(run["latency_seconds"]["mean"], duration, True),
                "p99": Figure(run["latency_seconds"]["p99"], duration, True),
                "slowdown": Figure(tenant["slowdown"] if mode == "shared" else 1, "{:.2f}×".format),
            }
            yield Row("Tenant", f"{tenant['name']}, {mode}", figures)
    yield Row("Run", "total", {"time": Figure(report["seconds"], duration, True)})


def _colocation_settings(report: Data) -> Data:
    tenants = {str(tenant["name"]): tenant for tenant in report["scenario"]["tenants"]}
    return {"npucc_version": report["npucc_version"], **report["scenario"], "tenants": tenants}


def _sweep_rows(report: Data) -> Iterator[Row]:
    for row in report["rows"]:
        name = ", ".join([row["model"], *(f"{key} {row[key]}" for key in sorted(report["vary"]))])
        figures = {
            "time": Figure(row["seconds"], duration, True),
            "energy": Figure(row["total_joules"], joules),
        }
        yield Row("Point", name, figures)


def _validation_rows(report: Data) -> Iterator[Row]:
    for suite in report["suites"]:
        for row in suite["rows"]:
            figures = {"simulated": Figure(row["simulated"])}
            figures["error"] = Figure(abs(row["error"]), percent)
            yield Row(str(suite["title"]), str(row["name"]), figures)
    for suite in report["suites"]:
        for mean in suite["means"]:
            error = Figure(mean["mean_error"], percent, True)
            yield Row("Mean", f"{suite['name']}, {mean['label']}", {"error": error})


def _bench_rows(report: Data) -> Iterator[Row]:
    for record in bench.records_of(report):
        figures = {"result": Figure(int(not record["exitcode"]), _verdict, True, True)}
        for name, value in bench.metrics_of(record).items():
            way = bench.direction(record, name)
            figure = Figure(value, bench.figure, way is not None, way != "lower")
            figures[f"data.{name}" if name in figures else name] = figure
        yield Row(str(record["benchmark_name"]), str(record["variant_name"]), figures)


def _verdict(passed: float) -> str:
    return bench.verdict({"exitcode": not passed})


def _bench_settings(report: Data) -> Data:
    return _settings(bench.records_of(report)[0])


def _number_rows(report: Data) -> Iterator[Row]:
    """Every number but the host's times. Rates are better when high, and the rest when low."""
    left_out = ("format_version", "host", *_SETTINGS)
    for key, value in flat({key: value for key, value in report.items() if key not in left_out}):
        if type(value) in (int, float):
            is_rate = key.endswith(("_per_s", "_per_second", "_rate", "utilization"))
            is_judged = key in ("seconds", "cycles")
            yield Row(
                "Field",
                key,
                {"value": Figure(value, is_judged=is_judged, higher_is_better=is_rate)},
            )


KINDS = (
    Kind("run", _run_rows),
    Kind("ddp", ddp.rows, ddp.settings, ddp.layout),
    Kind("colocate", _colocation_rows, _colocation_settings),
    Kind("sweep", _sweep_rows),
    Kind("validation", _validation_rows),
    Kind("bench", _bench_rows, _bench_settings),
)


def kind_for(report: Data) -> Kind | None:
    """A report that names a kind without an entry is compared number by number."""
    name = kind_of(report)
    return next((k for k in KINDS if k.name == name), Kind(name, _number_rows)) if name else None
