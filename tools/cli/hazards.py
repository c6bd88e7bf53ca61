"""The --check-hazards option."""

import json
from functools import wraps
from typing import Any

import click

from npucc.tools.cli.options import Handler


def hazards_option(handler: Handler) -> Handler:
    """Give the handler `check_hazards`. A finding takes the place of its report."""

    @wraps(handler)
    def guarded(**arguments: Any) -> Any:
        from npucc.backend_sim.hazards.checker import HazardsFound
        from npucc.tools.cli import EXIT_CHECK_FAILED, output
        from npucc.tools.reports.report import FORMAT_VERSION
        from npucc.tools.reports.terminal import literal

        try:
            return handler(**arguments)
        except HazardsFound as found:
            path = arguments["json_path"]
            if path:
                head = {"format_version": FORMAT_VERSION, "kind": "hazards"}
                data = head | {"hazards": found.report.to_dict()}
                output.write(path, json.dumps(data, indent=2) + "\n")
            if path != "-":
                click.echo("\n".join(literal(line).plain for line in str(found).split("\n")))
            return EXIT_CHECK_FAILED

    help_text = "First look for missing waits, races, overlapping buffers and stray accesses."
    return click.option("--check-hazards", is_flag=True, help=help_text)(guarded)
