from typing import TYPE_CHECKING, Any

import click

from npucc.tools.cli import options as shared
from npucc.tools.cli.sweeping import sweeping

if TYPE_CHECKING:
    from npucc.tools.reports.report import Report
    from npucc.tools.studies.sweep.plan import Sweep
    from npucc.tools.studies.sweep.saving import RowFiles


@click.command("search", epilog=shared.MODEL_HELP)
@sweeping(
    click.option(
        "--limit",
        multiple=True,
        metavar="NAME=MOST",
        help="The most area (in mm²), power, latency or energy, such as power=2.5W; repeatable.",
    ),
    click.option(
        "--minimize",
        type=click.Choice(("time", "energy", "edp"), case_sensitive=False),
        help="Per inference; edp is their product.  [default: time]",
    ),
    click.option(
        "--maximize",
        type=click.Choice(("goodput",), case_sensitive=False),
        help="In place of that, the requests a second that meet the --goodput limits.",
    ),
    click.option(
        "--weight",
        multiple=True,
        metavar="MODEL=X",
        help="How often that model runs, against 1 for the others; repeatable.",
    ),
    click.option(
        "--trials", type=int, default=50, metavar="N", help="Chips to try.  [default: 50]"
    ),
)
def command(
    sweep: "Sweep",
    pool: Any,
    row_files: "RowFiles",
    limit: tuple[str, ...],
    minimize: str | None,
    maximize: str | None,
    weight: tuple[str, ...],
    trials: int,
) -> "Report":
    """Find the best chip for some models within limits, by trying a part of a sweep's grid.

    Rows go to --json and --csv as they finish. Run the same command again to resume, or with more
    --trials to go on.
    """
    from npucc.tools.studies.search.goal import Goal, parse_pairs
    from npucc.tools.studies.search.running import run_search

    limits = {k.lower(): v for k, v in parse_pairs("--limit", limit, "area=12").items()}
    weights = parse_pairs("--weight", weight, f"{sweep.models[0]}=3")
    goal = Goal.of(minimize, maximize, limits, weights, sweep)
    return run_search(sweep, goal, trials, pool, row_files)
