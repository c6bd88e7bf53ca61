"""From a training step to one graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from traceback import extract_tb
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.fx import GraphModule
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

from npucc.compiler.frontend import nesting
from npucc.compiler.frontend.attribution import Attribution
from npucc.compiler.frontend.builder import Builder, order_like
from npucc.compiler.frontend.importer import Imported, Stored, import_graph
from npucc.compiler.frontend.layouts import fixed_layouts
from npucc.compiler.frontend.optimizers import LOSS_SCALE, with_update
from npucc.compiler.frontend.randomness import HashedRandomness
from npucc.compiler.frontend.state.carrying import call_with_state, trace_with_state
from npucc.compiler.frontend.state.rehearsal import State, find_state
from npucc.compiler.frontend.tracing import as_when_tracing, trace
from npucc.compiler.frontend.user_code import in_place_of, named_tensors, user_code
from npucc.errors import Error
from npucc.ir.graph import Graph, Kernel, Location
from npucc.ir.view import View
from npucc.tools.workloads.layout import RANDOM_SEED
from npucc.tools.workloads.training.step import RANDOM_STEP, TrainingStep


@dataclass(frozen=True)
class TracedStep:
    """The forward and backward passes. `module` returns the loss, then the gradients."""

    step: TrainingStep
    module: GraphModule
    stored: Mapping[str, Stored]
    trained: tuple[str, ...]  # the parameters that get a gradient, in the order that they do


def trace_step(step: TrainingStep) -> TracedStep:
    """Trace the forward and backward passes, with what the model hands on as further state."""
    model = step.model
    extra = {RANDOM_SEED: torch.tensor(step.seed), RANDOM_STEP: torch.tensor(0)}
    if step.loss_scale:
        extra[LOSS_SCALE] = torch.tensor(float(step.loss_scale))

    def rehearse() -> State:
        def run(given: Any) -> Any:
            return _passes(step, given[2], given[:2])

        with as_when_tracing():
            return find_state(model.module, (model.inputs, dict(model.kwargs), extra), run, True)

    with user_code("Tracing the training step"), torch.enable_grad():
        try:
            return trace_with_state(model.module, partial(_trace, step, extra), rehearse)
        except Exception as error:
            if any(
                "_higher_order_ops" in each.filename for each in extract_tb(error.__traceback__)
            ):
                raise Error(
                    "A training step takes no torch.cond or torch.while_loop: compute both sides "
                    "and choose with torch.where, and give a loop a fixed number of rounds."
                ) from error
            raise


def _trace(step: TrainingStep, extra: dict[str, Tensor], state: State | None) -> TracedStep:
    model = step.model
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in named_tensors(model.module).items():
        if tensor.layout is torch.strided:
            first_names.setdefault(id(tensor), (name, tensor))
    held = dict(first_names.values())
    leaves, spec = pytree.tree_flatten((model.inputs, dict(model.kwargs)))
    trained: list[str] = []

    def passes(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        stand_ins = {id(tensor): in_place_of(tensor, next(given)) for tensor in held.values()}
        own = {name: next(given) for name in extra}
        flat = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        call = pytree.tree_unflatten(flat, spec)
        run = partial(_passes, step, own, call)
        loss, gradients = call_with_state(run, model.module, call, stand_ins, state)
        trained[:] = gradients
        return [loss, *gradients.values()]

    # Stand-ins on the host, so that the graph is the same with weights and without.
    with FakeTensorMode(allow_non_fake_inputs=True):
        examples = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype)
            for t in (*held.values(), *extra.values(), *leaves)
            if isinstance(t, Tensor)
        ]
    with preserve_node_meta():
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
    step: TrainingStep, own: Mapping[str, Tensor], call: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the loss, and the gradients of the loss times its scale."""
    module, attribution, total = step.model.module, Attribution(), None
    randomness = HashedRandomness(own[RANDOM_SEED], own[RANDOM_STEP])
    with _collected(module) as gradients, attribution.following(module), attribution, randomness:
        for loss in step.losses(module, *call):
            total = loss.detach() if total is None else total + loss.detach()
            with attribution.backward():
                loss.backward(own[LOSS_SCALE].to(loss.dtype) if LOSS_SCALE in own else None)
        if randomness.has_drawn:
            own[RANDOM_STEP].add_(1)
    assert total is not None
    return total, gradients


@contextmanager
def _collected(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield a table that ends with each parameter's `.grad`, in the order that they were made.

    Autograd accumulates only where a hook waits for that. Its copies into the parameter's layout
    and its additions in place would double the time to trace.
    """
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    order: dict[str, None] = {}
    gradients: dict[str, Tensor] = {}

    def accumulate(name: str, arrived: Sequence[Tensor | None]) -> tuple[None] | None:
        parameter, (gradient,) = parameters[name], arrived
        if gradient is not None:
            order[name] = None
        if gradient is None or parameter._post_accumulate_grad_hooks:
            return None
        gradient = _dense(gradient)
        parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        return (None,)

    nodes = {name: get_gradient_edge(parameter).node for name, parameter in parameters.items()}
    with ExitStack() as handles:
        for name, node in nodes.items():
            handles.enter_context(node.register_prehook(partial(accumulate, name)))
        yield gradients
    for name in order | parameters:
        gradient, parameters[name].grad = parameters[name].grad, None
        if gradient is not None:
            gradients[name] = _dense(gradient)


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def import_step(traced: TracedStep) -> tuple[Imported, dict[str, View]]:
    """Return the whole step, whose only result is the loss; and each parameter's gradient in it."""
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
    layouts = fixed_layouts(traced.module, {})
    inputs = (layouts.get(f"input{number}", nesting.TENSOR) for number in count())
    leaves = [next(inputs) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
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
