"""Value numbering of tensors that have no values: equal numbers mean equal expressions."""

from collections.abc import Hashable
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

UNKNOWN = 1  # the source of every tensor that was neither named nor made while numbering


class Content(NamedTuple):
    """A content is the expression that a piece of memory holds."""

    number: int
    sources: int  # a bit for each named tensor that it was computed from


def memory_of(tensor: Tensor) -> int:
    """Return a key that is equal for a tensor and its views."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


class Numbering(TorchDispatchMode):
    """Numbers the results of the operators that run beneath it, in place or not."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.read = 0  # the sources that some operator has used
        self.contents: dict[int, Content] = {}  # by memory
        self._alive: list[Any] = []  # so that no key is used twice

    def content(self, tensor: Tensor) -> Content:
        if memory_of(tensor) not in self.contents:
            self.store(tensor, Content(memory_of(tensor), UNKNOWN))
        return self.contents[memory_of(tensor)]

    def store(self, tensor: Tensor, content: Content) -> None:
        self._alive.append(tensor.untyped_storage() if tensor.layout is torch.strided else tensor)
        self.contents[memory_of(tensor)] = content

    def describe(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            is_strided = value.layout is torch.strided
            layout = (value.stride(), value.storage_offset()) if is_strided else ()
            return self.content(value).number, repr((value.dtype, value.shape, layout))
        is_symbol = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        return type(value).__name__ if is_symbol or " at 0x" in repr(value) else repr(value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a question about a tensor
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default and type(args[0]) is Tensor:
            with _disable_current_modes():
                literal = "" if args[0].is_meta else repr(args[0].tolist())
            self.store(args[0], Content(hash(literal), 0))
        leaves = tree_leaves((args, kwargs))
        operands = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        sources = reduce(or_, (self.content(each).sources for each in operands), 0)
        expression = (func, *map(self.describe, leaves))
        self.read |= sources
        result = func(*args, **kwargs)
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        made = [each for each in made if memory_of(each) not in map(memory_of, operands)]
        for position, tensor in enumerate((*made, *_written(func, args, kwargs))):
            self.store(tensor, Content(hash((expression, position)), sources))
        return result


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    formals = getattr(getattr(func, "_schema", None), "arguments", ())
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    written = [given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]
    if given.get("training"):  # batch norm's schema does not say so
        written += [given.get("running_mean"), given.get("running_var")]
    return [each for each in tree_leaves(written) if isinstance(each, Tensor)]
