from typing import TYPE_CHECKING

import click

from npucc.errors import Error
from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import Destinations, report_options, timing_options
from npucc.tools.run.options import Options
from npucc.tools.run.simulation_options import SimulationOptions

if TYPE_CHECKING:
    from npucc.tools.reports.report import Report


@click.command("sweep", epilog=shared.MODEL_HELP)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "--vary",
    multiple=True,
    required=True,
    metavar="KEY=A,B,C",
    help="Values of a config key, or of batch, seq, dtype or config; repeatable.",
)
@click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="Run N points of the grid, by --seed."
)
@click.option(
    "--reuse-binaries",
    is_flag=True,
    help="Compile once for each architecture. It is quicker, and rows may differ from `npucc run`.",
)
@click.option("--recompile", is_flag=True, help="Compile for every point, as is the default.")
@shared.config_options()
@shared.model_options
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Local processes.  [default: one for each processor]",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead.")
@click.option("--fresh", is_flag=True, help="Keep no row that --json or --csv holds already.")
@timing_options
@report_options(row="point")
def command(
    models: tuple[str, ...],
    vary: tuple[str, ...],
    sample: int | None,
    reuse_binaries: bool,
    recompile: bool,
    config_name: str | None,
    settings: tuple[str, ...],
    options: Options,
    jobs: int | None,
    scheduler: str | None,
    fresh: bool,
    simulation: SimulationOptions,
    destinations: Destinations,
) -> int:
    """Time models on every combination of some settings, without weights.

    Rows go to --json and --csv as they finish. Run the same command again to resume.
    """
    from npucc import files
    from npucc.configs.load import parse_overrides
    from npucc.tools.cli import output
    from npucc.tools.studies.sweep.plan import Sweep, parse_vary
    from npucc.tools.studies.sweep.pools import dask_pool, local_pool
    from npucc.tools.studies.sweep.results import saved_outcomes
    from npucc.tools.studies.sweep.running import run_sweep

    varied = parse_vary(vary)
    if jobs and scheduler is not None:
        raise Error("--jobs counts local processes, and --scheduler uses none. Leave one out.")
    if recompile and reuse_binaries:
        raise Error("--recompile and --reuse-binaries are opposites. Leave one out.")
    if config_name and "config" in varied:
        raise Error("The config is both given and varied. Leave one out.")
    name, overrides = config_name or shared.DEFAULT_CONFIG, parse_overrides(settings)
    models = tuple(dict.fromkeys(models))
    sweep = Sweep(models, varied, name, overrides, options, sample, reuse_binaries, simulation)
    earlier = {} if fresh else saved_outcomes([destinations.json, destinations.csv])

    def save(report: "Report") -> None:
        for path, form in ((destinations.json, report.to_json), (destinations.csv, report.to_csv)):
            if path and path != "-" and not files.is_stream(path):
                files.write_text(path, form())

    with output.working():
        pool = local_pool(jobs) if scheduler is None else dask_pool(scheduler)
        report = run_sweep(sweep, pool, earlier, save)
    if resumed := report.to_dict()["host"]["resumed"]:
        click.echo(f"Kept {resumed:,} earlier row(s); --fresh runs them again.", err=True)
    return output.deliver(report, destinations)
