import click

from npucc.tools.cli import ir_output
from npucc.tools.cli import options as shared


@click.command("opt")
@click.argument("source", metavar="[FILE.mlir]", default="-")
@click.option(
    "-p",
    "--pass",
    "specs",
    multiple=True,
    metavar="NAME[:KEY=VALUE,...]",
    help="Run a pass (see `npucc list passes`); repeatable, in order.",
)
@shared.config_options()
@ir_output.text_options
def command(
    source: str,
    specs: tuple[str, ...],
    config_name: str | None,
    settings: tuple[str, ...],
    generic: bool,
    color: bool | None,
    path: str,
) -> None:
    """Parse IR from a file or standard input, verify it, run passes and print it."""
    from npucc.tools.cli import output
    from npucc.tools.studies.inspection.passes import parse_pass, run_named
    from npucc.tools.workloads.ir_text.storage import read_ir

    passes = [parse_pass(spec) for spec in specs]
    config = shared.resolve_config(config_name, settings)
    with output.working():
        file = read_ir(source)
        file.verify(config)
        program = run_named(file.program, passes, config)
    ir_output.write_program(path, program, config, file.examples, generic, color)
