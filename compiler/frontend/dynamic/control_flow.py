"""`torch.cond` as guarded ops, and `torch.while_loop` as a loop of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.fx import GraphModule

from npucc.compiler.frontend.builder import Builder, Position, Unsupported, at
from npucc.compiler.frontend.dynamic.sizes import SYMBOLIC, Sizes, dynamic_axes
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import evaluate_op
from npucc.ir.graph import ENTRY, Bound, Carry, WhileLoop
from npucc.ir.manifest import Draw
from npucc.ir.view import Value, View

# Imports a subgraph on these operands, and gives its results.
Inline = Callable[[GraphModule, Sequence[Any]], Any]

_DRAWN_ROUNDS = 8  # of a loop whose condition depends on data that timing does not have
_MOST_COUNTED_ROUNDS = 2**14


class ControlFlow:
    def __init__(self, builder: Builder, sizes: Sizes, inline: Inline) -> None:
        self._builder, self._sizes, self._inline = builder, sizes, inline
        self._unguarded: set[Value] = set()

    def cond(self, examples: Any, predicate: Any, *arguments: Any) -> list[Any]:
        """Guard each branch by its entry of a table, and let both write the results."""
        b, (*branches, operands) = self._builder, arguments
        location, stem = b.location, b.name_stem
        truth = b.reshape(self._tensor(predicate), ())
        table = b.pointwise(
            lambda truth, entry: truth.ne(0).eq(entry.eq(0)),
            *(truth, Position(0)),
            dtype=DType.I32,
            shape=(2,),
        )
        b.draws[table.value.name] = Draw(name=table.value.name)
        merged: list[View] = []
        for entry, branch in enumerate(branches):
            first = len(b.ops)
            loop_count = len(b.while_loops)
            with b.region():
                results = [self._tensor(each) for each in self._inline(branch, operands)]
            if len(b.while_loops) > loop_count:
                raise Unsupported(
                    "around a while_loop; put the predicate into the loop's condition"
                )
            b.location, b.name_stem = location, stem
            if merged and [x.shape for x in merged] != [x.shape for x in results]:
                raise Unsupported("whose branches give different shapes")
            starts: list[Any] = [each.value for each in merged]
            starts = starts or [None] * len(results)
            merged = [
                b.update(start, b.new(result.shape, result.dtype), result)
                for start, result in zip(starts, results, strict=True)
            ]
            self._guard(first, Bound("", Affine.of(ENTRY), at(table, [entry])))
            b.forget(each.value for each in merged)
        return self._as_given(examples, merged)

    def _guard(self, first: int, guard: Bound) -> None:
        """Guard the ops from `first` on. Tables are loaded in any case, so they start as zeros."""
        b = self._builder
        ops, tables = b.ops[first:], {value for op in b.ops[first:] for value in op.tables}
        del b.ops[first:]
        for op in ops:
            if op.result in tables and not op.init:
                self._unguarded.add(zeros := b.full(op.result.shape, 0, op.result.dtype).value)
                op = replace(op, init=zeros)
            is_guarded = op.result not in self._unguarded
            b.ops.append(replace(op, bounds=(guard, *op.bounds)) if is_guarded else op)

    def while_loop(self, examples: Any, test: GraphModule, body: GraphModule, *given: Any) -> Any:
        b, (carried, others) = self._builder, given
        location, stem = b.location, b.name_stem
        if any(dynamic_axes(each) for each in examples):
            raise Unsupported("that carries a tensor with a dynamic axis")

        def copies(tensors: Sequence[Any]) -> list[View]:
            b.location, b.name_stem = location, stem
            return [b.copy(self._tensor(each)) for each in tensors]

        def with_condition(tensors: list[View]) -> list[View]:
            truth = self._inline(test, [*self._inputs(test, tensors), *others])
            return [*tensors, *copies([b.reshape(self._tensor(truth), ())])]

        starts = with_condition(copies(carried))
        insides = copies(starts)
        b.forget(each.value for each in insides)
        with b.region():
            results = self._inline(body, [*self._inputs(body, insides[:-1]), *others])
            nexts = with_condition(copies(results))
        afters = copies(nexts)
        b.forget(each.value for each in afters)
        chains = list(zip(starts, insides, nexts, afters, strict=True))
        carries = (Carry(*(each.value.name for each in chain)) for chain in chains)
        b.while_loops.append(WhileLoop(tuple(carries)))
        rounds = _known_rounds(b, chains)
        name, values = afters[-1].value.name, (1,) * (_DRAWN_ROUNDS if rounds is None else rounds)
        b.draws[name] = Draw(name=name, values=(*values, 0))
        return self._as_given(examples, copies(afters[:-1]))

    def _tensor(self, value: Any) -> View:
        return value if isinstance(value, View) else self._sizes.scalar(value)

    def _inputs(self, module: GraphModule, tensors: Sequence[View]) -> list[Any]:
        placeholders = module.graph.find_nodes(op="placeholder")
        return self._as_given([node.meta.get("val") for node in placeholders], tensors)

    def _as_given(self, examples: Sequence[Any], tensors: Sequence[View]) -> list[Any]:
        """Turn back into numbers what PyTorch holds as numbers."""
        return [
            self._sizes.bind(example, view) if isinstance(example, SYMBOLIC) else view
            for example, view in zip(examples, tensors, strict=False)
        ]


def _known_rounds(b: Builder, chains: Sequence[Sequence[View]]) -> int | None:
    """Count the rounds of a loop whose condition follows from numbers alone."""
    following = {inside.value: next_.value for _, inside, next_, _ in chains}
    makers = {op.result: op for op in b.ops}
    needed: set[Value] = set()
    waiting = [chains[-1][1].value]
    while waiting:
        if (value := waiting.pop()) not in needed:
            op, is_number = makers.get(value), value.size == 1 and b.constants.get(value)
            if not is_number and (op is None or op.uses_argument):
                return None
            needed.add(value)
            waiting += [*(op.reads() if op else ()), *filter(None, [following.get(value)])]
    arrays = {v: load() for v, load in b.constants.items() if load and v in needed}
    ops = [op for op in b.ops if op.result in needed]
    start = max(number for number, op in enumerate(ops) if op.result in following) + 1
    for op in ops[:start]:
        arrays[op.result] = evaluate_op(op, arrays)
    for rounds in range(_MOST_COUNTED_ROUNDS):
        if not np.all(arrays[chains[-1][1].value]):
            return rounds
        for op in ops[start:]:
            arrays[op.result] = evaluate_op(op, arrays)
        arrays |= {inside: arrays[next_] for inside, next_ in following.items() if inside in needed}
    return _MOST_COUNTED_ROUNDS
