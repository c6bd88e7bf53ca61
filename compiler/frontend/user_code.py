"""Running users' Python: its failures become one message, and its modules stay untouched."""

import copy
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from npucc.errors import Error

T = TypeVar("T")

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *sys.modules["npucc"].__path__,
    "<",  # frozen and generated code
)


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Report a failure as "DOING failed at FILE, line N: cause". Prints go to standard error."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise Error(f"{doing} failed{_place(error)}: {_cause(error)}") from error


def _place(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f" at {error.filename}, line {error.lineno}"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)]
    return f" at {_shortened(own[-1].filename)}, line {own[-1].lineno}" if own else ""


def _shortened(filename: str) -> Path:
    path = Path(filename)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _cause(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return "it ended the program. Put script code under `if __name__ == '__main__':`."
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    first_paragraph = " ".join(text.strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {first_paragraph}".removesuffix(": ")


def tensors_of(value: object) -> list[torch.Tensor]:
    """The tensors in nested containers and in modules: parameters, buffers and attributes."""
    found = []
    for leaf in pytree.tree_leaves(value):
        for holder in map(vars, leaf.modules()) if isinstance(leaf, nn.Module) else [leaf]:
            found += [item for item in pytree.tree_leaves(holder) if isinstance(item, torch.Tensor)]
    return list({id(tensor): tensor for tensor in found}.values())


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """`tensors_of` a module, each by its path."""
    names = {
        id(value): f"{path}.{name}".lstrip(".")
        for path, each in module.named_modules()
        for name, value in vars(each).items()
    }
    names |= {id(t): name for name, t in (*module.named_buffers(), *module.named_parameters())}
    return {names.get(id(t), f"constant{n}"): t for n, t in enumerate(tensors_of(module))}


def copy_with(value: T, convert: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """A deep copy with each tensor replaced by `convert(tensor)`. Tied weights stay tied."""
    replacements = {}
    for tensor in tensors_of(value):
        new = convert(tensor)
        if isinstance(tensor, nn.Parameter) and new is not tensor:
            new = nn.Parameter(new, tensor.requires_grad)
        replacements[id(tensor)] = new
    # The warnings are torch's own; and copying is no part of a trace that may be going on.
    with warnings.catch_warnings(action="ignore", category=FutureWarning), _disable_current_modes():
        return copy.deepcopy(value, replacements)


def without_values(value: T) -> T:
    """A deep copy on the meta device."""
    return copy_with(value, lambda tensor: tensor.detach().to("meta"))
