"""Fast-forwarded timing against the exact one: the same work, in nearly the same time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import npucc
from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing import build, driver
from npucc.backend_sim.timing.cluster import simulate_chips
from npucc.backend_sim.timing.engine import Job, Requests, TimeSlicing, simulate
from npucc.backend_sim.timing.layout import place
from npucc.configs.load import load_config
from npucc.configs.topology import chip_topology
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.dtypes import DType
from tests.backend_sim.timing.programs import (
    LOAD,
    MATRIX,
    STORE,
    binary,
    gather,
    load,
    matmul,
    operand,
    paper_chip,
    repeat,
    store,
)
from tests.support import captured

TOLERANCE = 0.03
TILE_BYTES = 8192
LONG_SUMS = (1975, 3543), (3543, 2489)
CORE, TILE, ROW = map(Affine.of, ("r0", "r1", "r2"))
EDGE = load_config("edge")
CHIPS = {
    "ideal DRAM": paper_chip(),
    "banked DRAM": EDGE,
    "four cores": load_config("edge", {"cores": 4}),
    "a mesh": load_config(
        "edge", {"cores": 4, "network.topology": "mesh", "network.link_bytes_per_cycle": 16}
    ),
}


def tile(m=128, fetch=None):
    """One double-buffered step: load, multiply and store."""
    at = (CORE * 4096 + TILE) * TILE_BYTES
    return [
        *(isa.Wait(LOAD, MATRIX, 1), fetch or load(TILE_BYTES, address=at)),
        *(isa.Wait(MATRIX, LOAD), isa.Wait(MATRIX, STORE, 1), matmul(m, 32, 32)),
        *(isa.Wait(STORE, MATRIX), store(TILE_BYTES // 4, address=at + 2**29)),
    ]


def layers(count, *body):
    return [each for n in range(count) for each in (isa.Layer(n), *body, isa.Barrier())]


def work(counts):
    return counts.macs, counts.requested_bytes, counts.scratchpad_bytes, counts.cores


def agree(jobs, config, slicing=None):
    """Time both ways, and hold every job to the exact run. Returns the fast-forwarded timing."""
    fast, exact = (simulate(jobs, config, slicing, exact=way) for way in (False, True))
    assert not exact.is_fast_forwarded
    for ours, theirs in zip(fast.jobs, exact.jobs, strict=True):
        assert ours.total.cycles == pytest.approx(theirs.total.cycles, rel=TOLERANCE)
        assert ours.total.end_cycle == pytest.approx(theirs.total.end_cycle, rel=TOLERANCE)
        assert ours.total.link_cycles == pytest.approx(theirs.total.link_cycles, rel=TOLERANCE)
        assert list(map(work, ours.layers)) == list(map(work, theirs.layers))
        assert sum(x.cycles for x in ours.layers) + ours.switch_cycles == ours.total.cycles
        for layer in ours.layers:
            for unit in layer.units.values():
                parts = [unit.busy, unit.idle, *unit.stalled.values()]
                assert min(parts) >= 0 and sum(parts) == layer.cycles * len(ours.cores)
    return fast


def job(code, config, layer_count=1, indices=None, **more):
    return Job(Launch(binary(code, config, layer_count), indices=indices), **more)


def requests_sent(one, config):
    engine = driver.Driver(place([one], config), config, exact=False)
    engine.tasks_by_job[0][0].launch(0, 0)
    while not engine.run(2**62):
        pass
    return engine.machine.units["sent"].sum()


@pytest.mark.parametrize("m", [16, 200, 1024], ids=["memory", "balanced", "compute"])
@pytest.mark.parametrize("chip", CHIPS)
def test_a_long_loop_is_sampled(chip, m):
    assert agree([job(repeat(3000, *tile(m)), CHIPS[chip])], CHIPS[chip]).is_fast_forwarded


@pytest.mark.parametrize("chip", CHIPS)
def test_equal_layers_are_replayed(chip):
    code = layers(60, *repeat(5, *tile(2048)))
    assert agree([job(code, CHIPS[chip], 60)], CHIPS[chip]).is_fast_forwarded


def test_iterations_that_pass_beside_a_long_store_keep_their_time():
    program = captured(torch.matmul, *(torch.empty(x, device="meta") for x in LONG_SUMS)).compile(
        EDGE
    )
    fast, exact = (npucc.simulate(program, exact=way) for way in (False, True))
    assert fast.cycles == pytest.approx(exact.cycles, rel=TOLERANCE)


def test_cost_follows_the_distinct_work():
    def cost(layer_count, tiles):
        code = layers(layer_count, *repeat(tiles, *tile(1024)))
        return requests_sent(job(code, EDGE, layer_count), EDGE)

    assert cost(20, 16_000) < 1.5 * cost(1, 2000)


def test_a_short_program_is_timed_exactly():
    assert not simulate([job(repeat(20, *tile()), EDGE)], EDGE).is_fast_forwarded


def test_triangular_loops_and_padded_tiles_keep_their_work():
    padded = load(TILE_BYTES, shape=[50 * TILE_BYTES + 100], starts=[TILE * TILE_BYTES])
    code = repeat(120, *repeat(ROW + 1, *tile(fetch=padded)), matmul(4096, 32, 32), counter="r2")
    assert agree([job(code, EDGE)], EDGE).is_fast_forwarded


def test_a_function_called_with_another_trip_count_is_timed_again():
    trips = [40, 40, 40, 400, 40, 400]
    code = []
    for number, count in enumerate(trips):
        setting = isa.Set("r2", isa.Arithmetic.ADD, Affine(count), Affine())
        code += [isa.Layer(number), setting, isa.Call(4 * len(trips) + 1), isa.Barrier()]
    code += [isa.Return(), *repeat(ROW, *tile(4096))]
    assert agree([job(code, EDGE, len(trips))], EDGE).is_fast_forwarded


def test_cores_with_unequal_work_keep_their_own_times():
    config = CHIPS["four cores"]
    for m in (16, 1024):
        agree([job(repeat(CORE * 300 + 1000, *tile(m)), config)], config)


def test_gathers_follow_their_indices():
    """The first layers find their rows open, and so does half of the last one."""
    rows, tiles = 64, 1000
    near = np.arange(rows * tiles)
    far = np.random.default_rng(0).integers(0, 2**20, rows * tiles)
    stream = np.concatenate([near, near, far, near[::2], far[::2]])
    code = layers(4, *repeat(tiles, *tile(16, gather(rows, 32, 2**20))))
    jobs = [job(code, EDGE, 4, [stream])]
    fast, exact = agree(jobs, EDGE), simulate(jobs, EDGE, exact=True)
    ours, theirs = ([layer.cycles for layer in way.jobs[0].layers] for way in (fast, exact))
    assert fast.is_fast_forwarded and ours == pytest.approx(theirs, rel=TOLERANCE)
    assert theirs[2] > (1 + 10 * TOLERANCE) * theirs[0]


def test_more_iterations_than_can_be_listed_are_grouped(monkeypatch):
    monkeypatch.setattr(build, "_ITERATIONS", 1024)
    assert agree([job(repeat(4000, *tile()), EDGE)], EDGE).is_fast_forwarded


@pytest.mark.parametrize(
    ("fetch", "indices", "message"),
    [
        (load(8, address=TILE * 2**19), None, "reaches outside"),
        (gather(4, 32, 100), [np.zeros(4 * 2500, int)], "index stream of core 0"),
    ],
)
def test_an_error_late_in_a_loop_is_still_found(fetch, indices, message):
    with pytest.raises(Error, match=message):
        simulate([job(repeat(3000, *tile(fetch=fetch)), EDGE, indices=indices)], EDGE)


def test_a_tenant_that_arrives_later_still_contends():
    chip = load_config("edge", {"cores": 2})
    code = layers(20, *repeat(300, *tile(16)))
    alone = simulate([job(code, EDGE, 20)], chip).cycles
    jobs = [job(code, EDGE, 20), job(code, EDGE, 20, cores=[1], start_cycle=alone // 2)]
    fast = agree(jobs, chip)
    assert fast.is_fast_forwarded and fast.jobs[0].total.cycles > 1.3 * alone


def test_tenants_that_take_turns_are_still_preempted():
    one = job(layers(12, *repeat(100, *tile(1024))), EDGE, 12, requests=Requests((0, 0, 10**6)))
    fast = agree([one, replace(one, name="b")], EDGE, TimeSlicing("round_robin", 250_000))
    assert fast.is_fast_forwarded and fast.jobs[0].switches > 5


def test_collectives_still_contend_for_dram():
    chip = load_config("edge", {"links.bandwidth": "20GB/s"})
    tensor = operand((), 2**28, DType.F32)
    exchange = isa.Collective(isa.Pattern.ALL_REDUCE, (tensor,), (Affine(2**21),))
    body = layers(30, *repeat(300, *tile(16)))
    half = body.index(isa.Layer(15))
    jobs = [job([*body[:half], exchange, *body[half:]], chip, 30)] * 4
    fast, exact = (
        simulate_chips(jobs, chip, chip_topology(chip, 4), exact=way).last_chip
        for way in (False, True)
    )
    assert fast.is_fast_forwarded and fast.link_dram_bytes == exact.link_dram_bytes
    assert fast.end_cycle == pytest.approx(exact.end_cycle, rel=TOLERANCE)
    assert fast.layers[16].cycles > 1.3 * fast.layers[14].cycles
