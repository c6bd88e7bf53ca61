"""The page of one program on one chip."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from npucc.quantities import count, duration, joules, percent, size, watts
from npucc.tools.reports.cluster import cluster_facts
from npucc.tools.reports.layout import layout_facts
from npucc.tools.reports.pages.parts import (
    Bar,
    Bars,
    Card,
    Cell,
    ChipGrid,
    Page,
    Table,
    Timeline,
    cell,
    plain_bars,
    settings_of,
)
from npucc.tools.reports.plots import Axis, Marker, Plot, Series
from npucc.tools.reports.terminal import FAST_FORWARDED, run_title, verdict, what_if_note

Data = Mapping[str, Any]

BOUND_TONES = {
    "matrix": "blue",
    "dram": "orange",
    "vector": "green",
    "network": "red",
    "shared_memory": "purple",
    "scratchpad": "teal",
    "dma": "ink",
    "custom": "teal",
    "latency": "grey",
}
_ACTIVITY_TONES = {
    "busy": "blue",
    "waits for load": "orange",
    "waits for matrix": "teal",
    "waits for vector": "green",
    "waits for store": "purple",
    "waits for custom": "ink",
    "waits for pipeline": "grey",
    "waits for barrier": "red",
    "idle": "pale",
}
_BUSIEST_SHOWN = 6


def run_page(report: Data) -> Page:
    parts: list[Table | Bars | Plot | Timeline | ChipGrid] = [
        _timeline(report),
        _roofline(report),
        _stalls(report),
        *([ChipGrid(report["grid"])] if report.get("grid") else []),
        *_costs(report),
        *_memory(report),
        *([_what_if(report["what_if"])] if report["what_if"] else []),
        *_collectives(report),
        _layers(report),
    ]
    settings = settings_of(report, ("model", "seed", "options", "config"))
    sentences = [
        f"{label}: {text}."
        for label, text in (cluster_facts(report) | layout_facts(report)).items()
    ]
    sentences += report["limit"]["sentences"]
    if report.get("fast_forwarded"):
        sentences.append(FAST_FORWARDED)
    sentences += filter(None, [report.get("validation")])
    return Page(run_title(report), _cards(report), parts, sentences, settings)


def _collectives(report: Data) -> Iterator[Table]:
    cycle_seconds = report["seconds"] / max(report["cycles"], 1)
    rows = [
        (
            Cell(each["pattern"]),
            cell(each["size_bytes"], size),
            cell(each["start_cycle"] * cycle_seconds, duration),
            cell((each["end_cycle"] - each["start_cycle"]) * cycle_seconds, duration),
        )
        for each in (report.get("cluster") or {}).get("collectives", ())
    ]
    if rows:
        yield Table("Collectives", ("Pattern", "Size", "Start", "Time"), rows)


def _cards(report: Data) -> list[Card]:
    energy, check = report["energy"], report["check"]
    outcome, _, detail = verdict(check).plain.partition(": ")
    return [
        *_llm_cards(report.get("llm")),
        Card("Time", duration(report["seconds"]), f"{report['cycles']:,} cycles"),
        Card(
            "MAC utilization", percent(report["mac_utilization"]), f"{count(report['macs'])} MACs"
        ),
        Card(
            "DRAM",
            f"{report['dram']['gb_per_s']:,.0f} GB/s",
            f"{percent(report['busy']['dram'])} of peak",
        ),
        Card(
            "Energy per inference",
            joules(energy["joules_per_inference"]),
            f"{watts(energy['average_watts'])} on average",
        ),
        Card("Area", f"{report['area']['total_mm2']:,.0f} mm²", "first-order estimate"),
        *([Card("Values", outcome, detail)] if check else []),
    ]


def _llm_cards(llm: Data | None) -> list[Card]:
    if not llm:
        return []
    first, later = llm["time_to_first_token_seconds"], llm["time_per_output_token_seconds"]
    title, rate = ("Per output token", "") if first is None else ("To first token", "prompt ")
    live = f"{size(llm['live_cache_bytes'])} live, {llm['live_tokens']:,} tokens"
    return [
        Card(title, duration(first or later), f"{llm['tokens_per_second']:,.1f} {rate}tokens/s"),
        Card("Energy per token", joules(llm["joules_per_token"]), "of all chips and links"),
        Card("Weights", size(llm["weight_bytes"]), "as stored on all chips"),
        Card("KV cache", size(llm["cache_bytes"]), live),
    ]


def _bus_bytes(figures: Data) -> int:
    return figures["dram"]["read_bytes"] + figures["dram"]["write_bytes"]


def _timeline(report: Data) -> Timeline:
    rate = report["cycles"] / report["seconds"] if report["seconds"] else 1.0
    peak = report["peak"]["dram_gb_per_s"]
    if report["timeline"]:
        return Timeline(report["timeline"], rate, peak)
    layers = [layer for layer in report["layers"] if layer["cycles"]]
    spans = [[x["name"], x["start_cycle"], x["start_cycle"] + x["cycles"]] for x in layers]
    busy: dict[str, list[float]] = {name: [] for name in report["units"]}
    stalled: dict[str, list[float]] = {name: [] for name in report["units"]}
    for layer in layers:
        total = layer["cycles"] * report["config"]["cores"]
        for name, unit in layer["units"].items():
            busy[name].append(round(unit["busy"] / total, 3))
            stalled[name].append(round(sum(unit["stalled"].values()) / total, 3))
    traffic = [round(layer["dram"]["gb_per_s"], 2) for layer in layers]
    job = {"name": "", "layers": spans, "busy": busy, "stalled": stalled, "dram_gb_per_s": traffic}
    data = {"edge_cycles": [0, *(end for _, _, end in spans)], "jobs": [job]}
    return Timeline(data, rate, peak, "Averages over each layer; --html records finer steps.")


def _roofline(report: Data) -> Plot:
    shown = [x for x in report["layers"] if x["macs"] and x["cycles"] and _bus_bytes(x)]
    longest = max((layer["cycles"] for layer in shown), default=1)
    points: dict[str, list[Marker]] = {bound: [] for bound in BOUND_TONES}
    for layer in shown:
        x, y = layer["macs"] / _bus_bytes(layer), layer["macs"] / layer["seconds"]
        label = f"{layer['name']}: {x:,.1f} MACs per byte, {count(y)} MACs per second"
        radius = round(2.5 + 5.5 * math.sqrt(layer["cycles"] / longest), 1)
        points[layer["bound_by"]].append(Marker(x, y, label, radius))
    series = [Series(f"bound by {b}", BOUND_TONES[b], each) for b, each in points.items() if each]
    if peak := report["peak"]["macs_per_s"]:
        bandwidth = report["peak"]["dram_gb_per_s"] * 1e9
        ridge = peak / bandwidth
        xs = [ridge / 2, ridge * 2, *(point.x for each in points.values() for point in each)]
        ends = 10.0 ** math.floor(math.log10(min(xs))), 10.0 ** math.ceil(math.log10(max(xs)))
        roof = [Marker(x, min(x * bandwidth, peak)) for x in (ends[0], ridge, ends[1])]
        series.insert(0, Series("", "ink", roof, "guide"))
    note = "Larger dots take more time."
    if left_out := len(report["layers"]) - len(shown):
        note += f" {left_out} layer(s) without MACs or DRAM traffic are not shown."
    x_axis, y_axis = Axis("MACs per DRAM byte", count, 10), Axis("MACs per second", count, 10)
    return Plot("Roofline", x_axis, y_axis, series, note)


def _stalls(report: Data) -> Bars:
    total, bars = max(report["cycles"] * report["config"]["cores"], 1), []
    for name, unit in report["units"].items():
        waits = {f"waits for {cause}": cycles for cause, cycles in unit["stalled"].items()}
        amounts = {"busy": unit["busy"], **waits, "idle": unit["idle"]}
        bars.append(Bar(name, amounts, f"{percent(unit['busy'] / total)} busy"))
    note = "A load or store unit is busy while it has a transfer under way."
    return Bars("Where the cycles went", _ACTIVITY_TONES, bars, note)


def _costs(report: Data) -> Iterator[Bars]:
    def breakdown(figures: Data, unit: str) -> dict[str, float]:
        keys = [key for key in figures if key.endswith(unit) and key != f"total{unit}"]
        return {_words(key.removesuffix(unit)): figures[key] for key in keys}

    total = f"{joules(report['energy']['total_joules'])} in all, from counted events."
    yield plain_bars("Energy", breakdown(report["energy"], "_joules"), joules, "purple", total)
    note = "A first-order estimate, good for ranking designs only."
    yield plain_bars("Area", breakdown(report["area"], "_mm2"), "{:,.1f} mm²".format, "teal", note)


def _words(key: str) -> str:
    return key.replace("_", " ").replace("dram", "DRAM").replace("mac", "MACs")


def _memory(report: Data) -> Iterator[Bars]:
    memory, dram, events = report["memory"], report["dram"], report["events"]
    traffic = {
        "DRAM reads": dram["read_bytes"],
        "DRAM writes": dram["write_bytes"],
        "scratchpad": events["scratchpad_bytes"],
        "shared memory": events["shared_bytes"],
        "network": events["network_bytes"],
    }
    note = (
        f"The program takes {size(memory['dram_bytes'])} of DRAM, {size(memory['weight_bytes'])} "
        f"of it weights, and at most {size(memory['scratchpad_bytes'])} of a scratchpad."
    )
    yield plain_bars("Memory traffic", traffic, size, "orange", note)
    busiest = sorted(report["layers"], key=_bus_bytes, reverse=True)[:_BUSIEST_SHOWN]
    bars = [
        Bar(x["name"], {d: x["dram"][f"{d}_bytes"] for d in ("read", "write")}, size(_bus_bytes(x)))
        for x in busiest
    ]
    yield Bars("Layers with the most DRAM traffic", {"read": "orange", "write": "purple"}, bars)


def _what_if(changes: Sequence[Data]) -> Table:
    rows = [
        (
            Cell(change["description"]),
            cell(change["speedup"], "{:.2f}×".format),
            cell(change["cycles"]),
            Cell(what_if_note(change)),
        )
        for change in changes
    ]
    return Table("What if", ("With twice the", "Speed-up", "Cycles", "Changed"), rows)


def _longest_wait(layer: Data, cores: int) -> Cell:
    cause, cycles = max(layer["units"]["matrix"]["stalled"].items(), key=lambda item: item[1])
    share = cycles / max(layer["cycles"] * cores, 1)
    return Cell(percent(share), share, f"for {cause}" if cycles else "")


def _layers(report: Data) -> Table:
    rows = [
        (
            cell(number),
            Cell(layer["name"], detail=", ".join(dict.fromkeys(layer["operators"]))),
            cell(layer["seconds"], duration),
            cell(layer["cycles"] / max(report["cycles"], 1), percent),
            cell(layer["macs"], count),
            cell(layer["mac_utilization"], percent),
            cell(_bus_bytes(layer), size),
            cell(layer["energy"]["total_joules"], joules),
            cell(layer.get("cores")),  # the first release's reports lack it
            Cell(layer["bound_by"], tone=BOUND_TONES[layer["bound_by"]]),
            _longest_wait(layer, report["config"]["cores"]),
            Cell("", detail=layer["schedule"]),
        )
        for number, layer in enumerate(report["layers"])
    ]
    headings = ("#", "Layer", "Time", "Share", "MACs", "Of peak", "DRAM", "Energy", "Cores")
    return Table("Layers", (*headings, "Bound by", "Arrays wait", "Schedule"), rows)
