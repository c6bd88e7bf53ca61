"""On-chip transfers and the network. See `programs.PAPER` for the chip."""

from dataclasses import replace

import pytest

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.engine import Job, simulate
from npucc.configs.load import load_config, preset_names
from npucc.errors import Error
from npucc.ir.affine import Affine
from npucc.ir.isa import Arithmetic, Set
from npucc.ir.scalar import Combiner
from npucc.ir.space import Space
from tests.backend_sim.timing.programs import binary, load, paper_chip, repeat, store, total

CORE = Affine.of("r0")
PAD = 2 * 2**20
SHARED = {
    "shared_memory.size": "1MiB",
    "shared_memory.bytes_per_cycle": 64,
    "shared_memory.latency_cycles": 30,
}


def on_chip(transfer):
    return replace(transfer, space=Space.SCRATCHPADS)


def shared(transfer):
    return replace(transfer, space=Space.SHARED)


def on_core_0(*code):
    return repeat(Affine(1) - CORE, *code)


def test_a_copy_within_the_scratchpad_goes_at_its_rate():
    config = paper_chip({"scratchpad.bytes_per_cycle": 64})
    counts = total([on_chip(load(6400))], config)
    assert (counts.cycles, counts.scratchpad_bytes) == (100, 2 * 6400)
    assert (counts.requested_bytes, counts.read_bytes, counts.network_bytes) == (0, 0, 0)
    assert total([on_chip(store(6400, combiner=Combiner.ADD))], config).cycles == 200
    assert total([on_chip(load(16, 16, tile_strides=(1, 16)))], config).cycles == 256 * 32 / 64


def test_a_copy_follows_earlier_transfers_and_holds_up_no_later_request():
    config = paper_chip({"scratchpad.bytes_per_cycle": 64})
    assert total([load(320), on_chip(load(640))], config).cycles == 110 + 10
    assert total([load(320), on_chip(load(64)), load(320)], config).cycles == 120


def test_cores_that_read_one_core_share_its_link():
    chip = {"cores": 3, "network.link_bytes_per_cycle": 16, "network.latency_cycles": 5}
    ring = [on_chip(load(1600, address=Affine(2 * PAD) - CORE * PAD))]
    assert total(ring, paper_chip(chip)).cycles == 100 + 10
    counts = total([on_chip(load(1600))], paper_chip(chip))
    assert (counts.cycles, counts.network_bytes, counts.read_bytes) == (200 + 10, 3200, 0)


def test_scratchpads_are_numbered_within_the_job():
    config = paper_chip({"cores": 2, "network.latency_cycles": 50})
    job = Job(Launch(binary([on_chip(load(64))], paper_chip())), cores=[1])
    assert simulate([job], config).cycles == 1


def test_cores_and_jobs_contend_for_the_shared_memory():
    counts = total([shared(load(64000))], paper_chip(SHARED))
    assert (counts.cycles, counts.shared_bytes, counts.network_bytes) == (1030, 64000, 64000)
    assert counts.requested_bytes == 0
    jobs = [
        Job(Launch(binary([shared(kind(64000))], paper_chip(SHARED), dram_bytes=0)), [core])
        for core, kind in enumerate((load, store))
    ]
    assert simulate(jobs, paper_chip(SHARED | {"cores": 2})).cycles == 2030


def test_a_chip_without_shared_memory_refuses_its_use():
    with pytest.raises(Error, match="Instruction 0 uses the shared memory"):
        total([shared(load(64))])


def test_dram_traffic_crosses_the_network():
    slow = paper_chip({"network.link_bytes_per_cycle": 8, "network.latency_cycles": 7})
    counts = total([load(32000)], slow)
    assert (counts.cycles, counts.network_bytes) == (4000 + 100 + 14, 32000)


def test_a_mesh_pays_for_each_hop():
    mesh = paper_chip({"cores": 9, "network.topology": "mesh", "network.latency_cycles": 10})
    cycles = [total(on_core_0(on_chip(load(32, address=n * PAD))), mesh).cycles for n in (1, 3, 8)]
    assert cycles == [2 * 20, 2 * 20, 2 * 50]


def test_routes_that_share_a_mesh_link_contend():
    """In a row of five, cores 0 and 1 read cores 3 and 4, both over the link from 2 to 1."""
    read = on_chip(load(8000, address=(CORE + 3) * PAD))
    code = [Set("r2", Arithmetic.MIN, Affine(2) - CORE, Affine(1)), *repeat("r2", read)]
    chip = {"cores": 5, "network.link_bytes_per_cycle": 8}
    assert total(code, paper_chip(chip)).cycles == 1000
    row = {"network.topology": "mesh", "network.shape": "1x5"}
    assert total(code, paper_chip(chip | row)).cycles == 2000


@pytest.mark.parametrize("topology", ["crossbar", "mesh"])
@pytest.mark.parametrize("model", ["ideal", "banked"])
def test_half_of_a_stream_crosses_to_the_far_chiplet(topology, model):
    chiplets = {"network.chiplets": 2, "network.chiplet_bytes_per_cycle": 4}
    config = load_config("edge", chiplets | {"network.topology": topology, "dram.model": model})
    assert total([load(2**20)], config).cycles == pytest.approx(2**19 / 4, rel=0.01)


@pytest.mark.parametrize("name", sorted(set(preset_names()) - {"gemmini", "wormhole"}))
def test_no_preset_holds_a_core_below_the_rate_of_its_dram(name):
    """Gemmini's bus and Wormhole's links really are narrower than their DRAM."""
    config = load_config(name)
    free = load_config(name, {"network.link_bytes_per_cycle": None})
    code = on_core_0(load(2**23))
    assert total(code, config).cycles <= 1.01 * total(code, free).cycles
