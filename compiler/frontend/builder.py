"""The few ways of building graph ops, over which every operator is written.

Tensors are handled as views, so moving data costs nothing until some op reads or writes it. Each
result is laid out in memory like its largest operand.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, count, pairwise
from typing import Any

import numpy as np

from npucc.compiler.frontend.scalars import Number, Scalar, Trace, apply
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.evaluate import evaluate_op, view_array
from npucc.ir.graph import Access, Exchange, Generic, Graph, LazyArray, Location, WhileLoop
from npucc.ir.manifest import Draw
from npucc.ir.scalar import Combiner, to_literal
from npucc.ir.view import Value, View, memory_order

_MAX_KNOWN_ELEMENTS = 2**20
_MAX_KNOWN_DEPTH = 8


class Unsupported(Exception):
    """An error for a use of an operator that the NPU cannot run. The message says why not."""


@dataclass(frozen=True)
class Position:
    """An operand that is each element's position along an axis."""

    axis: int


@dataclass(frozen=True)
class Shifted:
    """An operand that is the element `distance` further along an axis, or `fill` past its end."""

    view: View
    axis: int
    distance: int
    fill: Number = 0


Operand = View | Position | Shifted | Number | None
ElementFunction = Callable[..., Scalar | Number]
Region = tuple[Mapping[int, range], View]  # the positions along some axes, and what goes there
# Writes some elements of a view, in a new value that starts as the given one.
Write = Callable[[View, Value], View]


def at(view: View, coords: Iterable[Affine | int | str], fill: Number = 0) -> Access:
    """Return the element of `view` at coordinates over named loops; `fill` outside it."""
    return Access(view, tuple(map(Affine.of, coords)), to_literal(fill, view.dtype))


def axis_loops(shape: Sequence[int]) -> dict[str, int]:
    return {f"i{axis}": size for axis, size in enumerate(shape)}


def order_like(*views: View) -> tuple[int, ...]:
    """Return the memory order of the view that moves along most axes. Other axes stay in place."""
    layouts = (view.expand(view.shape).strides for view in views)
    strides = max(layouts, key=lambda layout: sum(map(bool, layout)))
    moving = iter(axis for axis in memory_order(strides) if strides[axis])
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(strides))


