"""What a model asks of its chips, as a few sums, from which layouts are sized without compiling."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import prod

from npucc.compiler.context import Context
from npucc.compiler.graph_passes.dead_code import without_dead_code
from npucc.compiler.graph_passes.recompute import Recompute
from npucc.compiler.graph_passes.rematerialize import Rematerialize
from npucc.compiler.parallel.blocks import block_finder
from npucc.compiler.parallel.cuts import weight_sources
from npucc.compiler.parallel.experts import expert_cuts
from npucc.compiler.parallel.saving import BLOCK_INPUTS, Saving
from npucc.compiler.parallel.tensor_plan import tensor_cuts
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir import cycles
from npucc.ir.graph import Generic, Graph
from npucc.ir.view import Value

_GATHERED_AT_ONCE = 6  # weights, or their gradients, that FSDP holds whole


def likely_macs(op: Generic) -> int:
    """Count a product's MACs, with the likely rows of each group in a grouped one."""
    extents = dict(op.loops)
    for bound in (each for each in op.bounds if each.typical and each.loop in extents):
        extents[bound.loop] = min(bound.typical[0], extents[bound.loop])
    return prod(extents.values()) * op.is_contraction


@dataclass(frozen=True)
class Division:
    """The parts of a layout that decide its memory and its least time."""

    degrees: Mapping[str, int]
    micro_batches: int = 1
    recompute: str = "none"
    sequence_parallel: bool = False


