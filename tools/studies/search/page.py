"""The page of a search."""

from collections.abc import Callable, Sequence

from npucc.quantities import duration, joules, watts
from npucc.tools.reports.pages.parts import Card, Cell, Page, Table, cell, settings_of
from npucc.tools.reports.plots import Axis, Marker, Plot, Series
from npucc.tools.reports.report import Data
from npucc.tools.studies.search.words import OBJECTIVE_NOUNS, limits_text
from npucc.tools.studies.sweep.page import area_text, pareto_front, setting_cell, settings_text

_TIME, _ENERGY = "seconds_per_inference", "joules_per_inference"
_FORMS: dict[str, Callable[[float], str]] = {
    "time": duration,
    "goodput": duration,
    "energy": joules,
    "edp": "{:.3g} J·s".format,
}


def search_page(report: Data) -> Page:
    designs, keys, best = report["designs"], list(report["vary"]), report["best"]
    timed = [design for design in designs if design["status"] == "ok" and design[_TIME]]
    within = sum(design["meets_limits"] for design in designs)
    cards = [Card("Chips tried", f"{len(designs):,}", f"of {report['grid_points']:,}")]
    sentences = [f"{within:,} of them are within {limits_text(report)}."]
    if best:
        noun = OBJECTIVE_NOUNS[report["minimize"]]
        sentences.insert(0, f"The least {noun} is with {settings_text(best, keys)}.")
        cards += [
            Card("Its time", duration(best[_TIME]), "per inference"),
            Card("Its energy", joules(best[_ENERGY]), f"at {watts(best['average_watts'])}"),
            Card("Its area", area_text(best["area_mm2"]), "a first-order estimate"),
        ]
    parts: list[Plot | Table] = [
        _trade(timed, keys, "area_mm2", Axis("Area, mm² (first-order)"), "area"),
        _trade(timed, keys, _ENERGY, Axis("Energy", joules), "energy"),
        _course(timed, keys, report["minimize"]),
        _table(designs, keys),
    ]
    shown = (
        "vary",
        "linked",
        "minimize",
        "limits",
        "weight",
        "trials",
        "seed",
        "options",
        "config",
    )
    title = f"{', '.join(report['models'])}: a search of {', '.join(keys)}"
    return Page(title, cards, parts, sentences, settings=settings_of(report, shown))


def _markers(designs: Sequence[Data], keys: Sequence[str], x: str, y: str) -> list[list[Marker]]:
    """Give the markers of the designs over a limit, and of those within all."""
    return [
        [Marker(d[x], d[y], settings_text(d, keys)) for d in designs if d["meets_limits"] == side]
        for side in (False, True)
    ]


def _value_axis(title: str, form: Callable[[float], str], values: Sequence[float]) -> Axis:
    return Axis(title, form, 10 if values and max(values) > 20 * min(values) > 0 else None)


def _trade(designs: Sequence[Data], keys: Sequence[str], cost: str, axis: Axis, noun: str) -> Plot:
    over, within = _markers(designs, keys, cost, _TIME)
    series = [
        Series("Over a limit", "orange", over, "faint"),
        Series("", "blue", within, "faint"),
        Series("Pareto front within the limits", "blue", pareto_front(within), "line"),
    ]
    times = _value_axis("Time per inference", duration, [design[_TIME] for design in designs])
    return Plot(f"Time against {noun}", axis, times, series, "Point at a dot for its settings.")


def _course(designs: Sequence[Data], keys: Sequence[str], minimize: str) -> Plot:
    over, within = _markers(designs, keys, "trial", "objective")
    records = [new for n, new in enumerate(within) if all(new.y < old.y for old in within[:n])]
    series = [
        Series("Over a limit", "orange", over, "faint"),
        Series("", "blue", within, "faint"),
        Series("Best so far", "blue", records, "line"),
    ]
    noun, values = OBJECTIVE_NOUNS[minimize], [design["objective"] for design in designs]
    axis = _value_axis(noun.capitalize(), _FORMS[minimize], values)
    return Plot("The course of the search", Axis("Trial"), axis, series)


def _table(designs: Sequence[Data], keys: Sequence[str]) -> Table:
    def verdict(design: Data) -> Cell:
        if design["status"] != "ok":
            return Cell(design["status"], detail=design["reason"])
        if design["over_limits"]:
            return Cell(f"over {', '.join(design['over_limits'])}")
        return Cell("on the front" if design["on_pareto_front"] else "within the limits")

    ranked = sorted(
        designs, key=lambda d: (not d["meets_limits"], d["objective"] is None, d["objective"] or 0)
    )
    cells = [
        (
            cell(design["trial"], str),
            *(setting_cell(design[key]) for key in keys),
            cell(design[_TIME], duration),
            cell(design[_ENERGY], joules),
            cell(design["average_watts"], watts),
            cell(design["area_mm2"], area_text),
            verdict(design),
        )
        for design in ranked
    ]
    return Table("Designs", ("Trial", *keys, "Time", "Energy", "Power", "Area", "Verdict"), cells)
