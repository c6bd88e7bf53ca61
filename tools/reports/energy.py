"""Energy from counted events, and a first-order estimate of area."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from npucc.configs.physical import area_by_part_mm2
from npucc.configs.schema import Config
from npucc.ir.isa import Unit
from npucc.ir.manifest import Work

if TYPE_CHECKING:
    from npucc.backend_sim.timing.results import Counts


def events(counts: "Counts") -> dict[str, Any]:
    """Return what costs energy, beside the bytes on the DRAM's bus."""
    by_kind = (Counter({kind.label: macs}) for kind, macs in counts.macs_by_dtype.items())
    return {
        "macs": dict(sum(by_kind, Counter[str]())),
        "vector_operations": counts.vector_operations,
        "scratchpad_bytes": counts.scratchpad_bytes,
        "shared_bytes": counts.shared_bytes,
        "network_bytes": counts.network_bytes,
        "dram_activations": counts.activations,
    }


def energy(
    counts: "Counts", config: Config, live_macs: int | None = None, **further_joules: float
) -> dict[str, float]:
    """Give the joules of each part. With `live_macs`, the other MACs were gated and cost none."""
    table, seconds = config.energy, counts.cycles / config.clock_hz
    # Only the vector unit multiplies the types without an entry, and its operations are counted.
    macs = counts.macs_by_dtype.items()
    live_share = 1 if live_macs is None else min(live_macs / max(counts.macs, 1), 1)
    if "custom" in counts.units:
        further_joules["units"] = counts.unit_femtojoules * 1e-15
    parts = {
        "mac": live_share * sum(n * getattr(table.mac, kind.rate_key, 0.0) for kind, n in macs),
        "vector": counts.vector_operations * table.vector_op,
        "scratchpad": counts.scratchpad_bytes * table.scratchpad_byte,
        "shared_memory": counts.shared_bytes * table.shared_byte,
        "network": counts.network_bytes * table.network_byte,
        "dram_activation": counts.activations * table.dram_activation,
        "dram_transfer": (counts.read_bytes + counts.write_bytes) * 8 * table.dram_bit,
        "static": seconds * config.cores * table.static_per_core,
        **further_joules,
    }
    total_joules = sum(parts.values())
    return {
        "total_joules": total_joules,
        **{f"{name}_joules": float(joules) for name, joules in parts.items()},
        "average_watts": total_joules / seconds if seconds else 0.0,
    }


def joules_per_item(joules: float, work: Work) -> dict[str, float | None]:
    """Divide a launch's energy among its samples, and among their new tokens."""
    per_inference = joules / work.samples
    per_token = per_inference / work.seq if work.seq else None
    return {"joules_per_inference": per_inference, "joules_per_token": per_token}


def area(config: Config, units: Iterable[Unit] = ()) -> dict[str, Any]:
    parts = area_by_part_mm2(config, config.area)
    for unit in units:
        count = config.cores if unit.in_dram is None else config.dram.channels
        parts["units"] = parts.get("units", 0) + count * unit.area_um2 / 1e6
    return {
        "estimate": "first-order",
        "total_mm2": sum(parts.values()),
        **{f"{name}_mm2": mm2 for name, mm2 in parts.items()},
    }
