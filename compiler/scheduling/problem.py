"""One kernel to schedule, with all that the choice depends on."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from npucc.compiler.optimizations import Optimization, Switch
from npucc.compiler.scheduling import estimates, sharing
from npucc.compiler.scheduling.candidates import Tilings, loop_orders
from npucc.compiler.scheduling.skew import Skew
from npucc.compiler.scheduling.stage import Stage
from npucc.compiler.scheduling.structure import Group, Structure
from npucc.configs.schema import Config
from npucc.ir.affine import Affine
from npucc.ir.box import Box
from npucc.ir.graph import Kernel
from npucc.ir.isa import Role
from npucc.ir.space import Space
from npucc.ir.tile import SCRATCHPAD_ALIGNMENT_BYTES
from npucc.ir.view import Value


@dataclass(frozen=True)
class SearchSpace:
    """A search space says which schedules may be chosen: by default, all that fit."""

    def stepped_loops(self, kernel: Kernel) -> tuple[str, ...]:
        """Return what `Schedule.stepped` must be for this kernel."""
        return ()

    def allowed(self, problem: "Problem", tilings: Tilings, fitting: np.ndarray) -> np.ndarray:
        """Return the numbers of the tilings to consider, out of those that fit."""
        return fitting

    def orders(self, structure: Structure) -> Iterable[tuple[int, ...]]:
        """Return the orders of the loop groups to consider."""
        return loop_orders(structure.groups)


@dataclass(frozen=True)
class Problem:
    kernel: Kernel  # anonymous, so that equal layers are one problem
    config: Config = field(hash=False)
    enabled: frozenset[Switch]
    capacity_bytes: int  # of the scratchpad, for tiles
    prefetch_bytes: int
    own_weights: frozenset[Value]  # constants that nothing else reads
    search_space: SearchSpace
    has_single_results: bool = False  # as in `Schedule`

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.kernel, online=Optimization.ONLINE_SOFTMAX in self.enabled)

    @cached_property
    def stepped(self) -> tuple[str, ...]:
        return self.search_space.stepped_loops(self.kernel)

    def array_cycles(self, stage: Stage, sizes: estimates.Sizes, swapped: bool) -> tuple[Any, Any]:
        """Return the busy cycles and the latency of one tile of a contraction."""
        swapped &= Optimization.SWAP_OPERANDS in self.enabled
        return estimates.array_cycles(stage, sizes, self.config, swapped, self.stepped)

    @cached_property
    def on_array(self) -> tuple[bool, ...]:
        return tuple(map(self._suits_array, self.structure.stages))

    @cached_property
    def skew(self) -> Skew | None:
        """The skew of those schedules that have a depth of 2 or more."""
        is_on = Optimization.OVERLAP in self.enabled
        return Skew.of(self.structure, self.on_array) if is_on else None

    def is_carried(self, box: Box) -> bool:
        return self.skew is not None and box in self.skew.carried

    def _suits_array(self, stage: Stage) -> bool:
        """Choose the array for a contraction, unless the vector unit does its narrow products
        sooner.
        """
        if not stage.op.is_contraction:
            return False
        config, extents = self.config, self.structure.likely_extents[-1]
        rate = estimates.peak_rate(stage.op, config)
        if (
            stage.op.is_one_hot
            or stage.op.nonzero
            or Role.BATCH not in map(stage.role, stage.loops)
        ):
            return True
        busy = min(self.array_cycles(stage, extents, swap)[0] for swap in (False, True))
        # Utilization is measured against the arrays' peak, so nothing may outrun that.
        peak_macs = config.array.rows * config.array.cols * config.array.count * rate
        peak_cycles = prod(extents[loop] for loop in stage.loops) / peak_macs
        return not peak_cycles < estimates.vector_cycles(stage, extents, extents, config) < busy

    def can_pack(self, box: Box) -> bool:
        return Optimization.PACK in self.enabled and box.value in self.own_weights and box.is_plain

    def can_share(self, box: Box) -> bool:
        is_on = Optimization.SHARE in self.enabled and self.config.cores > 1
        return is_on and sharing.can_share(self.structure, box)

    def can_slide(self, box: Box) -> bool:
        is_window = not box.is_plain and box.indices is None and box.value.space is Space.DRAM
        return is_window and Optimization.SLIDE in self.enabled and not self.is_carried(box)

    def skipping(self, group: Group) -> tuple[Affine, ...]:
        """Return the mask's conditions by which tiles of `group` are left out."""
        return group.skippable if Optimization.SKIP_MASKED in self.enabled else ()

    def ring_depth(self, box: Box, tilings: Tilings, depth: int) -> Any:
        """Return slots for `box`: one, unless it is filled more than once while another queue uses
        it.
        """
        slots: Any = 1
        is_single = self.has_single_results and box in self.structure.producers
        if not is_single and self.structure.crosses_queues(box, self.on_array):
            pairs = zip(self.structure.groups, tilings.counts, strict=True)
            slots = np.minimum(prod(n for group, n in pairs if group.loops[0] in box.loops), depth)
        if depth == 1 or not self.is_carried(box):
            return slots
        # A load that no loop changes lies outside the skewed one.
        is_load = box not in self.structure.producers
        return slots + (slots > 1) if is_load else np.maximum(slots, 2)

    def footprint_bytes(self, tilings: Tilings, depth: int) -> Any:
        """Return the scratchpad that each tiling needs at most, with nothing retained."""
        structure, sizes = self.structure, tilings.sizes
        rings = sum(
            estimates.slot_bytes(box, sizes) * self.ring_depth(box, tilings, depth)
            for box in (*structure.loads, *structure.producers)
        )
        tables = {value for op in self.kernel.stages for value in op.tables}
        rings += sum(value.size_bytes + SCRATCHPAD_ALIGNMENT_BYTES for value in tables)
        return rings + sum(
            estimates.slot_bytes(structure.stages[group.online.peak].output, sizes) * (count > 1)
            for group, count in zip(structure.groups, tilings.counts, strict=True)
            if group.online
        )
