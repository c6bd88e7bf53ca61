import json

import click

from npucc.tools.cli import options as shared


@click.command("validate")
@click.argument("suites", nargs=-1, metavar="[SUITE]...")
@click.option(
    "--rows",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="Only the rows of this name, in which * is any text; repeatable.",
)
@shared.json_option
@click.option("--plot", "plot_path", type=shared.OutputFile(), help="Plot the errors, as SVG.")
def command(
    suites: tuple[str, ...], patterns: tuple[str, ...], json_path: str | None, plot_path: str | None
) -> int:
    """Compare simulated times with real TPUs and V100s, and with Ramulator.

    Runs every suite, which takes some minutes, or those named, such as ramulator or tpuv3. The
    exit status is 1 if a mean misses its target.
    """
    from npucc.tools.cli import EXIT_CHECK_FAILED, output
    from npucc.tools.studies.validation.suites import validate
    from npucc.tools.studies.validation.views import plot, summary

    with output.working():
        report = validate(suites, patterns)
    if json_path:
        output.write(json_path, json.dumps(report, indent=2) + "\n")
    if plot_path:
        output.write(plot_path, plot(report))
    if json_path != "-":
        output.show(summary(report))
    return 0 if report["passed"] else EXIT_CHECK_FAILED
