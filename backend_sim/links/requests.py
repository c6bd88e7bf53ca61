"""What a chip asks of the links, and how the requests of a group are matched."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from npucc.configs.topology import Topology
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.manifest import Manifest, Mesh


@dataclass(frozen=True, eq=False)
class CollectiveCall:
    """A COLLECTIVE with its registers read."""

    instruction: isa.Collective
    pc: int
    extents: tuple[tuple[int, int], ...]  # each tensor's address and bytes
    mesh: Mesh

    @property
    def dtype(self) -> DType:
        return self.instruction.tensors[0].dtype

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(size_bytes for _, size_bytes in self.extents)]

    @property
    def size_bytes(self) -> int:
        return self._offsets[-1]

    @property
    def elements(self) -> int:
        return self.size_bytes // self.dtype.size_bytes

    def group(self, chips: int, rank: int = 0) -> tuple[int, ...]:
        """List the chips with which this rank would take part."""
        if self.instruction.axes or self.instruction.pattern.is_with_host:
            return self.mesh.group(self.instruction.axes, rank)
        return self.instruction.ranks or tuple(range(chips))

    @property
    def axis_names(self) -> str:
        if self.instruction.pattern.is_with_host:
            return "host"
        axes = self.instruction.axes or range(len(self.mesh.axes))
        return "+".join(self.mesh.axes[number].name for number in axes) or "all"

    def ranges(self, first: int, end: int) -> Iterator[tuple[int, int]]:
        """Yield the DRAM addresses and bytes of the elements from `first` to before `end`."""
        at, stop = first * self.dtype.size_bytes, end * self.dtype.size_bytes
        while at < stop:
            number = bisect_right(self._offsets, at) - 1
            size_bytes = min(stop, self._offsets[number + 1]) - at
            yield self.extents[number][0] + at - self._offsets[number], size_bytes
            at += size_bytes

    def __str__(self) -> str:
        instruction = self.instruction
        group = name_ranks(instruction.ranks, in_order=True) if instruction.ranks else "all ranks"
        group = f"the ranks along {self.axis_names}" if instruction.axes else group
        kind = "averaging " * instruction.averages + instruction.pattern.value
        return f"{kind} of {self.elements:,} {self.dtype.value} among {group}"


def request_of(
    instruction: isa.Collective, registers: np.ndarray, pc: int, manifest: Manifest
) -> CollectiveCall:
    def value(field: Affine) -> int:
        terms = (c * int(registers[isa.register_number(name)]) for name, c in field.terms)
        return field.constant + sum(terms)

    if max(instruction.axes, default=-1) >= len(manifest.mesh.axes):
        raise Error(f"The COLLECTIVE at instruction {pc} names an axis that the mesh lacks.")
    extents = []
    for tensor, size in zip(instruction.tensors, instruction.sizes, strict=True):
        address, size_bytes = value(tensor.address), max(value(size), 0) * tensor.dtype.size_bytes
        if (
            size_bytes
            and not manifest.constant_bytes <= address <= manifest.dram_bytes - size_bytes
        ):
            raise Error(
                f"The COLLECTIVE at instruction {pc} takes {size_bytes:,} bytes at {address:,} for "
                f"'{tensor.buffer}'. Keep it in writable DRAM, from {manifest.constant_bytes:,} "
                f"to {manifest.dram_bytes:,}."
            )
        extents.append((address, size_bytes))
    call = CollectiveCall(instruction, pc, tuple(extents), manifest.mesh)
    if instruction.pattern is isa.Pattern.ALL_TO_ALL and call.elements % len(call.group(0)):
        raise Error(f"The {call} at instruction {pc} needs parts of equal size.")
    return call


def meeting_point(code: Sequence[isa.Instruction], pcs: Sequence[int]) -> isa.Linking | None:
    """Return the COLLECTIVE or AWAIT at which a chip's cores have met; None for a BARRIER."""
    for pc in pcs:
        if isinstance(instruction := code[pc], isa.Linking):
            if other := set(pcs) - {pc}:
                raise Error(
                    f"Core {pcs.index(pc)} waits at the {type(instruction).__name__.upper()} at "
                    f"instruction {pc}, and core {pcs.index(min(other))} at instruction "
                    f"{min(other)}. All cores of a chip must reach it together."
                )
            return instruction
    return None


def require_room(chips: int, topology: Topology) -> None:
    if not 1 <= chips <= topology.all_chips:
        raise Error(
            f"'{topology.name}' has room for 1 to {topology.all_chips} chips, not {chips}. Use "
            "fewer, or more machines."
        )


def require_ranks(instruction: isa.Collective, pc: int, chips: int) -> None:
    if absent := [rank for rank in instruction.ranks if rank >= chips]:
        raise Error(
            f"The COLLECTIVE at instruction {pc} would wait for ever for {name_ranks(absent)}: the "
            f"program runs on {chips} chip(s). Run it on at least {max(absent) + 1}."
        )


def require_alone(instruction: isa.Linking, pc: int) -> None:
    """Refuse what a chip cannot do without others."""
    if isinstance(instruction, isa.Collective):
        require_ranks(instruction, pc, 1)


def require_alike(requests: Mapping[int, CollectiveCall]) -> None:
    """Refuse a collective unless all chips of its group, by rank, ask for the same thing."""
    (first_rank, first), *others = requests.items()
    for rank, other in others:
        if _meaning(other) != _meaning(first):
            raise Error(
                f"Rank {first_rank} starts the {first} (instruction {first.pc}), and rank {rank} "
                f"the {other} (instruction {other.pc}). A group's collectives must match."
            )


def _meaning(request: CollectiveCall) -> tuple[object, ...]:
    instruction = request.instruction
    return instruction.pattern, instruction.averages, request.dtype, request.elements


def deadlock(heads: Sequence[CollectiveCall | None]) -> Error:
    """Return the error for chips that cannot go on, given what heads each one's link queue."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank, head in enumerate(heads):
        if head:
            groups.setdefault(head.group(len(heads), rank), []).append(rank)
    waits = []
    for group, waiting in groups.items():
        head, absent = heads[waiting[0]], [rank for rank in group if rank not in waiting]
        assert head is not None
        ended = [rank for rank in absent if heads[rank] is None]
        elsewhere = [rank for rank in absent if heads[rank]]
        causes = [f"{name_ranks(ended)} (ended)"] * bool(ended)
        causes += [f"{name_ranks(elsewhere)} (in another collective)"] * bool(elsewhere)
        waits.append(
            f"{name_ranks(waiting)} wait{'s' * (len(waiting) == 1)} in the {head} "
            f"(instruction {head.pc}) for {' and '.join(causes)}"
        )
    return Error(
        f"The chips cannot finish: {'; '.join(waits)}. Every chip of a group must start its "
        "collectives, in the same order."
    )


def name_ranks(ranks: Sequence[int], in_order: bool = False) -> str:
    """Name some ranks in a message, as in "ranks 0-3, 6"."""
    runs: list[list[int]] = []
    for rank in ranks if in_order else sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spelt = ", ".join(f"{low}-{high}" if high > low else str(low) for low, high in runs)
    return f"rank{'s' * (len(ranks) > 1)} {spelt or 'none'}"
