"""How well a network labels some graphs, by inference on the simulated chip."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import rankdata

from npucc.configs.schema import Config
from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.graphs.graphs import UNLABELLED
from npucc.tools.workloads.graphs.networks import Network
from npucc.tools.workloads.graphs.packing import Packs
from npucc.tools.workloads.request import Model

_LEAST_PROBABILITY = 1e-7


@dataclass(frozen=True)
class Scores:
    graphs: int
    cross_entropy: float
    accuracy: float
    auc: float | None  # None unless both labels occur

    @staticmethod
    def of(probabilities: np.ndarray, labels: np.ndarray) -> "Scores":
        is_positive = labels == 1
        right = np.where(is_positive, probabilities, 1 - probabilities)
        positives, auc = int(is_positive.sum()), None
        if pairs := positives * (len(labels) - positives):
            ranks = rankdata(probabilities)[is_positive].sum()
            auc = float(ranks - positives * (positives + 1) / 2) / pairs
        return Scores(
            graphs=len(labels),
            cross_entropy=float(-np.log(np.maximum(right, _LEAST_PROBABILITY)).mean()),
            accuracy=float(((probabilities > 0.5) == is_positive).mean()),
            auc=auc,
        )


def evaluate(network: Network, packs: Packs, config: Config, options: Options) -> Scores:
    """Score a network on all the labelled graphs, `options.batch` packs at a time."""
    size = options.batch or 1
    example = tuple(map(torch.from_numpy, packs.batch(0, size).inputs))
    program = capture(Model(network.eval(), example), "network", options).compile(config)
    probabilities, labels = [], []
    for first in range(0, len(packs), size):
        batch = packs.batch(first, size)
        has_label = batch.labels != UNLABELLED
        probabilities.append(program.execute(batch.inputs).outputs[0][has_label, 0])
        labels.append(batch.labels[has_label])
    return Scores.of(np.concatenate(probabilities).astype(np.float64), np.concatenate(labels))
