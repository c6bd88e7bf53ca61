"""Hazards, in words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from npucc.backend_sim.hazards import shadow
from npucc.backend_sim.hazards.state import WINDOW_BYTES
from npucc.backend_sim.hazards.tables import Actor, Survey
from npucc.ir.binary import Binary
from npucc.ir.manifest import Allocation, Manifest
from npucc.ir.space import Space

Kind = Literal["missing wait", "race", "overlap", "unwritten read", "out of range", "deadlock"]

_SPACE_NAMES = {
    None: "the scratchpad",
    Space.DRAM: "DRAM",
    Space.SCRATCHPADS: "the scratchpads",
    Space.SHARED: "shared memory",
    Space.DISTRIBUTED: "the distributed memory",
}


@dataclass(frozen=True)
class Site:
    """An instruction, as one core ran it in one layer."""

    pc: int
    mnemonic: str
    core: int
    layer: str

    @staticmethod
    def of(binary: Binary, pc: int, core: int, layer: int) -> "Site":
        mnemonic = type(binary.code[pc]).__name__.upper()
        return Site(pc, mnemonic, core, binary.manifest.layers[layer].name)

    def __str__(self) -> str:
        return f"{self.mnemonic} (instruction {self.pc}, core {self.core}, layer '{self.layer}')"


@dataclass(frozen=True)
class Hazard:
    kind: Kind
    message: str
    sites: tuple[Site, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"sites": list(map(asdict, self.sites))}

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class Wording:
    """Turns the rows that the shadow memory notes into hazards."""

    def __init__(self, binary: Binary, survey: Survey) -> None:
        self._binary, self._survey = binary, survey

    def of_command(self, finding: Sequence[int]) -> Hazard:
        kind, number, other_number, address = finding
        actor = self._survey.actor(number)
        site = self._site(actor)
        act = f"{site} {self._deed(actor)}"
        if kind in (shadow.OUTSIDE, shadow.READ_ONLY, shadow.NOT_LIVE):
            return Hazard("out of range", f"{act} {self._stray(kind, actor, address)}.", (site,))
        act += f" at {self._place(address)}"
        if kind in (shadow.STRANGER, shadow.EMPTY):
            tensor = self._survey.allocation(actor)
            born = tensor.first_layer if tensor else actor.layer
            return self._stranger(act, (site,), born, other_number, kind)
        if other_number == shadow.HOST:
            message = f"{act}, which a COLLECTIVE is exchanging, with no AWAIT between them."
            return Hazard("missing wait", message, (site,))
        other = self._survey.actor(other_number)
        sites = (site, self._site(other))
        clash = f"{act}, where {sites[1]} {self._deed(other)}"
        if kind == shadow.RACE:
            return Hazard("race", f"{clash}, with no BARRIER between them.", sites)
        waiter, awaited = (each.access.instruction.queue.name.lower() for each in (actor, other))
        advice = f"nothing makes the {waiter} queue wait for the {awaited} queue"
        return Hazard("missing wait", f"{clash}, and {advice}.", sites)

    def of_output(self, name: str, born: int, finding: Sequence[int]) -> Hazard:
        kind, _, other_number, address = finding
        act = f"The program ends with output '{name}' at {self._place(address)}"
        return self._stranger(act, (), born, other_number, kind)

    def of_summand(self, site: Site, name: str, finding: Sequence[int]) -> Hazard:
        kind, _, other_number, address = finding
        act = f"{site} sums '{name}' at {self._place(address)}"
        return self._stranger(act, (site,), 0, other_number, kind)

    def _stranger(
        self, act: str, sites: tuple[Site, ...], born: int, other_number: int, kind: int
    ) -> Hazard:
        """Describe a read of bytes that another buffer wrote last, or none."""
        if kind == shadow.EMPTY:
            return Hazard("unwritten read", f"{act}, which nothing has written.", sites)
        if other_number == shadow.HOST:
            return Hazard("overlap", f"{act}, where an input lies.", sites)
        other = self._survey.actor(other_number)
        site = self._site(other)
        wrote = f"{site} wrote {self._buffer(other)}"
        if other.layer < born:
            message = f"{act}, which it has not written; it is left from when {wrote}."
            return Hazard("unwritten read", message, (*sites, site))
        return Hazard("overlap", f"{act}, but {wrote} there.", (*sites, site))

    def _stray(self, kind: int, actor: Actor, address: int) -> str:
        space, tensor = actor.access.far_space, self._survey.allocation(actor)
        where = f"at byte {address:,} of {_SPACE_NAMES[space]}"
        size_bytes = self._survey.space_bytes(space)
        if kind == shadow.READ_ONLY:
            return f"{where}, among the constants, which are read-only"
        if tensor and kind == shadow.NOT_LIVE:
            return f"{where}, but it is live only in {_life(tensor)}"
        if tensor:
            return f"{where}, but it lies at {_extent(tensor)}"
        if 0 <= address < size_bytes:
            return f"{where}, and runs from one core's scratchpad into the next"
        return f"{where}, of which there are {size_bytes:,}"

    def _site(self, actor: Actor) -> Site:
        return Site.of(self._binary, actor.access.pc, actor.core, actor.layer)

    def _deed(self, actor: Actor) -> str:
        return f"{'writes' if actor.access.is_write else 'reads'} {self._buffer(actor)}"

    def _buffer(self, actor: Actor) -> str:
        tensor = self._survey.allocation(actor)
        return f"'{tensor.name if tensor else actor.access.operand.buffer}'"

    def _place(self, address: int) -> str:
        number, byte = divmod(address, WINDOW_BYTES)
        space = list(Space)[number]
        if space is not Space.SCRATCHPADS:
            return f"byte {byte:,} of {_SPACE_NAMES[space]}"
        core, byte = divmod(byte, self._survey.space_bytes(None))
        return f"byte {byte:,} of core {core}'s scratchpad"


def deadlock(waiting: Mapping[int, Site], ended: Mapping[int, Site]) -> Hazard:
    def groups(sites: Mapping[int, Site], one: str, many: str) -> Iterator[str]:
        cores: dict[tuple[int, str], list[int]] = {}
        for core, site in sites.items():
            cores.setdefault((site.pc, site.layer), []).append(core)
        for (pc, layer), numbers in cores.items():
            who = ", ".join(map(str, numbers))
            subject = f"core {who} {one}" if len(numbers) == 1 else f"cores {who} {many}"
            yield f"{subject} (instruction {pc}, layer '{layer}')"

    waiters = " and ".join(groups(waiting, "waits at a BARRIER", "wait at a BARRIER"))
    absent = " and ".join(groups(ended, "that has ended", "that have ended"))
    message = f"{waiters} for {absent}. Every core must reach every barrier."
    return Hazard("deadlock", message, (*waiting.values(), *ended.values()))


def overlapping_allocations(manifest: Manifest) -> Iterator[Hazard]:
    """Yield tensors that the manifest puts in one place at one time."""
    for space in Space:
        placed = [a for a in manifest.allocations if a.space is space and a.size_bytes]
        below: list[Allocation] = []
        for tensor in sorted(placed, key=lambda each: each.address):
            below = [each for each in below if each.address + each.size_bytes > tensor.address]
            for other in below:
                if (
                    other.first_layer <= tensor.last_layer
                    and tensor.first_layer <= other.last_layer
                ):
                    one, two = (f"'{a.name}' ({_extent(a)}, {_life(a)})" for a in (other, tensor))
                    yield Hazard("overlap", f"{one} and {two} are live together.")
            below.append(tensor)


def _extent(tensor: Allocation) -> str:
    last = tensor.address + tensor.size_bytes - 1
    return f"bytes {tensor.address:,} to {last:,} of {_SPACE_NAMES[tensor.space]}"


def _life(tensor: Allocation) -> str:
    return f"layers {max(tensor.first_layer, 0)} to {tensor.last_layer}"
