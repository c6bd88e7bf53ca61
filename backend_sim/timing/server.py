"""One job's requests: when they arrive, how they are batched, and what their service took."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from npucc.backend_sim.dram.state import NEVER
from npucc.backend_sim.timing.layout import Placement
from npucc.backend_sim.timing.loads import loads_of
from npucc.backend_sim.timing.results import JobTiming, Served, summarise
from npucc.backend_sim.timing.task import Task
from npucc.configs.schema import Config
from npucc.ir import isa


class Server:
    """Serves one job's requests, in turns on its cores that the scheduler gives it."""

    def __init__(self, placement: Placement, tasks: Sequence[Task], launch_cycles: int) -> None:
        self.placement, self.job = placement, placement.job
        self.cores = frozenset(self.job.chip_cores)
        self.rounds = 0  # that are complete
        self.turn_began: int | None = None  # None while it does not hold its cores
        self.turn_ended = -1
        self.now = 0
        self._tasks, self._launch_cycles = tasks, launch_cycles
        self._sizes = [batch.size for batch in self.job.batches]
        self._offsets = np.asarray(self.job.requests.arrival_cycles, np.int64)
        self._round_start, self._next = self.job.start_cycle, 0  # the round's oldest request
        self._run: Iterator[bool] | None = None
        self._running = tasks[0]
        self._served = Served(array("q"), array("q"), array("q"))
        self._count = self._service_cycles = self._switches = 0  # the first two of the current run
        self._at_round_end = self._snapshot()
        self.oldest_arrival = self.ready_at = NEVER  # of the next run, and when it wants the cores
        self._look_ahead()

    def take_turn(self, now: int) -> None:
        self.turn_began = now
        self._run = self._run or self._serve(now)
        self.go_on(now)

    def go_on(self, now: int) -> None:
        """Take the next step, at the start of a turn or when a task has become idle."""
        assert self._run is not None and self.turn_began is not None
        self.now = now
        keeps_cores = next(self._run, None)
        if not keeps_cores:
            self._service_cycles += now - self.turn_began
            self.turn_began, self.turn_ended, self.ready_at = None, now, now
        if keeps_cores is None:
            self._finish_run(now)

    def give_way(self) -> None:
        """End the turn at the next layer boundary."""
        self._running.stop_soon()

    def arrived(self, now: int) -> int:
        """Count the requests of this round that have come and are not yet served."""
        count = int(np.searchsorted(self._offsets, now - self._round_start, "right")) - self._next
        return 1 if self.job.requests.is_closed else count

    def _serve(self, now: int) -> Iterator[bool]:
        """Serve one batch. Yields True to wait for an idle task, and False for another turn."""
        self._count = min(self.arrived(now), self._sizes[-1])
        number = next(n for n, size in enumerate(self._sizes) if size >= self._count)
        task = self._running = self._tasks[number]
        task.launch(now, self._launch_cycles)
        yield True
        while not task.has_ended(self.now):
            switch, mover = self.placement.switch, self._tasks[-1]
            assert switch is not None
            size_bytes = switch.live_bytes[number][task.layer]
            self._switches += 1
            mover.launch(self.now, 0, switch.save_pcs[size_bytes])
            yield True
            yield False
            mover.launch(self.now, self._launch_cycles, switch.restore_pcs[size_bytes])
            yield True
            task.resume(self.now)
            yield True

    def _finish_run(self, now: int) -> None:
        self._served.arrival_cycles.append(self.oldest_arrival)
        others = self._offsets[self._next + 1 : self._next + self._count] + self._round_start
        self._served.arrival_cycles.extend(others.tolist())
        self._served.service_cycles.extend([self._service_cycles] * self._count)
        self._served.end_cycles.extend([now] * self._count)
        self._run, self._service_cycles = None, 0
        self._next += self._count
        if self._next == len(self._offsets):
            self.rounds += 1
            self._at_round_end = self._snapshot()
            if (repeat_cycles := self.job.requests.repeat_cycles) is None:
                self.ready_at = NEVER
                return
            self._round_start, self._next = max(now, self._round_start + max(repeat_cycles, 1)), 0
        self._look_ahead()

    def _look_ahead(self) -> None:
        """Find when the next batch is full, or its oldest request has waited long enough."""
        requests = self.job.requests
        self.oldest_arrival = self._round_start + int(self._offsets[self._next])
        if requests.is_closed:
            self.oldest_arrival = max(self.oldest_arrival, self.turn_ended)
        self.ready_at = self.oldest_arrival + requests.max_wait_cycles
        if (last := self._next + self._sizes[-1] - 1) < len(self._offsets):
            full_at = max(self._round_start + int(self._offsets[last]), self.oldest_arrival)
            self.ready_at = min(self.ready_at, full_at)

    def _snapshot(self) -> tuple[np.ndarray, int]:
        return np.concatenate([task.counters for task in self._tasks]), self._switches

    @property
    def share_done(self) -> float:
        """The part of the first round that is done, from 0 to 1."""
        if self.rounds:
            return 1.0
        layers = len(self._running.counters)
        of_run = min(self._running.layer, layers) / layers if self._run else 0
        return (self._next + of_run) / len(self._offsets)

    def timing(self, config: Config) -> JobTiming:
        """Sum up the complete rounds. The server must not be used after this."""
        job, (counters, switches) = self.job, self._at_round_end
        for column in (served := self._served):
            del column[self.rounds * len(self._offsets) :]
        has_worked = np.concatenate([task.has_worked for task in self._tasks])
        total, layers = summarise(counters, has_worked, served.arrival_cycles[0])
        all_bytes = sum(int(task.counters["bus_bytes"].sum()) for task in self._tasks)
        gathers = any(isinstance(each, isa.Transfer) and each.gather for each in job.binary.code)
        return JobTiming(
            cores=job.chip_cores,
            total=total,
            layers=layers[: len(job.binary.manifest.layers)],
            guessed_indices=gathers and any(b.launch.indices is None for b in job.batches),
            channels=self.placement.channels,
            served=served,
            rounds=self.rounds,
            switches=switches,
            switch_cycles=layers[-1].cycles if self.placement.switch else 0,
            cut_off_bytes=all_bytes - total.read_bytes - total.write_bytes,
            loads=loads_of(np.sum([task.loads for task in self._tasks], axis=0), config),
        )
