"""What a report adds for several chips. Its other figures are those of the chip that ends last."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from npucc.quantities import duration, joules, percent, size
from npucc.tools.reports.energy import energy
from npucc.tools.run.system import System

if TYPE_CHECKING:
    from npucc.backend_sim.timing.cluster import ClusterTiming


def link_joules(timing: "ClusterTiming", system: System) -> float:
    """Give the energy of all the links."""
    return 8 * timing.link_bytes * system.topology.bit_joules


def cluster_figures(timing: "ClusterTiming", system: System) -> dict[str, Any]:
    config = system.chip
    chip, link, clock_hz = timing.last_chip, timing.limiting_link, config.clock_hz
    joules_of = {
        k: energy(x.total, config)["total_joules"]
        for k, x in {id(x): x for x in timing.chips}.items()
    }
    on_chips = sum(joules_of[id(each)] for each in timing.chips)
    return {
        "chips": system.chips,
        "topology": system.topology.name,
        "has_own_links": system.named_topology is None,
        "link_bytes_per_second": system.topology.link.bandwidth_bytes_per_second,
        "link_latency_seconds": system.topology.link.latency_seconds,
        "algorithm": system.algorithm,
        "used_symmetry": timing.used_symmetry,
        "communication_seconds": timing.communication_cycles / clock_hz,
        "exposed_seconds": chip.exposed_cycles / clock_hz,
        "issue_seconds": chip.issue_cycles / clock_hz,
        "limiting_link": link,
        "limiting_link_busy": timing.link_seconds[link] / timing.seconds if link else None,
        "link_bytes": timing.link_bytes,
        "link_dram_bytes": chip.link_dram_bytes,
        "link_joules": link_joules(timing, system),
        "total_joules": on_chips + link_joules(timing, system),
        "collectives": [
            {
                "pattern": each.pattern.value,
                "ranks": len(each.ranks),
                "axes": each.axes,
                "runs": each.runs,
                "size_bytes": each.size_bytes,
                "start_cycle": round(each.start_cycle),
                "end_cycle": round(each.end_cycle),
            }
            for each in timing.collectives
        ],
    }


def cluster_facts(report: Mapping[str, Any]) -> dict[str, str]:
    """Give the lines that a summary has for several chips."""
    if not (cluster := report.get("cluster")):
        return {}
    collectives, exposed = cluster["collectives"], cluster["exposed_seconds"]
    runs = [(each.get("runs", 1), each["size_bytes"]) for each in collectives]
    links = (
        f"{sum(n for n, _ in runs):.0f} collective(s) of "
        f"{size(round(sum(n * b for n, b in runs)))} "
        f"take {duration(cluster['communication_seconds'])}; the cores wait {duration(exposed)} "
        f"({percent(exposed / (report['seconds'] or 1))})"
    )
    if link := cluster["limiting_link"]:
        links += f"; busiest is {link} ({percent(cluster['limiting_link_busy'])})"
    return {
        "Chips": f"{cluster['chips']} of {cluster['topology']}, {_links_used(cluster)}using "
        f"{joules(cluster['total_joules'])} in all, {joules(cluster['link_joules'])} of it on "
        "links; the other figures are one chip's",
        "Links": links,
    }


def _links_used(cluster: Mapping[str, Any]) -> str:
    if "link_bytes_per_second" not in cluster:  # an older report
        return ""
    whose = "the chip's own" if cluster["has_own_links"] else "that topology's"
    speed, hop = size(cluster["link_bytes_per_second"]), duration(cluster["link_latency_seconds"])
    return f"on {whose} links of {speed}/s each way and {hop} a hop, "