class Demands:
    """The demands of a graph for one micro-batch on one chip. `scale` is on its batch."""

    def __init__(self, graph: Graph, trained: Iterable[str], chip: Config) -> None:
        self._graph, self._chip, ops = graph, chip, list(graph.ops())
        state = {port.name: port.view.value for port in graph.inputs if port.is_state}
        self._leaves, self._trained = (
            {*graph.constants, *state.values()},
            {state[n] for n in trained},
        )
        self._weights = self._trained | set(graph.constants)
        blocks, block_of = block_finder(graph, 2)
        self.blocks, self.tensor_share = max(len(blocks), 1), cache(self._tensor_share)
        sources = weight_sources(ops, self._weights)
        moments = sum(v.size_bytes for name, v in state.items() if name.startswith("optimizer."))
        self._cache_bytes = sum(
            v.size_bytes for name, v in state.items() if name.startswith("cache.")
        )
        self._held = Counter({value: value.size_bytes for value in self._weights})
        self._cast = dict(self._held)
        for value, source in sources.items():
            self._cast[source] = min(self._cast[source], value.size_bytes)
        for value in self._trained:  # with its gradient, its moments and its cast
            self._held[value] += round(value.size_bytes * (1 + moments / _bytes(self._trained)))
            self._held[value] += self._cast[value] % value.size_bytes
        self._in_blocks = {
            sources[v] for op in ops if block_of(op) for v in op.reads() if v in sources
        }
        self._experts: set[Value] = set()
        with suppress(Error):
            self._experts = set(expert_cuts(graph, self._leaves, 1))
        self.experts = min((value.shape[0] for value in self._experts), default=1)
        products = [op for op in ops if op.is_contraction]
        pes = chip.per_cycle(lambda x: x.array.count * x.array.rows * x.array.cols) * chip.clock_hz
        self._seconds = Counter[bool]()
        for op in (op for op in products if not op.is_recomputed):
            rate = (
                cycles.array_rate(chip, op.operand_dtype)
                if op.operand_dtype.label in chip.array.rates
                else 1
            )
            share = 0.5 if "attention" in op.location.operator else 1  # a mask may hide half
            self._seconds[op.location.phase == "backward"] += share * likely_macs(op) / pes / rate  # type: ignore[assignment]
        self._measure_activations(sources, block_of)

    def _measure_activations(self, sources: Mapping[Value, Value], block_of: object) -> None:
        assert callable(block_of)
        context = Context(self._chip)
        lean = without_dead_code(
            Recompute().run(Rematerialize().run(self._graph, context), context)
        )
        made = {
            op.result: op
            for op in lean.ops()
            if op.location.phase in ("", "forward") and op.result not in sources
        }
        saved = {
            v
            for op in lean.ops()
            if op.location.phase == "backward"
            for v in op.reads()
            if v in made
        }
        inside = {value for value in saved if block_of(made[value])}
        weighted = [
            op for op in made.values() if op.is_contraction and sources.keys() & {*op.reads()}
        ]
        results = [op.result.size * op.operand_dtype.size_bytes for op in weighted]
        streams: set[Value] = set()
        with suppress(Error):
            streams = Saving(self._graph).named([BLOCK_INPUTS], "") if self._trained else streams
        self._stream_bytes = _bytes(streams) // self.blocks or min(results, default=0)
        of_products = sum(size for op, size in zip(weighted, results, strict=True) if block_of(op))
        self._saved = {
            "none": _bytes(inside),
            "selective": min(of_products, _bytes(inside)),
            "full": 0,
        }
        self._working_bytes = 2 * _bytes(saved - inside - streams) + 2 * max(results, default=0)

    def _tensor_share(self, parts: int) -> float:
        """Give the share of the weights that tensor parallelism over so many chips can cut."""
        cut = tensor_cuts(self._graph, self._leaves, parts, {}) if parts > 1 else self._weights
        return _bytes(self._weights.intersection(cut)) / max(_bytes(self._weights), 1)

    def _of_a_stage(
        self, sizes: Mapping[Value, int], division: Division, axes: Iterable[str]
    ) -> float:
        degrees, axes = division.degrees, list(axes)
        stages, total = degrees["pp"], 0.0
        for value, size_bytes in sizes.items():
            parts = prod(degrees[axis] for axis in axes if axis != "ep" or value in self._experts)
            share = (
                -(-self.blocks // stages) / self.blocks
                if value in self._in_blocks
                else 1 / min(stages, 2)
            )
            total += size_bytes * share / parts
        cut = self.tensor_share(degrees["tp"])
        return total * (1 - cut + cut / degrees["tp"])

    def memory_bytes(self, division: Division, scale: float) -> int:
        """Estimate what the fullest chip holds."""
        degrees, tp = division.degrees, division.degrees["tp"]
        held = (
            self._of_a_stage(self._held, division, ("fsdp", "ep"))
            + self._cache_bytes / tp / degrees["pp"]
        )
        sizes = (v.size_bytes / (degrees["ep"] if v in self._experts else 1) for v in self._weights)
        held += sum(sorted(sizes)[-_GATHERED_AT_ONCE:]) / tp * (degrees["fsdp"] > 1)
        blocks = min(division.micro_batches, degrees["pp"]) * -(-self.blocks // degrees["pp"])
        stream = self._stream_bytes / (tp if division.sequence_parallel else 1)
        streams = {"full": 1, "selective": 2, "none": 6}[division.recompute]
        of_a_block = self._saved[division.recompute] / self.blocks / tp + stream * (
            streams if tp > 1 else 1
        )
        working = (
            self._working_bytes + 2 * self._saved["none"] / self.blocks
        ) / tp + 8 * self._stream_bytes
        return round(held + scale * (blocks * of_a_block * bool(self._trained) + working))

    def seconds(self, division: Division, scale: float, link_rate: float) -> tuple[float, float]:
        """Give a bound on the step's time, and a guess, at a chip's rate over all its links."""
        degrees, count, trains = division.degrees, division.micro_batches, bool(self._trained)
        tp, stages, fsdp = degrees["tp"], degrees["pp"], degrees["fsdp"]
        rounds, passes = count + stages - 1, 1 + trains
        computing = scale * rounds * (self._seconds[False] + self._seconds[True]) / tp / stages
        weights = self._of_a_stage(self._cast, division, ("ep",))
        reading = weights * rounds / self._chip.dram.peak_bytes_per_second * (not self._experts)
        sent = weights * (1 - 1 / fsdp) * (passes + trains) * rounds
        sent += 2 * trains * weights / fsdp * (1 - 1 / degrees["dp"])
        bound = max(computing, reading, sent / link_rate)
        again = {"none": 0, "selective": 0.03, "full": 0.25}[division.recompute]
        exchanges = 4 * (1 - 1 / tp) + 4 * (degrees["ep"] > 1)
        streamed = scale * rounds * passes * self.blocks / stages * self._stream_bytes
        return bound, bound + again * computing + (2 * exchanges * streamed + sent / 4) / link_rate


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.size_bytes for value in values)
