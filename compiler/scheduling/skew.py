"""Software pipelining, for kernels whose work goes back to an engine that it has left.

Queues are in order, so attention's second product would hold up the next tile's first one until the
softmax between them was done. In a skewed loop, the late stages work on the tile before, and the
array and the vector unit run side by side.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from npucc.compiler.scheduling.structure import Group, Structure
from npucc.ir.box import Box


@dataclass(frozen=True)
class Skew:
    """A skew divides a kernel's stages into early ones, and late ones that run one step behind."""

    first_late: int
    carried: frozenset[Box]  # the tiles that early stages use and late ones still need

    @staticmethod
    def of(structure: Structure, on_array: Sequence[bool]) -> "Skew | None":
        """Return the kernel's skew, or None if its stages never go back to an engine."""
        changes = [n for n in range(1, len(on_array)) if on_array[n] != on_array[n - 1]]
        if len(changes) < 2:
            return None
        returns_to_array = [number for number in changes[1:] if on_array[number]]
        first_late = returns_to_array[-1] if returns_to_array else changes[1]
        carried = frozenset(
            box
            for box, readers in structure.readers.items()
            if structure.first_stage_using(box) < first_late <= readers[-1]
        )
        return Skew(first_late, carried)

    def spans(self, group: Group) -> bool:
        """Tell whether the group has early and late stages. The innermost such loop is skewed."""
        return group.scope.start < self.first_late < group.scope.stop and not group.has_table
