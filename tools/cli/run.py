import click

from npucc.tools.cli import options as shared
from npucc.tools.cli.hazards import hazards_option
from npucc.tools.cli.reporting import (
    Destinations,
    report_options,
    simulation_options,
    what_if_option,
)
from npucc.tools.run.options import Options
from npucc.tools.run.simulation_options import SimulationOptions


@click.command("run", epilog=shared.MODEL_HELP)
@click.argument("model")
@shared.config_options()
@shared.model_options
@shared.save_mapping_option
@hazards_option
@what_if_option
@report_options(row="layer")
@simulation_options
def command(
    model: str,
    config_name: str | None,
    settings: tuple[str, ...],
    options: Options,
    mapping_path: str | None,
    check_hazards: bool,
    what_if: bool,
    destinations: Destinations,
    simulation: SimulationOptions,
) -> int:
    """Compile a model, check its values against PyTorch, and time it."""
    from npucc.tools.cli import output

    config, options = shared.resolve_chip(config_name, settings, options)
    with output.working():
        from npucc.tools.run.compilation import mapping_saver
        from npucc.tools.studies.single_run import run_workload
        from npucc.tools.workloads.named import capture_named

        workload = capture_named(model, options, config)
        saver = mapping_saver(mapping_path)
        report = run_workload(workload, config, simulation, what_if, check_hazards, saver)
    return output.deliver(report, destinations)
