"""Chooses the order of a chain of contractions by the multiplications that each order takes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from typing import ClassVar

from npucc.compiler.context import Context
from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.optimizations import Optimization
from npucc.ir.affine import Affine
from npucc.ir.box import box_of
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.view import Value

_LEAST_GAIN = 2  # the other order also stores and rounds something else
_MAX_DEPTH = 8  # of the copies between two contractions

Loops = dict[str, int]


@dataclass(frozen=True)
class Reorder:
    """Compute (a × x) × w as a × (x × w), or the reverse, where that takes far less work.

    So a decode step of latent attention applies its projections to the one query, and not to every
    cached token. Two weights are never multiplied with each other, since that is another model.
    """

    name: ClassVar[str] = "reorder"
    switches: ClassVar = {Optimization.REORDER}

    def run(self, graph: Graph, context: Context) -> Graph:
        return reordered(graph)


@dataclass(frozen=True)
class _Term:
    """A part of a contraction's sum, as a product of two factors or three."""

    loops: Loops
    factors: tuple[Access, ...]
    absorbed: Generic | None = None  # the contraction that gave the last two


def reordered(graph: Graph) -> Graph:
    """Add the ops of each better order. Those that they replace are left for dead."""
    lone = (k.stages[0] for k in graph.kernels if len(k.stages) == 1 and not k.schedule)
    lasting = graph.volatile_values()
    writers = {op.result: op for op in lone if not op.bounds and op.result not in lasting}
    chosen = {
        op.result: terms
        for op in writers.values()
        if _is_plain_product(op) and (terms := _cheaper_terms(op, writers, graph))
    }
    while chosen:
        result = _rewritten(graph, chosen)
        needed = _needed(result)
        idle = [
            v
            for v, terms in chosen.items()
            if any(t.absorbed and t.absorbed.result in needed for t in terms)
        ]
        if not idle:
            return result
        chosen = {value: terms for value, terms in chosen.items() if value not in idle}
    return graph


def _is_plain_product(op: Generic) -> bool:
    is_plain = not (op.init or op.is_one_hot or op.location.phase or op.bounds)
    return (
        op.is_contraction
        and is_plain
        and op.result.dtype.is_float
        and not any(each.lookup for each in (*op.inputs, op.output))
    )


def _cheaper_terms(op: Generic, writers: Mapping[Value, Generic], graph: Graph) -> list[_Term]:
    for kept, other in (op.inputs, op.inputs[::-1]):
        if not _may_come_from_product(other.value, writers):
            continue
        terms = [
            _term(loops, kept.rewrite(shift, {}), other.rewrite(shift, {}), writers)
            for loops, shift in _ranges(op, other, writers)
        ]
        before = sum(_old_work(term, op) for term in terms)
        after = sum(_best_pair(term, op, graph)[0] for term in terms)
        if after * _LEAST_GAIN <= before:
            return terms
    return []


def _may_come_from_product(
    value: Value, writers: Mapping[Value, Generic], depth: int = _MAX_DEPTH
) -> bool:
    if not depth or (op := writers.get(value)) is None:
        return False
    sources = op.reads() if _is_copy(op) else ()
    return op.is_contraction or any(_may_come_from_product(v, writers, depth - 1) for v in sources)


def _is_copy(op: Generic) -> bool:
    is_move = all(step.operation == "input" for step in op.body.steps) and len(op.inputs) == 1
    is_float = is_move and op.inputs[0].view.dtype.is_float
    return is_float and not (op.combiner or op.inputs[0].lookup or op.output.lookup)


def _ranges(
    op: Generic, access: Access, writers: Mapping[Value, Generic]
) -> Iterator[tuple[Loops, dict[str, Affine]]]:
    """Cut a summed loop where its operand's pieces meet. Gives each part's loops and start."""
    loops, cuts, cut_loop = dict(op.loops), set[int](), ""
    read, kept = box_of(access, loops), box_of(op.output, loops).loops
    piece = writers.get(access.value)
    while piece and _is_copy(piece) and read.is_whole:
        written = box_of(piece.output, dict(piece.loops))
        limits = {axis.stride: axis.limit for axis in written.axes}
        for axis in (each for each in read.axes if limits.get(each.stride, 0) < each.limit):
            if (loop := axis.coord.variables[0]) not in kept and cut_loop in ("", loop):
                cut_loop, start = loop, written.offset // axis.stride % axis.limit
                cuts |= {start, start + limits.get(axis.stride, 1)}
        piece = writers.get(piece.init) if piece.init else None
    if not cut_loop:
        yield loops, {}
        return
    edges = sorted({0, *cuts, loops[cut_loop]})
    for start, stop in pairwise(edges):
        yield loops | {cut_loop: stop - start}, {cut_loop: Affine.of(cut_loop) + start}


def _term(loops: Loops, kept: Access, other: Access, writers: Mapping[Value, Generic]) -> _Term:
    """Follow `other` back through copies, and into a contraction if it comes from one."""
    plain = other
    for _ in range(_MAX_DEPTH):
        op = writers.get(other.value)
        while op and op.init and _misses(other, loops, op):
            op = writers.get(op.init)
        if op is None or (places := _places(other, loops, op)) is None:
            break
        if _is_copy(op):
            other = op.inputs[0].rewrite(places, {})
            plain = other if other.view.dtype is kept.view.dtype else plain
            continue
        if _is_plain_product(op) and op.inputs[0].view.dtype is kept.view.dtype:
            summed = {f"{loop}_inner": n for loop, n in op.loops if loop not in places}
            places |= {loop.removesuffix("_inner"): Affine.of(loop) for loop in summed}
            factors = (each.rewrite(places, {}) for each in op.inputs)
            if summed.keys().isdisjoint(loops):
                return _Term(loops | summed, (kept, *factors), op)
        break
    return _Term(loops, (kept, plain))


