"""A search's report: the rows of a sweep, a design for each chip, and the best of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType

from npucc.quantities import duration, joules, watts
from npucc.tools.reports.report import Data, Report, ReportKind
from npucc.tools.reports.terminal import literal, table
from npucc.tools.studies.search.goal import LIMITED, Goal, Row
from npucc.tools.studies.search.page import search_page
from npucc.tools.studies.search.words import OBJECTIVE_NOUNS, limits_text
from npucc.tools.studies.sweep.page import settings_text
from npucc.tools.studies.sweep.plan import Point, Sweep
from npucc.tools.studies.sweep.results import Outcome, diff_rows, row_of, sweep_fields

_FRONT_COLUMNS = ("seconds_per_inference", "joules_per_inference", "area_mm2")
_DESIGNS_SHOWN = 10


def search_report(
    sweep: Sweep,
    goal: Goal,
    trials: int,
    tried: Sequence[Sequence[Point]],
    done: Mapping[str, Outcome],
    host: Mapping[str, int],
    is_complete: bool,
) -> Report:
    fields = sweep_fields(sweep, [point for points in tried for point in points], done, host)
    designs = [
        {"trial": number, **goal.judged([row_of(point, done[point.id]) for point in points])}
        for number, points in enumerate(tried)
        if all(point.id in done for point in points)
    ]
    within = [design for design in designs if design["meets_limits"]]
    for design in designs:
        design["on_pareto_front"] = design["meets_limits"] and not _is_beaten(design, within)
    best = min(within, key=lambda design: (design["objective"], design["area_mm2"]), default=None)
    del fields["sample"]
    if not best and is_complete:
        fields["warnings"].append(_why_none_is_best(goal, designs))
    goal_fields: dict[str, Any] = {"minimize": goal.minimize, "limits": dict(goal.limits)}
    goal_fields |= {"weight": dict(goal.shares), "trials": trials, "grid_points": sweep.grid.size}
    results = {"complete": is_complete, "best": best, "designs": designs}
    return Report({**SEARCH.header, **goal_fields, **fields, **results}, SEARCH)


def _is_beaten(design: Row, rivals: Sequence[Row]) -> bool:
    """Say whether a rival is as good in time, energy and area, and better in one of them."""
    ours = [design[column] for column in _FRONT_COLUMNS]
    others = ([rival[column] for column in _FRONT_COLUMNS] for rival in rivals)
    return any(theirs != ours and all(map(float.__le__, theirs, ours)) for theirs in others)


def _why_none_is_best(goal: Goal, designs: Sequence[Row]) -> str:
    timed = [design for design in designs if design["status"] == "ok"]
    if not timed:
        return f"No chip that was tried can run the models. The first: {designs[0]['reason']}"
    nearest = min(timed, key=lambda design: max(goal.excesses(design).values()))
    figures = ", ".join(
        f"{name} {LIMITED[name].form(nearest[LIMITED[name].column])}"
        for name in nearest["over_limits"]
    )
    return (
        f"No chip that was tried meets the limits. The nearest, trial {nearest['trial']}, has "
        f"{figures}. Raise a limit, or --trials."
    )


def _summary(report: Data) -> RenderableType:
    designs, keys, best = report["designs"], list(report["vary"]), report["best"]
    front = sorted((d for d in designs if d["on_pareto_front"]), key=lambda d: d["objective"])
    tally = (
        f"Tried {len(designs):,} of {report['grid_points']:,} chips: "
        f"{sum(d['meets_limits'] for d in designs):,} within {limits_text(report)}, "
        f"{sum(d['status'] != 'ok' for d in designs):,} infeasible."
    )
    if not best:
        return literal(tally)
    lines: list[tuple[Any, ...]] = [
        (
            design["trial"],
            *(design[key] for key in keys),
            duration(design["seconds_per_inference"]),
            joules(design["joules_per_inference"]),
            watts(design["average_watts"]),
            f"{design['area_mm2']:,.1f}",
            design["limit"],
        )
        for design in front[:_DESIGNS_SHOWN]
    ]
    headings = ("Trial", *keys, "Time", "Energy", "Power", "mm²", "Limit")
    note = (
        f"The table has the best {len(lines)} of the {len(front)} on the Pareto front of time, "
        "energy and area. Time and energy are per inference; area is a first-order estimate."
    )
    return Group(
        literal(f"The least {OBJECTIVE_NOUNS[report['minimize']]}: {settings_text(best, keys)}"),
        "",
        table(headings, lines, range(len(headings) - 1)),
        "",
        literal(tally),
        literal(note),
    )


SEARCH = ReportKind(
    "search", _summary, lambda report: report["rows"], search_page, diff_rows=diff_rows
)
