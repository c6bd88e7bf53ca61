"""Which module and line each operator of a traced forward and backward pass belongs to."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._ops import HigherOrderOperator
from torch.fx.traceback import annotate
from torch.utils._python_dispatch import TorchDispatchMode

from npucc.compiler.frontend.locations import ANNOTATION, is_users_file
from npucc.compiler.frontend.refusals import CONTROL_FLOW, Refusals
from npucc.ir.graph import Location

_OWN_FOLDER = str(Path(__file__).parent)


class Attribution(TorchDispatchMode):
    """Annotates the nodes that are traced beneath it with their module and source line.

    A backward operator takes the place of the forward one that made its autograd node.
    """

    supports_higher_order_operators = True  # so that they are refused by name

    def __init__(self) -> None:
        super().__init__()
        self._paths = [""]
        self._phase = "forward"
        self._by_autograd_node: dict[int, Location] = {}

    @contextmanager
    def following(self, module: nn.Module) -> Iterator[None]:
        """Note which part of `module` is running, by hooks that last as long as the block."""
        with ExitStack() as hooks:
            for path, each in module.named_modules():
                enter = partial(self._enter, path)
                hooks.enter_context(each.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(each.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, path: str, *_: object) -> None:
        self._paths.append(path)

    def _leave(self, *_: object) -> None:
        self._paths.pop()

    @contextmanager
    def backward(self) -> Iterator[None]:
        self._phase = "backward"
        with torch.autograd.set_multithreading_enabled(False):
            yield
        self._phase = "forward"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # a question about a tensor, which makes no node
            return func(*args, **(kwargs or {}))
        if isinstance(func, HigherOrderOperator) and str(func) in CONTROL_FLOW:
            refusals = Refusals()  # at once, since tracing its backward pass would fail
            refusals.add(str(func), self._location(), CONTROL_FLOW[str(func)])
            refusals.check()
        with annotate({ANNOTATION: self._location()}):
            return func(*args, **(kwargs or {}))

    def _location(self) -> Location:
        if self._phase == "backward":
            node = torch._C._current_autograd_node()
            origin = node and self._by_autograd_node.get(node._sequence_nr())
            return replace(origin or Location(), phase="backward")
        location = Location(self._paths[-1], "", *_users_line(), phase="forward")
        # Autograd has just made this operator's node, if it has one.
        self._by_autograd_node.setdefault(torch.autograd._get_sequence_nr() - 1, location)
        return location


def _users_line() -> tuple[str, int]:
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if is_users_file(file) and not file.startswith(_OWN_FOLDER):
            return Path(file).name, frame.f_lineno
        frame = frame.f_back
    return "", 0
