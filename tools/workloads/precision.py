"""What `--dtype` does to a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from npucc.compiler.frontend.user_code import copy_with, tensors_of, user_code
from npucc.tools.workloads.hub_types import kept_types
from npucc.tools.workloads.request import Model

T = TypeVar("T")

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Under a narrow type, everything between the products has one of those.
FLOATS |= {"int8": torch.float32} | dict.fromkeys(
    ("fp8", "fp8e5m2", "mxfp8", "mxfp4"), torch.bfloat16
)


def with_dtype(model: Model, dtype: str | None) -> Model:
    """Cast the model and its floating inputs to `dtype`, in a copy unless they are in it already.

    A Hugging Face model keeps in fp32 what `from_pretrained` would, and fp8 tensors stay fp8.
    """
    if dtype is None or dtype == model.dtype:
        return model
    parts = (model.module, model.inputs, dict(model.kwargs))
    floats = [t for t in tensors_of(parts) if t.is_floating_point() and t.itemsize > 1]
    if all(tensor.dtype is FLOATS[dtype] for tensor in floats):
        return model
    with user_code(f"Copying the model to cast it to {dtype}"):
        kept = kept_types(model.module, FLOATS[dtype])
        types = {id(tensor): kept.get(id(tensor), FLOATS[dtype]) for tensor in floats}
        module, inputs, kwargs = with_types(parts, types)
    return replace(model, module=module, inputs=inputs, kwargs=kwargs, dtype=dtype)


def with_types(holder: T, types: Mapping[int, torch.dtype]) -> T:
    """Copy a module or container, with each tensor whose id is in `types` cast to that type."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        wanted = types.get(id(tensor), tensor.dtype)
        needs_cast = tensor.is_floating_point() and tensor.dtype is not wanted
        return tensor.detach().to(wanted) if needs_cast else tensor

    return copy_with(holder, cast)
