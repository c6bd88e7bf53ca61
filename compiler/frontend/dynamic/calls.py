"""Lowering an operator that has a dynamic axis or a symbolic argument."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from npucc.compiler.frontend.bounding import DynamicAxis, bound_loops
from npucc.compiler.frontend.builder import Builder, Unsupported
from npucc.compiler.frontend.dynamic.sizes import Sizes, Symbolic, dynamic_axes
from npucc.compiler.frontend.ops.registry import LOWERINGS, lower
from npucc.compiler.frontend.scalars import Number
from npucc.compiler.frontend.tensors import from_torch
from npucc.ir.dtypes import DType
from npucc.ir.view import View

# What an operator needs beyond its usual lowering. A rule may give the result, or change the
# call's operands and give None.
Rule = Callable[..., Any]
RULES: dict[Any, Rule] = {}
# The lowerings that hold no constant that follows from the length of an axis that they reduce or
# count along. Any other operator takes dynamic axes only as its batch.
_LENGTH_FREE = frozenset(
    """sum prod amax amin any all max min argmax argmin _softmax _log_softmax _safe_softmax
    logsumexp matmul mm bmm mv dot addmm linear _int_mm scaled_dot_product_attention arange tril
    triu embedding index _unsafe_index index_select gather index_put _unsafe_index_put index_add
    index_copy index_fill scatter scatter_add scatter_reduce index_reduce one_hot full full_like
    empty empty_strided empty_permuted new_empty_strided int8_matmul""".split()  # noqa: SIM905
)


_WHEN: dict[Any, Callable[[Node], object]] = {}


def always(_: Node) -> bool:
    return True


def rule(*operators: Any, when: Callable[[Node], object] | None = None) -> Callable[[Rule], Rule]:
    """Register a rule for overloads, or by name for a library that may not be imported.

    It also lowers those calls with nothing dynamic for which `when` holds.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        _WHEN.update(dict.fromkeys(operators, when) if when else {})
        return function

    return register


@dataclass(frozen=True)
class Dynamic:
    """A tensor at its capacity, with the size of each dynamic axis."""

    view: View
    axes: Mapping[int, sympy.Basic]

    def size(self, axis: int) -> Any:
        return Symbolic(self.axes[axis]) if axis in self.axes else self.view.shape[axis]

    def without(self, axes: Sequence[int]) -> "Dynamic":
        return Dynamic(self.view, {n: size for n, size in self.axes.items() if n not in axes})


