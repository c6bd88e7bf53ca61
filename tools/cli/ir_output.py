"""What `npucc ir` and `npucc opt` share: where the text goes, and its colours."""

import re
import sys
from typing import TYPE_CHECKING

import click

from npucc.tools.cli import options as shared

if TYPE_CHECKING:
    from npucc.compiler.pipeline import IR
    from npucc.configs.schema import Config
    from npucc.tools.workloads.ir_text.storage import Examples

# The first pattern that matches gives the colour. They serve for the assembly too.
_COLORS = {
    "bright_black": r'(?://|;).*|loc\((?:"(?:[^"\\\n]|\\.)*"|[^"\n])*',
    "magenta": r'"?npu\.\w+"?|\b[A-Z]{3,}\b|(?<!\S)\.[a-z]+',
    "green": r'"(?:[^"\\\n]|\\.)*"',
    "cyan": r"[%@][\w.$]+|\br[0-9]+\b",
    "yellow": r"\b(?:tensor|memref)<[^>\n]*>|\b(?:b?f|u?i)(?:16|32|64|8)\b",
}
_TOKEN = re.compile("|".join(f"(?P<{color}>{pattern})" for color, pattern in _COLORS.items()))

text_options = shared.stacked(
    click.option("--generic", is_flag=True, help="Print MLIR's generic form, for other tools."),
    click.option("--color/--no-color", default=None, help="Colour it.  [default: on a terminal]"),
    click.option(
        "-o",
        "--output",
        "path",
        type=shared.OutputFile(allows_stdout=True),
        default="-",
        help="Write to a file, with the weights in another beside it.",
    ),
)


def write(path: str, text: str, color: bool | None) -> None:
    from rich.console import Console

    from npucc.tools.cli import output

    if color is None:
        color = path == "-" and sys.stdout.isatty() and not Console().no_color
    if color:
        text = _TOKEN.sub(lambda match: click.style(match[0], fg=match.lastgroup), text)
    output.write(path, text)


def write_program(
    path: str,
    program: "IR",
    config: "Config",
    examples: "Examples",
    generic: bool,
    color: bool | None,
) -> None:
    from npucc.ir.text.document import print_ir
    from npucc.tools.workloads.ir_text.storage import header_for, write_ir

    header = header_for(program, config)
    if path == "-":
        write(path, print_ir(program, header, generic), color)
    elif color:
        raise click.UsageError("A coloured file could not be read again. Leave out --color or -o.")
    else:
        weights_path = write_ir(path, program, header, examples, generic)
        click.echo(f"Wrote {path}{f' and {weights_path}' if weights_path else ''}.", err=True)
