import click

from npucc.errors import Error
from npucc.tools.cli import options as shared


@click.command("colocate")
@click.argument("path", metavar="SCENARIO.yaml")
@shared.config_options(default="the scenario's")
@click.option("--no-weights", is_flag=True, help="Timing only: check no tenant's values.")
@shared.json_option
@click.option(
    "--csv",
    "csv_path",
    type=shared.OutputFile(allows_stdout=True),
    help="Write a row for each tenant, alone and shared; - is standard output.",
)
@click.option(
    "--plot", type=shared.OutputFile(), metavar="FILE.svg", help="Draw alone against shared."
)
def command(
    path: str,
    config_name: str | None,
    settings: tuple[str, ...],
    no_weights: bool,
    json_path: str | None,
    csv_path: str | None,
    plot: str | None,
) -> int:
    """Time several models on one chip, together and each alone.

    A JSON or CSV report of this command serves as a scenario too. A scenario is like:

    \b
      config: tpuv3
      tenants:
        - {name: vision, model: resnet18, batch: 8, cores: [0]}
        - {name: language, model: bert-base, batch: 4, seq: 512, cores: [1]}
    """
    from npucc.configs.load import parse_overrides
    from npucc.tools.api import colocate
    from npucc.tools.cli import EXIT_CHECK_FAILED, output
    from npucc.tools.colocation.views import summary

    if plot and not plot.lower().endswith(".svg"):
        raise Error(f"--plot {plot}: the chart is drawn as SVG. Name a file that ends in .svg.")
    outputs = [each for each in (json_path, csv_path, plot) if each]
    if len(set(outputs)) < len(outputs):
        raise Error("Two of --json, --csv and --plot go to the same place. Give each its own.")
    with output.working():
        report = colocate(path, config_name, parse_overrides(settings), weights=not no_weights)
    for place, form in (
        (json_path, report.to_json),
        (csv_path, report.to_csv),
        (plot, report.to_svg),
    ):
        if place:
            output.write(place, form())
    data = report.to_dict()
    if "-" not in outputs:
        output.show(summary(data))
    failed = any(each["check"] and not each["check"]["passed"] for each in data["tenants"])
    return EXIT_CHECK_FAILED if failed else 0
