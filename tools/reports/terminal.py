"""Reports for a terminal. Users' names go in as `Text`, so that nothing in them is markup."""

from collections.abc import Iterable, Mapping, Sequence
from io import StringIO
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from npucc.quantities import count, duration, joules, percent, size, watts
from npucc.tools.reports.cluster import cluster_facts
from npucc.tools.reports.formats import format_facts
from npucc.tools.reports.layout import layout_facts
from npucc.tools.reports.llm import llm_facts
from npucc.tools.reports.training import training_facts
from npucc.tools.run.options import Options

FAST_FORWARDED = "Repeated work was fast-forwarded; --exact simulates every event."
LAYERS_SHOWN = 10
PLAIN_WIDTH = 120


def literal(text: object, style: str = "") -> Text:
    """Text that can neither style nor steer the terminal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    return Text(shown, style)


def table(
    headings: Sequence[str | Text], rows: Iterable[Sequence[object]], numeric: Iterable[int] = ()
) -> Table:
    """A plain table, with the `numeric` columns set to the right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    right = set(numeric)
    for column, heading in enumerate(headings):
        justify: Any = "right" if column in right else "left"
        result.add_column(heading, justify=justify, overflow="fold", no_wrap=column in right)
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else literal(cell) for cell in row))
    return result


def facts(rows: Mapping[str, str | Text]) -> Table:
    """Labels, each with one line beside it."""
    grid = Table.grid(padding=(0, 2))
    for label, text in rows.items():
        grid.add_row(Text(label, "bold"), text if isinstance(text, Text) else literal(text))
    return grid


def plain_text(renderable: RenderableType) -> str:
    if isinstance(renderable, str):  # it is laid out already, and must not wrap
        return renderable
    buffer = StringIO()
    Console(file=buffer, width=PLAIN_WIDTH, color_system=None, force_jupyter=False).print(
        renderable
    )
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def run_summary(report: Mapping[str, Any]) -> RenderableType:
    dram, busy = report["dram"], report["busy"]
    rows: dict[str, str | Text] = {
        "Time": f"{duration(report['seconds'])} ({report['cycles']:,} cycles)",
        **llm_facts(report),
        "Compute": f"{count(report['macs'])} MACs, {percent(report['mac_utilization'])} of peak; "
        f"arrays busy {percent(busy['matrix'])}, vector unit {percent(busy['vector'])}",
        "DRAM": f"{size(dram['read_bytes'])} read, {size(dram['write_bytes'])} written; "
        f"{dram['gb_per_s']:,.1f} GB/s, {percent(busy['dram'])} of peak",
        "Energy": _energy(report["energy"]),
        **training_facts(report),
        **cluster_facts(report),
        **layout_facts(report),
        **format_facts(report),
        "Values": verdict(report["check"]),
    }
    if fault := (report["check"] or {}).get("fault"):
        rows["Fault"] = literal(_fault(fault), "red")
    if report.get("hazards"):
        rows["Hazards"] = f"none in {report['hazards']['commands']:,} commands"
    if report.get("bounds") == "seeded":
        rows["Bounds"] = "routing, branches and sizes that follow the data are seeded or assumed"
    if report["indices"] == "uniform":
        drawn = "tokens and routing" if report.get("llm") else "indices"
        rows["Gathers"] = f"timed from seeded, uniform {drawn}, since there are no values"
    parts = [literal(run_title(report), "bold"), "", facts(rows), "", *_costliest_layers(report)]
    parts += ["", _units(report), "", *map(literal, report["limit"]["sentences"])]
    if report.get("fast_forwarded"):
        parts.append(Text(FAST_FORWARDED, "dim"))
    if note := report.get("validation"):
        parts.append(literal(note, "dim"))
    if report["what_if"]:
        parts += ["", _what_if(report["what_if"])]
    return Group(*parts)


def run_title(report: Mapping[str, Any]) -> str:
    options = _chosen_options(report["options"])
    title = f"{report['model']} on {report['config']['name']}"
    return title + (f" ({', '.join(options)})" if options else "")


def _energy(energy: Mapping[str, Any]) -> str:
    words = f"{joules(energy['total_joules'])}, {watts(energy['average_watts'])} on average"
    for item in ("inference", "token"):
        if energy[f"joules_per_{item}"] not in (None, energy["total_joules"]):
            words += f"; {joules(energy[f'joules_per_{item}'])} per {item}"
    return words


