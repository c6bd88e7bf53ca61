"""Functional ATen graphs from Python functions, and the decompositions that go into them."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import cache
from io import StringIO
from operator import getitem
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from npucc.compiler.frontend.builder import Unsupported
from npucc.compiler.frontend.geometric import fixed_self_loops
from npucc.compiler.frontend.ops import LOWERINGS
from npucc.compiler.frontend.ops.grouped import traceable_grouped_mm
from npucc.compiler.frontend.ops.registry import DECOMPOSITIONS
from npucc.errors import Error

Table = dict[Any, Callable[..., Any]]

_PLAIN_FORMS: Table = {torch.ops.aten.add_.Scalar: torch.ops.aten.add.Scalar}


@cache
def _pytorch_decompositions() -> Table:
    return torch.export.default_decompositions().materialize()


def decompositions() -> Table:
    """Return PyTorch's decompositions, for `make_fx`, of all operators that npucc has nothing
    better for.

    Passing them is only quicker: the importer decomposes whatever is left.
    """
    table = _pytorch_decompositions()
    return {op: f for op, f in table.items() if op not in LOWERINGS and op not in DECOMPOSITIONS}


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the pages of logs and warnings that torch gives when it cannot trace something."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


def trace(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> GraphModule:
    """Trace `function(*examples)` to a graph for the importer. Nothing is computed."""

    def traced(function: Callable[..., Any], table: Table) -> GraphModule:
        tracer = make_fx(function, table, "fake", _allow_non_fake_inputs=True)
        with as_when_tracing():
            return tracer(*examples)

    module = traced(function, decompositions())
    changing = [node for node in module.graph.nodes if _is_mutable(node)]
    if not all(map(_out_of_place, changing)):
        # Decompositions may work in place themselves, so none may run beneath this.
        return traced(torch.func.functionalize(_keeping_metadata(module)), {})
    for node in changing:
        node.target = _out_of_place(node)
    return module


def _is_mutable(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable)


def _out_of_place(node: Node) -> Any:
    """Find the plain form of arithmetic in place on a new tensor that nothing else sees.

    Norms have such a step, and it is not worth tracing the whole model again for it.
    """
    plain, (changed, *rest) = _PLAIN_FORMS.get(node.target), node.args or [None]
    schema = getattr(getattr(changed, "target", None), "_schema", None)
    is_new = schema and not any(each.alias_info for each in schema.returns)
    is_alone = isinstance(changed, Node) and len(changed.users) == 1
    return plain if is_new and is_alone and not any(isinstance(x, Node) for x in rest) else None


@contextmanager
def as_when_tracing() -> Iterator[None]:
    """Make PyTorch run models the way that it does inside `trace`."""
    with (
        quietly(),
        enable_python_dispatcher(),
        _resizing_kept_whole(),
        fixed_self_loops(),
        traceable_grouped_mm(),
    ):
        yield


@contextmanager
def _resizing_kept_whole() -> Iterator[None]:
    """Keep resizing operators from being decomposed.

    The Python dispatcher would make gathers of it, whose gradients are scatters.
    """
    kernels = {op: op.py_kernels for op in _resizing_operators()}
    try:
        for op, own in kernels.items():
            op.py_kernels = {key: f for key, f in own.items() if "Autograd" not in key.name}
            op._dispatch_cache.clear()
        yield
    finally:
        for op, own in kernels.items():
            op.py_kernels = own
            op._dispatch_cache.clear()


@cache
def _resizing_operators() -> list[Any]:
    return [op for op in LOWERINGS if "upsample" in str(op)]


def _keeping_metadata(module: GraphModule) -> Callable[..., Any]:
    return lambda *tensors: Interpreter(module).run(*tensors)


def expansion(node: Node) -> tuple[GraphModule, list[Node]]:
    """Return the node's decomposition, and the node that each of its placeholders stands for."""
    function = DECOMPOSITIONS.get(node.target) or _pytorch_decompositions().get(node.target)
    if function is None:
        raise Unsupported("")
    tensors = node.all_input_nodes
    if not all(isinstance(each.meta.get("val"), torch.Tensor) for each in tensors):
        raise Unsupported("with an argument that depends on the data")

    def decomposed(*examples: torch.Tensor) -> Any:
        given: Mapping[Node, torch.Tensor] = dict(zip(tensors, examples, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        result = function(*args, **kwargs)
        if result is NotImplemented:
            raise Unsupported("with these arguments")
        return result

    try:
        module = trace(decomposed, [each.meta["val"].detach() for each in tensors])
    except (Unsupported, Error):
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "").rstrip(".")
        raise Unsupported(f"(its decomposition raised {type(error).__name__}: {cause})") from error
    made = map_arg(module.graph.output_node().args[0], lambda each: each.meta.get("val"))
    if (got := _described(made, node)) != (wanted := _described(node.meta.get("val"), node)):
        raise Unsupported(f"(its decomposition gives {got}, but it gives {wanted})")
    return module, tensors


def _described(value: Any, node: Node) -> str:
    """Return the types and shapes of those of the node's results that are used."""
    if isinstance(value, tuple | list):
        unused = set(range(len(value)))
        unused -= {user.args[1] for user in node.users if user.target is getitem and user.users}
        parts = ("_" if n in unused else _described(each, node) for n, each in enumerate(value))
        return f"({', '.join(parts)})"
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)
