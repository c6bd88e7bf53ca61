"""How real chips differ from the simulated one, and from one iteration to the next.

Each effect stretches a rank's compute. Gradients are exchanged when the slowest rank has them, so
that rank sets everyone's time up to the update, which each does at its own pace.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from npucc.errors import Error

DEFAULT_TOPOLOGY = "dgx-1v"


class Iteration(NamedTuple):
    """The seconds of a simulated step."""

    passes: float  # forward and backward, with starting the collectives
    exposed: float  # waiting for the links
    update: float


@dataclass(frozen=True)
class Variation:
    """The settings that make ranks differ in speed. All but the slowdown are fractions."""

    jitter: float = 0  # the scale of each rank's half-normal delay in each iteration
    stragglers: float = 0  # the chance that a rank straggles in an iteration
    straggler_slowdown: float = 1.5
    spread: float = 0  # the standard deviation of the chips' lasting speeds

    @staticmethod
    def of(jitter: Any, stragglers: Any, spread: Any, slowdown: float | None) -> "Variation":
        """Take the settings as users give them, in per cent."""
        shares = {"jitter": jitter, "stragglers": stragglers, "spread": spread}
        if not all(0 <= (share or 0) <= 100 for share in shares.values()):
            raise Error("--jitter, --stragglers and --spread are percentages from 0 to 100.")
        given = {name: share / 100 for name, share in shares.items() if share}
        if slowdown is not None:
            if not stragglers or not 1 <= slowdown <= 1000:
                raise Error(
                    "--straggler-slowdown is a factor from 1 to 1000, and needs --stragglers."
                )
            given["straggler_slowdown"] = slowdown
        return Variation(**given)

    def measurements(self, step: Iteration, ranks: int, count: int, seed: int) -> list[float]:
        """Time `count` iterations of each rank in turn. A rank draws the same in any group."""
        stretch = np.array([self._stretch(rank, count, seed) for rank in range(ranks)])
        stretch *= 1 + self.spread * slowest_of(ranks)
        seconds = stretch.max(axis=0) * step.passes + step.exposed + stretch * step.update
        return seconds.ravel().tolist()

    def _stretch(self, rank: int, count: int, seed: int) -> np.ndarray:
        delays, chances = (np.random.default_rng((seed, rank, stream)) for stream in range(2))
        straggles = chances.random(count) < self.stragglers
        slowdown = np.where(straggles, self.straggler_slowdown, 1)
        return (1 + self.jitter * np.abs(delays.standard_normal(count))) * slowdown


def slowest_of(chips: int) -> float:
    """Estimate the largest of so many standard normal draws, by Blom's formula."""
    return NormalDist().inv_cdf((chips - 3 / 8) / (chips + 1 / 4))
