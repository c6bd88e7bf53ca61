"""XLA's heuristics as switches, which users turn on and off like the compiler's own."""

from collections.abc import Iterable

from npucc.compiler.optimizations import MAX_LEVEL, Optimization, Switch, chosen, switched
from npucc.errors import Error

MIMICS = ("xla",)


class Heuristic(Switch):
    MULTI_PASS = "Run norms, softmax and attention that does not fit in several passes"
    WHOLE_TENSORS = "Keep what fits on chip, and load it whole before multiplying"
    SMALL_TILES = "Let no tile be larger than xla.tile_size"
    PER_TAP = "Multiply a convolution tap by tap, each padded to the array's rows"

    def __init__(self, description: str) -> None:
        self.description = description

    @property
    def turned_on_by(self) -> str:
        return "--mimic xla"

    @property
    def builds_on(self) -> Switch | None:
        return Optimization.FUSE if self is Heuristic.MULTI_PASS else None


SWITCHES: tuple[Switch, ...] = (*Optimization, *Heuristic)

# The fitted constants hold for just these, so a new optimisation stays off unless it is listed.
_ALSO_IN_XLA = {
    Optimization.FOLD,
    Optimization.FUSE,
    Optimization.DOUBLE_BUFFER,
    Optimization.SLIDE,
    Optimization.PACK,
    Optimization.SPLIT_REDUCTIONS,
}


def enabled_switches(
    level: int = MAX_LEVEL,
    enable: Iterable[str] = (),
    disable: Iterable[str] = (),
    mimic: str | None = None,
) -> frozenset[Switch]:
    """Return the switches of `level`, as `mimic` changes them, with and without the ones named."""
    usual = chosen(level)
    if mimic is not None and mimic not in MIMICS:
        raise Error(f"Cannot mimic {mimic!r}. Use {' or '.join(map(repr, MIMICS))}.")
    if mimic:
        usual = usual.intersection(_ALSO_IN_XLA).union(Heuristic)
    return switched(usual, enable, disable, SWITCHES)
