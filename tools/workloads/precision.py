"""What `--dtype` does to a model."""

from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from npucc.compiler.frontend import quantize
from npucc.compiler.frontend.export import export
from npucc.compiler.frontend.user_code import copy_with, tensors_of, user_code
from npucc.errors import Error
from npucc.ir.graph import Graph
from npucc.ir.view import View
from npucc.tools.workloads.request import Model

FLOATS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.float32,  # of everything between the contractions
}


def with_dtype(model: Model, dtype: str | None) -> Model:
    """The model and its floating inputs in `dtype`: a copy, unless they are in it already."""
    if dtype is None:
        return model

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        needs_cast = tensor.is_floating_point() and tensor.dtype is not FLOATS[dtype]
        return tensor.detach().to(FLOATS[dtype]) if needs_cast else tensor

    parts = (model.module, model.inputs, dict(model.kwargs))
    if {t.dtype for t in tensors_of(parts) if t.is_floating_point()} <= {FLOATS[dtype]}:
        return model
    with user_code(f"Copying the model to cast it to {dtype}"):
        module, inputs, kwargs = copy_with(parts, cast)
    return replace(model, module=module, inputs=inputs, kwargs=kwargs)


def export_int8(model: Model, has_values: bool) -> ExportedProgram:
    """An fp32 model with its contractions in int8. Without values, the scales are arbitrary."""
    exported = export(model.module, model.inputs, model.kwargs, quantize.DECOMPOSITIONS)
    example = tree_leaves((model.inputs, dict(model.kwargs))) if has_values else None
    quantize.quantize(exported, example)
    return exported


def int8_activations(graph: Graph) -> list[View]:
    """What the value check needs to see of a run; each is named after its node."""
    return [op.output.view for op in graph.ops() if op.location.operator == "quantize"]


def refuse_unquantized(graph: Graph) -> None:
    """An operator whose lowering multiplies floats by itself would not be int8."""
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