class Builder:
    def __init__(self) -> None:
        self.ops: list[Generic] = []
        self.constants: dict[Value, LazyArray] = {}
        self.exchanges: list[Exchange] = []
        self.draws: dict[str, Draw] = {}
        self.while_loops: list[WhileLoop] = []
        self.made_once: dict[Any, Any] = {}  # what several nodes share, within one region
        self.location = Location()
        self.name_stem = "value"
        self._names: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}  # not yet tried after each name
        self._edits: dict[View, tuple[View, Write]] = {}  # how each result of `edit` was made
        self._makers: dict[Value, Generic] = {}
        self._reshaped: dict[View, View] = {}  # what `reshape` had to copy, by its result

    @staticmethod
    def after(graph: Graph) -> "Builder":
        """Make a builder whose new values can join `graph`."""
        builder = Builder()
        values = (*graph.constants, *(port.view.value for port in graph.inputs))
        builder._names = {value.name for value in (*values, *(op.result for op in graph.ops()))}
        return builder

    @contextmanager
    def region(self) -> Iterator[None]:
        """Build ops that may not run, so that later ones must not count on what they make."""
        outside = dict(self.made_once)
        yield
        self.made_once = outside

    def noted(self, key: Any) -> Any:
        """Give what an earlier lowering has left in `made_once`, or None."""
        return self.made_once.get(key)

    def forget(self, values: Iterable[Value]) -> None:
        """Say that these values may hold something else than their ops make."""
        for value in values:
            self._makers.pop(value, None)

    def new(
        self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None, name: str = ""
    ) -> View:
        """Return a new value for an op to write, its axes in memory in `order` (row-major by
        default).
        """
        name = self._unique_name(name)
        return View.laid_out(name, shape, dtype, range(len(shape)) if order is None else order)

    def _unique_name(self, name: str) -> str:
        name = re.sub(r"[^\w.]", "_", name or self.name_stem, flags=re.ASCII)
        name = f"_{name}" if name[0].isdigit() else name
        if name in self._names:
            numbers = self._numbers.setdefault(name, count(1))
            name = next(n for i in numbers if (n := f"{name}.{i}") not in self._names)
        self._names.add(name)
        return name

    def constant(self, shape: Sequence[int], dtype: DType, data: LazyArray, name: str = "") -> View:
        view = self.new(shape, dtype, name=name)
        self.constants[view.value] = data
        return view

    def generic(
        self,
        loops: Mapping[str, int],
        function: ElementFunction,
        operands: Sequence[Access | Affine | Number | None],
        output: Access,
        combiner: Combiner | None = None,
        init: Value | None = None,
        is_contraction: bool = False,
    ) -> View:
        """Add the op output = function(*operands) over the loops.

        An Affine operand is an i64 element.
        """
        view = output.view
        if 0 in loops.values():
            return self._nothing_written(view, combiner, init)
        if sum(extent > 1 for extent in loops.values()) > isa.MAX_LOOPS:
            raise Unsupported(f"with more than {isa.MAX_LOOPS} axes")
        trace = Trace()
        inputs: list[Access] = []
        indices: list[Affine] = []

        def element(operand: Access | Affine | Number | None) -> Scalar | Number | None:
            if isinstance(operand, Access):
                inputs.append(operand)
                return trace.step("input", operand.view.dtype, literal=len(inputs) - 1)
            if isinstance(operand, Affine):
                indices.append(operand)
                return trace.step("index", DType.I64, literal=len(indices) - 1)
            return operand

        body = trace.body(trace.lift(function(*map(element, operands)), view.dtype))
        op = Generic(
            loops=(),
            inputs=tuple(inputs),
            output=output,
            body=body,
            combiner=combiner,
            init=init,
            indices=tuple(indices),
            is_contraction=is_contraction,
            location=self.location,
        )
        self.add(op, loops)
        self._makers[view.value] = self.ops[-1]
        return view

    def add(self, op: Generic, loops: Mapping[str, int]) -> None:
        """Add an op over these loops, without those that run once."""
        once = {loop: Affine() for loop, extent in loops.items() if extent == 1}
        op = replace(op, loops=tuple(pair for pair in loops.items() if pair[1] > 1))
        self.ops.append(op.rewrite(once, {}) if once else op)

    def _nothing_written(self, view: View, combiner: Combiner | None, init: Value | None) -> View:
        value = view.value
        if value.size == 0:
            self.constants[value] = lambda: np.empty(value.shape, value.dtype.numpy)
            return view
        if init:
            return replace(view, value=init)
        start = combiner.identity(value.dtype) if combiner else 0
        return replace(view, value=self.full(value.shape, start, value.dtype).value)

    def pointwise(
        self,
        function: ElementFunction,
        *operands: Operand,
        dtype: DType,
        shape: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
    ) -> View:
        """Apply function(*operands) to each element.

        Operands broadcast, to `shape` if it is given.
        """
        shape, natural_order = _broadcast(operands, shape)
        order = natural_order if order is None else order
        loops = {f"i{axis}": shape[axis] for axis in order}
        output = at(self.new(shape, dtype, order), axis_loops(shape))
        return self.generic(loops, function, _over_axes(operands, shape), output)

    def reduce(
        self,
        combiner: Combiner,
        function: ElementFunction,
        *operands: Operand,
        axes: Sequence[int],
        dtype: DType,
    ) -> View:
        """Merge function(*operands) along `axes`, which stay with size 1, in dtype.compute."""
        shape, order = _broadcast(operands, None)
        loops = {f"i{axis}": shape[axis] for axis in order}
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        coords = (Affine.of(0 if axis in axes else f"i{axis}") for axis in range(len(shape)))
        output = at(self.new(kept, dtype.compute, order), coords)
        return self.generic(loops, function, _over_axes(operands, shape), output, combiner)

    def contract(self, loops: Mapping[str, int], lhs: Access, rhs: Access, output: Access) -> View:
        """Add the op output += lhs * rhs.

        The output has the accumulator type of the two sides' type.
        """
        if lhs.view.dtype != rhs.view.dtype:
            raise Unsupported(f"of {lhs.view.dtype.label} by {rhs.view.dtype.label}")
        dtype = output.view.dtype

        def product(left: Scalar, right: Scalar) -> Scalar:
            return left.to(dtype) * right.to(dtype)

        return self.generic(loops, product, [lhs, rhs], output, Combiner.ADD, is_contraction=True)

    def full(self, shape: Sequence[int], number: Number, dtype: DType) -> View:
        return self.pointwise(lambda: number, dtype=dtype, shape=shape)

    def copy(self, view: View, order: Sequence[int] | None = None) -> View:
        """Return the same elements in a value of their own, row-major unless `order` says
        otherwise.
        """
        order = range(view.rank) if order is None else order
        return self.pointwise(lambda x: x, view, dtype=view.dtype, order=order)

    def exchanged(self, view: View, pattern: isa.Pattern) -> View:
        """Return a row-major copy, which all chips exchange before anything reads it."""
        result = self.copy(view)
        self.exchanges.append(Exchange(pattern, (result.value.name,)))
        self.forget([result.value])
        return result

    def cast(self, view: View, dtype: DType) -> View:
        if dtype is DType.F8E4M3 and view.dtype is not dtype:  # PyTorch saturates this one
            return self.pointwise(lambda x: apply("round_e4m3", x.to(DType.F32)), view, dtype=dtype)
        return view if view.dtype is dtype else self.pointwise(lambda x: x, view, dtype=dtype)

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        """Return a view if strides can express it, else a view of a copy."""
        reshaped = view.reshape(shape) or self.copy(view).reshape(shape)
        assert reshaped is not None
        if reshaped.value != view.value:
            self._reshaped[_plain(reshaped)] = view
        return reshaped

    def known_integers(self, view: View) -> np.ndarray | None:
        """Return the elements of a small integer tensor made from ranges and numbers alone."""
        arrays: dict[Value, np.ndarray] = {}

        def is_known(value: Value, depth: int) -> bool:
            op = self._makers.get(value)
            if value in arrays or not op or not depth or value.size > _MAX_KNOWN_ELEMENTS:
                return value in arrays
            is_plain = not (op.combiner or op.init or value.dtype.is_float)
            if not is_plain or op.uses_argument:
                return False
            if any(each.lookup or not is_known(each.value, depth - 1) for each in op.inputs):
                return False
            arrays[value] = evaluate_op(op, arrays)
            return True

        return view_array(view, arrays) if is_known(view.value, _MAX_KNOWN_DEPTH) else None

    def without_repeats(self, view: View, axis: int) -> View:
        """Return what was repeated, if `view` was made by repeating each position along `axis`."""
        source = self._reshaped.get(_plain(view), view)
        is_split = source.rank == view.rank + 1 and not source.strides[axis + 1]
        if is_split and source.shape[:axis] + source.shape[axis + 2 :] == (
            view.shape[:axis] + view.shape[axis + 1 :]
        ):
            return source.select(axis + 1, 0)
        return view

    def padded(self, view: View, axis: int, length: int, fill: Number) -> View:
        """Return `view`, with `fill` after it to make `axis` as long as `length`."""
        if view.shape[axis] == length:
            return view
        shape = (*view.shape[:axis], length, *view.shape[axis + 1 :])
        source = Shifted(view, axis, 0, fill)
        return self.pointwise(
            lambda x: x, source, dtype=view.dtype, shape=shape, order=order_like(view)
        )

    def assembled(
        self, shape: Sequence[int], dtype: DType, order: Sequence[int], parts: Iterable[Region]
    ) -> View:
        """Return a new tensor from parts that cover it. Each is written straight to its place."""
        whole, init = None, None
        for positions, source in parts:
            target = whole = self.new(shape, dtype, order)
            for axis, along in positions.items():
                target = target.slice(axis, along.start, len(along), along.step)
            init = self.update(init, target, source).value
        return replace(whole, value=init) if whole and init else self.full(shape, 0, dtype)

    def joined(self, views: Sequence[View], axis: int, dtype: DType) -> View:
        """Return the views one after another along `axis`."""
        edges = list(accumulate((view.shape[axis] for view in views), initial=0))
        shape = (*views[0].shape[:axis], edges[-1], *views[0].shape[axis + 1 :])
        places = ({axis: range(*pair)} for pair in pairwise(edges))
        return self.assembled(shape, dtype, order_like(*views), zip(places, views, strict=True))

    def update(self, init: Value | None, target: View, source: View) -> View:
        """Write `source` to `target`, a part of a new value that otherwise equals `init`."""
        loops = axis_loops(source.shape)
        return self.generic(loops, lambda x: x, [at(source, loops)], at(target, loops), init=init)

    def edit(self, base: View, write: Write) -> View:
        """Return `base` with the elements that `write` writes.

        It costs no more, if done in place.
        """
        order = order_like(base)
        start = base if base.is_dense(order) else self.copy(base, order)
        target = replace(start, value=self.new(start.value.shape, start.dtype).value)
        edited = replace(target, value=write(target, start.value).value)
        self._edits[_plain(edited)] = (_plain(base), write)
        return edited

    def replace_part(self, base: View, part: Callable[[View], View], source: View) -> View:
        """Return `base` with `part(base)` replaced by `source`.

        PyTorch spells `cache[layer][:, position] = x` as an edit of the part, which then replaces
        the part. Making that edit in the whole keeps its cost from growing with the part.
        """
        old = _plain(part(base))
        if old == _plain(base):
            return self.cast(source, base.dtype)
        if old == _plain(source) or old.size == 0:
            return base
        edited, write = self._edits.get(_plain(source), (None, None))
        if write and edited == old:
            return self.edit(base, lambda target, init: write(part(target), init))
        return self.edit(base, lambda target, init: self.update(init, part(target), source))


