"""Copying values out of simulated memory while a program runs."""

from collections.abc import Iterable

import numpy as np

from npucc.backend_sim.execution.memory import Memories
from npucc.ir.manifest import Manifest
from npucc.ir.view import View


class Watcher:
    """An observer for the executor. Values that never leave their kernel are not seen."""

    def __init__(self, manifest: Manifest, views: Iterable[View]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._views = {view.value.name: view for view in views}
        self._pending = sorted(
            (each for each in manifest.allocations if each.name in self._views),
            key=lambda each: -each.first_layer,
        )

    def __call__(self, layer: int, memories: Memories) -> None:
        while self._pending and self._pending[-1].first_layer <= layer:
            place = self._pending.pop()
            if layer <= place.last_layer:
                view, memory = self._views[place.name], memories.holding(place.space, place.address)
                stored = memory.array(place.address, view.dtype.numpy, view.shape, view.strides)
                self.arrays[place.name] = stored.copy()
