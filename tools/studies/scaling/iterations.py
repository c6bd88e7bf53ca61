"""Measured iterations, as PyTorch's DDP benchmark summarises them."""

from collections.abc import Iterable, Mapping, Sequence
from math import floor, inf, log10
from typing import Any

import numpy as np

from npucc.tools.reports.terminal import literal

PERCENTILES = (50, 75, 90, 95)
_DECIMALS = 3


def percentiles(seconds: Sequence[float], wanted: Sequence[int] = PERCENTILES) -> dict[str, float]:
    """Interpolated linearly, under the names p50 and so on."""
    if not seconds or not all(type(each) in (int, float) and 0 < each < inf for each in seconds):
        raise ValueError("'measurements' must be one or more times above 0")
    values = np.percentile(seconds, wanted).tolist()
    return {f"p{each}": value for each, value in zip(wanted, values, strict=True)}


def decimals_for(seconds: Iterable[float]) -> int:
    """The benchmark's three, unless they would leave fewer than two figures."""
    least = min(seconds)
    return _DECIMALS if least >= 0.01 else 2 - floor(log10(least))


def heading(benchmark: Mapping[str, Any]) -> str:
    """Of one entry of `benchmark_results`."""
    text = f"Benchmark: {benchmark['model']} with batch size {benchmark['batch_size']}"
    return literal(text).plain
