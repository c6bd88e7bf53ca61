"""Example inputs for each of the chips that train side by side."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten

from npucc.compiler.frontend.tensors import to_array
from npucc.tools.run.options import MAX_SEED, Options
from npucc.tools.run.system import chip_count
from npucc.tools.workloads.request import Model
from npucc.tools.workloads.training.step import TrainingStep


def batches_of_ranks(
    model: Model, options: Options, reseeded: Callable[[int], Model] | None
) -> list[Model]:
    """Give each rank the inputs that the model is built with under the seed plus that rank."""
    chips, batches = chip_count(options), [model]
    for rank in range(1, chips if reseeded else 1):
        assert reseeded
        other = TrainingStep.of(reseeded((options.seed + rank) % (MAX_SEED + 1)), options).model
        if _form(other) != _form(model):
            warnings.warn(
                "The example inputs change shape with the seed, so all chips get the same ones.",
                stacklevel=2,
            )
            return [model] * chips
        batches.append(replace(model, inputs=other.inputs, kwargs=other.kwargs))
    return batches if reseeded else batches * chips


def stacked_inputs(batches: Sequence[Model]) -> list[np.ndarray]:
    by_input = zip(*(_leaves(batch)[0] for batch in batches), strict=True)
    return [to_array(torch.stack(each)) for each in by_input if torch.is_tensor(each[0])]


def _leaves(model: Model) -> tuple[list[Any], Any]:
    return tree_flatten((model.inputs, dict(model.kwargs)))


def _form(model: Model) -> Any:
    leaves, nesting = _leaves(model)
    return nesting, [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in leaves]
