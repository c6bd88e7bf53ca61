"""How a kernel is cut into tiles and laid over the cores."""

from dataclasses import dataclass
from enum import Enum
from math import prod


class Engine(Enum):
    """Where a stage runs."""

    VECTOR = "vector"
    ARRAY = "array"  # the first input is the product's left side
    ARRAY_SWAPPED = "array_swapped"  # the second is, which changes what stays in the array


@dataclass(frozen=True, slots=True)
class Nest:
    """One hardware loop over the tiles of some loops, the last fastest. Cores share its range."""

    loops: tuple[str, ...]
    cores: int = 1


@dataclass(frozen=True, slots=True)
class Schedule:
    tiles: tuple[tuple[str, int], ...]  # loop and tile size; a loop not named is one tile
    nests: tuple[Nest, ...]  # outermost first; every tiled loop is in one
    engines: tuple[Engine, ...]  # one for each stage
    depth: int = 2  # slots in a buffer that passes between queues
    # Loads, numbered in order of first use, whose tiles all stay on chip to be used again.
    retained: tuple[int, ...] = ()
    packed: tuple[int, ...] = ()  # loads of constants that are stored tile by tile
    sliding: tuple[int, ...] = ()  # loads that take a window's overlap from the tile before
    skips_masked: bool = False  # tiles that a mask hides entirely are not visited
    # Summed loops that the sequencer steps through, with one product on the array for each tap.
    stepped: tuple[str, ...] = ()
    # The stages that go back to an engine work on the tile before, so that the engines overlap.
    is_skewed: bool = False
    shared: tuple[int, ...] = ()  # loads that the cores with the same tile make together
    has_single_results: bool = False  # what stages make has one slot, which leaves room for more

    @property
    def cores(self) -> int:
        return prod(nest.cores for nest in self.nests)

    def __str__(self) -> str:
        sizes = dict(self.tiles)
        nests = [
            " ".join(f"{loop}:{sizes[loop]}" for loop in nest.loops)
            + (f" on {nest.cores} cores" if nest.cores > 1 else "")
            for nest in self.nests
        ]
        parts = [f"tiles {' > '.join(nests)}, depth {self.depth}" if nests else "one tile"]
        uses = {"retained": self.retained, "packed": self.packed, "sliding": self.sliding}
        uses["shared"] = self.shared
        parts += [f"{len(loads)} {use}" for use, loads in uses.items() if loads]
        parts += ["tap by tap"] * bool(self.stepped) + ["skewed"] * self.is_skewed
        parts += ["one slot for results"] * self.has_single_results
        return ", ".join(parts + ["skips masked tiles"] * self.skips_masked)
