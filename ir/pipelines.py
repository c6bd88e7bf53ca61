"""The order in which the stages of a pipeline run their tasks, and what they hand each other.

A stage takes one forward and one backward pass in turn (1F1B), as in Narayanan et al., SC 2021.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise, starmap, takewhile
from typing import NamedTuple

from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.manifest import Manifest, Step, Task


class Turn(NamedTuple):
    """One run of a task. Those that run once count as part of the last micro-batch."""

    task: int
    micro_batch: int


class Timetable:
    def __init__(self, manifest: Manifest) -> None:
        assert manifest.mesh.pipeline
        self.pipeline, self.tasks = manifest.mesh.pipeline, {t.number: t for t in manifest.tasks}
        self.last = self.pipeline.micro_batches - 1
        self._allocations = {each.name: each for each in manifest.allocations}
        # For each task, the allocations that it takes from each earlier one.
        self.needs: dict[int, dict[int, list[str]]] = {}
        self._writers: dict[str, int] = {}
        for task in manifest.tasks:
            self.needs[task.number] = defaultdict(list)
            for name in (name for name in task.reads if name in self._writers):
                self.needs[task.number][self._writers[name]].append(name)
            self._writers |= dict.fromkeys(task.writes, task.number)

    def size_bytes(self, names: list[str]) -> int:
        return sum(self._allocations[name].size_bytes for name in names)

    def is_lasting(self, name: str) -> bool:
        """Say whether an allocation is there before the step: a weight, an input or state."""
        return self._allocations[name].first_layer < 0

    def source(self, task: int, turn: Turn) -> Turn:
        """Give the turn of `task` whose results this turn takes."""
        return Turn(task, turn.micro_batch if self.pipeline.repeats(task) else self.last)

    def returned(self) -> dict[tuple[int, int], list[str]]:
        """Find the state that a task changes for another stage that has read it: tied weights."""
        found: dict[tuple[int, int], dict[str, None]] = defaultdict(dict)
        for task in self.tasks.values():
            stage = self.pipeline.stage_of(task.number)
            for name in task.reads:
                writer = self._writers.get(name, -1)
                if writer > task.number and self.pipeline.stage_of(writer) != stage:
                    found[writer, stage][name] = None
        return {key: list(names) for key, names in found.items()}

    @cached_property
    def orders(self) -> list[list[Turn]]:
        """Each stage's turns."""
        stages = range(self.pipeline.stages)
        return [[turn for turn in self._order(s) if turn.task in self.tasks] for s in stages]

    def _order(self, stage: int) -> Iterator[Turn]:
        pipeline, stages, interleave = self.pipeline, self.pipeline.stages, self.pipeline.interleave
        chunks, count = range(stage, pipeline.chunks, stages), interleave * (self.last + 1)

        def passes(step: Step, number: int) -> Turn:
            rounds, within = divmod(number, stages)
            chunk = chunks[:: 1 if step is Step.FORWARD else -1][rounds % interleave]
            return Turn(pipeline.task(step, chunk), rounds // interleave * stages + within)

        later = stages - 1 - stage
        ahead = min(count, later if interleave == 1 else (interleave - 1) * stages + 2 * later)
        yield from (Turn(pipeline.task(Step.PREPARE, chunk), self.last) for chunk in chunks)
        for number in range(count + ahead):
            if number < count:
                yield passes(Step.FORWARD, number)
            if number >= ahead:
                yield passes(Step.BACKWARD, number - ahead)
        for step in (Step.REDUCE, Step.SHARE, Step.UPDATE):
            yield from (Turn(pipeline.task(step, chunk), self.last) for chunk in chunks)

    def turns(self) -> Iterator[tuple[Turn, Task]]:
        """Yield every turn after those that it needs, and after the earlier ones of its stage."""
        waiting, done = list(map(deque, self.orders)), set[Turn]()
        while any(waiting):
            before = len(done)
            for queue in waiting:
                while queue and all(
                    self.source(task, queue[0]) in done for task in self.needs[queue[0].task]
                ):
                    done.add(turn := queue.popleft())
                    yield turn, self.tasks[turn.task]
            if len(done) == before:
                raise Error("The stages of the pipeline wait for each other. Use another layout.")


def code_ranges(manifest: Manifest, code: Sequence[isa.Instruction]) -> list[range]:
    """Give each task's instructions: from its first LAYER to the next task's, or to RETURN."""
    main = list(takewhile(lambda each: type(each) is not isa.Return, code))
    pcs = {each.number: pc for pc, each in enumerate(main) if type(each) is isa.Layer}
    edges = [*(pcs.get(task.first_layer, -1) for task in manifest.tasks), len(main)]
    if edges[0] < 0 or edges != sorted(edges):
        raise Error("The code of a pipeline must begin each task's first layer, in order.")
    return list(starmap(range, pairwise(edges)))
