"""Example inputs for each of the batches that chips work on side by side, and their parts."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from npucc.compiler.frontend.tensors import to_array
from npucc.errors import Error
from npucc.tools.run.options import MAX_SEED, Options
from npucc.tools.run.system import data_ranks
from npucc.tools.workloads.request import Model


def batches_of_ranks(
    model: Model, options: Options, reseeded: Callable[[int], Model] | None
) -> list[Model]:
    """Give each rank the inputs that the model is built with under the seed plus that rank."""
    ranks, batches = data_ranks(options), [model]
    for rank in range(1, ranks if reseeded else 1):
        assert reseeded
        other = reseeded((options.seed + rank) % (MAX_SEED + 1))
        if _form(other) != _form(model):
            warnings.warn(
                "The example inputs change shape with the seed, so all chips get the same ones.",
                stacklevel=2,
            )
            return [model] * ranks
        batches.append(replace(model, inputs=other.inputs, kwargs=other.kwargs))
    return batches if reseeded else batches * ranks


def whole_inputs(batches: Sequence[Model]) -> list[np.ndarray]:
    """Give the inputs of a program: those of one batch, or the stacks of several."""
    by_input = zip(*map(_tensors, batches), strict=True)
    return [to_array(torch.stack(each) if len(each) > 1 else each[0]) for each in by_input]


def batch_size(model: Model) -> int | None:
    """Give the size of the first axis, if all inputs agree on one."""
    sizes = {tensor.shape[0] for tensor in _tensors(model) if tensor.dim()}
    return sizes.pop() if len(sizes) == 1 else None


def micro_batches_of(model: Model, count: int) -> list[Model]:
    if count == 1:
        return [model]
    if not (size := batch_size(model)):
        raise Error("--micro-batches needs inputs that all have the batch as their first axis.")
    if size % count:
        raise Error(
            f"A batch of {size} does not divide into {count} micro-batches. "
            "Change --batch or --micro-batches."
        )

    def part(number: int) -> Model:
        def cut(tensor: Tensor) -> Tensor:
            return (
                tensor.narrow(0, number * size // count, size // count).clone()
                if tensor.dim()
                else tensor
            )

        inputs, kwargs = tree_map_only(Tensor, cut, (model.inputs, dict(model.kwargs)))
        return replace(model, inputs=inputs, kwargs=kwargs)

    return list(map(part, range(count)))


def _tensors(model: Model) -> list[Tensor]:
    return [x for x in tree_flatten((model.inputs, dict(model.kwargs)))[0] if isinstance(x, Tensor)]


def _form(model: Model) -> Any:
    leaves, nesting = tree_flatten((model.inputs, dict(model.kwargs)))
    return nesting, [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in leaves]
