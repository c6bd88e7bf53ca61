import os

import click

from npucc.errors import Error
from npucc.tools.cli import EXIT_CHECK_FAILED
from npucc.tools.cli import options as shared


@click.command("diff")
@click.argument("baseline", metavar="BASE.json")
@click.argument("test", metavar="TEST.json")
@click.option(
    "--threshold",
    type=shared.Percent(),
    help="Fail if the test is worse by more than this, such as 5%.",
)
@shared.json_option
def command(baseline: str, test: str, threshold: float | None, json_path: str | None) -> int:
    """Compare two reports of one kind, row by row or layer by layer.

    It also reads the files of PyTorch's DDP benchmark. As there, a negative diff means that the
    test is worse.
    """
    from npucc.tools.cli import output
    from npucc.tools.studies.comparing import compare_files

    if json_path and os.path.realpath(json_path) in map(os.path.realpath, (baseline, test)):
        raise Error(f"The diff would replace the report {json_path}. Give --json another name.")
    diff = compare_files(baseline, test, threshold)
    if json_path:
        output.write(json_path, diff.to_json())
    if json_path != "-":
        output.write("-", diff.to_text())
    return EXIT_CHECK_FAILED if diff.regressions else 0
