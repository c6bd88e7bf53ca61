"""Lowers each distinct ATen node once, and renames its ops for the nodes that are like it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.ops import lower
from npucc.ir.dtypes import DType
from npucc.ir.graph import Generic
from npucc.ir.view import Value, View

_ATOMS = (int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Lowered(NamedTuple):
    operands: Sequence[Value]
    made: Sequence[tuple[Value, str]]  # each new value, with the name that was asked for
    ops: Sequence[Generic]
    result: Any


class RepeatingBuilder(Builder):
    """This builder repeats a lowering that used nothing but its arguments.

    One that looks at how an operand was made, or leaves more behind than ops, runs every time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lowered: dict[Hashable, _Lowered] = {}
        self._made: list[tuple[Value, str]] = []
        self._has_looked_back = False

    def lower(self, operator: Any, node: Node, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Apply the operator's lowering to what the node's arguments became."""
        operands: dict[Value, int] = {}
        examples = map_arg((node, node.args), lambda each: each.meta.get("val"))
        try:
            given = _key((args, tuple(kwargs.items()), examples), operands)
        except TypeError:
            return lower(self, operator, examples, args, kwargs)
        key = operator, given, self.location.phase
        if earlier := self._lowered.get(key):
            return self._repeat(earlier, list(operands))
        self._made, self._has_looked_back = [], False
        first, before = len(self.ops), self._side_effects()
        result = lower(self, operator, examples, args, kwargs)
        if not self._has_looked_back and self._side_effects() == before:
            self._lowered[key] = _Lowered(list(operands), self._made, self.ops[first:], result)
        self._made = []
        return result

    def _repeat(self, earlier: _Lowered, operands: Sequence[Value]) -> Any:
        values = dict(zip(earlier.operands, operands, strict=True))
        for value, name in earlier.made:
            values[value] = Value(self._unique_name(name), value.shape, value.dtype)
        for op in earlier.ops:
            assert op.form  # worked out once, and inherited
            self.ops.append(op.renamed(values, self.location))
            self._makers[self.ops[-1].result] = self.ops[-1]
        return _renamed(earlier.result, values)

    def _side_effects(self) -> tuple[int, ...]:
        records = self.constants, self.exchanges, self._edits, self._reshaped, self.made_once
        return tuple(map(len, (*records, self.draws, self.while_loops)))

    def new(
        self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None, name: str = ""
    ) -> View:
        view = super().new(shape, dtype, order, name)
        self._made.append((view.value, name))
        return view

    def known_integers(self, *arguments: Any) -> Any:
        self._has_looked_back = True
        return super().known_integers(*arguments)

    def without_repeats(self, *arguments: Any) -> View:
        self._has_looked_back = True
        return super().without_repeats(*arguments)

    def noted(self, key: Any) -> Any:
        self._has_looked_back |= bool(self.made_once)
        return super().noted(key)

    def replace_part(self, *arguments: Any) -> View:
        self._has_looked_back = True
        return super().replace_part(*arguments)


def _key(item: Any, operands: dict[Value, int]) -> Any:
    """Return all that a lowering can see of `item`. Raise TypeError if that is not known."""
    kind = type(item)
    if kind is View:
        value = item.value
        number = operands.setdefault(value, len(operands))
        return kind, number, value.shape, value.dtype, item.offset, item.shape, item.strides
    if kind in _ATOMS:
        return item
    if isinstance(item, tuple | list):
        return (kind, *[_key(each, operands) for each in item])
    if kind is float or kind is bool:
        return kind, repr(item)
    is_dense = isinstance(item, torch.Tensor) and item.layout is torch.strided
    if is_dense and not item._has_symbolic_sizes_strides:
        return item.dtype, item.shape, item.stride(), item.storage_offset()
    raise TypeError(kind)


def _renamed(result: Any, values: Mapping[Value, Value]) -> Any:
    if isinstance(result, tuple | list):
        return type(result)(_renamed(each, values) for each in result)
    return replace(result, value=values[result.value]) if isinstance(result, View) else result
