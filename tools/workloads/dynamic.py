"""Which axes of a model's inputs are dynamic: from `--dynamic`, or as `torch.export` takes them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim, ShapesCollection
from torch.utils._pytree import tree_leaves

from npucc.errors import Error
from npucc.tools.run.options import Options, dynamic_ranges
from npucc.tools.workloads.request import Model

_AXES = {"batch": 0, "seq": 1}


def with_dynamic_axes(model: Model, name: str, options: Options) -> Model:
    """Mark the axes that `--dynamic` names, in each input whose example has that option's size."""
    if not (ranges := dynamic_ranges(options.dynamic)):
        return model
    if options.train or options.phase or model.dynamic_shapes:
        raise Error(
            "--dynamic is for a forward pass, of a model that marks no axis itself. Leave it out."
        )
    shapes = ShapesCollection()
    tensors = [x for x in tree_leaves((model.inputs, dict(model.kwargs))) if torch.is_tensor(x)]
    marked: dict[int, dict[int, Any]] = {id(tensor): {} for tensor in tensors}
    for key, (least, most) in ranges.items():
        axis = _AXES[key]
        having = [tensor for tensor in tensors if tensor.dim() > axis]
        size = model.options.get(key) if model.options else having and having[0].shape[axis]
        if not size or not (having := [each for each in having if each.shape[axis] == size]):
            raise Error(f"{name} has no input with a {key} axis. Leave --dynamic {key} out.")
        if not max(least, 2) <= size <= most:
            raise Error(
                f"The example of {name} has {key} {size}, and --dynamic needs one from "
                f"{max(least, 2)} to {most}. Give such a --{key}."
            )
        dim = Dim(key, min=least, max=most)
        for tensor in having:
            marked[id(tensor)][axis] = dim
    for tensor in tensors:
        shapes[tensor] = marked[id(tensor)]
    given = shapes.dynamic_shapes(model.module, model.inputs, dict(model.kwargs))
    return replace(model, dynamic_shapes=given)


def size_names(model: Model) -> list[dict[int, str]]:
    """Give the names of each input's dynamic axes, in the order of the flat inputs."""
    if model.dynamic_shapes is None:
        return []
    specs = model.dynamic_shapes
    if isinstance(specs, Mapping):
        names = [
            *model.module.forward.__code__.co_varnames[1 : 1 + len(model.inputs)],
            *model.kwargs,
        ]
        specs = [specs[name] for name in names] if {*names} == {*specs} else [*specs.values()]
    return [
        each
        for pair in zip((*model.inputs, *model.kwargs.values()), specs, strict=False)
        for each in _names(*pair)
    ]


def _names(value: Any, spec: Any) -> list[dict[int, str]]:
    if torch.is_tensor(value):
        dims = spec.items() if isinstance(spec, Mapping) else enumerate(spec or ())
        return [{axis: dim.__name__ for axis, dim in dims if isinstance(dim, Dim)}]
    if isinstance(value, Mapping) and isinstance(spec, Mapping):
        return [each for key in value for each in _names(value[key], spec.get(key))]
    if isinstance(value, tuple | list) and isinstance(spec, tuple | list):
        return [each for pair in zip(value, spec, strict=False) for each in _names(*pair)]
    return [{} for _ in tree_leaves(value)]
