"""The `npucc` command. Each subcommand is a thin layer over library calls.

Commands import what they need when they run, so that `--help` starts at once.
"""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import click

from npucc.errors import Error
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
    "colocate",
    "sweep",
    "report",
    "train",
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
)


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


class _Terminated(BaseException):
    """Its argument is the signal's number."""


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Let `kill` and a closed terminal clean up as Ctrl-C does: no stray file or process."""

    def terminate(number: int, _: object) -> None:
        raise _Terminated(number)

    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
        and threading.current_thread() is threading.main_thread()
    ]
    try:
        for number in numbers:
            signal.signal(number, terminate)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None, command: click.Command = npucc) -> int:
    """Run a command line, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with _unwinding_on_signals():
            status = command.main(arguments, prog_name=command.name, standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except Error as error:
        click.echo(f"npucc: error: {error}", err=True)
        return EXIT_BAD_INPUT
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        click.echo("npucc: interrupted", err=True)
        return _EXIT_INTERRUPTED
    except _Terminated as termination:
        return 128 + termination.args[0]
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_PIPE_CLOSED
