"""The engine's events, folded into bounded amounts of data as they arrive."""

import numpy as np

from npucc.backend_sim.dram.state import record
from npucc.backend_sim.timing.state import REQUEST

# A stretch of time on one track of one core. `pc` is negative unless it is a single command.
SLICE = record("job site track layer activity pc macs start end")
_IDENTITY = ("job", "site", "track", "layer", "activity")


def slices_of(events: np.ndarray, track: np.ndarray | int) -> np.ndarray:
    slices = np.zeros(len(events), SLICE)
    for name in ("job", "site", "layer", "start", "end"):
        slices[name] = events[name]
    slices["track"], slices["pc"] = track, -1
    return slices


def merged(slices: np.ndarray) -> np.ndarray:
    """Sort slices by track and time, and join neighbours that are alike."""
    if not len(slices):
        return slices
    slices = slices[np.lexsort([slices[name] for name in ("start", "track", "site", "job")])]
    before, after = slices[:-1], slices[1:]
    goes_on = (before["end"] == after["start"]) & (before["pc"] < 0) & (after["pc"] < 0)
    for name in _IDENTITY:
        goes_on &= before[name] == after[name]
    result = slices[np.append(True, ~goes_on)]
    result["end"] = slices["end"][np.append(~goes_on, True)]
    return result


def bus_transfers(events: np.ndarray, bytes_per_cycle: float) -> np.ndarray:
    """Return the DRAM requests, without their waiting: each ends in a transfer at the peak rate."""
    requests = events[events["kind"] == REQUEST]
    moving_cycles = np.ceil(requests["size_bytes"] / bytes_per_cycle).astype(np.int64)
    requests["start"] = np.maximum(requests["start"], requests["end"] - moving_cycles)
    return requests


class Bins:
    """A histogram of rows of amounts over time, whose bins widen whenever time outgrows them."""

    def __init__(self, rows: int, count: int, origin: int = 0, width: int = 1) -> None:
        self.origin, self.width = origin, width
        self._amounts = np.zeros((rows, count))

    def add(
        self, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, amounts: np.ndarray
    ) -> None:
        """Spread each amount evenly over its cycles, of which there is at least one."""
        if not len(rows):
            return
        height, count = self._amounts.shape
        while ends.max() - self.origin > count * self.width:
            pairs = self._amounts.reshape(height, -1, 2).sum(axis=2)
            self._amounts = np.concatenate([pairs, np.zeros_like(pairs)], axis=1)
            self.width *= 2
        # A rate begins at the start and is taken back at the end: in part of that bin, and in the
        # whole of every later one.
        rates = amounts / (ends - starts)
        changes = np.concatenate([rates, -rates])
        bins, offsets = np.divmod(np.concatenate([starts, ends]) - self.origin, self.width)
        cells, size = np.tile(rows, 2) * (count + 1) + bins, height * (count + 1)
        whole = np.bincount(cells, changes * self.width, size).reshape(height, -1).cumsum(axis=1)
        missed = np.bincount(cells, changes * offsets, size).reshape(height, -1)
        self._amounts += (whole - missed)[:, :count]

    def rates(self, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges of the bins up to cycle `end`, and each row's rate in them."""
        used = min(max(-((self.origin - end) // self.width), 0), self._amounts.shape[1])
        edges = self.origin + self.width * np.arange(used + 1)
        edges[-1] = min(edges[-1], max(end, self.origin))
        return edges, np.maximum(self._amounts[:, :used], 0) / np.diff(edges)
