"""From jobs and a config to a machine at cycle 0."""

import math
from collections.abc import Sequence

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NEVER, NONE, Record, new_memory
from npucc.backend_sim.sequencer import QUEUE_COUNT
from npucc.backend_sim.timing import state
from npucc.backend_sim.timing.events import new_events
from npucc.backend_sim.timing.job import Job
from npucc.backend_sim.timing.network import new_network
from npucc.backend_sim.timing.operations import tables
from npucc.backend_sim.timing.state import DMA_QUEUES, Machine
from npucc.configs.schema import Config
from npucc.ir.cycles import DATAFLOWS

# Credit comes back a request at a time. Smaller ones are finer, but take more events.
_REQUESTS_IN_FLIGHT = 8
_MAX_REQUEST_BYTES = 32 * 1024
# The most of a long controller latency that the DRAM's choices may be put off by.
_MAX_DEFERRAL_CYCLES = 64


def new_machine(jobs: Sequence[Job], config: Config) -> Machine:
    """`jobs` must have passed `check_jobs`."""
    chip = np.zeros(1, state.CHIP)
    for name, value in (_core_settings(config) | _dma_settings(config)).items():
        chip[name] = value
    programs = [tables(job.binary, config) for job in jobs]
    code, entries = sequencer.join([program.code for program in programs])
    streams = [np.ravel(stream) for job in jobs for stream in job.indices or ()]
    rings = config.cores * len(DMA_QUEUES)
    ring_requests = int(chip[0]["ring_requests"])
    starts = {core: job.start_cycle for job in jobs for core in job.chip_cores}
    launches = [
        starts[c] + config.launch_cycles if c in starts else NEVER for c in range(config.cores)
    ]
    network, links = new_network(config)
    machine = Machine(
        chip=chip,
        code=code,
        operations=np.concatenate(
            [program.operations for program in programs], dtype=state.OPERATION
        ),
        indices=np.concatenate([np.empty(0, np.int64), *streams], dtype=np.int64, casting="unsafe"),
        jobs=np.zeros(len(jobs), state.JOB),
        cores=np.zeros(config.cores, state.CORE),
        units=np.zeros((config.cores, QUEUE_COUNT), state.UNIT),
        slots=np.zeros((config.cores, QUEUE_COUNT, _power_of_two(config.queue_depth)), state.SLOT),
        receipts=np.zeros(rings * ring_requests, state.RECEIPT),
        counters=np.zeros(sum(len(job.binary.manifest.layers) for job in jobs), state.COUNTERS),
        events=new_events([*launches, NEVER]),
        network=network,
        links=links,
        memory=new_memory(
            config.dram, requests=rings * ring_requests, ideal_clock_hz=config.clock_hz
        ),
    )
    machine.units["activity"] = state.IDLE
    machine.units["first_request"][:, DMA_QUEUES] = (
        np.arange(rings).reshape(config.cores, -1) * ring_requests
    )
    machine.receipts["core"] = np.arange(config.cores).repeat(len(DMA_QUEUES) * ring_requests)
    machine.counters["start"] = NEVER
    first_layer = first_index = 0
    for number, job in enumerate(jobs):
        _place_job(machine.jobs[number], job, first_layer)
        first_index = _place_cores(machine.cores, job, number, entries[number], first_index)
        first_layer += len(job.binary.manifest.layers)
    return machine


def _place_job(record: Record, job: Job, first_layer: int) -> None:
    record["first_core"] = job.chip_cores[0]
    record["cores"] = len(job.chip_cores)
    record["base_address"] = job.base_address
    record["first_layer"] = first_layer
    record["layer_since"] = job.start_cycle


def _place_cores(cores: np.ndarray, job: Job, number: int, entry_pc: int, first_index: int) -> int:
    """Returns where the next job's indices start."""
    members = job.chip_cores
    for rank, (member, following) in enumerate(zip(members, (*members[1:], NONE), strict=True)):
        core = cores[member]
        core["job"], core["next_in_job"], core["charged_until"] = number, following, job.start_cycle
        sequencer.reset(core["sequencer"], entry_pc, rank)
        if job.indices is None:
            core["next_index"] = rank << 24  # so that cores draw different rows
        else:
            core["has_indices"], core["next_index"] = True, first_index
            first_index += np.size(job.indices[rank])
            core["end_index"] = first_index
    return first_index


def _core_settings(config: Config) -> dict[str, float]:
    return {
        "rows": config.array.rows,
        "cols": config.array.cols,
        "arrays": config.array.count,
        "dataflow": DATAFLOWS.index(config.array.dataflow),
        "overlap_loads": config.array.overlap_loads,
        "lanes": config.vector.lanes,
        "alus": config.vector.alus,
        "vector_latency_cycles": config.vector.latency_cycles,
        "port_bytes_per_cycle": config.scratchpad.bytes_per_cycle,
        "scratchpad_bytes": config.scratchpad.size_bytes,
        "queue_depth": config.queue_depth,
        "barrier_cycles": config.barrier_cycles,
    }


def _dma_settings(config: Config) -> dict[str, float]:
    dram = config.dram
    in_flight_bursts = config.dma.in_flight_bytes // dram.burst_bytes
    request_bytes = min(config.dma.in_flight_bytes // _REQUESTS_IN_FLIGHT, _MAX_REQUEST_BYTES)
    request_bursts = max(request_bytes // dram.burst_bytes, 1)
    clock_ratio = 1.0 if dram.model == "ideal" else config.clock_hz / dram.bus_clock_hz
    latency_cycles = math.ceil(round(dram.fixed_latency_seconds * config.clock_hz, 6))
    least_data_cycles = int(min(dram.timing.cl, dram.timing.cwl) * clock_ratio)
    return {
        "issue_cycles": config.dma.issue_cycles,
        "in_flight_bursts": in_flight_bursts,
        "request_bursts": request_bursts,
        # Each queued transfer can have one request that is not full.
        "ring_requests": _power_of_two(in_flight_bursts // request_bursts + config.queue_depth),
        "core_cycles_per_dram_cycle": clock_ratio,
        "dram_latency_cycles": latency_cycles,
        "dram_period_cycles": max(least_data_cycles + min(latency_cycles, _MAX_DEFERRAL_CYCLES), 1),
    }


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
