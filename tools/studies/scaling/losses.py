"""Why an iteration on several chips takes longer than one without DDP."""

from collections.abc import Mapping
from typing import Any

from npucc.tools.studies.scaling.iterations import percentiles

Data = Mapping[str, Any]

# By their keys in a report, with the words for them.
CAUSES = {
    "issue_time": "starting collectives",
    "links": "waiting for the links",
    "contention": "sharing the DRAM",
    "variation": "slower ranks",
}


def lost_seconds(row: Data, alone: Data) -> dict[str, float]:
    """Split what a row's median iteration takes beyond that of the row `alone` by cause."""
    median, alone_median = (percentiles(each["measurements"], [50])["p50"] for each in (row, alone))
    simulated = row["simulated_seconds"] - alone["simulated_seconds"]
    held = row["issue_seconds"], row["exposed_seconds"]
    seconds = (*held, simulated - sum(held), median - alone_median - simulated)
    return {cause: round(each, 15) + 0.0 for cause, each in zip(CAUSES, seconds, strict=True)}


def lost_efficiency(row: Data, alone: Data) -> dict[str, float]:
    """Give each cause's share of the row's iteration. With the efficiency, they add up to 1."""
    median = percentiles(row["measurements"], [50])["p50"]
    return {cause: seconds / median for cause, seconds in lost_seconds(row, alone).items()}
