"""From a scenario's tenant to a job for the timing engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from npucc.backend_sim.timing.job import BatchedLaunch, Job, Requests
from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.ir.container import load_binary
from npucc.tools.run.options import Options
from npucc.tools.run.plugins.compiling import with_units
from npucc.tools.run.program import Program
from npucc.tools.run.workload import Workload
from npucc.tools.studies.colocation.arrivals import arrival_seconds
from npucc.tools.studies.colocation.scenario import Scenario
from npucc.tools.studies.colocation.schema import MAX_SECONDS, Tenant
from npucc.tools.workloads.named import capture_named


@dataclass(frozen=True)
class Prepared:
    """A tenant, compiled."""

    workload: Workload | None  # None for a binary
    program: Program  # for one request
    shared: Job
    alone: Job  # without its channels, which depend on the other tenants


def prepare(scenario: Scenario, number: int, weights: bool, cache: bool) -> Prepared:
    tenant, chip = scenario.file.tenants[number], scenario.config
    assert tenant.cores is not None
    options = Options(**tenant.given_options)
    options = replace(options, plugin=options.plugin + scenario.plugins)
    if options.has_links:
        raise Error("a tenant runs on this one chip, so it takes no 'chips' or 'topology'.")
    part, baseline = _compiled_for(tenant, chip, scenario.alone)
    if scenario.is_binary(number):
        if given := [*tenant.given_options, *(["batching"] if tenant.batching else [])]:
            raise Error(f"a binary is compiled already, so it takes no '{given[0]}'. Remove it.")
        workloads = {}
        program = scenario.programs.get(number)
        programs = {1: program or Program(with_units(load_binary(tenant.model), options.plugin))}
        if (chips := programs[1].system.chips) > 1:
            raise Error(f"its binary is for {chips} chips. Compile it for this one alone.")
    else:
        options = replace(
            options, weights=options.weights and weights, cache=options.cache and cache
        )
        workloads = _workloads(tenant, options)
        programs = {size: each.compile(part) for size, each in workloads.items()}
    shared = _job(tenant, options.seed, programs, chip)
    alone = shared
    if other := scenario.alone:
        own = {n: each.compile(baseline) for n, each in workloads.items() if baseline is not part}
        alone = _job(tenant, options.seed, own or programs, other)
        alone = replace(alone, cores=_cores_on(other, tenant, chip))
    if scenario.file.repeat:
        round_cycles = round(arrival_seconds(tenant, options.seed)[1] * chip.clock_hz)
        shared = replace(shared, requests=replace(shared.requests, repeat_cycles=round_cycles))
    return Prepared(workloads.get(1), programs[1], shared, alone)


def _cores_on(whole: Config, tenant: Tenant, chip: Config) -> Sequence[int]:
    """Give the tenant's cores on the scenario's chip, or on the one where it runs alone."""
    own = tenant.cores or ()
    is_alike = chip.kinds and (whole.kinds, whole.cores) == (chip.kinds, chip.cores)
    return own if is_alike else range(min(len(own), whole.cores))


def _compiled_for(tenant: Tenant, chip: Config, alone: Config | None) -> tuple[Config, Config]:
    """Give the chips that a tenant is compiled for in company and alone: one, wherever possible.

    That one has the baseline's speeds, so that the baseline is what `npucc run` gives there.
    """

    def part_of(whole: Config, shared_bytes: int) -> Config:
        part = whole.with_only(_cores_on(whole, tenant, chip))
        if not part.array.count:
            raise Error("its first core has no array. Give it cores that start with one that has.")
        return load_config(part, {"shared_memory.size": shared_bytes})

    part = part_of(chip, tenant.shared_memory or 0)
    if alone is None:
        return part, part
    shared_bytes = part.shared_memory.size_bytes
    if shared_bytes <= alone.shared_memory.size_bytes:
        both = part_of(alone, shared_bytes)
        if both.architecture() == part.architecture():
            return both, both
    return part, part_of(alone, alone.shared_memory.size_bytes)


def _workloads(tenant: Tenant, options: Options) -> dict[int, Workload]:
    """Capture the model for one request, and without weights for larger batches, by their sizes."""

    workloads = {1: capture_named(tenant.model, options)}
    batch = workloads[1].options.batch
    for size in _batch_sizes(tenant.batching.max_size) if tenant.batching else ():
        if batch is None:
            raise Error(f"{tenant.model} takes no batch size, so it cannot have 'batching'.")
        larger = replace(options, batch=size * batch, weights=False)
        workloads[size] = capture_named(tenant.model, larger)
    return workloads


def _batch_sizes(most: int) -> Sequence[int]:
    """List the few sizes to which a batch is padded, as servers do it."""
    return [*(2**power for power in range(1, (most - 1).bit_length())), most]


def _job(tenant: Tenant, seed: int, programs: dict[int, Program], chip: Config) -> Job:
    seconds, _ = arrival_seconds(tenant, seed)
    if seconds[-1] > MAX_SECONDS:
        raise Error(f"its last request arrives after {MAX_SECONDS:,} s. Ask for fewer, or sooner.")
    requests = Requests(
        arrival_cycles=np.rint(seconds * chip.clock_hz).astype(np.int64),
        is_closed=bool(tenant.arrivals.closed),
        batches=[
            BatchedLaunch(size, program.launch) for size, program in programs.items() if size > 1
        ],
        max_wait_cycles=round(tenant.batching.max_wait * chip.clock_hz) if tenant.batching else 0,
    )
    return Job(
        programs[1].example_launch,
        tenant.cores,
        name=tenant.name,
        requests=requests,
        priority=tenant.priority or 0,
        deadline_cycles=None if tenant.deadline is None else round(tenant.deadline * chip.clock_hz),
        dram_weight=tenant.dram_weight,
        dram_cap_bytes_per_second=tenant.dram_cap,
    )
