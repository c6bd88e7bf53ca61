"""Sizing every layout, and simulating those that promise most."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from typing import Any

from npucc import progress
from npucc.compiler.parallel.demands import Demands
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.garbage import without_garbage_collection
from npucc.ir.graph import Graph
from npucc.ir.manifest import MAX_MICRO_BATCHES
from npucc.tools.reports.report import Report
from npucc.tools.run.cache import codec
from npucc.tools.run.options import Options
from npucc.tools.run.system import System
from npucc.tools.run.workload import Workload
from npucc.tools.studies.planning.report import PLAN, row_of
from npucc.tools.studies.single_run import time_program
from npucc.tools.studies.sweep.pools import Pool
from npucc.tools.workloads.formats import with_formats
from npucc.tools.workloads.layout import with_layout
from npucc.tools.workloads.layouts import Candidate, least_memory, meshes
from npucc.tools.workloads.named import capture_whole
from npucc.tools.workloads.stored import storable

_MOST_TRIALS = 1000
_AT_ONCE = 2  # layouts between two prunings, whatever the workers, so that all give the same rows


def plan(
    model: str,
    chip: Config,
    options: Options,
    global_batch: int | None,
    trials: int,
    pool: AbstractContextManager[Pool],
) -> Report:
    if not options.has_links:
        raise Error("Say how many chips there are, with --chips or --topology.")
    if type(trials) is not int or not 1 <= trials <= _MOST_TRIALS:
        raise Error(f"--trials must be a whole number from 1 to {_MOST_TRIALS:,}, not {trials!r}.")
    if global_batch is not None and (
        type(global_batch) is not int or global_batch < 1 or options.batch
    ):
        raise Error("Give --global-batch as a whole number above 0, and without --batch.")
    planner = _Planner(model, chip, replace(options, weights=False), global_batch)
    candidates = sorted(planner.candidates(), key=lambda x: x.guess_seconds / x.samples)
    if not candidates:
        raise Error(
            f"No layout of {planner.system.chips} chips divides a batch of {global_batch}. "
            "Change that."
        )
    fitting = [each for each in candidates if each.memory_bytes <= chip.dram.capacity_bytes]
    with pool as workers:
        found = planner.simulate(fitting, trials, workers)
    best = max((x["samples_per_second"] for x in found.values() if isinstance(x, dict)), default=0)
    rows = [row_of(each, found.get(id(each)), best, chip) for each in candidates]
    rows.sort(key=lambda row: (-(row["samples_per_second"] or 0), row["status"] == "too large"))
    data = {
        "model": model,
        "chips": planner.system.chips,
        "options": planner.options.to_dict() | planner.system.to_options(),
        "global_batch": global_batch,
        "config": chip.to_dict(),
        "best": rows[0] if best else None,
        "rows": rows,
    }
    return Report(PLAN.header | data, PLAN)


class _Planner:
    def __init__(
        self, model: str, chip: Config, options: Options, global_batch: int | None
    ) -> None:
        self._model, self._chip, self._global_batch = model, chip, global_batch
        self.options, self.system = options, System.of(chip, options)
        self._encoded = cache(self._encode)

    def candidates(self) -> Iterator[Candidate]:
        alone = replace(
            self.options,
            chips=None,
            topology=None,
            algorithm=None,
            bucket_size=None,
            parallel="dp=1",
        )
        first = capture_whole(self._model, alone)
        if not isinstance(first.graph, Graph):
            raise Error(f"{self._model} is compiled already, so it has no layouts. Name a model.")
        self._is_step, traced = bool(first.options.phase), first.options.batch
        if self._global_batch and not traced:
            raise Error(f"{self._model} takes no batch size. Leave --global-batch out.")
        demands = Demands(first.graph, first.gradients, self._chip)
        for degrees in meshes(demands, self.system.chips, self.options.train):
            ranks = prod(degrees[axis] for axis in ("dp", "ep", "fsdp"))
            batch, rest = divmod(self._global_batch or (traced or 1) * ranks, ranks)
            if batch and not rest:
                most = 1 if self._is_step else min(batch, MAX_MICRO_BATCHES)
                counts = [count for count in range(1, most + 1) if not batch % count]
                counts = counts[-1:] if degrees["pp"] > 1 else counts
                sizes = batch, traced or 1
                yield least_memory(
                    demands, degrees, counts, sizes, self._chip, self.system.topology, self.options
                )

    def simulate(self, fitting: list[Candidate], trials: int, pool: Pool) -> dict[int, Any]:
        """Try one of each shape first, since dp and fsdp differ little. Gives results by id."""
        shapes = {
            tuple(x.division.degrees[a] for a in ("tp", "pp", "ep")): x for x in fitting[::-1]
        }
        firsts = set(map(id, shapes.values()))
        waiting = sorted(fitting, key=lambda each: id(each) not in firsts)
        found, best = dict[int, Any](), 0.0
        with progress.task("Simulating layouts", total=trials) as advance:
            while waiting and len(found) < trials:
                count = (
                    min(_AT_ONCE, trials - len(found))
                    if trials < 4 * _AT_ONCE
                    else min(trials // 2, trials - len(found))
                )
                futures = {
                    id(x): pool.executor.submit(_time, *self._task(x)) for x in waiting[:count]
                }
                for key, future in futures.items():
                    found[key] = future.result()
                    if isinstance(found[key], dict):
                        best = max(best, found[key]["samples_per_second"])
                    advance()
                waiting = [x for x in waiting[count:] if x.samples > best * x.bound_seconds]
        return found

    def _task(self, candidate: Candidate) -> tuple[bytes | Error, Options, Config]:
        batch = candidate.batch if self._global_batch else self.options.batch
        options = replace(self.options, batch=batch, **candidate.options)
        tp = candidate.division.degrees["tp"] if self._is_step else 1
        return self._encoded(batch, options.micro_batches, tp), options, self._chip

    def _encode(self, batch: int | None, micro_batches: int | None, tp: int) -> bytes | Error:
        changes: Any = {"batch": batch, "micro_batches": micro_batches, "parallel": f"tp={tp}"}
        try:
            whole = capture_whole(
                self._model, replace(self.options, chips=None, topology=None, **changes)
            )
        except Error as error:
            return error
        return codec.encode(storable(whole))


_decoded = lru_cache(maxsize=2)(codec.decode)
_OF_A_LAYOUT = ("parallel", "recompute", "sequence_parallel", "chips", "topology")


@without_garbage_collection()
def _time(workload: bytes | Error, options: Options, chip: Config) -> dict[str, Any] | Error:
    """Give a layout's figures. This runs on a worker."""
    if isinstance(workload, Error):
        return workload
    whole: Workload = _decoded(workload).tuned(**{k: getattr(options, k) for k in _OF_A_LAYOUT})
    try:
        program = replace(with_formats(with_layout(whole)), advise=None).compile(chip)
        report = time_program(program, chip)
    except Error as error:
        return error
    return {"seconds": report.seconds, **report.to_dict()["layout"]}
