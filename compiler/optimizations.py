"""Every optimisation that can be switched, and the level at which it comes on."""

from collections.abc import Iterable, Mapping
from enum import Enum

from npucc.errors import Error, suggestion

MAX_LEVEL = 2


class Switch(Enum):
    """A choice that `--enable` and `--disable` can name. Clients of the compiler add their own."""

    description: str

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")

    @property
    def turned_on_by(self) -> str:
        """The flag that turns it on without naming it."""
        raise NotImplementedError

    @property
    def builds_on(self) -> "Switch | None":
        """The switch without which this one does nothing."""
        return None


class Optimization(Switch):
    SWAP_OPERANDS = 0, "Let either side of a product stay in the array, whatever its dataflow"
    FOLD = 1, "Work out what depends on weights alone, such as a batch norm's scale and shift"
    FUSE = 1, "Join epilogues, prologues, softmax, norms and attention into single kernels"
    DOUBLE_BUFFER = 1, "Give tiles several slots, so that transfers overlap computation"
    RETAIN = 2, "Keep an operand's tiles in the scratchpad for the next round of a loop"
    SLIDE = 2, "Take the overlap of a convolution's windows from the tile before"
    PACK = 2, "Store weights tile by tile, so that each load is one run of DRAM"
    SHARE = 2, "Let the cores that need the same tile fetch it once, and send it to each other"
    ONLINE_SOFTMAX = 2, "Tile attention along its keys, rescaling sums as the maximum grows"
    SKIP_MASKED = 2, "Leave out the tiles of attention that a causal or window mask hides"
    SPLIT_REDUCTIONS = 2, "Share a long sum among the cores when there are too few outputs"
    RESIDENCY = 2, "Keep activations on chip between kernels"
    PREFETCH = 2, "Copy the next kernel's weights on chip while DRAM has time to spare"
    ONE_HOT = 2, "Gather and scatter by a product with a one-hot matrix where that is quicker"
    OVERLAP = 2, "Run the matrix and vector work of neighbouring tiles side by side"
    LAYOUT = 2, "Lay out the values inside a kernel so that the vector unit need not cross lanes"
    INTERLEAVE = 2, "Join narrow or rearranged pieces of a tensor on chip, not by strided stores"
    RECOMPUTE = 2, "Make tensors too large for the chip again where they are used"
    REORDER = 2, "Multiply a chain of contractions in the order that takes far less work"
    CHAIN = 2, "Join the products of a feed-forward block if what lies between overfills the chip"
    SKIP_ZEROS = 2, "Leave out blocks of zeros in weights, and use N:M weights where the array can"
    SIDE_BY_SIDE = 2, "Run short kernels that do not depend on each other on different cores"
    RESIDENT_WEIGHTS = MAX_LEVEL + 1, "Keep weights that fit on chip from one run to the next"

    def __init__(self, level: int, description: str) -> None:
        self.level, self.description = level, description

    @property
    def turned_on_by(self) -> str:
        return f"-O{self.level}" if self.level <= MAX_LEVEL else "--enable"

    @property
    def builds_on(self) -> Switch | None:
        return _BUILDS_ON.get(self)


_BUILDS_ON = {
    Optimization.ONLINE_SOFTMAX: Optimization.FUSE,
    Optimization.SKIP_MASKED: Optimization.ONLINE_SOFTMAX,
    Optimization.SLIDE: Optimization.DOUBLE_BUFFER,
    Optimization.OVERLAP: Optimization.DOUBLE_BUFFER,
    Optimization.LAYOUT: Optimization.FUSE,
    Optimization.CHAIN: Optimization.FUSE,
    Optimization.RECOMPUTE: Optimization.FUSE,
}


def chosen(level: int = MAX_LEVEL) -> frozenset[Switch]:
    """Return the optimisations that are on at `level`."""
    if isinstance(level, bool) or level not in range(MAX_LEVEL + 1):
        raise Error(f"There is no optimisation level {level!r}. Use 0 to {MAX_LEVEL}.")
    return frozenset(each for each in Optimization if each.level <= level)


def switched(
    usual: frozenset[Switch], enable: Iterable[str], disable: Iterable[str], known: Iterable[Switch]
) -> frozenset[Switch]:
    """Return `usual` with those of the `known` switches that the user names turned on or off."""
    labels = {each.label: each for each in known}
    added, removed = ({_named(name, labels) for name in names} for names in (enable, disable))
    if both := sorted(each.label for each in added & removed):
        raise Error(f"'{both[0]}' is both enabled and disabled. Choose one.")
    result = (usual | added) - removed
    for each in added:
        if (needed := each.builds_on) and needed not in result:
            raise Error(f"'{each.label}' does nothing without '{needed.label}'. Enable that too.")
    return result


def _named(label: str, labels: Mapping[str, Switch]) -> Switch:
    if (key := str(label).lower().replace("_", "-")) not in labels:
        raise Error(
            f"There is no optimisation {label!r}.{suggestion(key, labels)} "
            "`npucc list optimizations` shows them."
        )
    return labels[key]
