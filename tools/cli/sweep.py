from typing import TYPE_CHECKING, Any

import click

from npucc.tools.cli import options as shared
from npucc.tools.cli.sweeping import sweeping

if TYPE_CHECKING:
    from npucc.tools.reports.report import Report
    from npucc.tools.studies.sweep.plan import Sweep
    from npucc.tools.studies.sweep.saving import RowFiles


@click.command("sweep", epilog=shared.MODEL_HELP)
@sweeping(
    click.option("--sample", type=int, metavar="N", help="Run N points of the grid, by --seed."),
    click.option(
        "--reuse-binaries",
        is_flag=True,
        help="Compile once for each architecture. It is quicker, and rows may differ from "
        "`npucc run`.",
    ),
    click.option("--recompile", is_flag=True, help="Compile for every point, as is the default."),
)
def command(sweep: "Sweep", pool: Any, row_files: "RowFiles", **sampling: Any) -> "Report":
    """Time models on every combination of some settings, without weights.

    Rows go to --json and --csv as they finish. Run the same command again to resume.
    """
    from npucc.tools.studies.sweep.running import run_sweep

    return run_sweep(sweep.sampled(**sampling), pool, row_files)
