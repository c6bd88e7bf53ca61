"""What the timing engine is asked to run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.binary import Binary, check_fits_dram


@dataclass(frozen=True, eq=False)
class Job:
    """One run of a binary."""

    binary: Binary
    cores: Sequence[int] | None = None  # the chip's cores that it runs on; the first ones if None
    base_address: int = 0  # where its DRAM starts in the chip's
    start_cycle: int = 0
    # Each core's index stream, as `sequencer` describes it. If None, gathers are spread evenly.
    indices: Sequence[np.ndarray] | None = None
    name: str = ""  # for messages

    @property
    def chip_cores(self) -> tuple[int, ...]:
        return tuple(range(self.binary.config.cores) if self.cores is None else self.cores)

    @property
    def end_address(self) -> int:
        return self.base_address + self.binary.manifest.dram_bytes


def label(jobs: Sequence[Job], number: int) -> str:
    """How messages name a job."""
    return f"job '{jobs[number].name}'" if jobs[number].name else f"job {number}"


def check_jobs(jobs: Sequence[Job], config: Config) -> None:
    """Refuse jobs that do not suit the chip, or that would share a core or DRAM addresses."""
    if not jobs:
        raise Error("There is nothing to time. Give at least one job.")
    owners: dict[int, str] = {}
    for number, job in enumerate(jobs):
        name = label(jobs, number)
        _check_job(job, name, config)
        for core in job.chip_cores:
            if core in owners:
                raise Error(f"Core {core} is given to {owners[core]} and to {name}. Give it once.")
            owners[core] = name
    shared_bytes = sum(job.binary.manifest.shared_bytes for job in jobs)
    if shared_bytes > config.shared_memory.size_bytes:
        raise Error(
            f"The jobs need {shared_bytes:,} bytes of shared memory and '{config.name}' has "
            f"{config.shared_memory.size_bytes:,}. Compile each for a part of it."
        )
    users = [number for number, job in enumerate(jobs) if job.end_address > job.base_address]
    for low, high in pairwise(sorted(users, key=lambda number: jobs[number].base_address)):
        if jobs[high].base_address < jobs[low].end_address:
            raise Error(
                f"The DRAM of {label(jobs, high)} overlaps that of {label(jobs, low)}. "
                f"Give it a base address of at least {jobs[low].end_address:,}."
            )


def _check_job(job: Job, name: str, config: Config) -> None:
    cores = job.binary.config.cores
    # A job may be compiled for a part of the cores and of the shared memory.
    shared = min(job.binary.config.shared_memory, config.shared_memory, key=lambda m: m.size_bytes)
    job.binary.check_runs_on(config.model_copy(update={"cores": cores, "shared_memory": shared}))
    check_fits_dram(job.end_address, config)
    if len(job.chip_cores) != cores:
        raise Error(
            f"The binary of {name} was compiled for {cores} core(s), but is given "
            f"{len(job.chip_cores)}. Give it as many, or compile it again."
        )
    for core in job.chip_cores:
        if not 0 <= core < config.cores:
            raise Error(
                f"'{config.name}' has no core {core} for {name}. Use cores 0 to {config.cores - 1}."
            )
    if job.base_address < 0 or not 0 <= job.start_cycle < 2**50:
        raise Error(f"Give {name} a base address from 0 up, and a start cycle from 0 to 2^50.")
    if job.indices is not None and len(job.indices) != cores:
        raise Error(f"Give {name} one index stream for each of its {cores} core(s), or none.")
