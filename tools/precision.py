"""What `--dtype` does to a model."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch.utils._pytree import tree_map_only

from npucc.tools.models.request import Model

_FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def with_dtype(model: Model, dtype: str | None) -> Model:
    """A copy of the model and its floating inputs in `dtype`."""
    if dtype is None:
        return model

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(_FLOATS[dtype]) if tensor.is_floating_point() else tensor

    inputs, kwargs = tree_map_only(torch.Tensor, cast, (model.inputs, dict(model.kwargs)))
    module = deepcopy(model.module).to(_FLOATS[dtype])
    return replace(model, module=module, inputs=inputs, kwargs=kwargs)
