"""The event loop. Its sources are the chip's cores, by number, and then the DRAM."""

from npucc.backend_sim.dram import port
from npucc.backend_sim.dram.state import NEVER, NONE
from npucc.backend_sim.jit import jit, jit_inner
from npucc.backend_sim.timing import core, dma, events
from npucc.backend_sim.timing.state import (
    ALL_QUIET,
    BUDGET_SPENT,
    CORE_HALTED,
    DMA_QUEUES,
    NEEDS_ROOM,
    PAUSED,
    Machine,
)


@jit
def run(machine: Machine, budget: int) -> tuple[int, int]:
    """Handle at most `budget` events. Returns why it stopped, and the last event's source."""
    chip, memory, dram_source = machine.chip[0], machine.memory, len(machine.cores)
    source = NONE
    for _ in range(budget):
        time, source = events.earliest(machine.events)
        if time == NEVER:
            return ALL_QUIET, source
        if not port.has_room(memory, len(DMA_QUEUES) * chip["request_bursts"]):
            return NEEDS_ROOM, source
        chip["now"] = time
        if source == dram_source:
            port.advance(memory, int(time / chip["core_cycles_per_dram_cycle"]))
            events.schedule(machine.events, source, NEVER)
        else:
            core.step(machine, source)
        _collect(machine)
        # No data returns within one period of the choice to move it, so choices can wait so long.
        if memory.device[0]["queued_runs"]:
            events.wake_by(machine.events, dram_source, time + chip["dram_period_cycles"])
        if source != dram_source and machine.cores[source]["status"] >= PAUSED:
            return CORE_HALTED, source
    return BUDGET_SPENT, source


@jit_inner
def _collect(machine: Machine) -> None:
    """Tell the cores when the requests that the DRAM has finished will be back."""
    chip, memory = machine.chip[0], machine.memory
    while memory.device[0]["first_finished"] != NONE:
        index = port.take_finished(memory.device[0], memory.requests)
        finish = memory.requests[index]["finish"] * chip["core_cycles_per_dram_cycle"]
        receipt = machine.receipts[index]
        receipt["returns_at"] = max(dma.return_time(receipt, finish), chip["now"])
        events.wake_by(machine.events, receipt["core"], receipt["returns_at"])
