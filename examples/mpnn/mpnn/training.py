"""Epochs of a network on packed graphs. Some steps of each are executed, and stand for the rest."""

from dataclasses import dataclass, replace
from itertools import repeat
from statistics import fmean
from typing import Any

import numpy as np
import torch

from npucc.configs.schema import Config
from npucc.tools.run.options import Options
from npucc.tools.studies.training.session import Session
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.graphs.networks import Network, weighted_loss
from npucc.tools.workloads.graphs.packing import PackedGraphs, Packs
from npucc.tools.workloads.request import Model, Objective


@dataclass(frozen=True)
class Epoch:
    loss: float  # the mean over the labelled graphs of the executed steps
    graphs: int
    seconds: float  # simulated
    executed_steps: int
    timed_steps: int  # the others, each at the mean time of those


class Training:
    """The training of a network. `options.batch` counts the packs of one pass on one chip.

    With `steps`, an epoch has that many and goes round the packs. Otherwise it visits each once.
    """

    def __init__(
        self,
        network: Network,
        name: str,
        packs: Packs,
        config: Config,
        options: Options,
        steps: int | None = None,
    ) -> None:
        self._packs, self._seed, self._wraps = packs, options.seed, steps is not None
        self._shares = (options.chips or 1) * (options.accumulate or 1)
        self._step_packs = self._shares * (options.batch or 1)
        self.steps = steps or -(-len(packs) // self._step_packs)
        example = packs.batch(0, options.batch or 1)
        labels = tuple(map(torch.from_numpy, example.targets()))
        objective = Objective(lambda _, *tensors: weighted_loss(*tensors), labels)
        model = Model(network, tuple(map(torch.from_numpy, example.inputs)), objective=objective)
        self.program = capture(model, name, replace(options, train=True)).compile(config)
        self._session = Session(self.program)

    def epoch(self, number: int, lr: float, executed_steps: int | None = None) -> Epoch:
        """Train for one epoch, and execute so many of its steps.

        The order of the graphs depends only on the seed and on `number`. None executes all.
        """
        packs = self._packs.shuffled(np.random.default_rng([self._seed, number]))
        executed = min(executed_steps or self.steps, self.steps)
        counts: list[int] = []

        def arrays(step: int) -> list[np.ndarray]:
            batch = packs.batch(step * self._step_packs, self._step_packs, self._wraps)
            counts.append(batch.labelled_graphs)
            return self.arrays_of(batch)

        records = list(self._session.run(map(arrays, range(executed)), repeat(lr, executed)))
        losses = np.array([record.loss for record in records])
        visited = self.steps * self._step_packs if self._wraps else len(packs)
        return Epoch(
            loss=float(losses @ counts) / max(sum(counts), 1),
            graphs=packs.graphs_in(visited),
            seconds=self.steps * fmean(record.seconds for record in records),
            executed_steps=executed,
            timed_steps=self.steps - executed,
        )

    def arrays_of(self, batch: PackedGraphs) -> list[np.ndarray]:
        """Return the inputs of a step: its packs are dealt to the chips, then to the passes."""
        arrays = (*batch.inputs, *batch.targets(self._shares))
        return [a.reshape(t.shape) for a, t in zip(arrays, self.program.input_tensors, strict=True)]

    def step_report(self) -> dict[str, Any]:
        """Return the run report of the latest step."""
        report = self._session.report()
        for counting_packs in ("samples_per_step", "samples_per_second", "steps"):
            del report["training"][counting_packs]
        return report
