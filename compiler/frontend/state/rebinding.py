"""Makes `tensor.data = other` visible to a trace, which sees no operator in it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, set_proxy_slot

_DATA: Any = vars(torch._C.TensorBase)["data"]


def rebind(tensor: Tensor, other: Tensor) -> None:
    """Do `tensor.data = other`, and let the trace read `other` wherever `tensor` is used next."""
    alias = other.detach()
    _DATA.__set__(tensor, alias)
    if mode := get_proxy_mode():
        set_proxy_slot(tensor, mode.tracer, get_proxy_slot(alias, mode.tracer))


@contextmanager
def tracked_rebinding(
    on_use: Callable[[Tensor, bool], None] = lambda *_: None,
) -> Iterator[dict[int, tuple[Tensor, Tensor]]]:
    """Yield, by `id`, each tensor whose `.data` is assigned in the block, and its first memory.

    `on_use` is told of each use of `.data`, and whether it assigns, as `set_(other)` does too.
    """
    rebound: dict[int, tuple[Tensor, Tensor]] = {}
    thread, is_busy = threading.current_thread(), False

    def get(tensor: Tensor) -> Tensor:
        if threading.current_thread() is thread and not is_busy:
            on_use(tensor, False)
            mode = get_proxy_mode()
            if mode and mode.pre_dispatch:  # export sees no operator in `.data` either
                return tensor.detach()
        return _DATA.__get__(tensor)

    def assign(tensor: Tensor, other: Tensor) -> None:
        nonlocal is_busy  # each torch function mode on the way calls this again
        if is_busy or threading.current_thread() is not thread:
            return _DATA.__set__(tensor, other)
        on_use(tensor, True)
        is_busy = True
        try:
            rebound.setdefault(id(tensor), (tensor, tensor.detach()))
            return rebind(tensor, other)
        finally:
            is_busy = False

    def set_(tensor: Tensor, *source: Any, **keywords: Any) -> Tensor:
        if keywords or len(source) != 1 or not isinstance(source[0], Tensor):
            return torch._C.TensorBase.set_(tensor, *source, **keywords)
        assign(tensor, source[0])
        return tensor

    with patch.multiple(Tensor, data=property(get, assign), set_=set_):
        yield rebound
