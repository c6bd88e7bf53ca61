"""The scheduler of `npucc serve` against real runs of vLLM.

On GPUs, step times come from the runs' own measured tables, so that only the scheduler is tested.
On the TPU v6e they come from the compiled step. Nothing is fitted to either.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from npucc.configs.load import load_config
from npucc.errors import Error
from npucc.tools.run.options import Options
from npucc.tools.studies.serving.cluster import Cluster, Replica
from npucc.tools.studies.serving.measuring import Measurements
from npucc.tools.studies.serving.options import MAX_TOKENS, Serving, ServingStudy
from npucc.tools.studies.serving.requests import Request
from npucc.tools.studies.serving.scheduler import Scheduled, Scheduler
from npucc.tools.studies.serving.study import serve
from npucc.tools.studies.validation.comparison import Case
from npucc.tools.studies.validation.measurements import DATA, Measured, read_measurements

_REQUESTS, _TPU = "requests.csv", "tpuv6e-llama8b"
_AXES = ("prefill_tokens", "prefill_context", "decodes", "decode_context")
_TPU_MEANS_MS = {"ttft": 57.29, "tpot": 29.98, "itl": 29.49}  # as LLMServingSim publishes them


class _Setup(NamedTuple):
    max_num_seqs: int = 256
    blocks: int = 2**26
    unevenness: float = 0  # the share of the longest decode's excess that attention pays
    all_reduces: int = 0  # each of 40 + 0.64 µs a token, by the source's link settings


_SETUPS = {
    "rtx4090-llama8b": _Setup(256, 2588),
    "rtxpro6000-llama8b": _Setup(128, 36578, 0.0543),
    "rtxpro6000-qwen32b-tp2": _Setup(128, 28614, 0.0649, 128),
}


def cases(path: Path) -> list[Case]:
    """Give the cases of our runs, or of a user's file of requests with its tables beside it."""
    if path != DATA / "vllm":
        return list(_replayed_cases(path))
    found = [case for name in _SETUPS for case in _replayed_cases(path / name / _REQUESTS)]
    for name, mean_ms in _TPU_MEANS_MS.items():
        found.append(Case(f"{_TPU} {name}", mean_ms * 1000, partial(_mean_us, _on_tpu, name)))
    return found


def _mean_us(run: Any, name: str) -> float:
    return run()[f"mean_{name}_ms"] * 1000


@cache
def _on_tpu() -> dict[str, Any]:
    serving = Serving(requests=str(DATA / "vllm" / _TPU / _REQUESTS), enable_prefix_caching=False)
    chip, options = load_config("tpuv6e"), Options(dtype="bf16")
    return serve("llama3-8b", chip, options, serving, ServingStudy(), exact=False).to_dict()


def _replayed_cases(path: Path) -> Iterator[Case]:
    rows, name = read_measurements(path), path.resolve().parent.name
    steps = _StepTables(path.parent, _SETUPS.get(name, _Setup()))
    replay = cache(partial(_replay, list(_requests(rows)), steps))
    queued, first, last = (
        [row.number(column, may_be_zero=True) for row in rows]
        for column in ("queued_s", "first_token_s", "last_token_s")
    )
    gaps = [row.whole("output_tokens") - 1 for row in rows]
    means = {
        "ttft": fmean(first) - fmean(queued),
        "tpot": fmean([(b - a) / n for a, b, n in zip(first, last, gaps, strict=True) if n] or [0]),
        "e2el": fmean(last) - fmean(queued),
    }
    for metric, seconds in means.items():
        if seconds > 0:
            yield Case(f"{name} {metric}", seconds * 1e6, partial(_mean_us, replay, metric))


def _requests(rows: Sequence[Measured]) -> Iterator[Request]:
    labels: list[list[int]] = []  # for each token, the first request that has it and all before it
    for number, row in enumerate(rows):
        prompt, shared = row.whole("prompt_tokens"), list[int]()
        if prompt > MAX_TOKENS:
            raise row.error("prompt_tokens", f"Give at most {MAX_TOKENS:,}.")
        if row.has("shares_with") and (other := row.whole("shares_with", -1)) >= 0:
            if other >= number:
                raise row.error("shares_with", "Name an earlier request, or give -1.")
            shared = labels[other][: row.whole("shared_tokens", 0)]
        labels.append(shared + [number] * (prompt - len(shared)))
        yield Request(row.number("planned_s", True), prompt, row.whole("output_tokens"), labels[-1])


class _Table:
    """Microseconds on a grid. It is linear between its points and beyond them, and flat below."""

    def __init__(self, path: Path, axes: Sequence[str]) -> None:
        rows, self._path = read_measurements(path), path
        self._us = {tuple(row.whole(x, 0) for x in axes): row.number("us") for row in rows}
        self._axes = [sorted({*values}) for values in zip(*self._us, strict=True)]

    def at(self, *point: float) -> float:
        total = 0.0
        for corner in product(*map(_around, self._axes, point)):
            total += prod(share for _, share in corner) * self._entry(*(x for x, _ in corner))
        return total

    def _entry(self, *point: int) -> float:
        if len(point) > 1:  # without prefills or decodes, their context means nothing
            point = point[0], point[1] * bool(point[0]), point[2], point[3] * bool(point[2])
        if any(point) and point not in self._us:
            raise Error(f"{self._path} has no row for {point}. Give a full grid.")
        return self._us.get(point, 0.0)


def _around(grid: Sequence[int], x: float) -> list[tuple[int, float]]:
    if x <= grid[0] or len(grid) == 1:
        return [(grid[0], 1.0)]
    high = min(bisect_right(grid, x), len(grid) - 1)
    share = (x - grid[high - 1]) / (grid[high] - grid[high - 1])
    return [pair for pair in ((grid[high - 1], 1 - share), (grid[high], share)) if pair[1]]


class _StepTables:
    def __init__(self, folder: Path, setup: _Setup) -> None:
        self.setup, self._attention = setup, _Table(folder / "attention.csv", _AXES)
        self._tokens = _Table(folder / "tokens.csv", ["tokens"])
        self._sequences = _Table(folder / "sequences.csv", ["sequences"])

    def seconds(self, scheduled: Scheduled) -> float:
        decodes = [sequence.computed for sequence, count in scheduled if count == 1]
        tokens = sum(count for _, count in scheduled)
        contexts = sum(sequence.computed for sequence, _ in scheduled) - sum(decodes)
        attention = partial(self._attention.at, tokens - len(decodes), contexts, len(decodes))
        total = at_mean = attention(fmean(decodes or [0]))
        if self.setup.unevenness and len(decodes) > 1:
            total += self.setup.unevenness * max(attention(max(decodes)) - at_mean, 0)
        total += self._tokens.at(tokens) + self._sequences.at(len(scheduled))
        return (total + self.setup.all_reduces * (40 + 0.64 * tokens)) / 1e6


def _replay(requests: Sequence[Request], steps: _StepTables) -> dict[str, Any]:
    serving, measured = Serving(max_num_seqs=steps.setup.max_num_seqs), Measurements()
    replica = Replica(Scheduler(serving, steps.setup.blocks, 0), steps.seconds)
    Cluster(serving, 2 * MAX_TOKENS, [replica]).serve(requests, measured)
    return measured.figures(serving)
