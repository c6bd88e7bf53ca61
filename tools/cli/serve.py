from dataclasses import replace

import click

from npucc.errors import Error
from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import Destinations, report_options, timing_options
from npucc.tools.run.options import Options, Training, option_names
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.studies.serving.options import NOT_SERVED, Serving, ServingStudy


@click.command("serve")
@click.argument("model")
@click.argument("limits", nargs=-1, metavar="")
@shared.flags_of(Serving, "serving")
@shared.flags_of(ServingStudy, "study")
@shared.config_options()
@shared.flags_of(Options, "options", without=(*NOT_SERVED, *option_names(Training)))
@timing_options
@report_options(row="request with --save-detailed, and else one for the run")
def command(
    model: str,
    limits: tuple[str, ...],
    serving: Serving,
    study: ServingStudy,
    config_name: str | None,
    settings: tuple[str, ...],
    options: Options,
    simulation: SimulationOptions,
    destinations: Destinations,
) -> int:
    """Serve a language model to a stream of requests, as vLLM would on this chip.

    MODEL is hf:ID or a built-in language model. Without --requests, seeded ones are made.
    """
    from npucc.tools.cli import output
    from npucc.tools.studies.serving.study import serve, served_options

    if limits and not serving.goodput:  # vLLM's --goodput takes several words
        raise Error(f"serve takes one MODEL, and '{limits[0]}' is a second. Leave it out.")
    serving = replace(serving, goodput=serving.goodput + limits)
    study = replace(study, load_curve=study.load_curve or bool(destinations.html))
    options = served_options(options, serving, options.weights)
    chip, options = shared.resolve_chip(config_name, settings, options)
    with output.working():
        report = serve(model, chip, options, serving, study, simulation.exact)
    return output.deliver(report, destinations)
