"""The options that `sweep` and `search` share."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import Destinations, report_options, timing_options
from npucc.tools.run.options import Options
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.studies.serving.options import Serving

if TYPE_CHECKING:
    from npucc.tools.reports.report import Report

_GRID_OPTIONS = shared.stacked(
    click.argument("models", metavar="MODEL...", nargs=-1, required=True),
    click.option(
        "--vary",
        multiple=True,
        required=True,
        metavar="KEY=A,B,C",
        help="Values of a config key, of config, or of an option such as batch or dtype; "
        "repeatable. KEY=KEY=A,B,C gives both keys the same value.",
    ),
)
_RUN_OPTIONS = shared.stacked(
    shared.config_options(),
    shared.model_options,
    shared.flags_of(Serving, "serving"),
    shared.pool_options,
    click.option("--fresh", is_flag=True, help="Keep no row that --json or --csv holds already."),
    timing_options,
    report_options(row="point"),
)


def sweeping(*own_options: Callable[[shared.Handler], shared.Handler]) -> Any:
    """Make a command of a handler that takes a sweep, a pool, its files and `own_options`."""

    def decorate(handler: Callable[..., "Report"]) -> shared.Handler:
        @wraps(handler)
        def command(
            models: tuple[str, ...],
            vary: tuple[str, ...],
            config_name: str | None,
            settings: tuple[str, ...],
            options: Options,
            serving: Serving,
            jobs: int | None,
            scheduler: str | None,
            fresh: bool,
            simulation: SimulationOptions,
            destinations: Destinations,
            **own: Any,
        ) -> int:
            from npucc.configs.load import parse_overrides
            from npucc.tools.cli import output
            from npucc.tools.studies.sweep.grid import parse_vary
            from npucc.tools.studies.sweep.plan import Sweep
            from npucc.tools.studies.sweep.pools import pool_of
            from npucc.tools.studies.sweep.saving import RowFiles

            grid, overrides = parse_vary(vary), parse_overrides(settings)
            sweep = Sweep.of(models, grid, config_name, overrides, options, simulation, serving)
            row_files = RowFiles(destinations.json, destinations.csv, fresh)
            with output.working():
                report = handler(sweep, pool_of(jobs, scheduler), row_files, **own)
            if resumed := report.to_dict()["host"]["resumed"]:
                click.echo(f"Kept {resumed:,} earlier row(s); --fresh runs them again.", err=True)
            return output.deliver(report, destinations)

        return shared.stacked(_GRID_OPTIONS, *own_options, _RUN_OPTIONS)(command)

    return decorate
