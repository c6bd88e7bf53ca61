"""Listing the layouts of a number of chips, with an estimate of each one's memory and time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from npucc.compiler.parallel.demands import Demands, Division
from npucc.configs.schema import Config
from npucc.configs.topology import Topology
from npucc.tools.run.layout_words import AXES, spelt
from npucc.tools.run.options import Options, flag_of

_MOST_TENSOR_PARTS = 64
_LEAST_CUT_SHARE = 0.5  # of the weights, for tensor parallelism to be worth listing
RECOMPUTES = ("none", "selective", "full")


@dataclass(frozen=True)
class Candidate:
    division: Division
    batch: int  # of a data-parallel rank
    memory_bytes: int
    bound_seconds: float
    guess_seconds: float
    trains: bool

    @property
    def samples(self) -> int:
        return self.batch * prod(self.division.degrees[axis] for axis in ("dp", "ep", "fsdp"))

    @property
    def options(self) -> dict[str, Any]:
        division = self.division
        return {
            "parallel": spelt(division.degrees),
            "micro_batches": division.micro_batches if division.micro_batches > 1 else None,
            "recompute": division.recompute
            if self.trains and division.recompute != "none"
            else None,
            "sequence_parallel": division.sequence_parallel,
        }

    @property
    def flags(self) -> str:
        given = ((name, value) for name, value in self.options.items() if value)
        return " ".join(flag_of(name) + f" {value}" * (value is not True) for name, value in given)


def meshes(demands: Demands, chips: int, trains: bool) -> Iterator[dict[str, int]]:
    """Yield the sizes of the axes in every way that suits the model."""
    factors = [n for n in range(1, chips + 1) if not chips % n]
    tensor = [
        n
        for n in factors
        if (n <= _MOST_TENSOR_PARTS and demands.tensor_share(n) >= _LEAST_CUT_SHARE) or n == 1
    ]
    stages, experts = (
        [n for n in factors if n <= demands.blocks],
        [n for n in factors if not demands.experts % n],
    )
    for tp, pp, ep, fsdp in product(tensor, stages, experts, factors if trains else [1]):
        if not chips % (taken := tp * pp * ep * fsdp):
            sizes = {"tp": tp, "pp": pp, "ep": ep, "fsdp": fsdp, "dp": chips // taken}
            yield {axis: sizes[axis] for axis in AXES}


def link_rate(topology: Topology) -> float:
    """Give what all of a chip's links can send, in bytes a second."""
    links = 1 if topology.kind == "switch" else 18 if topology.matrix else 2 * len(topology.grid)
    return links * topology.link.bandwidth_bytes_per_second


def least_memory(
    demands: Demands,
    degrees: dict[str, int],
    counts: list[int],
    batches: tuple[int, int],
    chip: Config,
    topology: Topology,
    options: Options,
) -> Candidate:
    """Give the first choice of micro-batches and recomputation that fits, or else the last.

    `batches` are a rank's, and the one that `demands` is for.
    """
    modes = [options.recompute] if options.recompute else RECOMPUTES if options.train else ["none"]
    for mode, count in product(modes, counts):
        division = Division(degrees, count, mode, options.train and degrees["tp"] > 1)
        scale = batches[0] / count / batches[1]
        if (size_bytes := demands.memory_bytes(division, scale)) <= chip.dram.capacity_bytes:
            break
    seconds = demands.seconds(division, scale, link_rate(topology))
    return Candidate(division, batches[0], size_bytes, *seconds, options.train)
