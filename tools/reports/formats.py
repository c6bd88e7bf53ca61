"""What a report adds for narrow formats and sparsity."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from npucc.configs.schema import Config
from npucc.ir import cycles, isa
from npucc.ir.binary import Binary
from npucc.quantities import percent

if TYPE_CHECKING:
    from npucc.backend_sim.timing.results import Counts


def format_figures(
    binary: Binary, counts: "Counts", config: Config, live_macs: int | None
) -> dict[str, Any] | None:
    """Say which encodings the array takes as they are, and what expanding the others costs."""
    encodings = {x.encoding for x in binary.code if isinstance(x, isa.Vector) and x.encoding}
    if not encodings and live_macs is None:
        return None
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for each in encodings:
        words = [*(x.value for x in each.formats), ":".join(map(str, each.sparsity))]
        names[cycles.is_in_array(config, each)].add(" ".join(words).strip())
    return {
        "direct": sorted(names[True]),
        "expanded": sorted(names[False]),
        "expansion_cycles": counts.expansion_cycles // config.cores,
        "gated_macs": None if live_macs is None else max(counts.macs - live_macs, 0),
    }


def format_facts(report: Mapping[str, Any]) -> dict[str, str]:
    """Give the lines that a summary has for formats, and for the accuracy that they cost."""
    facts = {}
    if formats := report.get("formats"):
        share = formats["expansion_cycles"] / max(report["cycles"], 1)
        gated = (formats["gated_macs"] or 0) / max(report["macs"], 1)
        parts = [
            formats["direct"] and f"the array takes {', '.join(formats['direct'])} as stored",
            formats["expanded"]
            and f"expanding {', '.join(formats['expanded'])} keeps the vector unit busy "
            f"{percent(share)} of the time",
            formats["gated_macs"] is not None and f"{percent(gated)} of the MACs are gated",
        ]
        facts["Formats"] = "; ".join(part for part in parts if part)
    if accuracy := report.get("accuracy"):
        snr_db, agreement = accuracy["snr_db"], accuracy["top_choice_agreement"]
        facts["Accuracy"] = (
            f"{'no error' if snr_db is None else f'{snr_db:.1f} dB signal to noise'} against the "
            f"unquantised model; the top choice agrees in {percent(agreement)} of "
            f"{accuracy['choices']:,} row(s)"
        )
    return facts
