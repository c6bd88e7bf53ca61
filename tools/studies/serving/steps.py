"""The step's binary on a chip: fitting its pool to the DRAM, and simulating it on a batch."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from npucc import progress
from npucc.backend_sim.launch import Launch
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.graph import Graph
from npucc.quantities import size
from npucc.tools.reports.cluster import link_joules
from npucc.tools.reports.energy import energy
from npucc.tools.reports.run import peak_cycles
from npucc.tools.run.cache import store
from npucc.tools.run.options import CompileOptions
from npucc.tools.run.program import Program
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.system import System
from npucc.tools.run.workload import Workload
from npucc.tools.studies.serving.options import Scheduling
from npucc.tools.workloads.paging import CAPTURED_BLOCKS, Paging, Piece, with_pool

# A cost is a vector of these. The joules are those of all the replica's chips, and the rest of one.
COSTS = ("seconds", "joules", "macs", "dram_bytes", "peak_seconds", "matrix", "vector")
SECONDS = 0
# The parts of a step, by what decides their cost. Attention has those of each window.
TOKENS, PICKS = "tokens", "picks"
Costs = dict[str, np.ndarray]
Sample = dict[str, Any]  # a launch's arguments and tables, in few words

_LIVE_ACTIVATIONS = 4  # times the largest, for which the pool leaves room
_LENGTHS = re.compile(r"tables_(decode|chunk)_lengths_(\d+)")


class StepBinary:
    """The step, compiled for a chip when it is first needed."""

    def __init__(self, workload: Workload, paging: Paging, chip: Config, rules: Scheduling) -> None:
        graph = workload.graph
        assert isinstance(graph, Graph)
        self.workload, self.chip, self.system = workload, chip, System.of(chip, workload.options)
        self.paging = replace(paging, context=workload.options.context)
        names = (_LENGTHS.fullmatch(port.name) for port in graph.inputs)
        self.windows = sorted({int(name[2]) for name in names if name})
        caches = (port.view.value for port in graph.inputs if port.is_state)
        self.block_bytes = sum(cache.size_bytes for cache in caches) // CAPTURED_BLOCKS
        self.weight_bytes = sum(value.size_bytes for value in graph.constants)
        self.blocks = rules.num_gpu_blocks_override or self._fitting_blocks(graph, rules)
        self.simulations = 0
        self._known: dict[str, Any] = {}

    def _fitting_blocks(self, graph: Graph, rules: Scheduling) -> int:
        # What a table bounds is made and used within one kernel, and never takes its capacity.
        stored = (op.result for op in graph.ops() if not op.tables and not op.init)
        taken_bytes = _LIVE_ACTIVATIONS * max(value.size_bytes for value in stored)
        taken_bytes += self.weight_bytes + sum(port.view.value.size_bytes for port in graph.inputs)
        room_bytes = rules.gpu_memory_utilization * self.chip.dram.capacity_bytes
        if (blocks := int(room_bytes - taken_bytes) // self.block_bytes) < 2:
            raise Error(
                f"{self.workload.name} needs {size(taken_bytes)} for weights and activations, "
                f"which leaves no cache in {size(room_bytes)} of the DRAM of '{self.chip.name}'. "
                "Use --dtype bf16, a --weight-dtype, more --chips, a smaller "
                "--max-num-batched-tokens, or a higher --gpu-memory-utilization."
            )
        return min(blocks, (2**31 - 1) // self.paging.block_size)

    @cached_property
    def program(self) -> Program:
        workload: Any = self.workload
        first, *others = (
            with_pool(x, self.blocks) for x in (workload.graph, *workload.rank_graphs)
        )
        return replace(workload, graph=first, rank_graphs=others).compile(self.chip)

    def sample_of(self, pieces: Sequence[Piece]) -> Sample:
        _, slots, picks, tables = self.paging.inputs(self.windows, pieces)
        counted = ("decodes", "chunks", "chunk_sizes")
        sample = {
            name: np.trim_zeros(table.ravel(), "b").tolist()
            for name, table in tables.items()
            if name in counted or "_lengths_" in name
        }
        return sample | {TOKENS: len(slots), PICKS: len(picks)}

    def costs(self, sample: Sample, exact: bool = False) -> Costs:
        """Simulate the launch that a sample describes, unless that has been done."""
        if (key := json.dumps([sample, exact])) not in self._known:
            arguments = {name: sample.get(name, 1) for name in (TOKENS, PICKS)}
            tables = {
                draw.name: np.array(sample.get(draw.name.removeprefix("tables_"), ()), np.int64)
                for draw in self.program.binary.manifest.draws
                if draw.name.startswith("tables_")
            }
            launch = Launch(self.program.binary, arguments=arguments, given_tables=tables)
            self._known[key] = {k: v.tolist() for k, v in self.launch_costs(launch, exact).items()}
        return {part: np.array(cost) for part, cost in self._known[key].items()}

    def launch_costs(self, launch: Launch, exact: bool) -> Costs:
        from npucc.tools.run.simulation import Job, simulate  # a run from the cache needs no engine

        self.simulations += 1
        with progress.reporting(None):
            result = simulate(self.system, [Job(launch)], SimulationOptions(exact=exact))
        chip, parts = self.chip, defaultdict(list)
        per_core = 1 / (chip.clock_hz * chip.cores)
        for part, counts in zip(self._parts, result.timings[0].layers, strict=True):
            parts[part].append(
                (
                    counts.cycles / chip.clock_hz,
                    energy(counts, chip)["total_joules"] * self.system.chips,
                    counts.macs,
                    counts.read_bytes + counts.write_bytes,
                    peak_cycles(counts, chip) * per_core,
                    *(counts.units[unit].busy * per_core for unit in ("matrix", "vector")),
                )
            )
        costs = {part: np.sum(rows, axis=0) for part, rows in parts.items()}
        if result.links:
            costs[TOKENS][COSTS.index("joules")] += link_joules(result.links, self.system)
        return costs

    @cached_property
    def _parts(self) -> list[str]:
        def parts() -> Iterator[str]:
            dense, window = TOKENS, self.windows[0]
            for layer in self.program.binary.manifest.layers:
                names = layer.tensors.values()
                dense = PICKS if PICKS in names else dense
                window = next((int(m[2]) for m in map(_LENGTHS.fullmatch, names) if m), window)
                kinds = (f"{k}_{window}" for k in ("decode", "chunk") if f"tables_{k}s" in names)
                yield next(kinds, dense)

        return list(parts())

    @cached_property
    def _cache_key(self) -> str | None:
        options = self.workload.options
        if not self.workload.digest or options.mapping:
            return None
        settings = options.of(CompileOptions), self.system.to_options()
        return store.key_of(self.workload.digest, self.chip.to_dict(), self.blocks, settings)

    def recall(self) -> None:
        """Take the costs that earlier runs have simulated."""
        if self._cache_key and (data := store.read("steps", self._cache_key)):
            self._known = json.loads(data)

    def keep(self) -> None:
        if self._cache_key and self.simulations:
            store.write("steps", self._cache_key, json.dumps(self._known).encode())
