"""Learning rates over the steps of a run."""

from collections.abc import Callable, Iterator
from math import cos, pi

# The share of the learning rate that is left after a share of the steps.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + cos(pi * done)) / 2,
}


def learning_rates(peak: float, steps: int, schedule: str, warmup_steps: int) -> Iterator[float]:
    for step in range(steps):
        if step < warmup_steps:
            yield peak * (step + 1) / warmup_steps
        else:
            yield peak * SCHEDULES[schedule]((step - warmup_steps) / (steps - warmup_steps))
