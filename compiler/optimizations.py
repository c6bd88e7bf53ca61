"""Every optimisation that can be switched, and the level at which it comes on."""

from collections.abc import Iterable
from enum import Enum

from npucc.errors import Error, suggestion

MAX_LEVEL = 2


class Optimization(Enum):
    FOLD = 1, "Work out what depends on weights alone, such as a batch norm's scale and shift"
    FUSE = 1, "Join epilogues, prologues, softmax, norms and attention into single kernels"
    DOUBLE_BUFFER = 1, "Give tiles several slots, so that transfers overlap computation"
    RETAIN = 2, "Keep an operand's tiles in the scratchpad for the next round of a loop"
    SLIDE = 2, "Take the overlap of a convolution's windows from the tile before"
    PACK = 2, "Store weights tile by tile, so that each load is one run of DRAM"
    ONLINE_SOFTMAX = 2, "Tile attention along its keys, rescaling sums as the maximum grows"
    SKIP_MASKED = 2, "Leave out the tiles of attention that a causal or window mask hides"
    SPLIT_REDUCTIONS = 2, "Share a long sum among the cores when there are too few outputs"
    RESIDENCY = 2, "Keep activations on chip between kernels"
    PREFETCH = 2, "Copy the next kernel's weights on chip while DRAM has time to spare"

    def __init__(self, level: int, description: str) -> None:
        self.level, self.description = level, description

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


def chosen(
    level: int = MAX_LEVEL, enable: Iterable[str] = (), disable: Iterable[str] = ()
) -> frozenset[Optimization]:
    """Those of `level`, with and without the ones named."""
    if isinstance(level, bool) or level not in range(MAX_LEVEL + 1):
        raise Error(f"There is no optimisation level {level!r}. Use 0 to {MAX_LEVEL}.")
    added, removed = set(map(_named, enable)), set(map(_named, disable))
    if both := sorted(each.label for each in added & removed):
        raise Error(f"'{both[0]}' is both enabled and disabled. Choose one.")
    result = frozenset({each for each in Optimization if each.level <= level} | added) - removed
    for each in added:
        if (needed := _BUILDS_ON.get(each)) and needed not in result:
            raise Error(f"'{each.label}' does nothing without '{needed.label}'. Enable that too.")
    return result


_BUILDS_ON = {
    Optimization.ONLINE_SOFTMAX: Optimization.FUSE,
    Optimization.SKIP_MASKED: Optimization.ONLINE_SOFTMAX,
    Optimization.SLIDE: Optimization.DOUBLE_BUFFER,
}


def _named(label: str) -> Optimization:
    labels = {each.label: each for each in Optimization}
    if (key := str(label).lower().replace("_", "-")) not in labels:
        raise Error(
            f"There is no optimisation {label!r}.{suggestion(key, labels)} "
            "`npucc list optimizations` shows them."
        )
    return labels[key]
