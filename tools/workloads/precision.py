"""What `--dtype` does to a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from npucc.compiler.frontend import quantize
from npucc.compiler.frontend.export import export
from npucc.compiler.frontend.user_code import copy_with, tensors_of, user_code
from npucc.errors import Error
from npucc.ir.graph import Graph
from npucc.tools.workloads.hub_types import kept_types
from npucc.tools.workloads.request import Model

T = TypeVar("T")

FLOATS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.float32,  # of everything between the contractions
}


def with_dtype(model: Model, dtype: str | None) -> Model:
    """Cast the model and its floating inputs to `dtype`, in a copy unless they are in it already.

    A Hugging Face model keeps in fp32 what `from_pretrained` would.
    """
    if dtype is None or dtype == model.dtype:
        return model
    parts = (model.module, model.inputs, dict(model.kwargs))
    floats = [tensor for tensor in tensors_of(parts) if tensor.is_floating_point()]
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


def export_int8(model: Model, has_values: bool) -> ExportedProgram:
    """Export an fp32 model with its contractions in int8.

    Without values, the scales are arbitrary.
    """
    exported = export(model.module, model.inputs, model.kwargs, quantize.DECOMPOSITIONS)
    example = tree_leaves((model.inputs, dict(model.kwargs))) if has_values else None
    quantize.quantize(exported, example)
    return exported


def refuse_unquantized(graph: Graph) -> None:
    """Refuse an operator whose lowering multiplies floats by itself, and so would not be int8."""
    places = {
        str(op.location): None
        for op in graph.ops()
        if op.is_contraction and op.inputs[0].value.dtype.is_float
    }
    if places:
        raise Error(
            f"These have no int8 form: {'; '.join(places)}. Write them with matmul, linear or "
            "convolution, or use another dtype."
        )
