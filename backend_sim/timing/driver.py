"""The one driver of the compiled event loop, for a chip alone or among others."""

from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from npucc.backend_sim.dram.state import NEVER, with_room
from npucc.backend_sim.timing import loop, state
from npucc.backend_sim.timing.build import new_machine
from npucc.backend_sim.timing.layout import Placement
from npucc.backend_sim.timing.log import EventLog, drainer
from npucc.backend_sim.timing.task import Task
from npucc.configs.schema import Config
from npucc.errors import Error

DramTrace = Callable[[np.ndarray], None]
"""Takes the next DRAM accesses, as rows of (core cycle, is write, address, bytes)."""

# Python looks at the progress display and at Ctrl-C between calls.
_EVENTS_PER_CALL = 20_000


class Driver:
    """Advances one chip in time. Its caller decides when each task is launched or released."""

    def __init__(
        self,
        placements: Sequence[Placement],
        config: Config,
        exact: bool,
        dram_trace: DramTrace | None = None,
        event_log: EventLog | None = None,
    ) -> None:
        exact = exact or bool(dram_trace or event_log)  # skipped work has no events to record
        self.machine = new_machine(placements, config, exact, bool(dram_trace), bool(event_log))
        self._chip, self._dram_trace = self.machine.chip[0], dram_trace
        self._drain = drainer(placements, event_log) if event_log else None
        numbers = count()
        self.tasks_by_job = [
            [Task(self.machine, next(numbers), task.launch, each) for task in each.tasks]
            for each in placements
        ]
        self._tasks = [task for tasks in self.tasks_by_job for task in tasks]
        self._make_room()

    @property
    def now(self) -> int:
        return int(self._chip["now"])

    @property
    def has_skipped(self) -> bool:
        """Whether any work has been fast-forwarded."""
        return bool(self.machine.fast_forward[0]["skips"])

    def run(self, until: int) -> Task | None:
        """Handle some of the events before cycle `until`, and stop early if a task becomes idle.

        Returns that task. Once no such event is left, `now` is `until`.
        """
        reason, source = loop.run(self.machine, _EVENTS_PER_CALL, until)
        if self._dram_trace and (rows := self._chip["traced"]):
            self._dram_trace(self.machine.dram_trace[:rows].copy())
            self._chip["traced"] = 0
        if self._drain:
            self._drain(self.machine)
        if reason == state.TIME_REACHED and until == NEVER:
            raise Error(
                "The program cannot finish: a core waits at a shared LOAD that another does not "
                "reach. `npucc sim --check-hazards` names them."
            )
        if reason == state.NEEDS_ROOM:
            self._make_room()
        elif reason == state.CORE_HALTED:
            self._task_of(source).unpause(source)
        return self._task_of(source) if reason == state.TASK_IDLE else None

    def _task_of(self, core: int) -> Task:
        return self._tasks[self.machine.cores[core]["task"]]

    def _make_room(self) -> None:
        most_new_runs = len(state.DMA_QUEUES) * int(self._chip["request_bursts"])
        memories = with_room(self.machine.memories, most_new_runs)
        self.machine = self.machine._replace(memories=memories)
