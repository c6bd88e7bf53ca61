import os

import click

from npucc.errors import Error
from npucc.tools.cli import options as shared


@click.command("report")
@click.argument("path", metavar="REPORT.json")
@click.option(
    "-o",
    "--output",
    "html",
    type=shared.OutputFile(allows_stdout=True),
    required=True,
    metavar="FILE.html",
    help="The page; - is standard output.",
)
def command(path: str, html: str) -> None:
    """Draw a saved report as one web page, which needs no network."""
    from npucc.tools.cli import output
    from npucc.tools.studies.saved import page_of_file

    if os.path.realpath(path) == os.path.realpath(html):
        raise Error(f"The page would replace the report {path}. Give -o another name.")
    output.write(html, page_of_file(path))
