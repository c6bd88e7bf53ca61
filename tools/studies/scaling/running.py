"""Running the scaling study. Its report has the schema of PyTorch's DDP benchmark, and more."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any

from npucc import progress
from npucc.compiler.parallel.buckets import DEFAULT_BUCKET_MIB
from npucc.configs.schema import Config
from npucc.quantities import percent
from npucc.tools.reports.cluster import cluster_figures
from npucc.tools.reports.energy import energy
from npucc.tools.reports.fitted import issue_time_warnings
from npucc.tools.reports.report import Report
from npucc.tools.reports.training import samples_per_step
from npucc.tools.run.options import Options, Parallelism
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.stopwatch import HostSeconds, timed
from npucc.tools.run.system import System
from npucc.tools.run.workload import Workload
from npucc.tools.studies.scaling import study
from npucc.tools.studies.scaling.iterations import percentiles
from npucc.tools.studies.scaling.losses import lost_efficiency
from npucc.tools.studies.scaling.report import SCALING
from npucc.tools.studies.scaling.variation import Variation
from npucc.tools.workloads.layout import with_layout

_OF_THE_LINKS = (
    *("communication_seconds", "exposed_seconds", "issue_seconds"),
    *("limiting_link", "limiting_link_busy", "link_bytes", "link_joules", "total_joules"),
)


def scaling_report(
    models: Sequence[str],
    config: Config,
    options: Options,
    variation: Variation,
    iterations: int,
    simulation: SimulationOptions | None = None,
) -> Report:
    """Time the models on up to the chips that `options` name."""
    bucket_mib = options.bucket_size or DEFAULT_BUCKET_MIB  # always given, as in the benchmark
    options, system = replace(options, bucket_size=bucket_mib), System.of(config, options)
    run = _Run(system, options, variation, iterations, simulation)
    with timed("export", run.host_seconds):  # first of all, so that a wrong name costs no time
        steps = [study.benchmark_step(model, options) for model in models]
    results = list(map(run.benchmark, steps))
    recorded = options.to_dict() | system.to_options()
    return Report(
        {
            "pytorch_version": version("torch"),
            "cuda_version": "none",
            "distributed_backend": "npucc",
            "bucket_size": int(bucket_mib) if bucket_mib == int(bucket_mib) else bucket_mib,
            **SCALING.header,
            "warnings": [each for result in results for each in _warnings(result, system)],
            "config": config.to_dict(),
            "topology": recorded.pop("topology"),
            "options": recorded,
            "seed": options.seed,
            "variation": asdict(variation),
            "iterations": iterations,
            "benchmark_results": results,
            "host": {f"{phase}_seconds": each for phase, each in run.host_seconds.items()},
        },
        SCALING,
    )


def _warnings(benchmark: dict[str, Any], system: System) -> list[str]:
    last = benchmark["result"][-1]
    what = (
        f"the iteration of {benchmark['model']} on {last['label']}, which loses "
        f"{percent(1 - last['efficiency'])} in all,"
    )
    return issue_time_warnings(
        system.topology.to_dict(), last["lost_efficiency"]["issue_time"], what
    )


@dataclass
class _Run:
    system: System
    options: Options
    variation: Variation
    iterations: int
    simulation: SimulationOptions | None

    def __post_init__(self) -> None:
        self._sizes, self._compile = (
            study.group_sizes(self.system),
            study.compiler(self.system.chip),
        )
        self.host_seconds: HostSeconds = {}

    def benchmark(self, step: Workload) -> dict[str, Any]:
        shared = step.tuned(**self.options.of(Parallelism), bucket_size=self.options.bucket_size)
        shared = shared.tuned(recompute=None, keep=())  # `step` has had that
        with timed("compile", self.host_seconds):
            alone, together = self._compile(step), self._compile(with_layout(shared))
        with (
            timed("simulate", self.host_seconds),
            progress.task(step.name, 1 + len(self._sizes)) as advance,
        ):
            chip = self.system.chip
            single = study.time_step(alone, System(chip), self.simulation)
            none: dict[str, Any] = dict.fromkeys(_OF_THE_LINKS, 0)
            none |= {"limiting_link": None, "limiting_link_busy": None}
            none["total_joules"] = energy(single.result.timings[0].total, chip)["total_joules"]
            rows = [self._row("no ddp", single) | none]
            for chips in self._sizes:
                advance()
                group = replace(self.system, chips=chips, named_topology=self.system.topology)
                timing = study.time_step(together, group, self.simulation)
                assert timing.result.links
                figures = cluster_figures(timing.result.links, group)
                row = self._row(study.group_label(chips, group), timing)
                rows.append(row | {key: figures[key] for key in _OF_THE_LINKS})
        batch = samples_per_step(alone.manifest)
        for row in rows:
            median = row["percentiles"]["p50"]
            row["samples_per_second"] = len(row["ranks"]) * batch / median
            row["efficiency"] = rows[0]["percentiles"]["p50"] / median
            row["lost_efficiency"] = lost_efficiency(row, rows[0])
        return {
            "model": step.name,
            "batch_size": batch,
            "options": step.options.to_dict(),
            "bucket_bytes": [each["size_bytes"] for each in figures["collectives"]],
            "result": rows,
        }

    def _row(self, label: str, timing: study.Timed) -> dict[str, Any]:
        system, count, seed = timing.result.system, self.iterations, self.options.seed
        measurements = self.variation.measurements(timing.iteration, system.chips, count, seed)
        return {
            "ranks": list(range(system.chips)),
            "measurements": measurements,
            "label": label,
            "percentiles": percentiles(measurements),
            "simulated_seconds": timing.result.cycles / system.chip.clock_hz,
        }
