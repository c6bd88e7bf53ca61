"""A scaling report for a terminal, in the layout of PyTorch's DDP benchmark."""

from collections.abc import Iterator, Mapping
from typing import Any

from npucc.backend_sim.links.fabric import Fabric
from npucc.configs.topology import Link, Nics, Topology, load_topology
from npucc.quantities import duration, percent, size
from npucc.tools.reports.terminal import literal, plain_text, table
from npucc.tools.studies.scaling.iterations import PERCENTILES, decimals_for, heading
from npucc.tools.studies.scaling.losses import CAUSES, lost_efficiency

Data = Mapping[str, Any]

_RULE = "-" * 35


def report_text(report: Data) -> str:
    lines = [
        *(_RULE, "npucc distributed benchmark suite", _RULE, ""),
        f"* PyTorch version: {report['pytorch_version']}",
        f"* Chip: {report['config']['name']}, simulated by npucc {report['npucc_version']}",
        f"* Distributed backend: {report['options']['algorithm']} all-reduce",
        f"* Maximum bucket size: {report['bucket_size']}MB",
        f"* {variation_words(report)}",
        *("", *topology_lines(load_topology(report["topology"]))),
    ]
    for benchmark in report["benchmark_results"]:
        lines += ["", heading(benchmark), "", *_percentile_lines(benchmark)]
        lines += ["", *_scaling_table(benchmark).splitlines()]
        lines += ["", *_loss_table(benchmark).splitlines()]
    return "\n".join(literal(line).plain for line in lines)


def variation_words(report: Data) -> str:
    given, words = report["variation"], []
    if given["jitter"]:
        words.append(f"Jitter of {100 * given['jitter']:g}%")
    if given["stragglers"]:
        chance, slowdown = 100 * given["stragglers"], given["straggler_slowdown"]
        words.append(f"{chance:g}% of iterations straggle at {slowdown:g}x the time")
    sentence = "Jitter and stragglers are off, so all percentiles are equal"
    if words:
        sentence = f"{'; '.join(words)} (seed {report['seed']}, {report['iterations']} iterations)"
    if given["spread"]:
        sentence += f"; the chips' speeds spread by {100 * given['spread']:g}%"
    return sentence


def topology_lines(topology: Topology) -> list[str]:
    """Say what is assumed of every link, with the keys that change it."""
    shape = "x".join(map(str, topology.grid))
    kind = "one-way ring" if topology.one_way else topology.kind
    lines = [topology.description] if topology.description else []
    lines += [f"{topology.machines} machine(s), each a {kind} of {shape} chip(s)"]
    links: dict[str, tuple[str, Link | Nics]] = {"link": ("Each link", topology.link)}
    if topology.matrix:
        lines += ["", *topology.matrix.splitlines(), ""]
        joins = "to a switch" if Fabric(topology).machine.is_switched else "between two chips"
        links = (
            {"link": (f"Each NVLink, {joins}", topology.link)}
            if any(topology.nvlink_counts)
            else {}
        )
        links["pcie"] = "Each chip's PCIe port", topology.pcie
        links["sockets"] = "Between sockets (SYS)", topology.sockets
    if topology.machines > 1:
        links["nics"] = f"Each of {topology.nic_count} NIC(s)", topology.nics
    for key, (noun, link) in links.items():
        speed, latency = size(link.bandwidth_bytes_per_second), duration(link.latency_seconds)
        lines.append(f"{noun}: {speed}/s each way, {latency} (topology.{key})")
    for odd in topology.exceptions:
        one, other = odd.between
        lines.append(f"Between chips {one} and {other}: {size(odd.bandwidth_bytes_per_second)}/s")
    if topology.issue_seconds:
        time = duration(topology.issue_seconds)
        lines.append(f"Each gradient and bucket holds the cores {time} (topology.issue_time)")
    title = f"--- Topology {topology.name} ---"
    return [title, "", *lines, "", "-" * len(title)]


def _percentile_lines(benchmark: Data) -> Iterator[str]:
    rows, batch = benchmark["result"], benchmark["batch_size"]
    medians = [row["percentiles"]["p50"] for row in rows]
    decimals, width = decimals_for(medians), max(6, len(str(int(batch / min(medians)))))
    yield " " * 22 + f"{'sec/iter':>{11 + decimals}}{'ex/sec':>{width + 4}}" * len(PERCENTILES)
    for row in rows:
        cells = (
            f"  {name}:  {seconds:.{decimals}f}s  {int(batch / seconds):{width}d}/s"
            for name, seconds in row["percentiles"].items()
        )
        yield f"{len(row['ranks']):4} GPUs -- {row['label']:>8}:{''.join(cells)}"


def _scaling_table(benchmark: Data) -> str:
    rows = [
        (
            row["label"],
            f"{row['samples_per_second']:,.0f}",
            percent(row["efficiency"]),
            duration(row["communication_seconds"]) if row["limiting_link"] else "-",
            duration(row["exposed_seconds"]) if row["limiting_link"] else "-",
            limiting_link(row),
        )
        for row in benchmark["result"]
    ]
    headings = ("Chips", "Total ex/sec", "Efficiency", "Communication", "Exposed", "Limiting link")
    buckets = benchmark["bucket_bytes"]
    note = f"{size(sum(buckets))} of gradients in {len(buckets)} bucket(s)."
    return f"{plain_text(table(headings, rows, numeric=range(1, 5)))}\n{note}"


def _loss_table(benchmark: Data) -> str:
    alone, *others = benchmark["result"]
    shares = [(row["label"], lost_efficiency(row, alone).values()) for row in others]
    rows = [(label, *map(points, (sum(lost), *lost))) for label, lost in shares]
    headings = ("Chips", "Points lost", *(w[0].upper() + w[1:] for w in CAUSES.values()))
    note = "Points of efficiency, by cause. Starting collectives is topology.issue_time."
    return f"{plain_text(table(headings, rows, numeric=range(1, len(headings))))}\n{note}"


def points(share: float) -> str:
    return f"{100 * share:z.2f}"


def limiting_link(row: Data) -> str:
    link = row["limiting_link"]
    return f"{link}, busy {percent(row['limiting_link_busy'])}" if link else "-"
