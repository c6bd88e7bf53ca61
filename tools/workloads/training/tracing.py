"""From a training step to one graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

from npucc.compiler.frontend import nesting
from npucc.compiler.frontend.attribution import Attribution
from npucc.compiler.frontend.builder import Builder, order_like
from npucc.compiler.frontend.importer import Imported, Stored, import_graph
from npucc.compiler.frontend.optimizers import LOSS_SCALE, with_update
from npucc.compiler.frontend.randomness import HashedRandomness
from npucc.compiler.frontend.tracing import trace
from npucc.compiler.frontend.user_code import copy_with, named_tensors, user_code
from npucc.ir.graph import Graph, Kernel, Location
from npucc.ir.view import View
from npucc.tools.workloads.training.data_parallel import RANDOM_SEED
from npucc.tools.workloads.training.step import RANDOM_STEP, TrainingStep


@dataclass(frozen=True)
class TracedStep:
    """The forward and backward passes. `module` returns the loss, then the gradients."""

    step: TrainingStep
    module: GraphModule
    stored: Mapping[str, Stored]
    trained: tuple[str, ...]  # the parameters that get a gradient, in the order that they do


def trace_step(step: TrainingStep) -> TracedStep:
    model = step.model
    held = named_tensors(model.module)
    extra = {RANDOM_SEED: torch.tensor(step.seed), RANDOM_STEP: torch.tensor(0)}
    if step.loss_scale:
        extra[LOSS_SCALE] = torch.tensor(float(step.loss_scale))
    leaves, spec = pytree.tree_flatten((model.inputs, dict(model.kwargs)))
    trained: list[str] = []

    def passes(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        traced = {id(tensor): next(given) for tensor in held.values()}
        state = {name: next(given) for name in extra}
        call = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        module = copy_with(model.module, lambda tensor: traced[id(tensor)])
        loss, gradients = _passes(step, module, pytree.tree_unflatten(call, spec), state)
        trained[:] = gradients
        return [loss, *gradients.values()]

    # Stand-ins on the host, so that the graph is the same with weights and without.
    with FakeTensorMode(allow_non_fake_inputs=True):
        examples = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype)
            for t in (*held.values(), *extra.values(), *leaves)
            if isinstance(t, Tensor)
        ]
    with user_code("Tracing the training step"), preserve_node_meta(), torch.enable_grad():
        module = trace(passes, examples)
    placeholders = module.graph.find_nodes(op="placeholder")
    stored = {
        node.name: Stored(name, tensor, name in trained or (name in extra and bool(node.users)))
        for node, (name, tensor) in zip(placeholders, (held | extra).items(), strict=False)
    }
    for number, node in enumerate(placeholders[len(stored) :]):
        node.name = f"input{number}"
    return TracedStep(step, module, stored, tuple(trained))


def _passes(
    step: TrainingStep, module: nn.Module, call: Any, state: Mapping[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and the gradients of the loss times its scale."""
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    buffers = dict(module.named_buffers())
    gradients: dict[str, Tensor] = {}

    def accumulate(name: str, gradient: Tensor) -> None:
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        gradients[name] = gradients[name] + gradient if name in gradients else gradient

    for name, parameter in parameters.items():
        # In a hook, each gradient is added as soon as it is there, and its memory is free again.
        parameter.register_hook(lambda g, name=name: None if g is None else accumulate(name, g))
    attribution, total = Attribution(module), None
    with attribution, HashedRandomness(state[RANDOM_SEED], state[RANDOM_STEP]) as randomness:
        for loss in step.losses(module, *call):
            total = loss.detach() if total is None else total + loss.detach()
            with attribution.backward():
                scale = state[LOSS_SCALE].to(loss.dtype) if LOSS_SCALE in state else None
                torch.autograd.grad(loss, list(parameters.values()), scale, allow_unused=True)
        for name, buffer in module.named_buffers():
            if name in buffers and buffer is not buffers[name]:
                buffers[name].copy_(buffer.detach())
        if randomness.draws:
            state[RANDOM_STEP].add_(1)
    assert total is not None
    return total, gradients


def import_step(traced: TracedStep) -> tuple[Imported, dict[str, View]]:
    """The whole step, whose only result is the loss; and each parameter's gradient in it."""
    output = traced.module.graph.output_node()
    results: Any = output.args[0]
    loss, *nodes = results
    output.args = ([loss],)
    imported = import_graph(traced.module, traced.stored)
    views = {
        name: imported.views[node.name] for name, node in zip(traced.trained, nodes, strict=True)
    }
    graph, gradients = _in_own_values(imported.graph, views)
    model = traced.step.model
    leaves, spec = pytree.tree_flatten((model.inputs, dict(model.kwargs)))
    leaves = [nesting.TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    graph = with_update(graph, gradients, traced.step.optimizer)
    return replace(imported, graph=graph, input_nesting=nesting.describe(spec, leaves)), gradients


def _in_own_values(graph: Graph, views: Mapping[str, View]) -> tuple[Graph, dict[str, View]]:
    """Copy each view that is only part of a value, or shares it, as soon as it is there.

    A gradient is averaged in place, so nothing but the update may read it.
    """
    builder, owned = Builder.after(graph), {}
    free = {op.result: n for n, op in enumerate(graph.ops())}
    ordered = [(n, kernel) for n, kernel in enumerate(graph.kernels)]
    positions = dict(free)
    read = (value for op in graph.ops() for value in op.reads())
    for value in (*read, *(port.view.value for port in graph.outputs)):
        free.pop(value, None)
    for name, view in views.items():
        if view.is_dense(order_like(view)) and view.value in free:
            del free[view.value]
        else:
            builder.location = Location(name, "copy", phase="backward")
            builder.name_stem = f"{name}.grad"
            position = positions.get(view.value, len(positions))
            view = builder.copy(view)
            ordered.append((position, Kernel.of(builder.ops[-1])))
        owned[name] = view
    kernels = tuple(kernel for _, kernel in sorted(ordered, key=lambda pair: pair[0]))
    return replace(graph, kernels=kernels), owned
