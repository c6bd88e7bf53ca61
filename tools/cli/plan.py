import click

from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import Destinations, report_options
from npucc.tools.run.options import NOT_PLANNED, Options


@click.command("plan", epilog=shared.MODEL_HELP)
@click.argument("model")
@shared.config_options()
@shared.flags_of(Options, "options", without=NOT_PLANNED)
@click.option(
    "--global-batch",
    type=int,
    metavar="N",
    help="Samples in a step, whatever the layout; in place of --batch.",
)
@click.option(
    "--trials", type=int, default=4, metavar="N", help="Layouts to simulate.  [default: 4]"
)
@shared.pool_options
@report_options(row="layout")
def command(
    model: str,
    config_name: str | None,
    settings: tuple[str, ...],
    options: Options,
    global_batch: int | None,
    trials: int,
    jobs: int | None,
    scheduler: str | None,
    destinations: Destinations,
) -> int:
    """List the layouts of a model on --chips, simulate the most promising, and rank them."""
    from npucc.tools.cli import output

    config, options = shared.resolve_chip(config_name, settings, options)
    with output.working():
        from npucc.tools.studies.planning.running import plan
        from npucc.tools.studies.sweep.pools import pool_of

        report = plan(model, config, options, global_batch, trials, pool_of(jobs, scheduler))
    return output.deliver(report, destinations)
