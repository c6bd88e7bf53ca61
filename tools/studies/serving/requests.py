"""Requests: what one is, seeded ones, and when they arrive."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npucc.tools.studies.serving.options import Load

DEFAULT_COUNT, _DEFAULT_INPUT, _DEFAULT_OUTPUT = 1000, 1024, 128


@dataclass(frozen=True, slots=True)
class Request:
    """A request. Two share their first tokens as far as their labels are equal."""

    arrival_seconds: float
    prompt_tokens: int
    output_tokens: int
    labels: Sequence[Hashable] = ()  # each stands for its tokens and all before them
    tokens_per_label: int = 1
    priority: int = 0  # under that policy, the lowest goes first

    @property
    def labelled_tokens(self) -> int:
        return min(len(self.labels) * self.tokens_per_label, self.prompt_tokens)


def made_requests(load: Load, seed: int) -> Iterator[Request]:
    """Draw lengths evenly within the range, as vLLM's random dataset does."""
    random, prefix, spread = (
        np.random.default_rng([seed, 0]),
        load.prefix_len,
        load.range_ratio or 0,
    )

    def drawn(mean: int) -> int:
        least, most = math.floor(mean * (1 - spread)), math.ceil(mean * (1 + spread))
        return int(random.integers(max(least, 1), most + 1))

    for _ in range(load.num_prompts or DEFAULT_COUNT):
        prompt = drawn(load.input_len or _DEFAULT_INPUT) + (prefix or 0)
        output = drawn(load.output_len or _DEFAULT_OUTPUT)
        yield Request(0.0, prompt, output, ("prefix",) if prefix else (), prefix or 1)


def at_rate(
    requests: Iterable[Request], count: int, rate: float, burstiness: float, seed: int
) -> Iterator[Request]:
    """Give `count` requests gaps from a gamma distribution, so that the last is at count ÷ rate."""
    times = np.random.default_rng([seed, 1]).gamma(burstiness, size=count).cumsum()
    times *= count / rate / (times[-1] or 1)
    return (replace(r, arrival_seconds=float(t)) for r, t in zip(requests, times, strict=False))


def sped_up(requests: Iterable[Request], factor: float) -> Iterator[Request]:
    return (replace(each, arrival_seconds=each.arrival_seconds / factor) for each in requests)
