"""What a graph is judged against: a computation in eager PyTorch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from npucc.compiler.frontend.importer import Imported
from npucc.compiler.frontend.user_code import copy_with, named_tensors
from npucc.ir.view import View
from npucc.tools.checking.shadow import FollowingControlFlow, tensors_in, written_arguments


class Reference(Protocol):
    """A reference is the PyTorch code that a graph was captured from."""

    def run(self, mode: AbstractContextManager) -> dict[str, Tensor]:
        """Run the code once under `mode`, on copies, and name each of the graph's outputs."""

    @property
    def lowered(self) -> tuple[GraphModule, Mapping[str, View]]:
        """The ATen graph that was imported, and what each of its nodes became, by name."""


@dataclass(frozen=True, repr=False)
class ModuleReference:
    """A module's forward pass. After its results come the tensors that it changes in place."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    exported: GraphModule
    imported: Imported

    @property
    def lowered(self) -> tuple[GraphModule, Mapping[str, View]]:
        return self.exported, self.imported.views

    def run(self, mode: AbstractContextManager) -> dict[str, Tensor]:
        try:  # the copy shares the parameters if it can, so that no second set of weights is held
            return self._run(mode, list(self.module.parameters()))
        except _ParameterWriteError:
            return self._run(mode, [])

    def _run(self, mode: AbstractContextManager, shared: list[nn.Parameter]) -> dict[str, Tensor]:
        call, shared_ids = (self.module, self.args, dict(self.kwargs)), set(map(id, shared))
        module, args, kwargs = copy_with(call, lambda t: t if id(t) in shared_ids else _clone(t))
        with torch.no_grad(), mode, _GuardParameters(shared):
            leaves, _ = pytree.tree_flatten_with_path(module(*args, **kwargs))
            outputs = self._at_capacity(leaves)
        if not self.imported.graph.updates:
            return outputs
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        graph = self.imported.graph
        held = dict[str, Tensor](module.named_parameters(remove_duplicate=False))
        held |= dict(module.named_buffers(remove_duplicate=False)) | named_tensors(module)
        held |= {port.name: x for port, x in zip(graph.inputs, given, strict=False)}
        return outputs | {port.name: held[port.updates] for port in graph.outputs if port.updates}

    def _at_capacity(self, leaves: list[Any]) -> dict[str, Tensor]:
        """Name the results, padded as the graph holds them, and then the sizes that it outputs."""
        ports = iter(self.imported.graph.outputs)
        outputs, counts = {}, dict[str, Tensor]()
        known = {"", *(each.name for each in self.imported.graph.sizes)}
        for (path, leaf), result in zip_longest(
            leaves, self.imported.results, fillvalue=(None, None)
        ):
            if isinstance(result, View) and isinstance(leaf, int | float):
                leaf = torch.tensor(leaf)
            if not isinstance(leaf, Tensor):
                continue
            if (port := next(ports, None)) and port.sizes and len(port.sizes) == leaf.dim():
                sizes = zip(port.sizes, leaf.shape, strict=True)
                counts |= {name: torch.tensor(n) for name, n in sizes if name not in known}
                spare = (most - n for most, n in zip(port.view.shape, leaf.shape, strict=True))
                leaf = torch.nn.functional.pad(leaf, [n for each in spare for n in (each, 0)][::-1])
            outputs[f"output{pytree.keystr(path or ())}"] = leaf
        return outputs | counts


@dataclass(frozen=True, repr=False)
class StackedReference:
    """The forward passes of several batches, with each result stacked."""

    first: ModuleReference
    calls: Callable[[], Sequence[tuple[tuple[Any, ...], Mapping[str, Any]]]]

    @property
    def lowered(self) -> tuple[GraphModule, Mapping[str, View]]:
        return self.first.lowered

    def run(self, mode: AbstractContextManager) -> dict[str, Tensor]:
        runs = [replace(self.first, args=a, kwargs=k).run(mode) for a, k in self.calls()]
        with mode:
            return {name: torch.stack([each[name] for each in runs]) for name in runs[0]}


def _clone(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class _ParameterWriteError(Exception):
    """The model is about to change a parameter that it shares with the user's module."""


class _GuardParameters(FollowingControlFlow):
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self._storages = {parameter.untyped_storage() for parameter in parameters}

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func._schema.is_mutable:
            names = (formal.name for formal in func._schema.arguments)
            given = dict(zip(names, args, strict=False)) | kwargs
            written = tensors_in([given.get(name) for name in written_arguments(func)])
            if any(tensor.untyped_storage() in self._storages for tensor in written):
                raise _ParameterWriteError
        return func(*args, **kwargs)
