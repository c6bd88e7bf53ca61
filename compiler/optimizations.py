"""Every optimisation that can be switched, and the level at which it comes on."""

from collections.abc import Iterable
from enum import Enum

from npucc.errors import Error, suggestion

MAX_LEVEL = 2
XLA_LEVEL = MAX_LEVEL + 1  # of XLA's habits, which no -O turns on
MIMICS = ("xla",)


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
    ONE_HOT = 2, "Gather and scatter by a product with a one-hot matrix where that is quicker"
    MULTI_PASS = XLA_LEVEL, "Run norms, softmax and attention that does not fit in several passes"
    WHOLE_TENSORS = XLA_LEVEL, "Keep what fits on chip, and load it whole before multiplying"
    SMALL_TILES = XLA_LEVEL, "Let no tile be larger than xla.tile_size"
    PER_TAP = XLA_LEVEL, "Multiply a convolution tap by tap, each padded to the array's rows"

    def __init__(self, level: int, description: str) -> None:
        self.level, self.description = level, description

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


def chosen(
    level: int = MAX_LEVEL,
    enable: Iterable[str] = (),
    disable: Iterable[str] = (),
    mimic: str | None = None,
) -> frozenset[Optimization]:
    """Those of `level`, as `mimic` changes them, with and without the ones named."""
    if isinstance(level, bool) or level not in range(MAX_LEVEL + 1):
        raise Error(f"There is no optimisation level {level!r}. Use 0 to {MAX_LEVEL}.")
    if mimic is not None and mimic not in MIMICS:
        raise Error(f"Cannot mimic {mimic!r}. Use {' or '.join(map(repr, MIMICS))}.")
    usual = {each for each in Optimization if each.level <= level}
    if mimic:
        usual = usual - _NOT_IN_XLA | {each for each in Optimization if each.level == XLA_LEVEL}
    added, removed = set(map(_named, enable)), set(map(_named, disable))
    if both := sorted(each.label for each in added & removed):
        raise Error(f"'{both[0]}' is both enabled and disabled. Choose one.")
    result = frozenset(usual | added) - removed
    for each in added:
        if (needed := _BUILDS_ON.get(each)) and needed not in result:
            raise Error(f"'{each.label}' does nothing without '{needed.label}'. Enable that too.")
    return result


_NOT_IN_XLA = {
    Optimization.RETAIN,
    Optimization.ONLINE_SOFTMAX,
    Optimization.SKIP_MASKED,
    Optimization.RESIDENCY,
    Optimization.PREFETCH,
    Optimization.ONE_HOT,
}
_BUILDS_ON = {
    Optimization.MULTI_PASS: Optimization.FUSE,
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
