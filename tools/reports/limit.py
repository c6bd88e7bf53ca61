"""What limits a run, in plain sentences."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from npucc.quantities import percent, size

NOUNS = {
    "matrix": "the arrays",
    "vector": "the vector unit",
    "custom": "the custom unit",
    "dram": "DRAM bandwidth",
    "network": "the on-chip network",
    "shared_memory": "the shared memory's bandwidth",
    "scratchpad": "scratchpad bandwidth",
    "dma": "the issuing of transfers",
    "latency": "latency",
    "links": "the links between chips",
}
_AWAITED = {
    "load": "loads",
    "matrix": "the arrays",
    "vector": "the vector unit",
    "custom": "the custom unit",
    "store": "stores",
    "pipeline": "their own results",
    "barrier": "other cores at barriers",
}
# Words in the names of operators, for each kind of layer that multiplies.
_CONTRACTIONS = {
    "convolution": ("convolution", "conv1d", "conv2d", "conv3d"),
    "attention layer": ("attention",),
    "matrix product": ("mm", "matmul", "linear"),
}
_WORTH_A_WORD = 0.1  # of the time, or of the traffic


def limit(report: Mapping[str, Any]) -> dict[str, Any]:
    """Return the resource whose layers take the most time.

    It is read off the rest of the report.
    """
    cycles: Counter[str] = Counter()
    for layer in report["layers"]:
        cycles[layer["bound_by"]] += layer["cycles"]
    if cluster := report.get("cluster"):  # a layer that waits for the links keeps nothing busy
        waited = round(report["cycles"] * cluster["exposed_seconds"] / (report["seconds"] or 1))
        moved = min(waited, cycles["latency"])
        cycles = cycles + Counter(links=moved) - Counter(latency=moved) or cycles
    shares = {name: count / max(cycles.total(), 1) for name, count in cycles.most_common()}
    resource = next(iter(shares))
    sentences = [_headline(shares), *_causes(report, shares), _headroom(report)]
    return {"resource": resource, "time_shares": shares, "sentences": [*filter(None, sentences)]}


def _headline(shares: Mapping[str, float]) -> str:
    (first, share), *others = shares.items()
    them = "them" if first in ("matrix", "links") else "it"
    rest = [f"by {NOUNS[name]} {percent(part)}" for name, part in others if part >= _WORTH_A_WORD]
    return (
        f"The limit is {NOUNS[first]}: layers bound by {them} take {percent(share)} of the time"
        + "".join(f", those bound {words}" for words in rest)
        + "."
    )


def _causes(report: Mapping[str, Any], shares: Mapping[str, float]) -> Iterator[str]:
    matters = {name for name, share in shares.items() if share >= _WORTH_A_WORD}
    config, dram, busy = report["config"], report["dram"], report["busy"]
    if "latency" in matters:
        yield (
            "A layer is bound by latency when it keeps nothing busy half of the time: it waits on "
            "the launch, round trips or steps that do not overlap."
        )
    if "network" in matters:
        full = [layer for layer in report["layers"] if layer["bound_by"] == "network"]
        link_cycles = sum(layer["busy"]["network"] * layer["cycles"] for layer in full)
        share = link_cycles / sum(layer["cycles"] for layer in full)
        yield f"In network-bound layers, the busiest link is busy {percent(share)} of the time."
    sustained = busy["matrix"] * config["array"].get("efficiency", 1)
    if "matrix" in matters and report["mac_utilization"] < (1 - _WORTH_A_WORD) * sustained:
        yield (
            f"While busy, the arrays reach {percent(report['mac_utilization'] / busy['matrix'])} "
            f"of their peak, since tiles are too narrow or too short to keep "
            f"{config['array']['rows']}×{config['array']['cols']} PEs filled."
        )
    core_cycles = max(report["cycles"] * config["cores"], 1)
    stalls = dict(report["units"]["matrix"]["stalled"])
    unused_cycles = sum(_unused_cycles(layer, config["cores"]) for layer in report["layers"])
    if (share := unused_cycles / core_cycles) >= _WORTH_A_WORD:
        yield f"{_unused_cores(report)}: cores have no work {percent(share)} of the time."
        stalls["barrier"] -= unused_cycles  # that is where they wait
    cause, cycles = max(stalls.items(), key=lambda item: item[1])
    if (share := cycles / core_cycles) >= _WORTH_A_WORD:
        awaited = "the links" if cause == "barrier" and "links" in matters else _AWAITED[cause]
        yield f"The arrays wait for {awaited} {percent(share)} of the time."
    bus_bytes = dram["read_bytes"] + dram["write_bytes"]
    if dram["requested_bytes"] < (1 - _WORTH_A_WORD) * bus_bytes and matters & {"dram", "latency"}:
        yield (
            f"Short runs waste DRAM bursts: the program asks for {size(dram['requested_bytes'])}, "
            f"and {size(bus_bytes)} cross the bus."
        )


def _unused_cycles(layer: Mapping[str, Any], cores: int) -> int:
    return layer["cycles"] * (cores - layer["cores"]) if layer["cores"] else 0


def _unused_cores(report: Mapping[str, Any]) -> str:
    """Say which layers leave the most cores without work, by the operator that they are led by."""
    cores, kinds = report["config"]["cores"], defaultdict(list)
    for layer in report["layers"]:
        leading = (noun for noun, words in _CONTRACTIONS.items() if _runs_any(layer, words))
        kinds[next(leading, "layer without a product")].append(layer)
    noun = max(kinds, key=lambda noun: sum(_unused_cycles(x, cores) for x in kinds[noun]))
    if (most := max(layer["cores"] for layer in kinds[noun])) < cores:
        return f"No {noun} uses more than {most} of the {cores} cores"
    worst = max(report["layers"], key=lambda layer: _unused_cycles(layer, cores))
    return f"Layers such as '{worst['name']}' use only {worst['cores']} of the {cores} cores"


def _runs_any(layer: Mapping[str, Any], words: tuple[str, ...]) -> bool:
    return any(word in operator for operator in layer["operators"] for word in words)


def _headroom(report: Mapping[str, Any]) -> str:
    share = report["lower_bound_cycles"] / max(report["cycles"], 1)
    return (
        "With each layer at its lower bound on this chip, the run would take "
        f"{percent(share)} of its time."
        if 0 < share <= 1 and not report.get("has_variable_work")
        else ""
    )
