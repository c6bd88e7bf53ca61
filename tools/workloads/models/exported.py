"""Models saved by `torch.export.save`. Loading one can run any code, as a Python file can."""

import os
import zipfile
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from npucc.compiler.frontend.dynamic.sizes import dynamic_axes
from npucc.compiler.frontend.export import runnable
from npucc.compiler.frontend.tracing import quietly
from npucc.compiler.frontend.user_code import tensors_of, user_code, without_values
from npucc.errors import Error
from npucc.files import os_errors
from npucc.ir.isa import MAX_ARGUMENT
from npucc.tools.workloads.request import Model, Request


def load_exported(request: Request) -> Model:
    """Load `FILE.pt2`, with the example inputs that it was saved with."""
    request.refuse_options_but((), ", and export the model with the shapes that you want")
    path = os.path.expanduser(request.spec)
    with os_errors("read", path), open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise Error(f"{path} is not a .pt2 archive. Write one with torch.export.save.")
        file.seek(0)
        with user_code(f"Loading {path}"), quietly():
            import_module(
                "torch.ao.quantization.fx._decomposed"
            )  # which registers PT2E's operators
            exported = torch.export.load(file)
    with user_code(f"Loading {path}"):
        for name in exported.graph_signature.buffers:  # meta ones come back wanting gradients
            if name in exported.state_dict:
                exported.state_dict[name] = exported.state_dict[name].detach()
        args, kwargs = exported.example_inputs or _placeholders(exported, request)
        parts = (runnable(exported), tuple(args), dict(kwargs))
        if not request.weights or any(tensor.is_meta for tensor in tensors_of(parts)):
            parts = without_values(parts)
            _move_to_meta(parts[0])
    return Model(*parts, dynamic_shapes=_dynamic_shapes(exported, *parts))


def _dynamic_shapes(exported: ExportedProgram, module: Any, args: Any, kwargs: Any) -> Any:
    """Mark again the axes that were saved with a largest size. Others keep the example's."""
    examples = {node.name: node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")}
    specs = (s for s in exported.graph_signature.input_specs if s.kind is InputKind.USER_INPUT)
    shapes, dims = ShapesCollection(), dict[Any, Dim]()
    for spec, leaf in zip(specs, pytree.tree_leaves((args, kwargs)), strict=True):
        axes = dynamic_axes(examples[spec.arg.name])
        for axis, size in axes.items():
            span = exported.range_constraints.get(size)
            if span and size.is_Symbol and span.upper <= MAX_ARGUMENT and size not in dims:
                name = f"{spec.arg.name}_{axis}"
                dims[size] = Dim(name, min=int(span.lower), max=int(span.upper))
        if marked := {axis: dims[size] for axis, size in axes.items() if size in dims}:
            shapes[leaf] = marked
    return shapes.dynamic_shapes(module, args, kwargs) if dims else None


def _placeholders(exported: ExportedProgram, request: Request) -> Sequence[Any]:
    """Return inputs of the right shapes, for an archive that has no example."""
    if request.weights:
        raise Error(
            f"{request.spec} holds no example inputs. Save it with them, or use --no-weights."
        )
    examples = {node.name: node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")}
    leaves = [
        spec.arg.value
        if isinstance(spec.arg, ConstantArgument)
        else torch.empty(
            [*map(int, examples[spec.arg.name].shape)],
            dtype=examples[spec.arg.name].dtype,
            device="meta",
        )
        for spec in exported.graph_signature.input_specs
        if spec.kind is InputKind.USER_INPUT
    ]
    return pytree.tree_unflatten(leaves, exported.call_spec.in_spec)


def _move_to_meta(module: Any) -> None:
    """Change to meta the device that a saved graph names for each tensor that it makes."""
    for graph_module in module.modules():
        if isinstance(graph_module, torch.fx.GraphModule):
            for node in graph_module.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate(
                    (node.args, node.kwargs),
                    lambda each: torch.device("meta") if isinstance(each, torch.device) else each,
                )
            graph_module.recompile()
