from contextlib import nullcontext
from typing import TYPE_CHECKING

import click

from npucc.errors import Error
from npucc.tools.cli import options as shared
from npucc.tools.cli.hazards import hazards_option
from npucc.tools.cli.reporting import (
    Destinations,
    report_options,
    simulation_options,
    what_if_option,
)
from npucc.tools.run.options import Plugins
from npucc.tools.run.simulation_options import SimulationOptions

if TYPE_CHECKING:
    from npucc.tools.run.program import Program


@click.command("sim")
@click.argument("path", metavar="FILE.npu")
@shared.config_options(default="the one it was compiled for")
@click.option("--inputs", metavar="IN.npz", help="Also execute it, on these arrays.")
@click.option("--outputs", type=shared.OutputFile(), metavar="OUT.npz", help="Save its results.")
@click.option("--expect", metavar="WANT.npz", help="Check its results against these arrays.")
@click.option(
    "--argument",
    "arguments",
    multiple=True,
    metavar="[NAME=]N",
    help="Time it with this launch argument, such as a decode position; repeatable.",
)
@click.option("--entry", metavar="NAME", help="Start at this entry.  [default: its first]")
@click.option("--dram-trace", type=shared.OutputFile(), help="Write its DRAM accesses.")
@click.option(
    "--dram-trace-format",
    type=click.Choice(("npucc", "ramulator", "dramsim3"), case_sensitive=False),
    help="The lines of --dram-trace.  [default: npucc]",
)
@shared.flags_of(Plugins, "plugins")
@hazards_option
@what_if_option
@report_options(row="layer")
@simulation_options
def command(
    path: str,
    config_name: str | None,
    settings: tuple[str, ...],
    inputs: str | None,
    outputs: str | None,
    expect: str | None,
    arguments: tuple[str, ...],
    entry: str | None,
    dram_trace: str | None,
    dram_trace_format: str | None,
    plugins: Plugins,
    check_hazards: bool,
    what_if: bool,
    destinations: Destinations,
    simulation: SimulationOptions,
) -> int:
    """Time a binary. Needs no PyTorch.

    Arrays go by the program's names for them, or by position (arr_0, arr_1, ...). Another config
    may change timing, such as the clock or DRAM, but not the architecture.
    """
    from npucc.backend_sim.launch import Launch
    from npucc.tools.api.calls import load
    from npucc.tools.cli import output
    from npucc.tools.run import archives
    from npucc.tools.run.system import refuse_unused_links
    from npucc.tools.studies.dram_traces import writing_trace
    from npucc.tools.studies.single_run import time_program

    if inputs is None and (outputs is not None or expect is not None):
        raise Error("--outputs and --expect need values. Give --inputs IN.npz too.")
    if dram_trace_format and not dram_trace:
        raise Error("--dram-trace-format needs a file to write. Give --dram-trace FILE too.")
    program = load(path, plugin=plugins.plugin)
    values = dict(_argument(text, program) for text in arguments)
    if inputs is not None and any(tensor.name in values for tensor in program.input_tensors):
        raise Error("The launch argument is one of --inputs. Leave --argument out.")
    program = program.launched(Launch(program.binary, entry, values))
    taken, given = program.input_tensors, program.output_tensors
    config = shared.resolve_config(config_name, settings, program.binary.config)
    system, keys = program.system, (each.partition("=")[0] for each in settings)
    refuse_unused_links(keys, system.has_links, system.named_topology is not None)
    arrays = None if inputs is None else archives.read_inputs(inputs, taken)
    wanted = None if expect is None else archives.read_arrays(expect, given, "output")

    form = dram_trace_format or "npucc"
    accesses = writing_trace(dram_trace, form, config) if dram_trace else nullcontext()
    with output.working(), accesses as sink:
        report = time_program(
            program,
            config,
            arrays,
            archives.OutputFiles(given, outputs, wanted),
            check_hazards=check_hazards,
            dram_trace=sink,
            options=simulation,
            doubles_resources=what_if,
        )
    return output.deliver(report, destinations)


def _argument(text: str, program: "Program") -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    try:
        return name.strip() or program.only_argument(), int(number)
    except ValueError:
        raise Error(f"--argument {text}: give a whole number, or NAME=NUMBER.") from None