def _coordinates(access: Access, loops: Loops, writer: Generic) -> dict[str, Affine] | None:
    """Express the writer's output loops in the reader's, whether or not they stay in range."""
    read, written = box_of(access, loops), box_of(writer.output, dict(writer.loops))
    if not (read.is_plain and written.is_plain) or any(
        a.stride <= 0 for a in (*read.axes, *written.axes)
    ):
        return None
    places, offset = {}, read.offset
    own_offset = written.offset
    for axis in written.axes:
        (steps, offset), (own_steps, own_offset) = (
            divmod(offset, axis.stride),
            divmod(own_offset, axis.stride),
        )
        places[axis.coord.variables[0]] = Affine(steps - own_steps)
    for axis in read.axes:
        along = next((each for each in written.axes if each.stride <= axis.stride), None)
        if along is None or axis.stride % along.stride:
            return None
        places[along.coord.variables[0]] += axis.coord * (axis.stride // along.stride)
    return places if offset == own_offset else None


def _places(access: Access, loops: Loops, writer: Generic) -> dict[str, Affine] | None:
    """Give the writer's loops at which it wrote each element that is read, if it wrote them all."""
    places, extents = _coordinates(access, loops, writer), dict(writer.loops)
    spans = {loop: place.bounds(loops) for loop, place in (places or {}).items()}
    is_inside = all(low >= 0 and high < extents[loop] for loop, (low, high) in spans.items())
    return places if is_inside else None


def _misses(access: Access, loops: Loops, writer: Generic) -> bool:
    """Tell whether a piece surely holds none of the elements that are read."""
    written, extents = box_of(writer.output, dict(writer.loops)), dict(writer.loops)
    places = _coordinates(access, loops, writer) or {}
    periods = (written.value.size, *(axis.stride for axis in written.axes))
    is_apart = False
    for axis, period in zip(written.axes if places else (), periods, strict=False):
        loop, start = axis.coord.variables[0], written.offset % period // axis.stride
        low, high = places[loop].bounds(loops)
        if period % axis.stride or (high + start + 1) * axis.stride > period:
            return False  # it would run on into the next row
        is_apart |= high < 0 or low >= extents[loop]
    return is_apart


def _loops_of(term: _Term, *factors: Access) -> set[str]:
    return {loop for each in factors for loop in box_of(each, term.loops).loops}


def _points(term: _Term, loops: set[str]) -> int:
    return prod(term.loops[loop] for loop in loops)


def _old_work(term: _Term, op: Generic) -> int:
    own = _points(term, term.loops.keys() & dict(op.loops))
    return own + (_points(term, _loops_of(term, *term.factors[1:])) if term.absorbed else 0)


def _best_pair(term: _Term, op: Generic, graph: Graph) -> tuple[int, int]:
    """Give the least work, and the factor that the first is multiplied with to take just that."""
    options = [(_old_work(term, op), 0)]
    for number in (1, 2) if term.absorbed else ():
        first, second, last = term.factors[0], term.factors[number], term.factors[3 - number]
        if first.value not in graph.constants or second.value not in graph.constants:
            pair, rest = _loops_of(term, first, second), _loops_of(term, last, op.output)
            options.append((_points(term, pair) + _points(term, rest), number))
    return min(options)


def _rewritten(graph: Graph, chosen: Mapping[Value, list[_Term]]) -> Graph:
    b, kernels = Builder.after(graph), []
    for kernel in graph.kernels:
        op = kernel.stages[0]
        if op.result not in chosen:
            kernels.append(kernel)
            continue
        b.location, b.name_stem = op.location, f"{op.result.name}.reordered"
        sums = [_multiplied(b, term, op, graph) for term in chosen[op.result]]
        loops = {loop: n for loop, n in op.loops if loop in box_of(op.output, dict(op.loops)).loops}
        b.generic(loops, lambda first, *others: sum(others, first), sums, op.output)
        kernels += map(Kernel.of, b.ops)
        b.ops.clear()
    return replace(graph, kernels=tuple(kernels))


def _multiplied(b: Builder, term: _Term, op: Generic, graph: Graph) -> Access:
    factors, dtype = term.factors, term.factors[0].view.dtype
    output = op.output.rewrite({}, {op.result: b.new(op.result.shape, op.result.dtype).value})
    if term.absorbed:
        number = _best_pair(term, op, graph)[1]
        pair, last = (
            ((factors[0], factors[number]), factors[3 - number])
            if number
            else (factors[1:], factors[0])
        )
        inner = {loop: n for loop, n in term.loops.items() if loop in _loops_of(term, *pair)}
        kept = [loop for loop in inner if loop in _loops_of(term, last, output)]
        partial = at(b.new([inner[n] for n in kept], op.result.dtype), kept)
        sums = b.contract(inner, pair[0], pair[1], partial)
        factors = at(b.cast(sums, dtype), kept), last
    wanted = _loops_of(term, *factors, output) if term.absorbed else term.loops
    once = {loop: Affine() for loop, n in term.loops.items() if n == 1}
    loops = {loop: n for loop, n in term.loops.items() if loop in wanted}
    b.contract(loops, *(each.rewrite(once, {}) for each in factors), output)  # type: ignore[call-arg]
    return output


def _needed(graph: Graph) -> set[Value]:
    needed = graph.lasting_values()
    for kernel in reversed(graph.kernels):
        needed.update(() if needed.isdisjoint(kernel.results) else kernel.operands)
    return needed
