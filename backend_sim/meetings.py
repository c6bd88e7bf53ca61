"""Checking that the cores which share a load all reach it, and ask for the same tile."""

from collections import defaultdict
from collections.abc import Sequence

from npucc.backend_sim import sequencer
from npucc.ir import isa


class Meetings:
    """Notes each core's shared loads between two barriers."""

    def __init__(self, code: Sequence[isa.Instruction]) -> None:
        self.loads = {pc: x for pc, x in enumerate(code) if isinstance(x, isa.Load) and x.sharers}
        self._reached: dict[int, list[tuple[int, ...]]] = defaultdict(list)

    def note(self, core: int, command: Sequence[int]) -> None:
        axes = len(self.loads[pc := command[sequencer.PC]].axes)
        extents, starts = (command[at : at + axes] for at in (sequencer.EXTENTS, sequencer.STARTS))
        self._reached[core].append((pc, command[sequencer.ADDRESSES], *extents, *starts))

    def fault(self) -> str | None:
        """Say who would wait for whom, if any core would wait for ever. Then start afresh."""
        reached, self._reached = dict(self._reached), defaultdict(list)
        places, compared = dict.fromkeys(reached, 0), True
        while compared:  # the loads take place as they would on the chip
            compared = False
            for core, own in reached.items():
                while places[core] < len(own):
                    group = self.loads[own[places[core]][0]].group(core)
                    if self._absent(group, own[places[core]], reached, places) is not None:
                        break
                    for member in group:
                        places[member] += 1
                    compared = True
        for core, own in reached.items():
            for load in own[places[core] :][:1]:
                other = self._absent(self.loads[load[0]].group(core), load, reached, places)
                return (
                    f"core {core} waits at the shared LOAD at instruction {load[0]} for core "
                    f"{other}, which does not reach it with the same tile. Let all its sharers "
                    "make the same shared loads, in the same order"
                )
        return None

    @staticmethod
    def _absent(
        group: Sequence[int],
        load: tuple[int, ...],
        reached: dict[int, list[tuple[int, ...]]],
        places: dict[int, int],
    ) -> int | None:
        for core in group:
            if core not in reached or reached[core][places[core] : places[core] + 1] != [load]:
                return core
        return None
