"""Puts XLA's heuristics into a compilation, by changing its pipeline and its search space."""

from dataclasses import dataclass, replace

import numpy as np

from npucc.compiler.context import Context
from npucc.compiler.mimic.multi_pass import FuseInPasses
from npucc.compiler.mimic.switches import Heuristic
from npucc.compiler.mimic.whole_tensors import WholeTensors
from npucc.compiler.pipeline import PASSES
from npucc.compiler.scheduling import estimates
from npucc.compiler.scheduling.candidates import Tilings
from npucc.compiler.scheduling.problem import Problem, SearchSpace
from npucc.ir.graph import Kernel
from npucc.ir.taps import tap_loops


def with_heuristics(context: Context) -> Context:
    """Return the context in which those of XLA's heuristics that it enables take effect."""
    enabled, pipeline = context.enabled, context.pipeline or PASSES
    if enabled.isdisjoint(Heuristic):
        return context
    if Heuristic.MULTI_PASS in enabled:
        pipeline = pipeline.replacing("fuse", FuseInPasses())
    if Heuristic.WHOLE_TENSORS in enabled:
        pipeline = pipeline.insert_after("bufferize", WholeTensors())
    space = _XlaSearchSpace(Heuristic.SMALL_TILES in enabled, Heuristic.PER_TAP in enabled)
    return replace(context, pipeline=pipeline, search_space=space)


@dataclass(frozen=True)
class _XlaSearchSpace(SearchSpace):
    has_small_tiles: bool
    is_per_tap: bool

    def stepped_loops(self, kernel: Kernel) -> tuple[str, ...]:
        return tap_loops(kernel.stages) if self.is_per_tap else ()

    def allowed(self, problem: Problem, tilings: Tilings, fitting: np.ndarray) -> np.ndarray:
        """Keep the tilings within `xla.tile_size`, or else those that come closest."""
        if not self.has_small_tiles:
            return fitting
        boxes = (*problem.structure.loads, *problem.structure.producers)
        sizes = tilings.pick(fitting).sizes
        tile_bytes = np.broadcast_arrays(*(estimates.tile_bytes(box, sizes) for box in boxes))
        largest = np.atleast_1d(np.max(tile_bytes, axis=0))
        return fitting[largest <= max(problem.config.xla.tile_size_bytes, largest.min())]
