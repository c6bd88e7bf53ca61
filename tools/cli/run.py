import click

from npucc.tools.cli import options as shared
from npucc.tools.cli.hazards import hazards_option
from npucc.tools.cli.reporting import Destinations, report_options, trace_options, what_if_option
from npucc.tools.run.options import Options
from npucc.tools.run.tracing.settings import Tracing


@click.command("run", epilog=shared.MODEL_HELP)
@click.argument("model")
@shared.config_options()
@shared.model_options
@shared.save_mapping_option
@hazards_option
@what_if_option
@report_options(row="layer")
@trace_options
def command(
    model: str,
    config_name: str | None,
    settings: tuple[str, ...],
    options: Options,
    mapping_path: str | None,
    check_hazards: bool,
    what_if: bool,
    destinations: Destinations,
    tracing: Tracing,
) -> int:
    """Compile a model, check its values against PyTorch, and time it."""
    from npucc.tools.cli import output

    config = shared.resolve_config(config_name, settings)
    with output.working():
        from npucc.tools.run.compilation import mapping_saver
        from npucc.tools.studies.single_run import time_program
        from npucc.tools.workloads.capture import capture_named

        capture = capture_named(model, options, config)
        program = capture.compile(config, mapping_saver(mapping_path))
        report = time_program(
            program,
            config,
            capture.example_inputs,
            capture.check,
            check_hazards=check_hazards,
            locate_fault=capture.locate_fault,
            tracing=tracing,
            doubles_resources=what_if,
            recompile=capture.compile,
        )
    return output.deliver(report, destinations)