@dataclass
class Call:
    """One node. Its tensor arguments are `Dynamic`s, and its other symbolic ones `Symbolic`s."""

    builder: Builder
    sizes: Sizes
    node: Node
    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    is_vouched_for: bool = False  # a rule has seen to the dynamic axes of the result
    _first: int = field(init=False)

    def __post_init__(self) -> None:
        self._first = len(self.builder.ops)

    @property
    def example(self) -> Any:
        return self.node.meta.get("val")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes.shape(self.example)

    @property
    def dtype(self) -> DType:
        return from_torch(self.example.dtype)

    def lowered(self) -> Any:
        """Give the node's result, from ops whose loops are bounded."""
        schema = self.operator._schema.arguments
        self.args += [
            self.kwargs.pop(each.name, each.default_value)
            for each in schema[len(self.args) :]
            if not each.kwarg_only
        ]
        own = RULES.get(_key(self.operator))
        result = own(self, *self.args) if own else None
        if result is None:
            result = self._usual(schema)
        else:
            self.bound([], result)
        return result

    def bound(self, operands: Sequence[Dynamic], result: Any = (), may_reduce: bool = True) -> None:
        """Bound the ops since the last such call. `result` is the node's own, if they make that."""
        pairs = zip(tree_leaves(result), tree_leaves(self.example), strict=False)
        results = [Dynamic(x, dynamic_axes(example)) for x, example in pairs if isinstance(x, View)]
        end = len(self.builder.ops)
        axes = list(self._axes(operands)), list(self._axes(results))
        # A size may have had to be computed, which must come first.
        ops, count = self.builder.ops, len(self.builder.ops) - end
        ops[self._first :] = ops[end:] + ops[self._first : end]
        bound_loops(self.builder, self._first + count, *axes, may_reduce)
        self._first = len(ops)

    def filled(self, x: Dynamic, axes: Sequence[int], fill: Number) -> Dynamic:
        """Give a tensor that has `fill` beyond its size along these axes, which are then fixed."""
        if not x.axes.keys().isdisjoint(axes):
            b = self.builder
            stored = b.copy(x.view) if 0 in (x.view.strides[n] for n in x.axes) else x.view
            self.bound([x])
            blank = b.full(x.view.shape, fill, x.view.dtype)
            self.bound([])
            view = b.edit(blank, lambda target, init: b.update(init, target, stored))
            self.bound([Dynamic(stored, x.axes)])
            x = Dynamic(view, x.without(axes).axes)
        self.is_vouched_for = True
        return x

    def _axes(self, tensors: Sequence[Dynamic]) -> Iterator[DynamicAxis]:
        for tensor in tensors:
            for axis, size in tensor.axes.items():
                yield DynamicAxis.of(tensor.view, axis, self.sizes.bound(size))

    def _usual(self, schema: Sequence[Any]) -> Any:
        is_free = self.operator._schema.name.partition("::")[2] in _LENGTH_FREE
        operands: list[Dynamic] = []
        given = [each for each in tree_leaves(self.args) if isinstance(each, Dynamic)]
        stored = {size for x in given for axis, size in x.axes.items() if x.view.strides[axis]}

        def plain(argument: Any, kind: str) -> Any:
            if isinstance(argument, Symbolic):
                is_size = "int" in kind.lower()
                return (
                    self.sizes.capacity(argument.expression)
                    if is_size
                    else self.sizes.scalar(argument)
                )
            if not isinstance(argument, Dynamic):
                return argument
            if is_free and not stored.issuperset(argument.axes.values()):
                # A loop along a broadcast axis would not be recognised.
                argument = Dynamic(self.builder.copy(argument.view), argument.axes)
            operands.append(argument)
            return argument.view

        kinds = {each.name: str(each.type) for each in schema}
        args = [
            map_aggregate(each, lambda x, kind=kind: plain(x, kind))  # type: ignore[misc]
            for each, kind in zip(self.args, kinds.values(), strict=False)
        ]
        kwargs = {name: plain(each, kinds[name]) for name, each in self.kwargs.items()}
        self.bound([])
        examples = map_arg((self.node, self.node.args), lambda each: each.meta.get("val"))
        examples = self.sizes.at_capacity(examples)
        try:
            result = lower(self.builder, self.operator, examples, args, kwargs)
        except ValueError as error:  # sizes that only an assertion makes equal do not broadcast
            raise Unsupported("on dynamic sizes whose capacities differ") from error
        if not (is_free or self.is_vouched_for):
            self._require_batch(operands, result)
        self.bound(operands, result, may_reduce=is_free)
        return result

    def _require_batch(self, operands: Sequence[Dynamic], result: Any) -> None:
        """Refuse a result whose dynamic axes are not simply those of the operands."""
        given = {(x.view.value, x.view.strides[n], s) for x in operands for n, s in x.axes.items()}
        for view, example in zip(tree_leaves(result), tree_leaves(self.example), strict=False):
            is_view = isinstance(view, View) and any(view.value == x.view.value for x in operands)
            for axis, size in dynamic_axes(example).items() if isinstance(view, View) else ():
                if is_view:
                    is_same = (
                        not view.strides[axis] or (view.value, view.strides[axis], size) in given
                    )
                else:
                    is_same = any(size == each[2] for each in given)
                if not is_same:
                    raise Unsupported("along an axis whose size is dynamic")


def _key(operator: Any) -> Any:
    is_foreign = getattr(operator, "namespace", "aten") not in ("aten", "npucc", "higher_order")
    return operator.name() if is_foreign else operator


def needs_call(node: Node, operator: Any) -> bool:
    """Tell whether a node must be lowered as a `Call`."""
    key = _key(operator)
    if key in _WHEN and _WHEN[key](node):
        return True
    return (key in RULES or operator in LOWERINGS) and is_dynamic(node)


def is_dynamic(node: Node) -> bool:
    """Tell whether a node has a size or an argument that is not fixed."""
    examples = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if isinstance(examples[0], tuple | list):
        examples += examples[0]
    return any(
        each._has_symbolic_sizes_strides
        if isinstance(each, torch.Tensor)
        else isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool)
        for each in examples
    )
