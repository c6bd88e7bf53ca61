"""One run of a load on a deployment."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npucc import progress
from npucc.tools.studies.serving.cluster import CacheLink, Cluster, Replica
from npucc.tools.studies.serving.interpolation import Interpolation
from npucc.tools.studies.serving.measuring import Measurements
from npucc.tools.studies.serving.options import Serving
from npucc.tools.studies.serving.policies import chooser
from npucc.tools.studies.serving.requests import Request
from npucc.tools.studies.serving.scheduler import Scheduled, Scheduler
from npucc.tools.studies.serving.steps import COSTS, SECONDS, StepBinary
from npucc.tools.studies.serving.tokens import TokenCheck
from npucc.tools.workloads.paging import Piece

_HELD_OUT = 8  # steps of a run that are simulated whole, to measure the interpolation's error


def pieces_of(scheduled: Scheduled) -> list[Piece]:
    return [(s.computed, n, max(s.computed + n - s.known + 1, 0)) for s, n in scheduled]


class Stage:
    """The replicas on one kind of chip: what their steps cost, and what they have cost so far."""

    def __init__(self, step: StepBinary, replicas: int, exact: bool, seed: int) -> None:
        self.step, self.replicas, self.exact = step, replicas, exact
        self._interpolation, self._seed = Interpolation(step), seed
        self.reset()

    def reset(self) -> None:
        self.spent, self.steps = np.zeros(len(COSTS)), 0
        self._random, self._held_out = random.Random(self._seed), list[Sequence[Piece]]()

    def run(self, scheduled: Scheduled, check: TokenCheck | None, program: object) -> float:
        step, pieces = self.step, pieces_of(scheduled)
        if check:
            launch = check.execute(program, scheduled, pieces)
            cost = sum(step.launch_costs(launch, self.exact).values())
        elif self.exact:
            cost = sum(step.costs(step.sample_of(pieces), exact=True).values())
        else:
            cost = self._interpolation.cost(pieces)
            # A reservoir, in which every step of the run is as likely to end up.
            if (place := self._random.randrange(self.steps + 1)) < _HELD_OUT:
                self._held_out.insert(place, pieces)
                del self._held_out[place + 1 : place + 1 + (len(self._held_out) > _HELD_OUT)]
        self.spent += cost
        self.steps += 1
        return float(np.asarray(cost)[SECONDS])

    def errors(self) -> list[float]:
        """Give the interpolation's error on some of the run's own steps."""
        step = self.step
        simulated = (
            sum(step.costs(step.sample_of(x)).values(), np.zeros(1)) for x in self._held_out
        )
        pairs = zip(map(self._interpolation.cost, self._held_out), simulated, strict=True)
        return [float(abs(ours[SECONDS] / whole[SECONDS] - 1)) for ours, whole in pairs]


@dataclass(frozen=True)
class Run:
    cluster: Cluster
    measured: Measurements


def serve_once(
    stages: Sequence[Stage],
    serving: Serving,
    requests: Iterable[Request],
    seed: int,
    is_detailed: bool = False,
    check: TokenCheck | None = None,
) -> Run:
    """Serve the requests. The first stage decodes, and a second reads the prompts."""
    decode, measured = stages[0], Measurements(is_detailed)
    cluster = Cluster(serving, decode.step.paging.context or 0, [])
    overhead_seconds = serving.quantity("step_overhead")
    draft_seconds = serving.quantity("draft_time") * serving.num_speculative_tokens

    def run_step(stage: Stage, program: object, scheduled: Scheduled) -> float:
        advance()
        is_drafted = any(sequence.drafts for sequence, _ in scheduled) if draft_seconds else False
        return stage.run(scheduled, check, program) + overhead_seconds + draft_seconds * is_drafted

    def replicas(stage: Stage, rules: Serving) -> list[Replica]:
        stage.reset()
        choose = chooser(serving, stage.step.workload.options, lambda: cluster.now)
        return [
            Replica(
                Scheduler(rules, stage.step.blocks, seed + number, choose),
                partial(run_step, stage, check and stage.step.program.with_arguments()),
            )
            for number in range(stage.replicas)
        ]

    cluster.replicas = replicas(decode, serving)
    for prefill in stages[1:]:
        plain = replace(serving, num_speculative_tokens=0, acceptance_rate=None, draft_time=None)
        links = [stage.step.chip.links for stage in stages]
        rate = serving.quantity("kv_link_bandwidth")
        rate = rate or min(link.bandwidth_bytes_per_second for link in links)
        latency_seconds = max(link.latency_seconds for link in links)
        cluster.prefillers = replicas(prefill, plain)
        cluster.link = CacheLink(decode.step.block_bytes / rate, latency_seconds)
    with progress.task("Serving") as advance:
        cluster.serve(requests, measured)
    return Run(cluster, measured)
