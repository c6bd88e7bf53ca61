"""How a module nests its tensors, as plain data that a binary can carry.

A nesting is `{"tensor": position}`, `{"value": constant}`, or one of `tuple`, `list` (of nestings)
and `dict` (of key and nesting pairs). `{"strided": [position, strides, offset]}` is an input whose
layout is fixed. A program that came from no module has None: a flat list.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from npucc.errors import Error

TENSOR = object()  # stands for a tensor among leaves


class FixedLayout(NamedTuple):
    """Stands for an input that must lie in memory like this. None is for what does not matter."""

    strides: list[int | None]
    offset: int | None


def describe(spec: pytree.TreeSpec, leaves: Sequence[Any]) -> Any:
    """Return the nesting of a flattened tree, whose leaves are TENSOR, layouts or constants."""
    return _describe(spec, iter(leaves), count())


def _describe(spec: pytree.TreeSpec, leaves: Iterator[Any], positions: Iterator[int]) -> Any:
    if spec.is_leaf():
        leaf = next(leaves)
        if leaf is TENSOR:
            return {"tensor": next(positions)}
        if isinstance(leaf, FixedLayout):
            return {"strided": [next(positions), *leaf]}
        is_plain = isinstance(leaf, bool | int | str | None) or (
            isinstance(leaf, float) and np.isfinite(leaf)
        )
        return {"value": leaf if is_plain else repr(leaf)}
    children = [_describe(child, leaves, positions) for child in spec.children()]
    keys = spec.context
    if (
        isinstance(keys, list)
        and len(keys) == len(children)
        and all(isinstance(k, str | int) for k in keys)
    ):
        return {"dict": [[key, child] for key, child in zip(keys, children, strict=True)]}
    return {"list" if spec.type is list else "tuple": children}


def rebuild(nesting: Any, tensors: Sequence[Any], spec: pytree.TreeSpec | None = None) -> Any:
    """Nest `tensors`; in the module's own containers, if torch's `spec` for them is at hand."""
    if nesting is None:
        return tensors[0] if len(tensors) == 1 else tuple(tensors)
    if spec is not None:
        return pytree.tree_unflatten(pytree.tree_leaves(rebuild(nesting, tensors)), spec)
    ((kind, content),) = nesting.items()
    if kind == "dict":
        return {key: rebuild(child, tensors) for key, child in content}
    if kind in ("tuple", "list"):
        children = [rebuild(child, tensors) for child in content]
        return tuple(children) if kind == "tuple" else children
    return tensors[content] if kind == "tensor" else content


def flatten_call(nesting: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return a call's tensors in the program's order. It must be nested like the example."""
    leaves, spec = pytree.tree_flatten((tuple(args), kwargs))
    is_tensor = [isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves]
    given = describe(
        spec, [TENSOR if t else leaf for t, leaf in zip(is_tensor, leaves, strict=True)]
    )
    tensors = [leaf for t, leaf in zip(is_tensor, leaves, strict=True) if t]
    if nesting is None:
        return tensors
    parts = zip(nesting["tuple"], given["tuple"], ("args", "kwargs"), strict=True)
    matches = sorted(pair for part in parts for pair in _match(tensors, *part))
    return [tensors[at] for _, at in matches]


def _match(
    tensors: Sequence[Any], wanted: Any, given: Any, where: str
) -> Iterator[tuple[int, int]]:
    if _summary(wanted) != _summary(given):
        raise Error(
            f"The program was compiled for {_summary(wanted)} as {where}, not {_summary(given)}. "
            "Call it as the example inputs were given, or compile it again."
        )
    if "tensor" in wanted:
        yield wanted["tensor"], given["tensor"]
    if "strided" in wanted:
        position, *layout = wanted["strided"]
        _require_layout(tensors[given["tensor"]], FixedLayout(*layout), where)
        yield position, given["tensor"]
    given_children = _children(given)
    for key, child in _children(wanted).items():
        yield from _match(tensors, child, given_children[key], f"{where}[{key!r}]")


def _require_layout(tensor: torch.Tensor | np.ndarray, layout: FixedLayout, where: str) -> None:
    """Several chips' batches are stacked along further first axes, which are left out."""
    if isinstance(tensor, np.ndarray):
        strides, offset = [stride // tensor.itemsize for stride in tensor.strides], 0
    else:
        strides, offset = list(tensor.stride()), int(tensor.storage_offset())
    pairs = (*zip(strides[::-1], layout.strides[::-1], strict=False), (offset, layout.offset))
    if any(wanted not in (None, got) for got, wanted in pairs):
        raise Error(
            f"What the model does depends on how {where} lies in memory, through as_strided or a "
            f"change to its reshape. Its strides {strides} or its offset {offset} are not the "
            "example's. Lay it out like the example, or compile again with it as the example."
        )


def _children(nesting: Any) -> dict[Any, Any]:
    ((kind, content),) = nesting.items()
    return dict(
        content if kind == "dict" else enumerate(content) if kind in ("tuple", "list") else ()
    )


def _summary(nesting: Any) -> str:
    ((kind, content),) = nesting.items()
    if kind == "dict":
        return f"the keys {sorted(_children(nesting), key=repr)}"
    if kind in ("tuple", "list"):
        return f"{len(content)} item{'s' * (len(content) != 1)}"
    return "a tensor" if kind in ("tensor", "strided") else repr(content)
