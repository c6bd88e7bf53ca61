"""Other compilers' heuristics as switches, which users turn on and off like the compiler's own."""

from collections.abc import Iterable

from npucc.compiler.optimizations import MAX_LEVEL, Optimization, Switch, chosen, switched
from npucc.errors import Error


class Heuristic(Switch):
    MULTI_PASS = "Run norms, softmax and attention that does not fit in several passes"
    WHOLE_TENSORS = "Keep what fits on chip, and wait for the operands that cannot be copied early"
    SMALL_TILES = "Let no tile be larger than xla.tile_size"
    ROW_TILES = "Read an expert's weights again for each tile of as many rows as the array has"
    PER_TAP = "Multiply a convolution tap by tap, each padded to the array's rows"
    ROWS_FIRST = "Give a tile of sums all the rows that fit, and read the input again for the next"

    def __init__(self, description: str) -> None:
        self.description = description

    @property
    def turned_on_by(self) -> str:
        return f"--mimic {' or '.join(name for name, used in _USED.items() if self in used)}"

    @property
    def builds_on(self) -> Switch | None:
        return Optimization.FUSE if self is Heuristic.MULTI_PASS else None


SWITCHES: tuple[Switch, ...] = (*Optimization, *Heuristic)

# The fitted constants hold for just these, so a new optimisation stays off unless it is listed.
_IN_BOTH = chosen(1)
_USED: dict[str, set[Switch]] = {
    "xla": {
        *_IN_BOTH,
        *(Optimization.SLIDE, Optimization.PACK, Optimization.SPLIT_REDUCTIONS),
        *(Optimization.LAYOUT, Optimization.INTERLEAVE),
        *(each for each in Heuristic if each is not Heuristic.ROWS_FIRST),
    },
    "gemmini": {*_IN_BOTH, Heuristic.SMALL_TILES, Heuristic.PER_TAP, Heuristic.ROWS_FIRST},
}
MIMICS = tuple(_USED)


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
        usual = usual.union(Heuristic).intersection(_USED[mimic])
    return switched(usual, enable, disable, SWITCHES)