def _units(report: Mapping[str, Any]) -> Table:
    total, rows = max(report["cycles"] * report["config"]["cores"], 1), []
    for name, unit in report["units"].items():
        stalls = sorted(unit["stalled"].items(), key=lambda item: -item[1])
        causes = [f"{cause} {percent(n / total)}" for cause, n in stalls if n >= total / 1000]
        parts = (unit["busy"], sum(unit["stalled"].values()), unit["idle"])
        rows.append((name, *(percent(part / total) for part in parts), ", ".join(causes)))
    return table(("Unit", "Busy", "Stalled", "Idle", "Stalled on"), rows, numeric=(1, 2, 3))


def _what_if(changes: Sequence[Mapping[str, Any]]) -> Table:
    rows = [
        (
            change["description"],
            "-" if change["reason"] else f"{change['speedup']:.2f}×",
            "-" if change["reason"] else f"{change['cycles']:,}",
            what_if_note(change),
        )
        for change in changes
    ]
    return table(("With twice the", "Speed-up", "Cycles", "Changed"), rows, numeric=(1, 2))


def what_if_note(change: Mapping[str, Any]) -> str:
    keys = ", ".join(change["set"]) if len(change["set"]) == 1 else "array.rates"
    return change["reason"] or keys + (", compiled again" if change["recompiled"] else "")


def _chosen_options(options: Mapping[str, Any]) -> list[str]:
    """Those that are not at their defaults."""
    defaults, words = Options().to_dict(), []
    for key, value in options.items():
        value = value.get("name") if isinstance(value, Mapping) else value  # of a topology
        if isinstance(value, bool) and value != defaults.get(key):
            words.append(key if value else f"no {key}")
        elif value != defaults.get(key):
            words.append(f"{key} {' '.join(map(str, value)) if isinstance(value, list) else value}")
    return words


def verdict(check: Mapping[str, Any] | None) -> Text:
    if check is None:
        return Text("not checked")
    if check["passed"] is None:
        return literal(f"inconclusive: {check['name']}: {check['problem']}", "yellow")
    if check["problem"]:
        return literal(f"FAILED: {check['name']}: {check['problem']}", "bold red")
    error = "not finite" if check["max_abs_error"] is None else f"{check['max_abs_error']:.2g}"
    figures = f"largest error {error}, tolerance {check['tolerance']:.2g}"
    if check["passed"]:
        return Text.assemble(("passed", "green"), f": {figures}")
    element = f"{check['name']}{check['index']} is {check['got']}, not {check['want']}"
    return literal(f"FAILED: {element}; {figures}", "bold red")


def _fault(fault: Mapping[str, Any]) -> str:
    about = "; ".join(filter(None, (", ".join(fault["operators"]), fault["source"])))
    chip = "" if fault.get("rank") is None else f" on chip {fault['rank']}"
    got, want = (f"{v:.8g}" if isinstance(v, float) else v for v in (fault["got"], fault["want"]))
    element = f", where {fault['tensor']}{fault['index']} is {got}, not {want}"
    return (
        f"first in layer '{fault['layer']}'{about and f' ({about})'}{chip}"
        f"{'' if fault['index'] is None else element}; introduced by {fault['stage']}"
    )


def _costliest_layers(report: Mapping[str, Any]) -> list[RenderableType]:
    layers = sorted(report["layers"], key=lambda layer: -layer["cycles"])
    rows = [
        (
            layer["name"],
            duration(layer["seconds"]),
            percent(layer["cycles"] / max(report["cycles"], 1)),
            count(layer["macs"]),
            percent(layer["mac_utilization"]),
            size(layer["dram"]["read_bytes"] + layer["dram"]["write_bytes"]),
            layer["bound_by"],
        )
        for layer in layers[:LAYERS_SHOWN]
    ]
    headings = ("Layer", "Time", "Share", "MACs", "Of peak", "DRAM", "Bound by")
    parts: list[RenderableType] = [table(headings, rows, numeric=range(1, 6))]
    if len(layers) > LAYERS_SHOWN:
        note = f"The {LAYERS_SHOWN} costliest of {len(layers)} layers; --json FILE gives them all."
        parts.append(Text(note, "dim"))
    return parts
