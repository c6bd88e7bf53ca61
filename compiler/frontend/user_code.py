"""Running users' Python: its failures become one message, and its modules stay untouched."""

import copy
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from npucc.compiler.frontend.refusals import DEPENDS_ON_VALUES, VALUE_DEPENDENCE
from npucc.compiler.frontend.state.snapshot import Snapshot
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
    if isinstance(error, DEPENDS_ON_VALUES):
        return VALUE_DEPENDENCE
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    first_paragraph = " ".join(text.strip().partition("\n\n")[0].split())
    return f"{type(error).__name__}: {first_paragraph}".removesuffix(": ")


def tensors_of(value: object) -> list[torch.Tensor]:
    """Return the tensors in nested containers, and all those that modules among them hold."""
    found: list[torch.Tensor] = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, nn.Module):
            found += named_tensors(leaf).values()
        elif isinstance(leaf, torch.Tensor):
            found.append(leaf)
    return list({id(tensor): tensor for tensor in found}.values())


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors that a module holds, by every path that leads to them.

    Parameters and buffers come first, so a tied tensor's first name is the one PyTorch gives it.
    """
    held = Snapshot(module, follows_code=False).tensors
    return dict((*module.named_parameters(), *module.named_buffers())) | held


def in_place_of(tensor: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Return `new`, as a parameter with the same gradient hooks if `tensor` is one."""
    if not isinstance(tensor, nn.Parameter):
        return new
    parameter = nn.Parameter(new, tensor.requires_grad)
    _carry_hooks(tensor, parameter, lambda hook: hook)
    return parameter


def _carry_hooks(old: Any, new: torch.Tensor, copy_hook: Callable[[Any], Any]) -> None:
    if new.requires_grad and new is not old:
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(copy_hook(hook))
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(copy_hook(hook))


def copy_with(value: T, convert: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """Return a deep copy with each tensor replaced by `convert(tensor)`.

    Tied weights stay tied, parameters keep their hooks, and closures refer to the copy.
    """
    copies: dict[int, Any] = {}
    tensors = tensors_of(value)
    for tensor in tensors:
        new = convert(tensor)
        has_hooks = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
        if isinstance(tensor, nn.Parameter) and (new is not tensor or has_hooks):
            new = nn.Parameter(new, tensor.requires_grad)
        copies[id(tensor)] = new
    cells = _copy_closures(value, copies)
    # The warnings are torch's own; and copying is no part of a trace that may be going on.
    with warnings.catch_warnings(action="ignore", category=FutureWarning), _disable_current_modes():
        result = copy.deepcopy(value, copies)
        for tensor in tensors:
            _carry_hooks(tensor, copies[id(tensor)], lambda hook: copy.deepcopy(hook, copies))
    for old, cell in cells:
        with suppress(ValueError):  # it is not bound yet
            cell.cell_contents = copies.get(id(old.cell_contents), old.cell_contents)
    return result


def _copy_closures(value: object, copies: dict[int, Any]) -> list[tuple[CellType, CellType]]:
    """Give the closures that modules reach new, empty cells. Return each old cell with its new."""
    cells: dict[int, tuple[CellType, CellType]] = {}
    for module in (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, nn.Module)):
        for old in Snapshot(module).closures:
            own = tuple(cells.setdefault(id(c), (c, CellType()))[1] for c in old.__closure__ or ())
            new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, own)
            new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
            copies[id(old)] = new
    return list(cells.values())


def without_values(value: T) -> T:
    """Return a deep copy on the meta device."""
    return copy_with(value, lambda tensor: tensor.detach().to("meta"))
