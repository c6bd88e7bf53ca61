import json
from typing import TYPE_CHECKING

import click

from npucc.errors import Error
from npucc.tools.cli.messages import plain_warnings
from npucc.tools.cli.reporting import Destinations, report_options

if TYPE_CHECKING:
    from npucc.tools.studies.bench.suite import Variant


@click.command("bench")
@click.argument("specs", metavar="SPEC.yml...", nargs=-1, required=True)
@click.option(
    "--benchmark", "names", multiple=True, metavar="NAME", help="Run only this one; repeatable."
)
@click.option("--list", "lists", is_flag=True, help="Show the variants, and run none.")
@click.option(
    "--cwd",
    type=click.Path(exists=True, file_okay=False),
    metavar="FOLDER",
    help="Where commands run.  [default: the folder of their SPEC.yml]",
)
@click.option("--log-dir", metavar="FOLDER", help="For logs and results.  [default: log_TIME]")
@click.option("--timeout", metavar="SECONDS", help="The longest that a variant may run.")
@click.option("--include-convergence", is_flag=True, help="Run those with _conv in their name too.")
@click.option("--stop-on-error", is_flag=True, help="Run no more variants after one fails.")
@report_options(row="variant")
def command(
    specs: tuple[str, ...],
    names: tuple[str, ...],
    lists: bool,
    cwd: str | None,
    log_dir: str | None,
    timeout: str | None,
    include_convergence: bool,
    stop_on_error: bool,
    destinations: Destinations,
) -> int:
    """Run the commands of a benchmarks.yml, and gather their metrics.

    Results go to the log folder as each variant ends. The exit status is 1 if any fails.
    """
    from npucc.tools.cli import output
    from npucc.tools.reports.terminal import literal
    from npucc.tools.studies.bench.records import verdict
    from npucc.tools.studies.bench.results import bench_report
    from npucc.tools.studies.bench.running import make_log_folder, run_variants
    from npucc.tools.studies.bench.suite import load_variants

    timeout_seconds = None if timeout is None else _seconds(timeout)
    with plain_warnings():
        variants = load_variants(specs, names, include_convergence=include_convergence, cwd=cwd)
    if lists:
        _list(variants, destinations)
        return 0
    folder = make_log_folder(log_dir)
    click.echo(f"Running {len(variants):,} variant(s). Logs and results go to {folder}", err=True)
    results, records = run_variants(variants, folder, timeout_seconds), []
    try:
        for number in range(1, len(variants) + 1):
            with output.working():
                records.append(record := next(results))
            line = f"[{number}/{len(variants)}] {verdict(record)} {record['variant_name']}"
            reason = f": {record['reason']}" if record["reason"] else ""
            click.echo(literal(line + reason).plain, err=True)
            if stop_on_error and record["exitcode"]:
                break
    finally:
        status = output.deliver(bench_report(records), destinations) if records else 0
    return status


def _seconds(text: str) -> float:
    from npucc.configs.units import DURATION

    try:
        seconds = DURATION.parse(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= 1e9:
        raise Error(f"--timeout cannot be '{text}'. Give a number of seconds, such as 600.")
    return seconds


def _list(variants: list["Variant"], destinations: Destinations) -> None:
    from npucc.tools.cli import output
    from npucc.tools.reports.sheets import csv_text
    from npucc.tools.reports.terminal import literal

    if destinations.html:
        raise Error("--list makes no results for --html to draw. Leave one out.")
    rows = [
        {
            "benchmark_name": variant.benchmark.name,
            "variant_name": variant.name,
            "params": dict(variant.parameters),
            "command": variant.command,
        }
        for variant in variants
    ]
    if destinations.json:
        output.write(destinations.json, json.dumps(rows, indent=2) + "\n")
    if destinations.csv:
        output.write(destinations.csv, csv_text(rows))
    if "-" not in (destinations.json, destinations.csv):
        for variant in variants:
            click.echo(f"{literal(variant.name).plain}\n    {literal(variant.command).plain}")
