"""A search's goal in words, for the terminal and the page."""

from npucc.tools.reports.report import Data
from npucc.tools.studies.search.goal import LIMITED

OBJECTIVE_NOUNS = {"time": "time", "energy": "energy", "edp": "energy × time"}
OBJECTIVE_NOUNS["goodput"] = "time per request within the limits"


def limits_text(report: Data) -> str:
    limits = [f"{name} {LIMITED[name].form(most)}" for name, most in report["limits"].items()]
    return f"the limits ({', '.join(limits) or 'none'})"
