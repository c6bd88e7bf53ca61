"""The operators that carry bodies and their calls through an export. None of them outlives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from npucc.ir.graph import Location

# Keys of a node's custom metadata.
BODY = "npucc_body"  # the number of the body that it is in, and of the recorded call that made it
STORE = "npucc_store"  # marks the `copy_` of a `block_call`'s result into an input that it changes

_LIBRARY = torch.library.Library("npucc", "FRAGMENT")


class CannotCopy(Exception):
    """A copy might not mean the same as the block, so the model must be exported whole."""


@dataclass(frozen=True)
class Site:
    """A site holds what one `block_call` needs, beyond the node's arguments."""

    body: int
    locations: Sequence[Location]  # of each recorded call


def _marker(signature: str) -> Callable[[Callable[..., Any]], Any]:
    def define(fake: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(fake.__name__ + signature)
        operator = getattr(torch.ops.npucc, name).default
        torch.library.register_fake(operator, fake, lib=_LIBRARY)
        return operator

    return define


def _like(tensor: Tensor) -> Tensor:
    if not tensor.storage_offset():
        return tensor.new_empty_strided(tensor.shape, tensor.stride())
    storage = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@_marker("(Tensor x, int body, int position) -> Tensor")
def block_input(x: Tensor, *_: int) -> Tensor:
    """Mark an input of a body, and give the body a tensor that it may change."""
    return _like(x)


@_marker("(Tensor[] results, Tensor[] inputs, int[] changed, int body) -> Tensor[]")
def block_body(results: list[Tensor], *_: Any) -> list[Tensor]:
    """End a body, and give tensors that are laid out like its results.

    The inputs are given as the body leaves them, and the results end with those that it changed.
    """
    return [_like(result) for result in results]


@_marker("(Tensor[] body, Tensor[] inputs, int number) -> Tensor[]")
def block_call(body: list[Tensor], *_: Any) -> list[Tensor]:
    """Stand for the results of bodies on these inputs, which are laid out like `body`."""
    return [_like(result) for result in body]


# What they do may show only in buffers that are withheld from the graph.
has_side_effect(block_body)
has_side_effect(block_call)
