"""Names the resource that bounds a layer."""

from typing import TYPE_CHECKING

from npucc.configs.schema import Config

if TYPE_CHECKING:
    from npucc.backend_sim.timing.results import Counts

# A layer that keeps no resource busier than this is waiting on latencies, not on a rate.
_BOUND_SHARE = 0.5
_OF_EACH_CORE = ("matrix", "vector", "custom", "scratchpad", "dma")


def busy_shares(counts: "Counts", config: Config) -> dict[str, float]:
    """Give the share of the time that each resource is in use; a core's, as a mean over all."""
    cycles = counts.cycles or float("inf")
    core_cycles, seconds = cycles * config.cores, cycles / config.clock_hz
    bus_bytes = counts.read_bytes + counts.write_bytes
    return {
        "matrix": counts.units["matrix"].busy / core_cycles,
        "vector": counts.units["vector"].busy / core_cycles,
        "dram": bus_bytes / (seconds * config.dram.peak_bytes_per_second),
        "network": min(counts.link_cycles / cycles, 1.0),
        "shared_memory": min(counts.shared_memory_cycles / cycles, 1.0),
        "scratchpad": min(max(counts.scratchpad_cycles.values()) / core_cycles, 1.0),
        "dma": min(counts.dma_issue_cycles / core_cycles, 1.0),
        **{name: u.busy / core_cycles for name, u in counts.units.items() if name == "custom"},
    }


def bound_by(counts: "Counts", shares: dict[str, float], config: Config) -> str:
    """Name the busiest resource, leaving out the cores that have no work."""
    scale = config.cores / min(counts.cores or config.cores, config.cores)
    shares = shares | {name: scale * shares[name] for name in _OF_EACH_CORE if name in shares}
    if max(shares.values()) < _BOUND_SHARE:
        return "latency"
    for unit in ("matrix", "vector"):  # what it waits for its operands is not its own time
        shares[unit] -= scale * counts.scratchpad_cycles[unit] / (counts.cycles * config.cores)
    return max(shares, key=shares.__getitem__)
