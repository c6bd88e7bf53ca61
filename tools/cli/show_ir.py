from typing import TYPE_CHECKING

import click

from npucc.errors import Error
from npucc.tools.cli import ir_output
from npucc.tools.cli import options as shared
from npucc.tools.run.options import Options

if TYPE_CHECKING:
    from npucc.compiler.pipeline import IR
    from npucc.configs.schema import Config
    from npucc.ir.binary import Binary


@click.command("ir", epilog=shared.MODEL_HELP)
@click.argument("model")
@click.option(
    "--stage",
    type=click.Choice(["graph", "tile", "isa"], case_sensitive=False),
    help="The level to print, after all its passes.  [default: graph]",
)
@click.option("--after", metavar="PASS", help="Stop after this pass; `import` is before them all.")
@click.option("--each-pass", is_flag=True, help="Print the IR after every pass on the way.")
@click.option("--layer", "pattern", metavar="PATTERN", help="Only the layers that match.")
@click.option("--dot", is_flag=True, help="Draw the layers, in Graphviz's language.")
@ir_output.text_options
@shared.config_options()
@shared.model_options
def command(
    model: str,
    stage: str | None,
    after: str | None,
    each_pass: bool,
    pattern: str | None,
    dot: bool,
    generic: bool,
    color: bool | None,
    path: str,
    config_name: str | None,
    settings: tuple[str, ...],
    options: Options,
) -> None:
    """Print a model's graph, its tile program or its instructions."""
    from npucc.ir.binary import Binary
    from npucc.tools.cli import output
    from npucc.tools.studies.inspection.layers import only_layers, to_dot
    from npucc.tools.studies.inspection.passes import pass_named
    from npucc.tools.studies.inspection.stages import IMPORT, snapshots

    if stage and after:
        raise Error("--stage and --after both say where to stop. Give one of them.")
    if stage == "isa" and (dot or generic):
        raise Error("--dot and --generic are for the graph and tile stages.")
    if dot and (each_pass or generic or color):
        raise Error("--dot cannot go with --each-pass, --generic or --color.")
    if after not in (None, IMPORT):
        pass_named(after or "")
    config, options = shared.resolve_chip(config_name, settings, options)
    with output.working():
        from npucc.tools.workloads.named import capture_named

        workload = capture_named(model, options)
        taken = snapshots(workload, config, stage, after)
    _, last = taken[-1]
    if each_pass:
        parts = (f"// ----- after {n}\n{_text(p, config, pattern, generic)}" for n, p in taken)
        ir_output.write(path, "".join(parts), color)
    elif isinstance(last, Binary):
        ir_output.write(path, _text(last, config, pattern, generic), color)
    else:
        program = last if pattern is None else only_layers(last, pattern)
        if dot:
            output.write(path, to_dot(program))
            return
        arrays = workload.metadata.example_inputs if path != "-" else None
        examples = dict(zip((port.name for port in last.inputs), arrays or (), strict=False))
        ir_output.write_program(path, program, config, examples, generic, color)


def _text(program: "IR | Binary", config: "Config", pattern: str | None, generic: bool) -> str:
    from npucc.ir.assembly.disassemble import disassemble
    from npucc.ir.binary import Binary
    from npucc.ir.text.document import print_ir
    from npucc.tools.studies.inspection.layers import matching, only_layers
    from npucc.tools.workloads.ir_text.storage import header_for

    if isinstance(program, Binary):
        names = [[layer.name] for layer in program.manifest.layers]
        return disassemble(program, None if pattern is None else matching(names, pattern))
    program = program if pattern is None else only_layers(program, pattern)
    return print_ir(program, header_for(program, config), generic)
