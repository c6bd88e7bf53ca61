"""Joining two kernels: finding the loops under which one reads just what the other writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from npucc.ir.affine import Affine
from npucc.ir.box import Box, box_of
from npucc.ir.graph import Generic, Kernel
from npucc.ir.signature import RewriteCache

Stages = Sequence[Generic]

_JOINS = RewriteCache()


@dataclass(frozen=True)
class _Split:
    """A loop that must become two before the kernels line up, as after a reshape."""

    in_producer: bool
    loop: str
    inner_extent: int


@dataclass(frozen=True)
class _Same:
    """Two loops of the producer's separate branches, which the consumer reads as one."""

    loop: str
    other: str


def join(producer: Stages, consumer: Stages) -> tuple[Generic, ...] | None:
    """Return both lists of stages over one set of loops, or None if no such loops exist."""
    stages = align(producer, consumer)
    if stages and any(op.bounds for op in stages):
        bounds = {bound for op in stages for bound in op.bounds}
        for op in stages:
            if {b for b in bounds if b.loop in ("", *dict(op.loops))} != set(op.bounds):
                return None
    return stages


def align(producer: Stages, consumer: Stages) -> tuple[Generic, ...] | None:
    """Join the stages, whether or not they bound their loops alike."""

    def joined() -> list[Kernel]:
        stages = _join(producer, consumer)
        return [Kernel(stages, ())] if stages else []

    kernels = _JOINS.rewritten((*producer, *consumer), joined, lambda _: len(producer))
    return kernels[0].stages if kernels else None


def _join(producer: Stages, consumer: Stages) -> tuple[Generic, ...] | None:
    written = {op.result for op in producer}
    read = {value for op in producer for value in op.reads()}
    for op in consumer:
        if op.init in read:  # updating it in place would then take a copy of all of it
            return None
        lookups = [access.lookup for access in (*op.inputs, op.output) if access.lookup]
        if op.init in written or any(lookup.indices.value in written for lookup in lookups):
            return None
        if not written.isdisjoint(op.tables):
            return None
    while isinstance(match := _match(producer, consumer), _Split | _Same):
        if isinstance(match, _Same):
            names = {loop: loop for loop in _extents(producer)} | {match.other: match.loop}
            producer = [_rename(op, names) for op in producer]
            continue
        bounds = Kernel(tuple(producer if match.in_producer else consumer), ()).bounds
        if any(b.loop == match.loop and not b.divided(match.inner_extent) for b in bounds):
            return None
        if match.in_producer:
            producer = _split(producer, match)
        else:
            consumer = _split(consumer, match)
    if match is None:
        return None
    taken = set(_extents(producer))
    for loop in _extents(consumer):
        if loop not in match:
            match[loop] = _fresh_name(loop, taken)
    return (*producer, *(_rename(op, match) for op in consumer))


def _match(producer: Stages, consumer: Stages) -> dict[str, str] | _Split | _Same | None:
    """Map the consumer's loops to those of the producer that they are."""
    writers = {op.result: op for op in producer}
    names: dict[str, str] = {}
    reads = list(_reads(consumer))
    for read in reads:
        if not (writer := writers.get(read.value)):
            continue
        write = box_of(writer.output, dict(writer.loops))
        if writer.init or not (write.is_whole and read.is_whole):
            return None
        for mine, theirs in zip(read.axes[::-1], write.axes[::-1], strict=False):
            if mine.limit != theirs.limit:
                shorter, longer = sorted((mine, theirs), key=lambda axis: axis.limit)
                if longer.limit % shorter.limit:
                    return None
                return _Split(longer is theirs, longer.coord.variables[0], shorter.limit)
        if not _identify(read, write, names):
            return _same(read, write, names, producer)
    # Where both read a tensor alike, the same loops let them share one tile of it.
    for theirs_read in _reads(producer):
        for read in reads:
            if read.value == theirs_read.value and _layout(read) == _layout(theirs_read) != ():
                _identify(read, theirs_read, names)
    return names


def _same(read: Box, write: Box, names: Mapping[str, str], producer: Stages) -> _Same | None:
    """Find two loops that one of the consumer's stands for, if no stage has both or sums either."""
    for mine, theirs in zip(read.axes, write.axes, strict=True):
        other = theirs.coord.variables[0]
        pair = {loop := names.get(mine.coord.variables[0], other), other}
        having = [(op, pair & dict(op.loops).keys()) for op in producer]
        if loop != other and not any(len(own) > 1 or (own and op.combiner) for op, own in having):
            return _Same(loop, other)
    return None


def _layout(box: Box) -> tuple[object, ...]:
    return (box.offset, *((axis.limit, axis.stride) for axis in box.axes)) if box.is_plain else ()


def _identify(mine: Box, theirs: Box, names: dict[str, str]) -> bool:
    """Add the pairs of loops to `names`, if they keep it one to one."""
    pairs = zip(mine.axes, theirs.axes, strict=True)
    joined = {a.coord.variables[0]: b.coord.variables[0] for a, b in pairs}
    agrees = all(names.get(loop, name) == name for loop, name in joined.items())
    joined |= names
    if not agrees or len(set(joined.values())) < len(joined):
        return False
    names.update(joined)
    return True


def _reads(stages: Stages) -> Iterator[Box]:
    return (box_of(access, dict(op.loops)) for op in stages for access in op.inputs)


def _extents(stages: Stages) -> dict[str, int]:
    return {loop: extent for op in stages for loop, extent in op.loops}


def _fresh_name(loop: str, taken: set[str]) -> str:
    stem = loop.rstrip("0123456789")
    numbered = (f"{stem}{number}" for number in count(1))
    name = loop if loop not in taken else next(name for name in numbered if name not in taken)
    taken.add(name)
    return name


def _split(stages: Stages, split: _Split) -> Stages:
    extents = _extents(stages)
    outer, inner = split.loop, _fresh_name(split.loop, set(extents))
    pair = ((outer, extents[outer] // split.inner_extent), (inner, split.inner_extent))
    position = {outer: Affine(0, ((outer, split.inner_extent), (inner, 1)))}
    return [
        replace(
            op.rewrite(position, {}),
            loops=tuple(new for old in op.loops for new in (pair if old[0] == outer else (old,))),
        )
        for op in stages
    ]


def _rename(op: Generic, names: Mapping[str, str]) -> Generic:
    loops = tuple((names[loop], extent) for loop, extent in op.loops)
    return replace(op.rewrite({old: Affine.of(new) for old, new in names.items()}, {}), loops=loops)
