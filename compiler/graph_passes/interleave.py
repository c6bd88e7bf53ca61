from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from npucc.compiler.context import Context
from npucc.compiler.frontend.builder import Builder, at
from npucc.compiler.frontend.scalars import Scalar, select
from npucc.compiler.graph_passes.fusion_groups import readers_of
from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling import estimates
from npucc.ir.affine import Affine
from npucc.ir.box import box_of
from npucc.ir.dtypes import DType
from npucc.ir.graph import Access, Generic, Graph, Kernel
from npucc.ir.view import Value, View

_PIECE = "piece"
_MAX_PIECES = 8  # with the three masks that choose among them, all that one op can read
_SHORT_RUN_BURSTS = 2
_MAX_DEPTH = 4  # of the pointwise ops between a slice and the piece that is made from it


@dataclass(frozen=True)
class Interleave:
    """Join equal pieces of a tensor on the vector unit, instead of storing each to its place.

    That is done where the stores would be short runs, and where the pieces only rearrange one
    large tensor, as in a rotary embedding. The op that joins them fuses like any pointwise op.
    """

    name: ClassVar[str] = "interleave"
    switches: ClassVar = {Optimization.INTERLEAVE}

    def run(self, graph: Graph, context: Context) -> Graph:
        lone = (k.stages[0] for k in graph.kernels if len(k.stages) == 1 and not k.schedule)
        writers = {op.result: op for op in lone}
        config = context.config
        short_bytes = _SHORT_RUN_BURSTS * config.dram.burst_bytes
        # A smaller tensor moves in less than one latency, so there is little to save.
        large_bytes = estimates.dram_latency_cycles(config) * estimates.dram_bytes_per_cycle(config)
        chosen = [
            pieces
            for pieces in _concatenations(graph, writers)
            if _run_bytes(pieces[0]) < short_bytes
            or (
                pieces[0].result.size_bytes > large_bytes
                and _rearranges_one_tensor(pieces, writers)
            )
        ]
        if not chosen:
            return graph
        builder = Builder.after(graph)
        masks: dict[int, View] = {}
        replaced: dict[Value, list[Kernel]] = {}
        for pieces in chosen:
            if len(pieces) not in masks:
                masks[len(pieces)] = _masks(builder, len(pieces))
            replaced |= {op.result: [] for op in pieces}
            replaced[pieces[-1].result] = [Kernel.of(_joined(builder, pieces, masks[len(pieces)]))]
        kernels = (new for old in graph.kernels for new in replaced.get(old.results[0], [old]))
        constants = {**graph.constants, **builder.constants}
        return replace(graph, constants=constants, kernels=tuple(kernels))


def _concatenations(graph: Graph, writers: Mapping[Value, Generic]) -> Iterator[list[Generic]]:
    """Find the chains of copies that fill a tensor with equal, evenly spaced pieces."""
    following = {op.init: op for op in writers.values() if op.init}
    if not following:
        return
    readers, lasting = readers_of(graph), graph.lasting_values()
    for first in (op for op in writers.values() if op.result in following and not op.init):
        chain = [first]
        while (last := chain[-1].result) in following and len(readers[last]) == 1:
            chain.append(following[last])
            if last in lasting or len(chain) * first.output.view.size >= last.size:
                break
        is_private = lasting.isdisjoint(op.result for op in chain[:-1])
        if is_private and 1 < len(chain) <= _MAX_PIECES and _are_equal_pieces(chain):
            yield chain


def _are_equal_pieces(chain: Sequence[Generic]) -> bool:
    first, earlier = chain[0], {op.result for op in chain}
    spacing = chain[1].output.view.offset - first.output.view.offset
    for number, op in enumerate(chain):
        is_copy = all(step.operation in ("input", "cast") for step in op.body.steps)
        if not is_copy or len(op.body.steps) > 2 or len(op.inputs) != 1 or op.combiner:
            return False
        view = replace(first.output.view, value=op.result, offset=number * spacing)
        if (op.loops, op.output) != (first.loops, Access(view, first.output.coords)):
            return False
        if op.bounds != first.bounds:
            return False
        if op.inputs[0].value in earlier:
            return False
    loops = dict(first.loops)
    fits = _PIECE not in loops and len(loops) < _MAX_PIECES
    return fits and box_of(_whole(chain), loops | {_PIECE: len(chain)}).is_whole


def _whole(pieces: Sequence[Generic]) -> Access:
    """Return the access that writes every piece, with one more loop over them."""
    output, spacing = pieces[0].output, pieces[1].output.view.offset
    shape, strides = (len(pieces), *output.view.shape), (spacing, *output.view.strides)
    return Access(View(pieces[-1].result, 0, shape, strides), (Affine.of(_PIECE), *output.coords))


def _run_bytes(op: Generic) -> float:
    loops = dict(op.loops)
    return estimates.run_bytes(box_of(op.output, loops), loops)


def _rearranges_one_tensor(pieces: Sequence[Generic], writers: Mapping[Value, Generic]) -> bool:
    def sliced(op: Generic, depth: int) -> set[Value]:
        """Return the tensors of which the op takes a part, itself or through pointwise ops."""
        found, size = set(), pieces[0].output.view.size
        for access in (each for each in op.inputs if not each.lookup):
            writer = writers.get(access.value)
            if access.value.size >= len(pieces) * size:
                found.add(access.value)
            elif depth and writer and not (writer.combiner or writer.init):
                found |= sliced(writer, depth - 1)
        return found

    return bool(set.intersection(*(sliced(op, _MAX_DEPTH) for op in pieces)))


def _masks(builder: Builder, count: int) -> View:
    """Add a constant whose row `n` holds bit `n` of each piece's number."""
    bits = (count - 1).bit_length()
    table = (np.arange(count) >> np.arange(bits)[:, None] & 1).astype(bool)
    return builder.constant(table.shape, DType.BOOL, table.copy, f"piece_bits{count}")


def _joined(builder: Builder, pieces: Sequence[Generic], masks: View) -> Generic:
    dtype, count = pieces[0].result.dtype, len(pieces)

    def chosen(*operands: Scalar) -> Scalar:
        left = [each.to(dtype.compute) for each in operands[:count]]
        for bit in operands[count:]:
            pairs = zip(left[::2], left[1::2], strict=False)
            left = [*(select(bit, odd, even) for even, odd in pairs), *left[len(left) // 2 * 2 :]]
        return left[0]

    builder.location = pieces[-1].location
    bits = (at(masks, [bit, _PIECE]) for bit in range(masks.shape[0]))
    operands = [*(op.inputs[0] for op in pieces), *bits]
    builder.generic(dict(pieces[0].loops) | {_PIECE: count}, chosen, operands, _whole(pieces))
    return replace(builder.ops[-1], bounds=pieces[0].bounds)
