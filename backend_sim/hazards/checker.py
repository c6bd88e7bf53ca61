"""Runs a binary's commands without data, one core after another between barriers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from npucc import progress
from npucc.backend_sim import sequencer
from npucc.backend_sim.hazards import findings, shadow, state
from npucc.backend_sim.hazards.findings import Hazard, Site
from npucc.backend_sim.hazards.replay import replay
from npucc.backend_sim.hazards.tables import Survey, window
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.links.requests import CollectiveCall, meeting_point, request_of
from npucc.backend_sim.meetings import Meetings
from npucc.backend_sim.sequencer import QUEUE_COUNT
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.space import Space

MAX_HAZARDS = 20
_COMMANDS_AT_ONCE = 1024
_FUTURE = 1 << 60  # when a collective writes its tensors, so that no queue is known to be later


@dataclass(frozen=True)
class HazardReport:
    hazards: tuple[Hazard, ...]
    commands: int  # how many were checked
    is_complete: bool  # False if it stopped at MAX_HAZARDS or at the caller's limit

    @property
    def passed(self) -> bool:
        return not self.hazards

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "commands": self.commands,
            "is_complete": self.is_complete,
            "found": [hazard.to_dict() for hazard in self.hazards],
        }

    def __str__(self) -> str:
        return "\n".join(map(str, self.hazards)) or f"no hazard in {self.commands:,} commands"


class HazardsFound(Error):
    def __init__(self, report: HazardReport) -> None:
        number = len(report.hazards)
        count = f"{'' if report.is_complete else 'at least '}{number} hazard{'s' * (number > 1)}"
        super().__init__(f"The program has {count}:\n{report}")
        self.report = report


def require_no_hazards(launch: Launch, max_commands: int | None = None) -> HazardReport:
    report = check_hazards(launch, max_commands)
    if not report.passed:
        raise HazardsFound(report)
    return report


def check_hazards(launch: Launch, max_commands: int | None = None) -> HazardReport:
    """Check the whole program, or about its first `max_commands` commands."""
    checker = _Checker(launch)
    is_complete = True
    with progress.task("Checking for hazards"):
        for _ in checker.run():
            is_spent = max_commands is not None and checker.commands > max_commands
            if is_spent or len(checker.hazards) >= MAX_HAZARDS:
                is_complete = False
                break
    overlaps = findings.overlapping_allocations(launch.binary.manifest)
    hazards = [*checker.hazards, *islice(overlaps, 5)]
    return HazardReport(tuple(hazards[:MAX_HAZARDS]), checker.commands, is_complete)


class _Checker:
    def __init__(self, launch: Launch) -> None:
        self._launch, binary = launch, launch.binary
        self.hazards: list[Hazard] = []
        self.commands = 0
        self._binary, self._survey = binary, Survey(binary)
        self._wording = findings.Wording(binary, self._survey)
        self._code = sequencer.code_of(launch)
        self._rows = np.zeros((_COMMANDS_AT_ONCE + 1, sequencer.COMMAND_WORDS), np.int64)
        self._turn = np.zeros(state.TURN_WORDS, np.int64)
        self._turn[state.CORE_COUNT] = binary.config.cores
        self._turn[state.SCRATCHPAD_BYTES] = binary.config.scratchpad.size_bytes
        self._clocks = np.zeros((2 * _COMMANDS_AT_ONCE, QUEUE_COUNT, QUEUE_COUNT), np.int64)
        self._box = np.zeros(state.BOX_SHAPE, np.int64)
        self._cursor = np.zeros(shadow.CURSOR_WORDS, np.int64)
        self._cursor[shadow.ACCESS_COUNT] = max(len(self._survey.accesses), 1)
        self._ranges = shadow.new_ranges(self._cursor)
        self._findings = np.zeros((MAX_HAZARDS, shadow.FINDING_WORDS), np.int64)
        self._meetings = Meetings(binary.code)
        self._exchanging: list[CollectiveCall] = []

    def run(self) -> Iterator[None]:
        """Check the program, pausing after each batch of commands."""
        cores = range(self._binary.config.cores)
        states = np.empty((len(cores), sequencer.STATE_WORDS), np.int64)
        issued = np.zeros((len(cores), QUEUE_COUNT), np.int64)
        for core in cores:
            sequencer.reset(states[core], self._launch, core)
        self._place_inputs()
        while True:
            self._cursor[shadow.BARRIER_TIME] = self._next_time()
            stops: dict[int, dict[int, Site]] = {sequencer.AT_BARRIER: {}, sequencer.ENDED: {}}
            for core in cores:
                self._begin_turn(core, issued[core])
                while (stop := self._batch(core, states[core])) is None:
                    yield
                stops[stop[0]][core] = stop[1]
                issued[core] += self._turn[state.ISSUED : state.ISSUED_BEFORE]
            if fault := self._meetings.fault():
                self.hazards.append(Hazard("deadlock", f"{fault}."))
            if stops[sequencer.ENDED]:
                break
            self._link(list(stops[sequencer.AT_BARRIER].values()), states[0])
            yield
        if stops[sequencer.AT_BARRIER]:
            self.hazards.append(findings.deadlock(*stops.values()))
        else:
            self._await(0)
            self._collect_outputs()

    def _link(self, sites: list[Site], first_state: np.ndarray) -> None:
        """Follow a COLLECTIVE or AWAIT, as a chip of its group sees it."""
        match meeting_point(self._binary.code, [site.pc for site in sites]):
            case isa.Await(lag):
                self._await(lag)
            case isa.Collective() as collective:
                self._cursor[shadow.BARRIER_TIME] = self._next_time()
                registers, manifest = sequencer.registers(first_state), self._binary.manifest
                request = request_of(collective, registers, sites[0].pc, manifest)
                for name, finding in self._exchange(request, _FUTURE, is_write=False):
                    if collective.pattern.reduces and finding[0] != shadow.UNORDERED:
                        self.hazards.append(self._wording.of_summand(sites[0], name, finding))
                self._exchange(request, _FUTURE)
                self._exchanging.append(request)

    def _await(self, lag: int) -> None:
        while len(self._exchanging) > lag:
            self._exchange(self._exchanging.pop(0), 0)
        for request in self._exchanging:  # they may share tensors with those that are done
            self._exchange(request, _FUTURE)

    def _exchange(
        self, request: CollectiveCall, time: int, is_write: bool = True
    ) -> list[tuple[str, list[int]]]:
        """Touch a collective's tensors. Gives what that finds, leaving the cores' findings."""
        kept, count, found = self._findings.copy(), self._cursor[shadow.FOUND], []
        for tensor, (address, size_bytes) in zip(
            request.instruction.tensors, request.extents, strict=True
        ):
            self._cursor[shadow.FOUND] = 0
            owner = self._survey.named_owner(tensor.buffer)
            self._host_access(address, size_bytes, owner, is_write, time)
            found += [
                (tensor.buffer, f) for f in self._findings[: self._cursor[shadow.FOUND]].tolist()
            ]
        self._findings, self._cursor[shadow.FOUND] = kept, count
        return found

    def _next_time(self) -> int:
        return (self._turn[state.TICK] + 1) * QUEUE_COUNT

    def _begin_turn(self, core: int, issued: np.ndarray) -> None:
        self._cursor[shadow.TURN_TIME] = self._next_time()
        self._turn[state.CORE] = core
        self._turn[state.ISSUED : state.ISSUED_BEFORE] = 0
        self._turn[state.ISSUED_BEFORE :] = issued

    def _batch(self, core: int, core_state: np.ndarray) -> tuple[int, Site] | None:
        """Check some commands. If the core then stops, why and where."""
        count, reason = sequencer.advance_many(self._code, core_state, self._rows)
        turn, cursor = self._turn, self._cursor
        if turn[state.ISSUED : state.ISSUED_BEFORE].max() + count >= len(self._clocks):
            self._clocks = _doubled(self._clocks)
        turn[state.NEXT_COMMAND], turn[state.NEXT_ACCESS] = 0, -1
        found = cursor[shadow.FOUND]
        fixed = (self._survey.tables, self._rows[:count], turn, self._clocks, self._box)
        while not replay(*fixed, self._ranges, cursor, self._findings):
            self._ranges = _doubled(self._ranges)
        self.commands += count
        rows = self._rows[: count if self._meetings.loads else 0]
        for command in rows[np.isin(rows[:, sequencer.PC], [*self._meetings.loads])].tolist():
            self._meetings.note(core, command)
        new = self._findings[found : cursor[shadow.FOUND]].tolist()
        self.hazards += map(self._wording.of_command, new)
        pc, layer = self._rows[count, [sequencer.PC, sequencer.LAYER]].tolist()
        if reason in (sequencer.FAULTED, sequencer.NEEDS_TABLE):
            raise sequencer.fault(self._rows[count], pc, self._binary.manifest)
        if reason == sequencer.PAUSED:
            return None
        return reason, Site.of(self._binary, pc, core, layer)

    def _place_inputs(self) -> None:
        manifest = self._binary.manifest
        self._cursor[shadow.BARRIER_TIME] = self._next_time()
        self._host_access(0, manifest.constant_bytes, shadow.ANYONE, is_write=True)
        for each in (each for each in manifest.allocations if each.source_address is not None):
            owner = self._survey.named_owner(each.name)
            self._host_access(each.address, each.size_bytes, owner, True, space=each.space)
        for port in (*manifest.inputs, *manifest.state):
            owner = self._survey.port_owner(port, is_input=True)
            self._host_access(port.address, port.size_bytes, owner, is_write=True)

    def _collect_outputs(self) -> None:
        manifest = self._binary.manifest
        self._cursor[shadow.BARRIER_TIME] = self._next_time()
        for port in (each for each in manifest.outputs if not each.sizes):
            owner = self._survey.port_owner(port, is_input=False)
            born = manifest.allocations[owner - 1].first_layer if owner else 0
            self._cursor[shadow.FOUND] = 0
            self._host_access(port.address, port.size_bytes, owner, is_write=False)
            if self._cursor[shadow.FOUND]:
                finding = self._findings[0].tolist()
                self.hazards.append(self._wording.of_output(port.name, born, finding))

    def _host_access(
        self,
        address: int,
        size_bytes: int,
        owner: int,
        is_write: bool,
        time: int = 0,
        space: Space = Space.DRAM,
    ) -> None:
        words = [shadow.TIME, shadow.ACTOR, shadow.OWNER, shadow.IS_WRITE]
        self._cursor[words] = time, shadow.HOST, owner, is_write
        self._cursor[shadow.MAY_BE_UNWRITTEN] = False
        start, stop = (
            window(space) + min(each, state.WINDOW_BYTES)
            for each in (address, address + size_bytes)
        )
        while start < stop and not shadow.touch(
            self._ranges, self._cursor, self._findings, start, stop
        ):
            self._ranges = _doubled(self._ranges)


def _doubled(table: np.ndarray) -> np.ndarray:
    larger = np.zeros((2 * len(table), *table.shape[1:]), table.dtype)
    larger[: len(table)] = table
    return larger
