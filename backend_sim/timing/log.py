"""The opt-in record of what happened, from which timelines are drawn."""

from collections.abc import Callable, Sequence

import numpy as np

from npucc.backend_sim.dram.state import Record
from npucc.backend_sim.jit import jit_inner
from npucc.backend_sim.timing.layout import Placement
from npucc.backend_sim.timing.state import Machine

EventLog = Callable[[np.ndarray, Sequence[str]], None]
"""Takes the next `state.EVENT` records, and the names that their `layer` indexes."""


@jit_inner
def note(machine: Machine, kind: int, core: int, layer: int, start: int, end: int) -> Record:
    """Begin the next record. Only call it if `machine.log` is not empty."""
    event = machine.log[machine.chip[0]["logged"]]
    machine.chip[0]["logged"] += 1
    event["kind"], event["layer"], event["start"], event["end"] = kind, layer, start, end
    event["job"], event["site"] = machine.cores[core]["job"], machine.cores[core]["site"]
    return event


def drainer(placements: Sequence[Placement], sink: EventLog) -> Callable[[Machine], None]:
    """Make what empties a machine's log into `sink`, with jobs numbered as they were listed."""
    numbers = np.array([placement.number for placement in placements])
    tasks = [task for placement in placements for task in placement.tasks]
    names = [layer.name for task in tasks for layer in task.binary.manifest.layers]

    def drain(machine: Machine) -> None:
        chip = machine.chip[0]
        if count := chip["logged"]:
            events = machine.log[:count].copy()
            events["job"], chip["logged"] = numbers[events["job"]], 0
            sink(events, names)

    return drain
