"""Results of a graph that share memory, which the code after a graph break may rely on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npucc.compiler.frontend.state.numbering import memory_of


@dataclass(frozen=True)
class _Layout:
    """A layout says where a result lies: in the memory of which argument or output of the chip."""

    owner: int  # the tensor arguments come first
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the owner's own


class Aliases:
    """The chip gives each piece of memory once, and every result is then a view of one."""

    def __init__(self, arguments: Sequence[Tensor], values: Sequence[Any], results: Sequence[Any]):
        """`values` are all that the graph computes, in order, as tensors without contents."""
        firsts: dict[tuple[int, torch.dtype], Tensor] = {}
        for value in (*arguments, *values):
            if isinstance(value, Tensor):
                firsts.setdefault((memory_of(value), value.dtype), value)
        owners = {id(argument): (number, argument) for number, argument in enumerate(arguments)}
        self._results: list[Any] = []
        for result in results:
            if isinstance(result, Tensor):
                first = firsts[memory_of(result), result.dtype]
                number, _ = owners.setdefault(id(first), (len(owners), first))
                offset = int(result.storage_offset() - first.storage_offset())
                result = _Layout(number, tuple(result.shape), result.stride(), offset)
            self._results.append(result)
        self.outputs = [tensor for _, tensor in owners.values()][len(arguments) :]
        """What the chip must compute."""

    def results(self, arguments: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Any]:
        """Return the graph's results for real arguments, from the chip's outputs."""
        owners = [*arguments]
        for output, like in zip(outputs, self.outputs, strict=True):
            owner = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
            owners.append(owner.copy_(output))
        return [
            _placed(owners[each.owner], each) if isinstance(each, _Layout) else each
            for each in self._results
        ]


def _placed(owner: Tensor, layout: _Layout) -> Tensor:
    """Autograd must not take the result for a view, or it would forbid changing it in place."""
    offset = owner.storage_offset() + layout.offset
    return owner.new_empty(0).set_(owner.untyped_storage(), offset, layout.shape, layout.strides)
