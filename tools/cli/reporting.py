"""The options that say which files a simulation leaves."""

import os
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import click

from npucc.errors import Error
from npucc.files import PathLike
from npucc.tools.cli.options import Handler, OutputFile, flags_of, json_option, stacked
from npucc.tools.run.options import option_names
from npucc.tools.run.simulation_options import SimulationOptions, TimingOptions


@dataclass(frozen=True)
class Destinations:
    """Where a report goes, by form; `-` is standard output."""

    json: str | None = None
    csv: str | None = None
    html: str | None = None


def require_distinct(**paths: PathLike | None) -> None:
    """Refuse two options, given by their names, that write one file."""
    seen: dict[str, str] = {}
    for name, path in paths.items():
        if path and seen.setdefault(os.path.realpath(path), name) != name:
            first = seen[os.path.realpath(path)]
            raise Error(f"--{first} and --{name} go to the same place. Give each its own.")


what_if_option = click.option(
    "--what-if", is_flag=True, help="Time it again with each main resource doubled."
)


def report_options(row: str) -> Any:
    """Give the handler `destinations`. Its CSV has a line for each `row`."""
    options = stacked(
        json_option,
        click.option(
            "--csv",
            "csv_path",
            type=OutputFile(allows_stdout=True),
            help=f"Write a row for each {row}; - is standard output.",
        ),
        click.option("--html", type=OutputFile(), help="Write the report as one web page."),
    )

    def decorate(handler: Handler) -> Handler:
        @wraps(handler)
        def gathered(json_path: Any, csv_path: Any, html: Any, **arguments: Any) -> Any:
            require_distinct(json=json_path, csv=csv_path, html=html, trace=arguments.get("trace"))
            return handler(destinations=Destinations(json_path, csv_path, html), **arguments)

        return options(gathered)

    return decorate


def timing_options(handler: Handler) -> Handler:
    """Give `simulation` to the handler of a command that records no simulation's course."""
    recording = option_names(SimulationOptions, without=option_names(TimingOptions))
    return flags_of(SimulationOptions, "simulation", without=recording)(_precompiling(handler))


def _precompiling(handler: Handler) -> Handler:
    """Have a first run compile the simulator while it captures its model."""

    @wraps(handler)
    def started(**arguments: Any) -> Any:
        from npucc.backend_sim import precompile

        precompile.start()
        return handler(**arguments)

    return started


def simulation_options(handler: Handler) -> Handler:
    """Give the handler `simulation`, with a timeline for a page. Put it below `report_options`."""

    @wraps(handler)
    def with_timeline(simulation: SimulationOptions, **arguments: Any) -> Any:
        has_page = arguments["destinations"].html is not None
        return handler(simulation=replace(simulation, timeline=has_page), **arguments)

    return flags_of(SimulationOptions, "simulation", without=["timeline"])(
        _precompiling(with_timeline)
    )
