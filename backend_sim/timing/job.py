"""What the timing engine is asked to run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal

import numpy as np

from npucc.backend_sim.launch import Launch
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.binary import Binary

MAX_CYCLE = 2**50
Policy = Literal["first_come", "round_robin", "priority"]


@dataclass(frozen=True, eq=False)
class BatchedLaunch:
    """A launch that serves up to `size` requests at once."""

    size: int
    launch: Launch

    @property
    def binary(self) -> Binary:
        return self.launch.binary


@dataclass(frozen=True, eq=False)
class Requests:
    """A round of requests. A job serves them in order, one run of a binary at a time."""

    arrival_cycles: Sequence[int] | np.ndarray = (0,)  # in order, from the round's start
    is_closed: bool = False  # whether none arrives before the one before it is served
    batches: Sequence[BatchedLaunch] = ()  # for more than one request, in order of size
    max_wait_cycles: int = 0  # how long the oldest request waits for a batch to fill
    # If set, rounds follow each other, at least so far apart, until every job has finished one.
    repeat_cycles: int | None = None


@dataclass(frozen=True, eq=False)
class Job:
    """A launch, the requests that it serves, and its part of the chip."""

    launch: Launch
    cores: Sequence[int] | None = None  # the chip's cores that it runs on; the first ones if None
    start_cycle: int = 0
    name: str = ""
    requests: Requests = Requests()
    priority: int = 0  # under that policy, the highest goes first
    channels: Sequence[int] | None = None  # of DRAM; if None, those that no job names
    dram_weight: float | None = None  # among the jobs on its channels, where None counts as 1
    dram_cap_bytes_per_second: float | None = None
    deadline_cycles: int | None = None  # from a request's arrival; only a policy heeds it

    @property
    def binary(self) -> Binary:
        return self.launch.binary

    @property
    def chip_cores(self) -> tuple[int, ...]:
        return tuple(range(self.binary.config.cores) if self.cores is None else self.cores)

    @property
    def batches(self) -> tuple[BatchedLaunch, ...]:
        return (BatchedLaunch(1, self.launch), *self.requests.batches)


@dataclass(frozen=True)
class TimeSlicing:
    """How jobs take turns on the cores that they share."""

    policy: Policy
    quantum_cycles: int = 0  # under round robin, a turn ends at the first layer boundary after it

    # In place of the policy's order: ranks a job, given the cycle, its oldest request's arrival and
    # the number of its requests that have arrived. Under "priority" a lower rank also preempts.
    rank: Callable[[Job, int, int, int], Any] | None = None

    @property
    def can_preempt(self) -> bool:
        return self.policy != "first_come"


def label(jobs: Sequence[Job], number: int) -> str:
    """Name a job for messages."""
    return f"job '{jobs[number].name}'" if jobs[number].name else f"job {number}"


def check_jobs(jobs: Sequence[Job], config: Config, slicing: TimeSlicing | None) -> None:
    """Refuse jobs that do not suit the chip, or each other."""
    if not jobs:
        raise Error("There is nothing to time. Give at least one job.")
    for number, job in enumerate(jobs):
        _check_place(job, label(jobs, number), config)
        _check_requests(job, label(jobs, number))
        for batch in job.batches:
            _check_batch(batch, job.chip_cores, label(jobs, number), config)
    for (one, first), (other, second) in combinations(enumerate(jobs), 2):
        both = f"is given to {label(jobs, one)} and to {label(jobs, other)}"
        if cores := set(first.chip_cores) & set(second.chip_cores):
            if slicing is None:
                raise Error(f"Core {min(cores)} {both}. Give it once, or time-slice it.")
            repeats = {first.requests.repeat_cycles, second.requests.repeat_cycles} != {None}
            if repeats and slicing.policy == "priority":
                raise Error(f"Core {min(cores)} {both}, by priority, so neither may repeat.")
        ours, theirs = set(first.channels or ()), set(second.channels or ())
        if ours & theirs and ours != theirs:
            raise Error(f"Channel {min(ours & theirs)} {both}. Give them the same ones, or others.")


def _check_place(job: Job, name: str, config: Config) -> None:
    for noun, given, count in (
        ("core", job.chip_cores, config.cores),
        ("channel", (0,) if job.channels is None else job.channels, config.dram.channels),
    ):
        if wrong := [number for number in given if not 0 <= number < count]:
            raise Error(
                f"'{config.name}' has no {noun} {wrong[0]} for {name}. "
                f"Use {noun}s 0 to {count - 1}."
            )
        if not given or len(set(given)) < len(given):
            raise Error(f"Give {name} at least one {noun}, and each only once.")
    if any(x is not None and not x > 0 for x in (job.dram_weight, job.dram_cap_bytes_per_second)):
        raise Error(f"Give {name} a DRAM weight and cap above 0, or none.")


def _check_requests(job: Job, name: str) -> None:
    arrivals, sizes = np.asarray(job.requests.arrival_cycles), [each.size for each in job.batches]
    if not 0 <= job.start_cycle < MAX_CYCLE:
        raise Error(f"Give {name} a start cycle from 0 to 2^50.")
    if not len(arrivals) or (np.diff(arrivals, prepend=0, append=MAX_CYCLE) < 0).any():
        raise Error(f"Give {name} at least one arrival, in order, at cycles from 0 to 2^50.")
    if sizes != sorted(set(sizes)):
        raise Error(f"Give {name} batches of more than one request, in order of size.")


def _check_batch(batch: BatchedLaunch, sites: Sequence[int], name: str, config: Config) -> None:
    # A job may be compiled for a part of the cores and of the shared memory.
    compiled_for, cores = batch.binary.config, len(sites)
    shared = min(compiled_for.shared_memory, config.shared_memory, key=lambda m: m.size_bytes)
    if config.kinds and list(sites) != sorted(sites):
        raise Error(f"Give {name} its cores in rising order, since they are of unlike kinds.")
    part = config.with_only(sites if config.kinds else range(compiled_for.cores))
    batch.binary.check_runs_on(part.model_copy(update={"shared_memory": shared}))
    if cores != compiled_for.cores:
        raise Error(
            f"The binary of {name} was compiled for {compiled_for.cores} core(s), but is given "
            f"{cores}. Give it as many, or compile it again."
        )
    if batch.launch.indices is not None and len(batch.launch.indices) != cores:
        raise Error(f"Give {name} one index stream for each of its {cores} core(s), or none.")
