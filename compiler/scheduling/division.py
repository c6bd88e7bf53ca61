"""Gives different cores different work: a part of a kernel for each kind, or a kernel each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from itertools import count as count_up
from math import inf

from npucc.compiler.context import Context
from npucc.compiler.optimizations import Optimization
from npucc.compiler.scheduling.estimates import dram_latency_cycles
from npucc.compiler.scheduling.scheduler import Scheduler
from npucc.compiler.scheduling.structure import Structure
from npucc.configs.schema import Cores
from npucc.ir.affine import Affine
from npucc.ir.graph import Generic, Graph, Kernel

_LEAST_GAIN = 0.02  # below which the cost model cannot tell
_SHORT_LATENCIES = 32  # a longer kernel keeps all cores busy by itself


@dataclass(frozen=True)
class Piece:
    """A scheduled part of a kernel, and the cores that run it."""

    kernel: Kernel
    cores: range
    seconds: float = 0
    traffic_seconds: float = 0


class Divider:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context, self._kinds = graph, context, context.chip.by_kind()
        self._schedulers: dict[tuple[str, bool], Scheduler] = {}
        self._usual = Scheduler(graph, context)

    def are_quicker_side_by_side(self, kernels: Sequence[Kernel], rooms: Sequence[int]) -> bool:
        config = self._context.config
        most_cycles = _SHORT_LATENCIES * (config.barrier_cycles + dram_latency_cycles(config))
        cycles = list(map(self._usual.cycles, kernels, rooms))
        if max(cycles) > most_cycles or any(_is_tied(x) or x.prefetches for x in kernels):
            return False
        pieces = self.side_by_side(kernels, min(rooms))
        together = _seconds(pieces) * config.clock_hz + config.barrier_cycles if pieces else inf
        return together < (1 - _LEAST_GAIN) * sum(cycles)

    def side_by_side(self, kernels: Sequence[Kernel], room_bytes: int) -> Sequence[Piece]:
        """Give each kernel an equal part of the cores; nothing, if one does not fit."""
        count = self._context.config.cores // len(kernels)
        config = self._context.config.with_only(range(count))
        parts = (Cores(str(count), range(n * count, (n + 1) * count), config) for n in count_up())
        pieces = [self._piece(x, k, room_bytes) for k, x in zip(kernels, parts, strict=False)]
        return [piece for piece in pieces if piece and None not in pieces]

    def pieces(self, kernel: Kernel, room_bytes: int) -> Sequence[Piece]:
        """Cut a scheduled kernel by the speed of each kind, unless its schedule was asked for."""
        context, whole = self._context, [Piece(kernel, self._kinds[0].numbers)]
        if not context.whole_chip or context.mapping or context.measure or _is_tied(kernel):
            return whole
        alone = [(kind, self._piece(kind, kernel, room_bytes)) for kind in self._kinds]
        able = [(kind, piece) for kind, piece in alone if piece]
        plans = [[piece] for _, piece in able[1:]] + list(self._cuts(kernel, able, room_bytes))
        plans = [x for x in plans if x[0].kernel.prefetches == kernel.prefetches]
        best = min(plans, key=_seconds, default=whole)
        usual = alone[0][1].seconds if alone[0][1] else inf
        return best if _seconds(best) < (1 - _LEAST_GAIN) * usual else whole

    def _cuts(
        self, kernel: Kernel, able: Sequence[tuple[Cores, Piece]], room_bytes: int
    ) -> Iterator[list[Piece]]:
        """Cut each parallel loop in turn, at multiples of the narrowest array if it is long."""
        structure, speeds = Structure(kernel), [1 / piece.seconds for _, piece in able]
        width = min((kind.config.array.cols for kind, _ in able), default=1)
        for loop in (group.loops[0] for group in structure.groups if group.can_split):
            extent = structure.extents[loop]
            step = width if extent >= 16 * width else 1
            ends = [round(x / sum(speeds) * extent / step) * step for x in accumulate(speeds)]
            ends = [0, *(min(end, extent) for end in ends[:-1]), extent]
            spans = zip(able, map(range, ends, ends[1:]), strict=True)
            parts = [(kind, _sliced(kernel, loop, span)) for (kind, _), span in spans if span]
            if len(parts) < 2 or not all(_lines_up(part) for _, part in parts):
                continue
            pieces = [self._piece(kind, part, room_bytes) for kind, part in parts]
            if None not in pieces:
                yield [piece for piece in pieces if piece]

    def _piece(
        self, kind: Cores, kernel: Kernel, room_bytes: int, may_share: bool = True
    ) -> Piece | None:
        config = kind.config
        if not config.array.count and any(op.is_contraction for op in kernel.stages):
            return None
        if kind.numbers.start:  # weights are prefetched by the first core
            kernel = replace(kernel, prefetches=())
        room_bytes = min(room_bytes, config.scratchpad.size_bytes)
        if not (choice := self._scheduler(kind, may_share).choose(kernel, room_bytes)):
            return None
        # Sharers are named by digits of the cores' own numbers, so their first must be a round one.
        if choice.schedule.shared and kind.numbers.start % choice.schedule.cores:
            return self._piece(kind, kernel, room_bytes, may_share=False)
        seconds = (x / config.clock_hz for x in (choice.cycles, choice.traffic_cycles))
        return Piece(replace(kernel, schedule=choice.schedule), kind.numbers, *seconds)

    def _scheduler(self, kind: Cores, may_share: bool) -> Scheduler:
        """Weights are not packed, since the pieces would each want them in other tiles."""
        if (key := (kind.name, may_share)) not in self._schedulers:
            unused = {Optimization.PACK, *[Optimization.SHARE] * (not may_share)}
            enabled = self._context.enabled - unused
            context = replace(self._context, config=kind.config, enabled=enabled)
            self._schedulers[key] = Scheduler(self._graph, context)
        return self._schedulers[key]


def _is_tied(kernel: Kernel) -> bool:
    """Say whether bounds, tables or a plugin's unit keep the kernel on the main cores."""
    return any(op.bounds or op.tables or op.unit for op in kernel.stages)


def _lines_up(kernel: Kernel) -> bool:
    """Say whether the stages of a slice still read just the tiles that earlier ones write."""
    made = {op.result for op in kernel.stages}
    return made.isdisjoint(box.value for box in Structure(kernel).loads)


def _seconds(pieces: Sequence[Piece]) -> float:
    return max(sum(x.traffic_seconds for x in pieces), *(x.seconds for x in pieces))


def _sliced(kernel: Kernel, loop: str, span: range) -> Kernel:
    def sliced(op: Generic) -> Generic:
        loops = tuple((name, len(span) if name == loop else extent) for name, extent in op.loops)
        return replace(op.rewrite({loop: Affine.of(loop) + span.start}, {}), loops=loops)

    return replace(kernel, stages=tuple(map(sliced, kernel.stages)), schedule=None)
