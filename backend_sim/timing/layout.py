"""Where each job lies in the chip's memories, and the tasks that run for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.job import BatchedLaunch, Job, label
from npucc.backend_sim.timing.switching import Switch, switch_for
from npucc.configs.dram import Dram
from npucc.configs.schema import Config
from npucc.errors import Error

_PAGE_BYTES = 4096


@dataclass(frozen=True)
class Placement:
    """A job's place in the memories. Its DRAM starts at `base_address` within its channels."""

    job: Job
    number: int  # in the caller's list
    name: str  # for messages
    channels: tuple[int, ...]
    base_address: int
    shared_address: int
    switch: Switch | None  # if it may lose its cores in the middle of a run

    @property
    def tasks(self) -> tuple[BatchedLaunch, ...]:
        """Every binary that runs on its cores: the job's batches, and then its switch."""
        switches = [BatchedLaunch(0, Launch(self.switch.binary))] if self.switch else []
        return (*self.job.batches, *switches)


def place(jobs: Sequence[Job], config: Config, can_preempt: bool = False) -> list[Placement]:
    """Place the jobs by core and name, so that the order in which they come changes nothing."""
    placements: list[Placement] = []
    dram_ends: dict[tuple[int, ...], int] = {}
    shared_end = 0
    for number in sorted(range(len(jobs)), key=lambda n: (jobs[n].chip_cores, jobs[n].name)):
        job, channels = jobs[number], channels_of(jobs, number, config)
        users = sum(not set(job.chip_cores).isdisjoint(other.chip_cores) for other in jobs)
        switch = switch_for([b.binary for b in job.batches]) if can_preempt and users > 1 else None
        base = -(-dram_ends.get(channels, 0) // _PAGE_BYTES) * _PAGE_BYTES
        placed = Placement(job, number, label(jobs, number), channels, base, shared_end, switch)
        dram_ends[channels] = base + max(task.binary.chip_dram_bytes for task in placed.tasks)
        shared_end += max(batch.binary.manifest.shared_bytes for batch in job.batches)
        placements.append(placed)
    for channels, end in dram_ends.items():
        names = " and ".join(each.name for each in placements if each.channels == channels)
        if end > (capacity := dram_of(channels, config).capacity_bytes):
            raise Error(
                f"Together, {names} would take {end:,} bytes of DRAM, and the {len(channels)} "
                f"channel(s) given hold {capacity:,}. Raise dram.capacity, give more channels, or "
                "use a smaller batch or dtype."
            )
    if shared_end > config.shared_memory.size_bytes:
        raise Error(
            f"The jobs need {shared_end:,} bytes of shared memory and '{config.name}' has "
            f"{config.shared_memory.size_bytes:,}. Compile each for a part of it."
        )
    return placements


def channels_of(jobs: Sequence[Job], number: int, config: Config) -> tuple[int, ...]:
    named = {channel for job in jobs for channel in job.channels or ()}
    channels = jobs[number].channels or set(range(config.dram.channels)) - named
    if not channels:
        raise Error(f"No DRAM channel is left for {label(jobs, number)}. Give it some.")
    return tuple(sorted(channels))


def dram_of(channels: Sequence[int], config: Config) -> Dram:
    """Return some of the chip's channels, as a DRAM of their own."""
    dram, part = config.dram, len(channels) / config.dram.channels
    bandwidth = dram.bandwidth_bytes_per_second
    return dram.model_copy(
        update={
            "channels": len(channels),
            "capacity_bytes": dram.capacity_bytes * len(channels) // dram.channels,
            "bandwidth_bytes_per_second": bandwidth and bandwidth * part,
        }
    )
