import click

from npucc.tools.cli import options as shared


@click.command("as")
@click.argument("source", metavar="FILE.s")
@click.option(
    "-o", "--output", "path", type=shared.OutputFile(), required=True, help="The .npu file."
)
@click.option("--weights", metavar="FILE.npu", help="Take the weights from the dumped binary.")
@shared.set_option
def command(source: str, path: str, weights: str | None, settings: tuple[str, ...]) -> None:
    """Assemble a dump, or a kernel written by hand. FILE.s may be - for standard input."""
    from npucc.configs.load import parse_overrides
    from npucc.ir.assembly.assemble import assemble, with_weights
    from npucc.ir.container import load_binary, save_binary
    from npucc.ir.text.source import Source

    binary = assemble(Source.read(source), parse_overrides(settings))
    if weights is not None:
        binary = with_weights(binary, load_binary(weights), weights)
    save_binary(binary, path)
    click.echo(
        f"Wrote {path} for {binary.config.name}: {len(binary.code):,} instructions.", err=True
    )
    if binary.constants is None:
        click.echo("It has no weights, so it can only be timed; --weights adds them.", err=True)
