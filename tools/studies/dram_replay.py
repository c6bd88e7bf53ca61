"""Replaying a trace of accesses on the DRAM model alone."""

from dataclasses import asdict

from rich.console import RenderableType

from npucc.backend_sim.dram.replay import replay
from npucc.configs.dram import Dram
from npucc.quantities import duration, percent, size
from npucc.tools.reports.report import Data, Report, ReportKind
from npucc.tools.reports.terminal import facts
from npucc.tools.studies.dram_traces import read_trace


def replay_report(trace: str, device: str, dram: Dram) -> Report:
    accesses = read_trace(trace, dram)
    result = replay(accesses, dram)
    data = DRAM.header | {
        "trace": trace,
        "device": device,
        "settings": dram.model_dump(mode="json", by_alias=True, exclude_none=True),
        "accesses": len(accesses),
        **asdict(result),
        "gb_per_s": (result.read_bytes + result.write_bytes) / result.seconds / 1e9,
        "row_hit_rate": result.row_hits / (result.row_hits + result.activations),
    }
    return Report(data, DRAM)


def _summary(report: Data) -> RenderableType:
    peak_gb_per_s = Dram.model_validate(report["settings"]).peak_bytes_per_second / 1e9
    return facts(
        {
            "Trace": f"{report['trace']}, {report['accesses']:,} accesses, on {report['device']}",
            "Time": f"{duration(report['seconds'])} ({report['cycles']:,} DRAM cycles)",
            "Bus": f"{size(report['read_bytes'])} read, {size(report['write_bytes'])} written; "
            f"{report['gb_per_s']:,.1f} GB/s, "
            f"{percent(report['gb_per_s'] / peak_gb_per_s)} of peak",
            "Rows": f"{percent(report['row_hit_rate'])} of bursts hit; "
            f"{report['activations']:,} activations",
        }
    )


DRAM = ReportKind("dram", _summary)
