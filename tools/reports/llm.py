"""What a report adds for a step of a language model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from npucc.backend_sim.launch import Launch
from npucc.ir.manifest import Tensor
from npucc.quantities import duration, joules, size


def llm_figures(launch: Launch, report: Mapping[str, Any]) -> dict[str, Any] | None:
    """Give the figures of all the chips together, if the launch is a prefill or a decode step."""
    manifest = launch.binary.manifest
    phase, context = manifest.work.phase, manifest.work.context
    if not (phase and context):
        return None
    batch, new_tokens = manifest.work.batch or 1, manifest.work.seq or 1
    positions: Any = launch.given_tables.get("position", manifest.work.positions)
    if not len(positions):
        positions = [next(iter(launch.argument_values.values()), 0)]
    lengths = np.ravel(positions) + new_tokens
    seconds, cluster = report["seconds"], report["cluster"]
    chips = manifest.mesh.chips  # the stages of a pipeline share what one binary holds
    tokens = batch * new_tokens * manifest.mesh.data_ranks
    cache_bytes = chips * sum(t.size_bytes for t in manifest.state if t.name.startswith("cache."))
    growing = [each for each in manifest.state if each.name.endswith((".keys", ".values"))]
    return {
        "phase": phase,
        "live_tokens": round(lengths.mean()),
        "time_to_first_token_seconds": seconds if phase == "prefill" else None,
        "time_per_output_token_seconds": seconds if phase == "decode" else None,
        "tokens_per_second": tokens / seconds,
        "joules_per_token": (cluster or report["energy"])["total_joules"] / tokens,
        "weight_bytes": chips * manifest.constant_bytes,
        "cache_bytes": cache_bytes,
        "cache_bytes_per_token": chips
        // manifest.mesh.data_ranks
        * sum(t.size_bytes // (batch * t.shape[2]) for t in growing),
        "live_cache_bytes": cache_bytes - chips * sum(_spare_bytes(t, lengths) for t in growing),
    }


def _spare_bytes(cache: Tensor, lengths: np.ndarray) -> int:
    slots = cache.shape[2]
    return round(cache.size_bytes // slots * np.maximum(slots - lengths, 0).mean())


def llm_facts(report: Mapping[str, Any]) -> dict[str, str]:
    """Give the lines that a summary has for a language model."""
    if not (llm := report.get("llm")):
        return {}
    rate = f"{llm['tokens_per_second']:,.1f}"
    if llm["phase"] == "prefill":
        speed = f"{duration(llm['time_to_first_token_seconds'])} to the first token; {rate} prompt"
    else:
        speed = f"{duration(llm['time_per_output_token_seconds'])} per output token; {rate}"
    where = ", on all chips together" if report.get("cluster") else ""
    return {
        "Tokens": f"{speed} tokens/s; {joules(llm['joules_per_token'])} per token",
        "Holds": f"{size(llm['weight_bytes'])} of weights; {size(llm['cache_bytes'])} of cache, "
        f"{size(llm['live_cache_bytes'])} of it live with {llm['live_tokens']:,} tokens{where}",
    }
