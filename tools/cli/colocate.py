import click

from npucc.errors import Error
from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import (
    Destinations,
    report_options,
    require_distinct,
    simulation_options,
)
from npucc.tools.run.options import Caching, Plugins
from npucc.tools.run.simulation_options import SimulationOptions


@click.command("colocate")
@click.argument("path", metavar="SCENARIO.yaml")
@shared.config_options(default="the scenario's")
@click.option("--no-weights", is_flag=True, help="Timing only: check no tenant's values.")
@shared.flags_of(Caching, "caching")
@shared.flags_of(Plugins, "plugins")
@report_options(row="tenant, alone and shared")
@simulation_options
@click.option(
    "--plot", type=shared.OutputFile(), metavar="FILE.svg", help="Draw alone against shared."
)
def command(
    path: str,
    config_name: str | None,
    settings: tuple[str, ...],
    no_weights: bool,
    caching: Caching,
    plugins: Plugins,
    destinations: Destinations,
    simulation: SimulationOptions,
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
    from npucc.tools.cli import output
    from npucc.tools.studies.colocation.running import colocate
    from npucc.tools.studies.colocation.scenario import load_scenario

    if plot and not plot.lower().endswith(".svg"):
        raise Error(f"--plot {plot}: the chart is drawn as SVG. Name a file that ends in .svg.")
    require_distinct(**vars(destinations), trace=simulation.trace, plot=plot)
    with output.working():
        scenario = load_scenario(path, config_name, parse_overrides(settings), plugins.plugin)
        report = colocate(scenario, not no_weights, simulation, caching.cache)
    if plot:
        output.write(plot, report.to_svg())
    return output.deliver(report, destinations)
