"""Starts, stops and resumes a task between events."""

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NEVER
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.links.requests import meeting_point
from npucc.backend_sim.sequencer import LAYER, PC
from npucc.backend_sim.timing import events, state
from npucc.backend_sim.timing.layout import Placement
from npucc.backend_sim.timing.operations import space_bytes
from npucc.backend_sim.timing.state import Machine
from npucc.errors import Error
from npucc.ir import isa


class Task:
    """One launch on a job's cores. It is idle while all of them wait with empty queues."""

    def __init__(self, machine: Machine, number: int, launch: Launch, owner: Placement) -> None:
        self._launch, binary = launch, launch.binary
        self._binary, self._owner, self._heap = binary, owner, machine.events
        self._record = record = machine.tasks[number]
        self._sites = machine.sites
        self._members = range(record["first_core"], record["first_core"] + record["cores"])
        self._cores = machine.cores[self._members.start : self._members.stop]
        self._units = machine.units[self._members.start : self._members.stop]
        self._idle_since, self.job_number = 0, int(self._cores[0]["job"])
        rows = slice(record["first_layer"], record["first_layer"] + len(binary.manifest.layers))
        self.loads = machine.loads[number]
        self.counters, self.has_worked = machine.counters[rows], machine.has_worked[rows]

    @property
    def layer(self) -> int:
        """The lowest layer that a core has yet to finish, or NEVER."""
        return int(self._record["layer"])

    def launch(self, now: int, delay_cycles: int, pc: int | None = None) -> None:
        """Run from the start. Its time counts from `now`."""
        record, cores = self._record, self._cores
        first_pc = record["entry_pc"] + (self._launch.entry_pc if pc is None else pc)
        record["layer"] = record["idle_cores"] = 0
        record["layer_since"], record["stop_layer"] = now, NEVER
        record["begins_interval"] = True
        cores["status"], cores["charged_until"] = state.FETCHING, now
        cores["layer"] = cores["top_layer"] = 0
        cores["next_index"] = cores["first_index"]
        self._units["dispatched"] = self._units["started"] = self._units["done"] = 0
        self._units["activity"] = state.IDLE
        for rank, member in enumerate(self._members):
            own = cores[rank]["sequencer"]
            sequencer.reset(own, self._launch, rank, first_pc, record["table_start"])
            events.schedule(self._heap, member, now + delay_cycles)

    def stop_soon(self) -> None:
        """Begin no further layer. The task becomes idle once it has finished those it is in."""
        if self._record["stop_layer"] == NEVER:
            self._record["stop_layer"] = self._cores["top_layer"].max() + 1

    def has_ended(self, now: int) -> bool:
        """Tell whether the idle task has ended, rather than stopped before a layer."""
        self._idle_since = now
        statuses = self._cores["status"]
        if (statuses == state.FINISHED).all():
            return True
        if not (statuses == state.STOPPED).any():
            raise self._deadlock(now)
        return False

    def resume(self, now: int) -> None:
        """Go on after a stop. The time in between is not the task's."""
        record = self._record
        record["stop_layer"] = NEVER
        record["layer_since"] += now - self._idle_since
        self._cores["charged_until"] += now - self._idle_since
        for member, core in zip(self._members, self._cores, strict=True):
            if core["status"] == state.STOPPED:
                core["status"], core["top_layer"] = state.QUEUE_FULL, core["command"][LAYER]
                record["idle_cores"] -= 1
                events.schedule(self._heap, member, now)

    def link_instruction(self) -> tuple[isa.Linking, np.ndarray, int] | None:
        """Return the COLLECTIVE or AWAIT that the idle task is at, with its registers and PC."""
        if (self._cores["status"] != state.JOINED).any():
            return None
        pcs = [self._pc(rank) for rank in range(len(self._members))]
        instruction = meeting_point(self._binary.code, pcs)
        assert instruction is not None
        return instruction, sequencer.registers(self._cores[0]["sequencer"]), pcs[0]

    def release(self, at_cycle: int) -> None:
        """Go on after a COLLECTIVE or AWAIT."""
        self._record["idle_cores"], self._record["begins_interval"] = 0, True
        self._cores["status"] = state.FETCHING
        for member in self._members:
            events.schedule(self._heap, member, at_cycle)

    def unpause(self, member: int) -> None:
        """Let a paused core go on, or raise the error that halted it."""
        rank = member - self._members.start
        core = self._cores[rank]
        if core["status"] == state.FAULTED:
            raise sequencer.fault(core["command"], self._pc(rank), self._binary.manifest)
        if core["status"] == state.OUT_OF_MEMORY:
            transfer = self._binary.code[self._pc(rank)]
            assert isinstance(transfer, isa.Transfer)
            raise Error(
                f"Instruction {self._pc(rank)} of {self._owner.name} reaches outside the "
                f"{space_bytes(self._binary, transfer.space):,} bytes of {transfer.space.value} "
                f"that it has, on core {core['site']}. Correct its address, strides or limits."
            )
        if core["status"] == state.OUT_OF_TIME:
            if (
                not self._sites["arrays"][core["site"]]
                and self._units[rank, state.MATRIX]["started"]
            ):
                raise Error(f"Core {core['site']} has no array for a MATMUL of {self._owner.name}.")
            raise Error(f"Timing {self._owner.name} goes beyond cycle 2^52. Give it less work.")
        if core["status"] == state.OUT_OF_INDICES:
            raise Error(
                f"The index stream of core {core['site']} of {self._owner.name} ends before the "
                f"gather at instruction {self._pc(rank)}. Record it again, by executing this "
                "binary."
            )
        core["status"] = state.FETCHING

    def _pc(self, rank: int) -> int:
        return int(self._cores[rank]["command"][PC] - self._record["entry_pc"])

    def _deadlock(self, now: int) -> Error:
        """Describe a barrier that some cores never reach. Nothing else holds a core for ever."""
        sites, has_ended = self._cores["site"], self._cores["status"] == state.FINISHED
        waits = "; ".join(
            f"core {sites[rank]} waits at the BARRIER at instruction {self._pc(int(rank))}"
            for rank in np.flatnonzero(~has_ended)
        )
        return Error(
            f"At cycle {now:,}, {self._owner.name} cannot finish: {waits}, but core "
            f"{', '.join(map(str, sites[has_ended]))} has ended. Every core must pass every "
            "BARRIER."
        )
