from functools import wraps
from typing import Any

import click

from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import Destinations, report_options, timing_options
from npucc.tools.run.options import LAYOUT_OPTIONS, Options
from npucc.tools.run.simulation_options import SimulationOptions


def _machines_option(handler: shared.Handler) -> shared.Handler:
    """Add --machines, which goes above the model options and settles their topology."""

    @wraps(handler)
    def gathered(machines: int | None, **arguments: Any) -> Any:
        from npucc.tools.studies.scaling.variation import DEFAULT_TOPOLOGY

        if arguments["topology"] is None and (arguments["chips"] is None or machines):
            arguments["topology"] = DEFAULT_TOPOLOGY
        if machines:
            arguments["settings"] += (f"topology.machines={machines}",)
        return handler(**arguments)

    help_text = "Machines, joined by their NICs.  [default: the topology's]"
    return click.option("--machines", type=click.IntRange(1), metavar="N", help=help_text)(gathered)


@click.command("ddp", epilog=shared.MODEL_HELP)
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option(
    "--jitter", type=shared.Percent(100), help="Scale of each rank's random delay, such as 2%."
)
@click.option(
    "--stragglers", type=shared.Percent(100), help="Chance that a rank straggles in an iteration."
)
@click.option(
    "--straggler-slowdown",
    type=float,
    metavar="X",
    help="How many times as long it then computes.  [default: 1.5]",
)
@click.option(
    "--spread", type=shared.Percent(100), help="Standard deviation of the chips' lasting speeds."
)
@click.option(
    "--iterations",
    type=click.IntRange(1, 10_000),
    default=10,
    metavar="N",
    help="Measured on each rank.  [default: 10]",
)
@_machines_option
@shared.config_options()
@shared.flags_of(Options, "options", (*LAYOUT_OPTIONS, "offload"), train=True, weights=False)
@timing_options
@report_options(row="group of chips")
def command(
    models: tuple[str, ...],
    jitter: float | None,
    stragglers: float | None,
    straggler_slowdown: float | None,
    spread: float | None,
    iterations: int,
    config_name: str | None,
    settings: tuple[str, ...],
    options: Options,
    simulation: SimulationOptions,
    destinations: Destinations,
) -> int:
    """Time data-parallel training on more and more chips, like PyTorch's DDP benchmark.

    As there, the models are by default resnet50, resnet101, resnext50_32x4d and resnext101_32x8d,
    the batch is 32 for each chip, and the topology is dgx-1v. No values are computed.
    """
    from npucc.tools.cli import output
    from npucc.tools.studies.scaling.variation import Variation

    variation = Variation.of(jitter, stragglers, spread, straggler_slowdown)
    config, options = shared.resolve_chip(config_name, settings, options)
    with output.working():
        from npucc.tools.studies.scaling.running import scaling_report
        from npucc.tools.studies.scaling.study import MODELS

        names = tuple(dict.fromkeys(models)) or MODELS
        report = scaling_report(names, config, options, variation, iterations, simulation)
    return output.deliver(report, destinations)
