"""Measured iterations, as PyTorch's DDP benchmark summarises them."""

from collections.abc import Iterable, Mapping, Sequence
from math import floor, inf, log10
from typing import Any

import numpy as np

from npucc.tools.reports.terminal import literal

PERCENTILES = (50, 75, 90, 95)
_DECIMALS = 3  # as PyTorch's benchmark prints
_MOST_FIGURES = 6


def percentiles(seconds: Sequence[float], wanted: Sequence[int] = PERCENTILES) -> dict[str, float]:
    """Give the percentiles of the times, interpolated linearly, under the names p50 and so on."""
    if not seconds or not all(type(each) in (int, float) and 0 < each < inf for each in seconds):
        raise ValueError("'measurements' must be one or more times above 0")
    values = np.percentile(seconds, wanted).tolist()
    return {f"p{each}": value for each, value in zip(wanted, values, strict=True)}


def decimals_for(seconds: Iterable[float]) -> int:
    """Count the decimals to print: the benchmark's three, or more to tell the times apart.

    Times below a hundredth get three figures at least.
    """
    times = list(seconds)
    leading = -floor(log10(min(times)))
    fewest = _DECIMALS if min(times) >= 0.01 else leading + 2
    most = max(fewest, leading + _MOST_FIGURES - 1)

    def distinct(decimals: int) -> int:
        return len({round(each, decimals) for each in times})

    return next(n for n in range(fewest, most + 1) if distinct(n) >= distinct(most))


def heading(benchmark: Mapping[str, Any]) -> str:
    """Give the title of one entry of `benchmark_results`."""
    text = f"Benchmark: {benchmark['model']} with batch size {benchmark['batch_size']}"
    return literal(text).plain
