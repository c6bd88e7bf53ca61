"""The event loop. Its sources are the tasks' cores, by number, and then the pools of DRAM."""

from npucc.backend_sim.dram import port
from npucc.backend_sim.dram.state import NEVER, NONE, Memory
from npucc.backend_sim.jit import jit, jit_inner
from npucc.backend_sim.timing import core, dma, events, fast_forward
from npucc.backend_sim.timing.state import (
    BUDGET_SPENT,
    CORE_HALTED,
    DMA_QUEUES,
    NEEDS_ROOM,
    PAUSED,
    TASK_IDLE,
    TIME_REACHED,
    Machine,
)


@jit
def run(machine: Machine, budget: int, until: int) -> tuple[int, int]:
    """Handle at most `budget` events before `until`. Returns why it ended, and the last source."""
    chip, first_pool_source = machine.chip[0], len(machine.cores)
    most_new_runs = len(DMA_QUEUES) * chip["request_bursts"]
    source = NONE
    for _ in range(budget):
        time, source = events.earliest(machine.events)
        if time >= until:
            chip["now"] = until
            return TIME_REACHED, source
        is_core = source < first_pool_source
        pool = machine.cores[source]["pool"] if is_core else source - first_pool_source
        memory = port.pool(machine.memories, pool)
        trace_is_full = 0 < len(machine.dram_trace) < chip["traced"] + most_new_runs
        log_is_full = chip["logged"] >= chip["most_logged"]
        if trace_is_full or log_is_full or not port.has_room(memory, most_new_runs):
            return NEEDS_ROOM, source
        chip["now"] = time
        if is_core:
            number, interval = machine.cores[source]["task"], machine.fast_forward[0]
            if interval["task"] != number:
                interval["task"] = NONE  # a sample that another task has disturbed is dropped
            if interval["is_enabled"] and machine.tasks[number]["begins_interval"]:
                machine.tasks[number]["begins_interval"] = False
                fast_forward.begin_interval(machine, number, until)
                continue
            core.step(machine, source)
        else:
            port.advance(memory, int(time / chip["core_cycles_per_dram_cycle"]))
            events.schedule(machine.events, source, NEVER)
        _collect(machine, memory)
        # No data returns within one period of the choice to move it, so choices can wait so long.
        if memory.device[0]["queued_runs"]:
            choose_by = time + chip["dram_period_cycles"]
            events.wake_by(machine.events, first_pool_source + pool, choose_by)
        if is_core:
            task = machine.tasks[machine.cores[source]["task"]]
            if machine.cores[source]["status"] >= PAUSED:
                return CORE_HALTED, source
            if task["idle_cores"] == task["cores"]:
                return TASK_IDLE, source
    return BUDGET_SPENT, source


@jit_inner
def _collect(machine: Machine, memory: Memory) -> None:
    """Tell the cores when the requests that the DRAM has finished will be back."""
    chip = machine.chip[0]
    while memory.device[0]["first_finished"] != NONE:
        index = port.take_finished(memory.device[0], memory.requests)
        finish = memory.requests[index]["finish"] * chip["core_cycles_per_dram_cycle"]
        receipt = machine.receipts[index]
        receipt["returns_at"] = max(dma.return_time(receipt, finish), chip["now"])
        events.wake_by(machine.events, receipt["core"], receipt["returns_at"])
