import click

from npucc.tools.cli import options as shared
from npucc.tools.run.options import Options


@click.command("compile", epilog=shared.MODEL_HELP)
@click.argument("model")
@click.option(
    "-o", "--output", "path", type=shared.OutputFile(), required=True, help="The .npu file."
)
@shared.config_options()
@shared.model_options
@shared.save_mapping_option
def command(
    model: str,
    path: str,
    config_name: str | None,
    settings: tuple[str, ...],
    options: Options,
    mapping_path: str | None,
) -> None:
    """Compile a model to a binary that stands alone."""
    from npucc.quantities import size
    from npucc.tools.cli import output

    config, options = shared.resolve_chip(config_name, settings, options)
    with output.working():
        from npucc.tools.run.compilation import mapping_saver
        from npucc.tools.workloads.named import capture_named

        program = capture_named(model, options, config).compile(config, mapping_saver(mapping_path))
        program.save(path)
    binary = program.binary
    weights = "no" if binary.constants is None else f"{size(len(binary.constants))} of"
    click.echo(
        f"Wrote {path} for {config.name}: {len(binary.manifest.layers):,} layers, "
        f"{len(binary.code):,} instructions, {weights} weights.",
        err=True,
    )
