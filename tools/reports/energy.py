"""Energy from counted events, and a first-order estimate of area."""

from typing import TYPE_CHECKING, Any

from npucc.configs.physical import area_by_part_mm2
from npucc.configs.schema import Config
from npucc.ir.manifest import Work

if TYPE_CHECKING:
    from npucc.backend_sim.timing.results import Counts


def events(counts: "Counts") -> dict[str, Any]:
    """Return what costs energy, beside the bytes on the DRAM's bus."""
    return {
        "macs": {dtype.label: macs for dtype, macs in counts.macs_by_dtype.items()},
        "vector_operations": counts.vector_operations,
        "scratchpad_bytes": counts.scratchpad_bytes,
        "shared_bytes": counts.shared_bytes,
        "network_bytes": counts.network_bytes,
        "dram_activations": counts.activations,
    }


def energy(counts: "Counts", config: Config, **further_joules: float) -> dict[str, float]:
    table, seconds = config.energy, counts.cycles / config.clock_hz
    # Only the vector unit multiplies the types without an entry, and its operations are counted.
    macs = counts.macs_by_dtype.items()
    parts = {
        "mac": sum(count * getattr(table.mac, dtype.label, 0.0) for dtype, count in macs),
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


def area(config: Config) -> dict[str, Any]:
    parts = area_by_part_mm2(config, config.area)
    return {
        "estimate": "first-order",
        "total_mm2": sum(parts.values()),
        **{f"{name}_mm2": mm2 for name, mm2 in parts.items()},
    }
