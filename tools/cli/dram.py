import json
from dataclasses import asdict

import click

from npucc.tools.cli import options as shared
from npucc.version import VERSION

FORMAT_VERSION = 1


@click.command("dram")
@click.argument("trace")
@click.option(
    "--device",
    required=True,
    metavar="NAME|FILE",
    help="A DRAM device, such as ddr4_3200; or a config, for that chip's DRAM.",
)
@shared.set_option
@shared.json_option
def command(trace: str, device: str, settings: tuple[str, ...], json_path: str | None) -> None:
    """Replay lines of `R|W ADDRESS BYTES` on the DRAM model alone.

    Addresses are decimal, or hexadecimal after 0x. Keys to --set start with `dram.`.
    """
    from npucc.backend_sim.dram.replay import replay
    from npucc.configs.load import load_dram, parse_overrides
    from npucc.quantities import duration, percent, size
    from npucc.tools.cli import output
    from npucc.tools.reports.terminal import facts
    from npucc.tools.studies.dram_traces import read_trace

    dram = load_dram(device, parse_overrides(settings))
    with output.working():
        accesses = read_trace(trace, dram)
        result = replay(accesses, dram)
    bytes_per_second = (result.read_bytes + result.write_bytes) / result.seconds
    hit_rate = result.row_hits / (result.row_hits + result.activations)
    report = {
        "format_version": FORMAT_VERSION,
        "kind": "dram",
        "npucc_version": VERSION,
        "trace": trace,
        "device": device,
        "settings": dram.model_dump(mode="json", by_alias=True, exclude_none=True),
        "accesses": len(accesses),
        **asdict(result),
        "gb_per_s": bytes_per_second / 1e9,
        "row_hit_rate": hit_rate,
    }
    if json_path:
        output.write(json_path, json.dumps(report, indent=2) + "\n")
    if json_path != "-":
        rows = {
            "Trace": f"{trace}, {len(accesses):,} accesses, on {device}",
            "Time": f"{duration(result.seconds)} ({result.cycles:,} DRAM cycles)",
            "Bus": f"{size(result.read_bytes)} read, {size(result.write_bytes)} written; "
            f"{bytes_per_second / 1e9:,.1f} GB/s, "
            f"{percent(bytes_per_second / dram.peak_bytes_per_second)} of peak",
            "Rows": f"{percent(hit_rate)} of bursts hit; {result.activations:,} activations",
        }
        output.show(facts(rows))
