"""The scaling report: the schema of PyTorch's DDP benchmark, and more."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from npucc import progress
from npucc.compiler.frontend.buckets import DEFAULT_BUCKET_MIB
from npucc.configs.schema import Config
from npucc.tools.reports.cluster import cluster_figures
from npucc.tools.reports.energy import energy
from npucc.tools.reports.run import Report
from npucc.tools.reports.sheets import csv_text
from npucc.tools.run.options import Options
from npucc.tools.run.stopwatch import HostSeconds, timed
from npucc.tools.run.system import Cluster
from npucc.tools.studies.scaling import study
from npucc.tools.studies.scaling.iterations import percentiles
from npucc.tools.studies.scaling.text import report_text
from npucc.tools.studies.scaling.variation import Variation
from npucc.tools.studies.training.session import samples_per_step
from npucc.version import VERSION

FORMAT_VERSION = 1
_OF_THE_LINKS = (
    *("communication_seconds", "exposed_seconds", "issue_seconds"),
    *("limiting_link", "limiting_link_busy", "link_bytes", "link_joules", "total_joules"),
)


class ScalingReport(Report):
    def to_csv(self) -> str:
        """A row for each model and group of chips."""
        return csv_text(
            {"model": each["model"], "batch_size": each["batch_size"], "chips": len(row["ranks"])}
            | {key: value for key, value in row.items() if key not in ("ranks", "measurements")}
            for each in self._data["benchmark_results"]
            for row in each["result"]
        )

    def summary(self) -> str:
        return report_text(self._data)


def scaling_report(
    models: Sequence[str], config: Config, options: Options, variation: Variation, iterations: int
) -> ScalingReport:
    """`options` name the chips. As in the benchmark, the bucket size is always a given one."""
    bucket_mib = options.bucket_size or DEFAULT_BUCKET_MIB
    options = replace(options, bucket_size=bucket_mib).with_cluster_defaults()
    run = _Run(config, options, variation, iterations)
    with timed("export", run.host_seconds):  # first of all, so that a wrong name costs no time
        steps = [study.benchmark_step(model, options) for model in models]
    results = list(map(run.benchmark, steps))
    recorded = options.to_dict()
    return ScalingReport(
        {
            "pytorch_version": str(torch.__version__),
            "cuda_version": "none",
            "distributed_backend": "npucc",
            "bucket_size": int(bucket_mib) if bucket_mib == int(bucket_mib) else bucket_mib,
            "format_version": FORMAT_VERSION,
            "kind": "ddp",
            "npucc_version": VERSION,
            "config": config.to_dict(),
            "topology": recorded.pop("topology"),
            "options": recorded,
            "seed": options.seed,
            "variation": asdict(variation),
            "iterations": iterations,
            "benchmark_results": results,
            "host": {f"{phase}_seconds": each for phase, each in run.host_seconds.items()},
        }
    )


class _Run:
    def __init__(self, config: Config, options: Options, variation: Variation, count: int) -> None:
        cluster = Cluster.of(vars(options))
        assert cluster
        self._cluster, self._sizes = cluster, study.group_sizes(cluster)
        self._config, self._options, self._compile = config, options, study.compiler(config)
        self._variation, self._iterations = variation, count
        self.host_seconds: HostSeconds = {}

    def benchmark(self, step: study.Capture) -> dict[str, Any]:
        config, origin = self._config, step.provenance.origin
        replicated = step.replicated(
            **self._cluster.to_options(), bucket_size=self._options.bucket_size
        )
        with timed("compile", self.host_seconds):
            alone, together = self._compile(step), self._compile(replicated)
        with (
            timed("simulate", self.host_seconds),
            progress.task(origin.model, 1 + len(self._sizes)) as advance,
        ):
            single = study.time_alone(alone, config)
            none: dict[str, Any] = dict.fromkeys(_OF_THE_LINKS, 0)
            none |= {"limiting_link": None, "limiting_link_busy": None}
            none["total_joules"] = energy(single.total, config)["total_joules"]
            rows = [self._row("no ddp", 1, single) | none]
            for chips in self._sizes:
                advance()
                group = replace(self._cluster, chips=chips)
                timing = study.time_together(together, config, group)
                assert timing.cluster
                figures = cluster_figures(timing.cluster, group, config)
                row = self._row(study.group_label(chips, group), chips, timing)
                rows.append(row | {key: figures[key] for key in _OF_THE_LINKS})
        batch = samples_per_step(alone.manifest)
        for row in rows:
            median = row["percentiles"]["p50"]
            row["samples_per_second"] = len(row["ranks"]) * batch / median
            row["efficiency"] = rows[0]["percentiles"]["p50"] / median
        return {
            "model": origin.model,
            "batch_size": batch,
            "options": origin.options,
            "bucket_bytes": [each["size_bytes"] for each in figures["collectives"]],
            "result": rows,
        }

    def _row(self, label: str, chips: int, timing: study.Timed) -> dict[str, Any]:
        count, seed = self._iterations, self._options.seed
        measurements = self._variation.measurements(timing.iteration, chips, count, seed)
        return {
            "ranks": list(range(chips)),
            "measurements": measurements,
            "label": label,
            "percentiles": percentiles(measurements),
            "simulated_seconds": timing.total.cycles / self._config.clock_hz,
        }
