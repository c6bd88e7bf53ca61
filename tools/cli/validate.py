import click

from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import Destinations


@click.command("validate")
@click.argument("suites", nargs=-1, metavar="[SUITE]...")
@click.option(
    "--rows",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="Only the rows of this name, in which * is any text; repeatable.",
)
@click.option("--data", metavar="FILE.csv", help="Your own measurements, in the suite's columns.")
@shared.json_option
@click.option("--plot", "plot_path", type=shared.OutputFile(), help="Plot the errors, as SVG.")
def command(
    suites: tuple[str, ...],
    patterns: tuple[str, ...],
    data: str | None,
    json_path: str | None,
    plot_path: str | None,
) -> int:
    """Compare simulated times with real chips, and with Ramulator.

    Runs every suite, which takes some minutes, or those named, such as ramulator or tpuv3. The
    exit status is 1 if a mean misses its target.
    """
    from npucc.tools.cli import output
    from npucc.tools.studies.validation.suites import validate
    from npucc.tools.studies.validation.views import plot

    with output.working():
        report = validate(suites, patterns, data)
    if plot_path:
        output.write(plot_path, plot(report.to_dict()))
    return output.deliver(report, Destinations(json_path))
