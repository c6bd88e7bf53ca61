"""Rewrites a program's contractions into int8 arithmetic, which PyTorch can still run.

Each becomes: quantise both sides, multiply with int32 sums, scale the sums back to fp32.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from npucc import progress
from npucc.compiler.frontend.locations import locate
from npucc.compiler.frontend.ops import int8
from npucc.compiler.frontend.ops.registry import aten
from npucc.errors import Error

_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default)
# These keep every element, so quantising ahead of them gives the same integers in fewer bytes.
_REARRANGEMENTS = (
    aten.alias.default,
    aten.clone.default,
    aten.expand.default,
    aten.permute.default,
    aten.unsqueeze.default,
    aten.view.default,
    aten._unsafe_view.default,
)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.t() if bias is None else x @ weight.t() + bias


def _addmm(bias: Tensor, lhs: Tensor, rhs: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = lhs @ rhs if alpha == 1 else (lhs @ rhs) * alpha
    return product if beta == 0 else torch.add(product, bias, alpha=beta)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute attention in the form that suits int8.

    Divides last: the exponentials of every row then peak at 1, and use all of int8's range.
    """

    def product(lhs: Tensor, rhs: Tensor) -> Tensor:
        if not enable_gqa:
            return lhs @ rhs
        return (lhs.unflatten(-3, (rhs.shape[-3], -1)) @ rhs.unsqueeze(-3)).flatten(-4, -3)

    scores = product(query, key.mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        attn_mask = columns <= rows[:, None]
    if attn_mask is not None:
        is_bool = attn_mask.dtype is torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_bool else scores + attn_mask
    # The clamps give zeros for a query that may attend to no key, as PyTorch does.
    weights = (scores - scores.amax(-1, True).clamp(min=torch.finfo(scores.dtype).min)).exp()
    share = weights.sum(-1, True).clamp(min=1).reciprocal()
    return product(torch.dropout(weights, dropout_p, True) if dropout_p else weights, value) * share


DECOMPOSITIONS: Mapping[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.addmm.default: _addmm,
    aten.scaled_dot_product_attention.default: _attention,
}
"""Export with these, so that every contraction is a bare product or a convolution."""


def quantize(exported: ExportedProgram, example: Sequence[Any] | None) -> None:
    """Rewrite an fp32 program in place. `example` is its flat inputs, or None without weights."""
    graph = exported.graph
    contractions = [
        node
        for node in graph.nodes
        if node.target in (*_PRODUCTS, aten.convolution.default)
        and node.meta["val"].is_floating_point()
        and all(side.meta["val"].numel() for side in node.args[:2])
    ]
    weights = _weights(exported)
    activations = {_origin(side) for node in contractions for side in node.args[:2]} - weights
    peaks = dict.fromkeys(activations, 1.0)
    if example is not None and activations:
        with progress.task("Measuring activations"), torch.no_grad():
            _Calibration(exported.graph_module, peaks).run(*_arguments(exported, example))
    rewriter = _Rewriter(weights, peaks)
    for node in contractions:
        rewriter.rewrite(node)
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    exported.graph_module.recompile()
    for spec, result in zip(
        exported.graph_signature.output_specs, graph.output_node().args[0], strict=True
    ):
        if isinstance(result, Node):
            spec.arg.name = result.name


def _weights(exported: ExportedProgram) -> set[Node]:
    """Return the nodes that depend on the module's own, unchanging tensors and on nothing else."""
    signature = exported.graph_signature
    changed = {spec.target for spec in signature.output_specs}
    names = {
        spec.arg.name
        for spec in signature.input_specs
        if spec.kind is not InputKind.USER_INPUT and spec.target not in changed
    }
    found = {node for node in exported.graph.find_nodes(op="placeholder") if node.name in names}
    for node in exported.graph.nodes:
        if node.all_input_nodes and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _origin(node: Any) -> Node:
    return _origin(node.args[0]) if node.target in _REARRANGEMENTS else node


def _arguments(exported: ExportedProgram, example: Sequence[Any]) -> list[Any]:
    given, state = iter(example), {**exported.state_dict, **exported.constants}
    return [
        next(given) if spec.kind is InputKind.USER_INPUT else state[str(spec.target)]
        for spec in exported.graph_signature.input_specs
    ]


class _Calibration(Interpreter):
    """Runs the fp32 program, and writes the largest magnitude of each node in `peaks` there."""

    def __init__(self, module: torch.fx.GraphModule, peaks: dict[Node, float]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._peaks = peaks

    def run_node(self, n: Node) -> Any:
        try:
            value = super().run_node(n)
        except (RuntimeError, IndexError) as error:
            raise Error(f"{locate(n)} fails on the example inputs: {error}") from error
        if n in self._peaks:
            self._peaks[n] = peak = value.abs().max().item()
            if not math.isfinite(peak):
                raise Error(
                    f"int8 needs finite values to scale from, but '{n.name}', {locate(n)}, holds "
                    f"{peak} on the example inputs. Give other inputs."
                )
        return value


class _Rewriter:
    def __init__(self, weights: Collection[Node], peaks: Mapping[Node, float]) -> None:
        self._weights, self._peaks = weights, dict(peaks)
        self._quantized: dict[Any, tuple[Node, Node]] = {}  # integers and their scale
        self._replaced: Node

    def rewrite(self, node: Node) -> None:
        self._replaced = node
        rewrite = self._product if node.target in _PRODUCTS else self._convolution
        result = rewrite(*node.args)
        node.replace_all_uses_with(result)
        if node in self._peaks:
            self._peaks[result] = self._peaks[node]
        elif node in self._weights:
            self._weights = {*self._weights, result}

    def _product(self, lhs: Any, rhs: Any) -> Node:
        shape = list(self._replaced.meta["val"].shape)
        if _rank(lhs) == 1:
            lhs = self._call(aten.unsqueeze.default, lhs, 0)
        if _rank(rhs) == 1:
            rhs = self._call(aten.unsqueeze.default, rhs, 1)
        lhs, lhs_scale = self._side(lhs, [_rank(lhs) - 1])
        rhs, rhs_scale = self._side(rhs, [_rank(rhs) - 2])
        sums = self._call(int8.int8_matmul, lhs, rhs)
        return self._view(self._scaled(sums, lhs_scale, rhs_scale), shape)

    def _convolution(self, x: Any, weight: Any, bias: Any, *window: Any) -> Node:
        *_, transposed, _, groups = window
        shape, per_channel = list(weight.meta["val"].shape), [-1, *[1] * (_rank(x) - 2)]
        x, x_scale = self._side(x, list(range(1, _rank(x))))
        if transposed:  # its output channels are the second axis, within each group
            grouped = self._view(weight, [groups, shape[0] // groups, *shape[1:]])
            weight, weight_scale = self._side(grouped, [1, *range(3, len(shape) + 1)])
        else:
            weight, weight_scale = self._side(weight, list(range(1, len(shape))))
        sums = self._call(int8.int8_convolution, x, self._view(weight, shape), *window)
        if _rank(weight_scale):
            weight_scale = self._view(weight_scale, per_channel)
        result = self._scaled(sums, x_scale, weight_scale)
        if bias is None:
            return result
        return self._call(aten.add.Tensor, result, self._view(bias, per_channel))

    def _scaled(self, sums: Node, *scales: Node) -> Node:
        return self._call(aten.mul.Tensor, sums, self._call(aten.mul.Tensor, *scales))

    def _side(self, node: Node, summed_axes: list[int]) -> tuple[Node, Node]:
        if _origin(node) not in self._weights:
            return self._activation(node)
        key = (_recipe(node), *summed_axes)
        if key not in self._quantized:
            both = self._call(int8.quantize_channels, node, summed_axes)
            integers, scale = (self._call(operator.getitem, both, part) for part in (0, 1))
            self._quantized[key] = integers, scale
        return self._quantized[key]

    def _activation(self, node: Any) -> tuple[Node, Node]:
        if node in self._quantized:
            return self._quantized[node]
        if node.target in _REARRANGEMENTS:
            integers, scale = self._activation(node.args[0])
            integers = self._call(node.target, integers, *node.args[1:], **node.kwargs)
        else:
            step = max(self._peaks[node], int8.SMALLEST_PEAK) / int8.LIMIT
            scale = self._call(int8.stored_scale, step, node.meta["val"].device)
            integers = self._call(int8.quantize, node, self._call(aten.reciprocal.default, scale))
        self._quantized[node] = integers, scale
        return integers, scale

    def _view(self, node: Node, shape: list[int]) -> Node:
        if list(node.meta["val"].shape) == shape:
            return node
        if not node.meta["val"].is_contiguous():
            node = self._call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self._call(aten.view.default, node, shape)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Return a new node, with the source line and the module of the one that it helps to
        replace.
        """
        replaced = self._replaced
        with replaced.graph.inserting_before(replaced):
            node = replaced.graph.call_function(target, args, kwargs)
        examples: Any = map_arg(args, lambda argument: argument.meta["val"])
        with tree_leaves(replaced.meta["val"])[0].fake_mode:
            node.meta = replaced.meta | {"val": target(*examples, **kwargs)}
        return node


def _rank(node: Node) -> int:
    return node.meta["val"].dim()


def _recipe(node: Any) -> Any:
    """Return a key that is equal for equal rearrangements of a tensor, to store them once."""
    if node.target not in _REARRANGEMENTS:
        return node
    return _recipe(node.args[0]), node.target, str(node.args[1:])
