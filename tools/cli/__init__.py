"""The `npucc` command. Each subcommand is a thin layer over library calls.

Commands import what they need when they run, so that `--help` starts at once.
"""

import atexit
import errno
import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

import click

from npucc.errors import Error
from npucc.tools.cli import messages
from npucc.tools.cli.interruptions import Interrupted, interruptible
from npucc.tools.run.cache import process
from npucc.version import VERSION

EXIT_CHECK_FAILED = 1
EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130
_EXIT_PIPE_CLOSED = 141

# The modules of this package that define a `command`, in the order that --help lists them.
_COMMAND_MODULES = (
    "run",
    "compile",
    "sim",
    "serve",
    "colocate",
    "sweep",
    "search",
    "report",
    "train",
    "plan",
    "ddp",
    "diff",
    "bench",
    "dram",
    "validate",
    "show_ir",
    "opt",
    "dump",
    "assemble",
    "listing",
    "config",
    "cache",
)

atexit.register(gc.freeze)  # or Python spends a second on torch's garbage as it exits
# A full collection scans all of torch, so wait for two million new objects between two of them.
gc.set_threshold(2000, 10, 100)


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "npucc",
    cls=_InOrder,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="npucc")
def npucc() -> None:
    """Compile PyTorch models for an NPU, and simulate them. Try: npucc run resnet18"""


for _module in _COMMAND_MODULES:
    npucc.add_command(import_module(f"{__name__}.{_module}").command)


def main(arguments: Sequence[str] | None = None, command: click.Command = npucc) -> int:
    """Run a command line, and return its exit status."""
    messages.shown.clear()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with interruptible(), process.running_a_command():
            status = command.main(arguments, prog_name=command.name, standalone_mode=False)
            sys.stdout.flush()
        return status or 0
    except Error as error:
        return _stop(f"npucc: error: {error}", EXIT_BAD_INPUT)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except Interrupted as interruption:
        return _stop(str(interruption), interruption.exit_status)
    except click.Abort:
        return _stop("npucc: interrupted", _EXIT_INTERRUPTED)
    except MemoryError:
        advice = "Use a smaller model or chip, or --no-weights."
        return _stop(f"npucc: error: This computer ran out of memory. {advice}", EXIT_BAD_INPUT)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Python would try again to write what standard output holds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            return _EXIT_PIPE_CLOSED
        cause = f"Cannot write {error.filename or 'the output'}: {str(error.strerror).lower()}"
        return _stop(f"npucc: error: {cause}.", EXIT_BAD_INPUT)


def _stop(message: str, status: int) -> int:
    with suppress(OSError):  # the terminal may be gone
        click.echo(message, err=True)
    return status
