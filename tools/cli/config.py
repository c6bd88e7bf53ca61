import click

from npucc.tools.cli import options as shared


@click.command("config")
@click.argument("name", metavar="NAME|FILE")
@shared.set_option
def command(name: str, settings: tuple[str, ...]) -> None:
    """Print a chip's config with every key resolved, as YAML that loads again."""
    from npucc.configs.load import dump_config

    click.echo(dump_config(shared.resolve_config(name, settings)), nl=False)
