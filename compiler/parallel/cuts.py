"""How a value is cut among the chips of a mesh axis, and how an op's loop is cut to match."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from npucc.ir.affine import Affine
from npucc.ir.graph import Access, Generic
from npucc.ir.scalar import Combiner
from npucc.ir.view import Value, View, row_major_strides


@dataclass(frozen=True)
class Cut:
    """Element e of the value lies on chip `e // stride % parts`."""

    stride: int
    parts: int
    gives_way: bool = field(default=False, compare=False)  # to another operand's cut

    @property
    def period(self) -> int:
        return self.stride * self.parts

    def local(self, number: int) -> int:
        """Give what an offset or a stride becomes in a chip's part."""
        return number // self.period * self.stride + number % self.period

    def local_stride(self, stride: int) -> int:
        return stride if stride % self.period else stride // self.parts

    def local_shape(self, value: Value) -> tuple[int, ...]:
        shape, axis = value.shape, self.axis_of(View.of(value))
        if axis is None:
            return (value.size // self.parts,)
        return (*shape[:axis], shape[axis] // self.parts, *shape[axis + 1 :])

    def axis_of(self, view: View) -> int | None:
        """Find the one axis of a whole view that is cut."""
        axes = enumerate(zip(view.shape, view.strides, strict=True))
        return next((n for n, (size, stride) in axes if self.divides(stride, size)), None)

    def divides(self, stride: int, size: int) -> bool:
        return stride > 0 and not self.stride % stride and not stride * size % self.period

    @staticmethod
    def leading(value: Value, parts: int) -> "Cut | None":
        """Cut the slowest axis that can be."""
        axes = zip(value.shape, row_major_strides(value.shape), strict=True)
        return next((Cut(s * n // parts, parts) for n, s in axes if n and not n % parts), None)


@dataclass(frozen=True)
class Partial:
    """Each chip holds a term of the value, which the combiner merges."""

    combiner: Combiner = Combiner.ADD


class LoopCut(NamedTuple):
    """Iteration i of the loop runs on chip `i // block % parts`."""

    loop: str
    block: int
    parts: int


class Split(NamedTuple):
    """What an op needs of its operands under a cut of a loop. None stands for a whole value."""

    loop_cut: LoopCut
    operands: Mapping[Access, Cut | None]
    result: Cut | Partial


def _spread(access: Access, cut: Cut, extents: Mapping[str, int]) -> Access | None:
    """Give each loop that moves across the cut an axis of its own."""
    view, offset, axes = access.view, access.view.offset, []
    for size, stride, coord in zip(view.shape, view.strides, access.coords, strict=True):
        if not stride % cut.period or abs(stride) * size <= cut.stride:
            axes.append((size, stride, coord))
            continue
        least, most = coord.bounds(extents)
        if least < 0 or most >= size:
            return None
        offset += coord.constant * stride
        axes += [(extents[loop], c * stride, Affine.of(loop)) for loop, c in coord.terms]
    shape, strides, coords = zip(*axes, strict=True) if axes else ((), (), ())
    return replace(access, view=View(view.value, offset, shape, strides), coords=coords)


def loop_cut_of(access: Access, cut: Cut, extents: Mapping[str, int]) -> LoopCut | None:
    """Find the cut of a loop under which each chip touches only its own part."""
    if access.value.size % cut.period or not (spread := _spread(access, cut, extents)):
        return None
    view, found, others = spread.view, None, set[str]()
    reach = view.offset % cut.period
    axes = list(zip(view.shape, view.strides, spread.coords, strict=True))
    axes += [(access.lookup.limit, access.lookup.stride, Affine())] if access.lookup else []
    for size, stride, coord in axes:
        if not found and coord.terms and stride % cut.period and cut.divides(stride, size):
            found = LoopCut(coord.variables[0], cut.stride // stride, cut.parts)
            reach += cut.stride - stride
            continue
        others.update(coord.variables)
        if stride % cut.period:
            reach += stride * (size - 1) if stride > 0 else cut.stride
    if access.lookup:
        others.update(loops_of(access.lookup.indices))
    return found if found and reach < cut.stride and found.loop not in others else None


def local_access(access: Access, cut: Cut, extents: Mapping[str, int], value: Value) -> Access:
    """Give the same access to a chip's part, which is `value`."""
    spread, loop_cut = _spread(access, cut, extents), loop_cut_of(access, cut, extents)
    assert spread and loop_cut
    view, lookup = spread.view, access.lookup
    axes = zip(view.shape, spread.coords, strict=True)
    shape = tuple(n // cut.parts if loop_cut.loop in at.variables else n for n, at in axes)
    view = View(value, cut.local(view.offset), shape, tuple(map(cut.local_stride, view.strides)))
    lookup = lookup and replace(lookup, stride=cut.local_stride(lookup.stride))
    return replace(spread, view=view, lookup=lookup)


def loops_of(access: Access) -> set[str]:
    """Name the loops that move an access, apart from those of its lookup."""
    axes = zip(access.view.strides, access.coords, strict=True)
    return {loop for stride, coord in axes if stride for loop in coord.variables}


def accesses_of(op: Generic) -> Iterator[Access]:
    """Yield what an op reads element by element."""
    yield from op.inputs
    yield from (each.lookup.indices for each in (*op.inputs, op.output) if each.lookup)


def split_of(op: Generic, loop_cut: LoopCut) -> Split | None:
    """Say how an op is split along a loop, or give None if it cannot be."""
    (loop, block, parts), extents = loop_cut, dict(op.loops)
    is_numbered = any(loop in index.variables for index in op.indices)
    if is_numbered and block * parts != extents[loop]:
        return None
    if any(loop == bound.loop or loop in bound.table_loops for bound in op.bounds):
        return None
    cuts: dict[Access, Cut | None] = {}
    for access in (*accesses_of(op), op.output):
        terms = zip(access.view.strides, access.coords, strict=True)
        moves = [(s, c) for s, coord in terms for name, c in coord.terms if name == loop]
        cut = Cut(block * sum(s * c for s, c in moves), parts)
        if not cut.stride and all(_is_inside(access, loop, extents)):
            cuts[access] = None
        elif cut.stride > 0 and loop_cut_of(access, cut, extents) == loop_cut:
            cuts[access] = cut
        else:
            return None
    if result := cuts.pop(op.output):
        return Split(loop_cut, cuts, result)
    if not op.combiner or op.init or op.output.lookup:
        return None
    return Split(loop_cut, cuts, Partial(op.combiner))


def _is_inside(access: Access, loop: str, extents: Mapping[str, int]) -> Iterator[bool]:
    for size, coord in zip(access.view.shape, access.coords, strict=True):
        least, most = coord.bounds(extents)
        yield loop not in coord.variables or (least >= 0 and most < size)


def is_elementwise(op: Generic) -> bool:
    """Say whether an op makes each element from just one of one operand, as a cast does."""
    is_plain = not (op.combiner or op.init or op.output.lookup or op.bounds)
    return (
        is_plain
        and len(op.inputs) == 1
        and not op.inputs[0].lookup
        and op.inputs[0].value.size == op.result.size
    )


def weight_sources(ops: list[Generic], leaves: set[Value]) -> dict[Value, Value]:
    """Map the weights, and what is made from each elementwise, to the weight."""
    sources = {leaf: leaf for leaf in leaves}
    for op in ops:
        if is_elementwise(op) and op.inputs[0].value in sources:
            sources[op.result] = sources[op.inputs[0].value]
    return sources
