"""From the text of `cmd` to the words of a process. No shell ever sees either."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path, PurePath
from string import Formatter, Template

from npucc.errors import suggestion

_PYTHON = ("python", "python3")
_DOUBLE = "Write {{ and }} for braces that are to stay"


def fill(text: str, parameters: Mapping[str, str]) -> str:
    """Return the command on one line, with each `{parameter}` filled in. Raises ValueError."""
    try:
        pieces = list(Formatter().parse(text))
    except ValueError:
        raise ValueError(f"a brace has no partner. {_DOUBLE}") from None
    filled = ""
    for literal, name, form, conversion in pieces:
        filled += literal
        if name is None:
            continue
        whole = name + (f"!{conversion}" if conversion else "") + (f":{form}" if form else "")
        if whole in parameters:
            filled += parameters[whole]
        elif literal.endswith("$") and whole.isidentifier():
            filled += f"{{{whole}}}"
        else:
            hint = suggestion(whole, parameters)
            raise ValueError(f"'{{{whole}}}' is not a parameter.{hint} {_DOUBLE}")
    command = " ".join(filled.split())
    _split(command)
    return command


def words_of(command: str, environment: Mapping[str, str], folder: Path) -> list[str]:
    """Return the words, with variables expanded and this interpreter as Python.

    Raises ValueError.
    """
    template = Template(command)
    if unset := [name for name in template.get_identifiers() if name not in environment]:
        raise ValueError(f"the command uses ${unset[0]}, which is not set")
    words = _split(template.safe_substitute(environment))
    python = next((n for n, word in enumerate(words) if word in _PYTHON), None)
    if python is not None:
        words[python] = sys.executable
        # A launcher before it may start the script in another folder.
        if (script := "".join(words[python + 1 : python + 2])).endswith(".py"):
            words[python + 1] = str(folder / script)
    return words


def mpi_processes(words: Sequence[str]) -> int:
    """Return the N of `mpirun ... --np N`, or 1."""
    launched = False
    for word, following in pairwise(words):
        launched |= PurePath(word).name == "mpirun"
        if word == sys.executable:
            break
        if launched and word == "--np" and following.isdecimal():
            return int(following)
    return 1


def _split(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        raise ValueError("a quote is left open, or a backslash comes last") from None
    if not words:
        raise ValueError("there is no command")
    return words
