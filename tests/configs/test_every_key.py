"""No setting is idle: changing any key of a config changes the time of one program."""

from dataclasses import replace

import pytest

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.engine import Job, simulate
from npucc.configs.documents import dotted
from npucc.configs.load import load_config
from npucc.configs.schema import Config
from npucc.configs.validation import leaf_fields
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from npucc.ir.scalar import Body, Combiner, Step
from npucc.ir.space import Space
from tests.backend_sim.timing.programs import binary, gather, load, matmul, operand, repeat, store

BASE = {
    "cores": 4,
    "shared_memory.size": "1MiB",
    "network.chiplets": 2,
    "network.chiplet_bytes_per_cycle": 16,
    "dram.interleave": "128B",
}
LABELS = {"format_version", "name", "description", "kinds.name"}
SLOW_KIND = {"name": "slow", "cores": 1, "clock": "300MHz"}
CHANGES = {
    "cores": 3,
    "clock": "2GHz",
    "launch_cycles": 900,
    "barrier_cycles": 90,
    "queue_depth": 1,
    "array.rows": 16,
    "array.cols": 16,
    "array.count": 2,
    "array.dataflow": "os",
    "array.overlap_loads": False,
    "array.efficiency": 0.5,
    "array.rates": {"int8": 2},
    "vector.lanes": 32,
    "vector.alus": 2,
    "vector.latency_cycles": 50,
    "vector.costs.simple": 3,
    "vector.costs.multiply": 3,
    "vector.costs.divide": 9,
    "vector.costs.transcendental": 9,
    "vector.costs.cross_lane": 9,
    "vector.costs.transpose": 9,
    "scratchpad.size": "4MiB",
    "scratchpad.bytes_per_cycle": 16,
    "shared_memory.size": 0,
    "shared_memory.bytes_per_cycle": 8,
    "shared_memory.latency_cycles": 500,
    "dma.issue_cycles": 200,
    "dma.in_flight": "1KiB",
    "network.topology": "mesh",
    "network.shape": "1x4",
    "network.multicast": True,
    "kinds.cores": {"cores": 2},
    "kinds.clock": {"clock": "100MHz"},
    "kinds.array.rows": {"array.rows": 16},
    "kinds.array.cols": {"array.cols": 16},
    "kinds.array.count": {"array.count": 2},
    "kinds.vector.lanes": {"vector.lanes": 16},
    "kinds.vector.alus": {"vector.alus": 2},
    "network.latency_cycles": 99,
    "network.link_bytes_per_cycle": 4,
    "network.chiplets": 4,
    "network.chiplet_latency_cycles": 99,
    "network.chiplet_bytes_per_cycle": 4,
    "dram.model": "ideal",
    "dram.standard": "ddr4",
    "dram.channels": 2,
    "dram.clock": "400MHz",
    "dram.capacity": "1MiB",
    "dram.bandwidth": "9GB/s",
    "dram.latency": "1us",
    "dram.controller_latency": "1us",
    "dram.address_map": "column-bank-bank_group-channel-row",
    "dram.interleave": "32B",
    "dram.hash_channels": False,
    "dram.hash_banks": False,
    "dram.queue_bursts": 8,
    "dram.run_bursts": 1,
    "dram.protect_row_hits": False,
    "dram.write_high": 0.1,
    "dram.write_low": 0.7,
    "dram.starvation_limit": "0ns",
}


def reduction_of_a_transpose():
    names = ("mul", (0, 1)), ("div", (2, 0)), ("exp", (3,))
    inputs = Step("input", DType.F32), Step("input", DType.F32, (), 1)
    body = Body((*inputs, *(Step(name, DType.F32, used) for name, used in names)), (4,))
    out, rows, columns = (operand(each, dtype=DType.F32) for each in ((1, 0), (64, 1), (1, 64)))
    extents = (Affine(64), Affine(64))
    return isa.Vector(extents, (out,), (Combiner.ADD,), (rows, columns), (), body, Affine())


def outcome(overrides):
    config = load_config("edge", BASE | overrides)
    phases = [
        [load(64, 256, shape=(64, 8192)), gather(900, 64, 5000), store(2**16, address=2**20)],
        repeat(3, matmul(50, 70, 90)),
        [reduction_of_a_transpose()],
        [replace(load(4096), space=Space.SHARED)],
        [replace(load(2**16), sharers=(1, 3))] * (config.cores == 6),
        [replace(load(4096, address=Affine.of("r0") * 2**21), space=Space.SCRATCHPADS)],
    ]
    code = [
        each for n, phase in enumerate(phases) for each in (isa.Layer(n), *phase, isa.Barrier())
    ]
    try:
        timing = simulate([Job(Launch(binary(code, config, len(phases))))], config)
    except Error:
        return "refused"
    return [
        (layer.cycles / config.clock_hz, layer.network_bytes, layer.units["matrix"].busy)
        for layer in timing.jobs[0].layers
    ]


# These change no one chip's time: see test_physical, test_energy, test_mimic and test_topology.
TESTED_APART = ("technology", "energy", "area", "xla", "links", "fitted")
KEYS = {dotted(path) for path, _ in leaf_fields(Config) if path[0] not in TESTED_APART}


KEYS -= {"array.sparsity", "array.zeros"}  # they need data with zeros: see test_formats
KEYS -= {"kinds.scratchpad.size"}  # it steers the compiler: see test_many_cores


@pytest.mark.parametrize("key", sorted(KEYS - LABELS))
def test_each_key_changes_a_result(key):
    assert key in CHANGES, "Give the new key a value here, or test its effect and list it in LABELS"
    setting = {"dram.model": "ideal", "dram.interleave": None}
    context = setting if key in ("dram.model", "dram.bandwidth", "dram.latency") else {}
    context |= {"network.topology": "mesh"} if key == "network.shape" else {}
    context |= {"cores": 6} if key == "network.multicast" else {}
    change = {key: CHANGES[key]}
    if key.startswith("kinds."):
        context, change = {"kinds": [SLOW_KIND]}, {"kinds": [SLOW_KIND | CHANGES[key]]}
    before = outcome({} if key == "dram.model" else context)
    after = outcome(context | change)
    assert before not in (after, "refused")
    assert (after == "refused") == (key in ("shared_memory.size", "dram.capacity"))
