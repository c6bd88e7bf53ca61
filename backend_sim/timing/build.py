"""From placed jobs and a config to a machine at cycle 0."""

import math
from collections.abc import Sequence

import numpy as np

from npucc.backend_sim import sequencer
from npucc.backend_sim.dram.state import NEVER, NONE, Record, new_memories
from npucc.backend_sim.sequencer import QUEUE_COUNT
from npucc.backend_sim.timing import state
from npucc.backend_sim.timing.events import new_events
from npucc.backend_sim.timing.layout import Placement, dram_of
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
_TRACE_ROWS = 2**14
# Room for the iterations of all cores, and of each. Longer intervals are listed more coarsely.
_ITERATIONS, _LEAST_ITERATIONS = 2**14, 2**9
# What may be skipped grows with the time so far, less so many refresh intervals. A run as short is
# cheap to time exactly, and the error of a refresh or two would show in it.
_EXACT_REFRESHES = 32
_ROW_CYCLES = 128  # that are timed between two skips
_SAMPLES_PER_LAYER, _SPARE_SAMPLES = 2, 256


def new_machine(
    placements: Sequence[Placement], config: Config, exact: bool, traces_dram: bool, logs: bool
) -> Machine:
    """Make an idle machine, whose tasks are those of the placements in turn."""
    chip = np.zeros(1, state.CHIP)
    for name, value in _chip_settings(config).items():
        chip[name] = value
    tasks = [task for placement in placements for task in placement.tasks]
    programs = [tables(task.binary, config) for task in tasks]
    pairs = zip(programs, tasks, strict=True)
    code, entries = sequencer.join([p.code._replace(table=task.launch.table) for p, task in pairs])
    streams = [np.ravel(stream) for task in tasks for stream in task.launch.indices or ()]
    pools = sorted({placement.channels for placement in placements})
    cores = sum(len(each.tasks) * len(each.job.chip_cores) for each in placements)
    rings, ring_requests = cores * len(DMA_QUEUES), int(chip[0]["ring_requests"])
    trace_rows = _TRACE_ROWS + len(DMA_QUEUES) * int(chip[0]["request_bursts"])
    # One event charges each core, starts a command in each queue and takes back every request.
    log_rows = _TRACE_ROWS + 1 + cores + QUEUE_COUNT + len(DMA_QUEUES) * ring_requests
    chip["most_logged"] = _TRACE_ROWS
    network, links = new_network(config)
    counters = np.zeros(sum(len(task.binary.manifest.layers) for task in tasks), state.COUNTERS)
    counter_words = counters.view(np.int64).reshape(len(counters), -1)
    widest = max(len(placement.job.chip_cores) for placement in placements)
    iterations = 0 if exact else max(_ITERATIONS // widest, _LEAST_ITERATIONS)
    samples = 0 if exact else _SAMPLES_PER_LAYER * len(counters) + _SPARE_SAMPLES
    resources = len(links) + state.CORE_LOADS * config.cores
    machine = Machine(
        chip=chip,
        sites=_new_sites(config),
        code=code,
        operations=np.concatenate(
            [program.operations for program in programs], dtype=state.OPERATION
        ),
        indices=np.concatenate([np.empty(0, np.int64), *streams], dtype=np.int64, casting="unsafe"),
        jobs=np.zeros(len(placements), state.JOB),
        tasks=np.zeros(len(tasks), state.TASK),
        cores=np.zeros(cores, state.CORE),
        units=np.zeros((cores, QUEUE_COUNT), state.UNIT),
        slots=np.zeros((cores, QUEUE_COUNT, _power_of_two(config.queue_depth)), state.SLOT),
        receipts=np.zeros(rings * ring_requests + 1, state.RECEIPT),  # the last is for fan-outs
        counters=counters,
        counter_words=counter_words,
        has_worked=np.zeros((len(counters), widest), np.uint8),
        events=new_events(cores + len(pools)),
        network=network,
        links=links,
        link_cycles=np.zeros((len(tasks), len(links))),
        loads=np.zeros((len(tasks), resources)),
        memories=new_memories(
            [dram_of(channels, config) for channels in pools],
            requests=rings * ring_requests,
            ideal_clock_hz=config.clock_hz,
        ),
        fast_forward=_new_fast_forward(config, exact),
        iterations=np.empty((widest, iterations), state.ITERATION),
        contexts=np.empty(2 * iterations, np.int64),
        known_intervals=np.zeros(2 * samples, state.KNOWN_INTERVAL),
        samples=np.empty(samples, state.SAMPLE),
        sample_words=np.empty((samples, counter_words.shape[1]), np.int64),
        sample_loads=np.empty((samples, resources)),
        dram_trace=np.empty((trace_rows if traces_dram else 0, 4), np.int64),
        log=np.zeros(log_rows if logs else 0, state.EVENT),
    )
    machine.tasks["entry_pc"] = entries
    machine.tasks["table_start"][1:] = np.cumsum([len(task.launch.table) for task in tasks[:-1]])
    machine.counters["start"] = NEVER
    for row, channels in zip(machine.memories.channels, pools, strict=True):
        row["site"][: len(channels)] = network["sites"] * channels // config.dram.channels
    for record, placement in zip(machine.jobs, placements, strict=True):
        record["pool"] = pools.index(placement.channels)
        record["base_address"] = placement.base_address
        _set_share(record, placement, placements, chip[0], config)
    _place_tasks(machine, placements, config)
    machine.units["first_request"][:, DMA_QUEUES] = (
        np.arange(rings).reshape(cores, -1) * ring_requests
    )
    machine.receipts["core"][:-1] = np.arange(cores).repeat(len(DMA_QUEUES) * ring_requests)
    for name in ("site", "task"):
        machine.receipts[name] = machine.cores[name][machine.receipts["core"]]
    machine.cores["repeats"] = 1
    return machine


def _new_fast_forward(config: Config, exact: bool) -> np.ndarray:
    dram, settings = config.dram, np.zeros(1, state.FAST_FORWARD)
    clock_ratio = config.clock_hz / dram.bus_clock_hz if dram.model == "banked" else 0
    link_bytes_per_cycle = config.network.link_bytes_per_cycle or math.inf
    on_chip_bytes_per_cycle = min(link_bytes_per_cycle, config.scratchpad.bytes_per_cycle)
    settings["is_enabled"], settings["task"] = not exact, NONE
    settings["noise_cycles"] = 1 + dram.timing.rfc * clock_ratio / 2
    settings["covered_cycles"] = -_EXACT_REFRESHES * dram.timing.refi * clock_ratio
    # A skip leaves other rows open than the program would have, which can cost one row cycle.
    settings["least_timed_cycles"] = _ROW_CYCLES * (dram.timing.ras + dram.timing.rp) * clock_ratio
    settings["dram_cycles_per_byte"] = config.clock_hz / dram.peak_bytes_per_second
    settings["on_chip_cycles_per_byte"] = 1 / on_chip_bytes_per_cycle
    return settings


def _place_tasks(machine: Machine, placements: Sequence[Placement], config: Config) -> None:
    tasks = [(job, task) for job, placement in enumerate(placements) for task in placement.tasks]
    first_core = first_layer = first_index = 0
    for number, (job, task) in enumerate(tasks):
        record, sites = machine.tasks[number], placements[job].job.chip_cores
        record["first_core"], record["cores"] = first_core, len(sites)
        record["first_layer"], record["idle_cores"] = first_layer, len(sites)
        record["scratchpad_bytes"] = config.with_only(sites).scratchpad.size_bytes
        cores = machine.cores[first_core : first_core + len(sites)]
        cores["job"], cores["task"], cores["pool"] = job, number, machine.jobs[job]["pool"]
        cores["site"] = sites
        if task.launch.indices is None:
            cores["first_index"] = np.arange(len(sites)) << 24  # so that cores draw different rows
        else:
            bounds = np.cumsum([first_index, *map(np.size, task.launch.indices)])
            cores["has_indices"], cores["first_index"] = True, bounds[:-1]
            cores["end_index"], first_index = bounds[1:], int(bounds[-1])
        first_core += len(sites)
        first_layer += len(task.binary.manifest.layers)


def _set_share(
    record: Record, placement: Placement, others: Sequence[Placement], chip: Record, config: Config
) -> None:
    job, dram = placement.job, dram_of(placement.channels, config)
    if cap := job.dram_cap_bytes_per_second:
        record["capped_cycles_per_burst"] = dram.burst_bytes * config.clock_hz / cap
    weights = [other.job.dram_weight for other in others if other.channels == placement.channels]
    if any(weights):
        record["cost_per_burst"] = min(weight or 1 for weight in weights) / (job.dram_weight or 1)
    # DRAM counts as congested with twice as much in flight as covers its latency.
    cycles_per_burst = dram.burst_bytes * config.clock_hz / dram.peak_bytes_per_second
    latency_cycles = chip["dram_latency_cycles"] + 2 * config.network.latency_cycles
    if dram.model == "banked":
        miss_cycles = dram.timing.rp + dram.timing.rcd_read + dram.timing.cl
        latency_cycles += miss_cycles * chip["core_cycles_per_dram_cycle"]
    record["congested_bursts"] = 2 * latency_cycles / cycles_per_burst + chip["request_bursts"]
    record["retry_cycles"] = math.ceil(chip["request_bursts"] * cycles_per_burst / 2)


def _new_sites(config: Config) -> np.ndarray:
    sites = np.zeros(config.cores, state.SITE)
    for _, numbers, own in config.by_kind():
        settings = _core_settings(own) | {"chip_cycles": config.clock_hz / own.clock_hz}
        for name, value in settings.items():
            sites[name][numbers] = value
    return sites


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
    }


def _chip_settings(config: Config) -> dict[str, float]:
    dram = config.dram
    in_flight_bursts = config.dma.in_flight_bytes // dram.burst_bytes
    request_bytes = min(config.dma.in_flight_bytes // _REQUESTS_IN_FLIGHT, _MAX_REQUEST_BYTES)
    request_bursts = max(request_bytes // dram.burst_bytes, 1)
    clock_ratio = 1.0 if dram.model == "ideal" else config.clock_hz / dram.bus_clock_hz
    latency_cycles = math.ceil(round(dram.fixed_latency_seconds * config.clock_hz, 6))
    least_data_cycles = int(min(dram.timing.cl, dram.timing.cwl) * clock_ratio)
    return {
        "port_bytes_per_cycle": config.scratchpad.bytes_per_cycle,
        "queue_depth": config.queue_depth,
        "barrier_cycles": config.barrier_cycles,
        "issue_cycles": config.dma.issue_cycles,
        "burst_shift": dram.burst_bytes.bit_length() - 1,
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
