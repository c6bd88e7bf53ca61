"""The cost of any step, from simulations of some.

Barriers part a step's layers, so its cost is a sum: of the layers that follow the number of tokens,
those that follow the picks, and attention for the decodes and for each chunk. Each part is
interpolated between launches on a fixed grid, so no cost depends on which steps came before.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from npucc.tools.studies.serving.steps import PICKS, SECONDS, TOKENS, Costs, StepBinary
from npucc.tools.workloads.paging import Piece

_STRAIGHT = 0.01  # the error at an interval's middle below which it is not halved again
_NARROWEST = 1 / 24  # of an interval, as a share of its start
_GRID_RATIO = 4  # between the sizes at which attention is simulated
_CHUNK_COPIES = 2


class Interpolation:
    def __init__(self, step: StepBinary) -> None:
        self._step, self._paging = step, step.paging
        self._dense, self._along = cache(self._dense_sample), cache(self._interpolated)
        self._decodes, self._chunk = cache(self._decodes_sample), cache(self._chunk_sample)

    def cost(self, pieces: Sequence[Piece]) -> np.ndarray:
        paging, rows, size = self._paging, self._paging.decode_rows, self._paging.block_size
        tokens = picks = 0
        ends, chunks = [], list[tuple[int, int]]()
        for first, count, picked in pieces:
            tokens, picks = tokens + count, picks + picked
            if count == rows:
                ends.append(first + count)
            else:
                chunks += paging.chunks(first, count)
        total = self._along(TOKENS, tokens) + self._along(PICKS, max(picks, 1))
        for window in self._step.windows:
            idle, most_pages = self._dense(1), paging.most_pages(window)
            if window:
                pages = sum(len(paging.page_range(end - rows, rows, window)) for end in ends)
            else:
                pages = sum([-(-end // size) for end in ends])
            part = f"decode_{window}"
            if ends:
                sizes = (len(ends), paging.most_decodes), (pages / len(ends), most_pages)
                total = total + _bilinear(self._decodes, part, *sizes)
            else:
                total = total + idle[part]
            part = f"chunk_{window}"
            total = total + idle[part]
            for first, count in chunks:
                pages = len(paging.page_range(first, count, window))
                copies = _bilinear(
                    self._chunk, part, (count, paging.chunk_rows), (pages, most_pages)
                )
                total = total + (copies - idle[part]) / _CHUNK_COPIES
        return total

    def _dense_sample(self, count: int) -> Costs:
        paging = self._paging
        sample = {TOKENS: min(count, paging.most_tokens), PICKS: min(count, paging.most_picks)}
        return self._step.costs(sample)

    def _interpolated(self, part: str, count: int) -> np.ndarray:
        """Halve the interval between two powers of 2 until the cost runs straight through it."""
        most = self._paging.most_tokens if part == TOKENS else self._paging.most_picks
        low = 1 << (count.bit_length() - 1)
        high = min(2 * low, most)

        def line(at: int) -> np.ndarray:
            start, end = self._dense(low)[part], self._dense(high)[part]
            return start + (end - start) * (at - low) / (high - low)

        while low < count < high and high - low > _NARROWEST * low:
            tolerance = _STRAIGHT * sum(each[SECONDS] for each in self._dense(low).values())
            if abs(line(high) - line(low))[SECONDS] < 2 * tolerance:
                break
            middle = (low + high) // 2
            is_straight = abs(self._dense(middle)[part] - line(middle))[SECONDS] < tolerance
            low, high = (low, middle) if count < middle else (middle, high)
            if is_straight:
                break
        return self._dense(count)[part] if count in (low, high) else line(count)

    def _lengths(self, kind: str, count: int, pages: int) -> dict[str, list[int]]:
        return {f"{kind}s": [count]} | {
            f"{kind}_lengths_{window}": [min(pages, self._paging.most_pages(window))] * count
            for window in self._step.windows
        }

    def _decodes_sample(self, count: int, pages: int) -> Costs:
        return self._step.costs(self._lengths("decode", count, pages))

    def _chunk_sample(self, rows: int, pages: int) -> Costs:
        sizes = {"chunk_sizes": [rows] * _CHUNK_COPIES}
        return self._step.costs(self._lengths("chunk", _CHUNK_COPIES, pages) | sizes)


def _bilinear(
    sample: Callable[[int, int], Costs], part: str, x: tuple[float, int], y: tuple[float, int]
) -> np.ndarray:
    """Interpolate at a point whose coordinates each come with their greatest value."""
    corners = [(a * b, sample(i, j)[part]) for i, a in _around(*x) for j, b in _around(*y)]
    shares, costs = zip(*corners, strict=True)
    return np.dot(shares, costs)


def _around(size: float, most: int) -> list[tuple[int, float]]:
    """Give the points of the grid next to a size, with their weights."""
    low = 1
    while low * _GRID_RATIO <= size:
        low *= _GRID_RATIO
    high = min(low * _GRID_RATIO, most)
    if size in (low, high):
        return [(int(size), 1.0)]
    return [(low, (high - size) / (high - low)), (high, (size - low) / (high - low))]
