"""Naming the fitted constants that a report's times depend on."""

from collections.abc import Iterator, Mapping
from typing import Any

from npucc.quantities import percent
from npucc.tools.reports.sheets import flat

Data = Mapping[str, Any]

_NOTABLE_SHARE = 0.01  # of the time


def fitted_notes(report: Data) -> Iterator[str]:
    """Give a sentence for the chip's fitted constants, and one for the topology's."""
    options = report.get("options") or {}
    varied = report.get("vary") or ()
    topology = report.get("topology") or options.get("topology")
    config = report.get("scenario", report).get("config")
    for prefix, settings in (("", config), ("topology.", topology)):
        if not isinstance(settings, Mapping) or not (fitted := settings.get("fitted")):
            continue
        values = dict(flat(settings))
        named = [
            f"{prefix}{key} = {values.get(key)}"
            for key in fitted["keys"]
            if prefix + key not in varied and (options.get("mimic") or not key.startswith("xla."))
        ]
        if named:
            yield f"Fitted to {fitted['to']}: {', '.join(named)}."


def issue_time_warnings(topology: Data, share: float, what: str) -> list[str]:
    """Warn if a fitted `issue_time` makes up a notable `share` of a time. `what` says of which."""
    fitted = topology.get("fitted")
    if not fitted or "issue_time" not in fitted["keys"] or share < _NOTABLE_SHARE:
        return []
    return [
        f"{percent(share)} of {what} is topology.issue_time, {topology['issue_time']} for each "
        f"gradient and bucket. That constant is fitted to {fitted['to']}, and says nothing of "
        "this chip; --set topology.issue_time=0 leaves it out."
    ]
