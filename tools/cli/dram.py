import click

from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import Destinations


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
def command(trace: str, device: str, settings: tuple[str, ...], json_path: str | None) -> int:
    """Replay lines of `R|W ADDRESS BYTES` on the DRAM model alone.

    Addresses are decimal, or hexadecimal after 0x. Keys to --set start with `dram.`.
    """
    from npucc.configs.load import load_dram, parse_overrides
    from npucc.tools.cli import output
    from npucc.tools.studies.dram_replay import replay_report

    dram = load_dram(device, parse_overrides(settings))
    with output.working():
        report = replay_report(trace, device, dram)
    return output.deliver(report, Destinations(json_path))