def _plain(view: View) -> View:
    """Return the view with no stride on axes of size 1, so that equal views compare equal."""
    return view.expand(view.shape)


def _broadcast(
    operands: Sequence[Operand], shape: Sequence[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the result's shape, and the memory order of the operand that spans most of it."""
    views = [operand for operand in operands if isinstance(operand, View)]
    shape = np.broadcast_shapes(*(view.shape for view in views)) if shape is None else tuple(shape)
    order = order_like(*(view.expand(shape) for view in views)) if views else range(len(shape))
    return shape, tuple(order)


def _over_axes(
    operands: Sequence[Operand], shape: Sequence[int]
) -> list[Access | Affine | Number | None]:
    names = list(axis_loops(shape))

    def over_axes(operand: Operand) -> Access | Affine | Number | None:
        if isinstance(operand, Shifted):
            coords = [
                Affine.of(n if size > 1 else 0)
                for size, n in zip(operand.view.shape, names, strict=True)
            ]
            coords[operand.axis] = Affine.of(names[operand.axis]) + operand.distance
            return at(operand.view, coords, operand.fill)
        if isinstance(operand, View):
            trailing = zip(operand.shape, names[len(names) - operand.rank :], strict=True)
            return at(operand, [Affine() if size == 1 else Affine.of(n) for size, n in trailing])
        return Affine.of(names[operand.axis]) if isinstance(operand, Position) else operand

    return [over_axes(operand) for operand in operands]
