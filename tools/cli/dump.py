from fnmatch import fnmatchcase

import click

from npucc.errors import Error, suggestion
from npucc.tools.cli import options as shared


@click.command("dump")
@click.argument("path", metavar="FILE.npu")
@click.option("--layer", "pattern", metavar="PATTERN", help="Only the code of layers that match.")
@click.option("--manifest", is_flag=True, help="Print the manifest, as JSON.")
@click.option("--memory-map", is_flag=True, help="Print where each tensor lies, and when.")
@click.option("--histogram", is_flag=True, help="Count the instructions, stored and executed.")
@click.option(
    "-o",
    "--output",
    "target",
    type=shared.OutputFile(allows_stdout=True),
    default="-",
    help="Write to a file.",
)
def command(
    path: str, pattern: str | None, manifest: bool, memory_map: bool, histogram: bool, target: str
) -> None:
    """Disassemble a binary, or list what is in it."""
    from npucc.ir.assembly.disassemble import disassemble
    from npucc.ir.container import load_binary
    from npucc.tools.cli import output
    from npucc.tools.reports import binary as tables
    from npucc.tools.reports.terminal import plain_text

    binary = load_binary(path)
    parts = []
    if manifest:
        parts.append(binary.manifest.model_dump_json(indent=2) + "\n")
    if memory_map:
        parts.append(plain_text(tables.memory_map(binary.manifest)) + "\n")
    if histogram:
        parts.append(plain_text(tables.histogram(binary)) + "\n")
    if pattern is not None:
        names = [layer.name for layer in binary.manifest.layers]
        layers = {number for number, name in enumerate(names) if fnmatchcase(name, pattern)}
        if not layers:
            raise Error(f"No layer of {path} matches '{pattern}'.{suggestion(pattern, names)}")
        parts.append(disassemble(binary, layers))
    output.write(target, "\n".join(parts) or disassemble(binary))
