"""Requests, time-slicing and shares of DRAM. See `programs.PAPER` for the chip."""

import tracemalloc
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.engine import BatchedLaunch, Job, Requests, TimeSlicing, simulate
from npucc.configs.load import load_config
from npucc.errors import Error
from npucc.ir.affine import Affine
from npucc.ir.isa import Barrier, Layer, Wait
from npucc.ir.manifest import Allocation
from npucc.ir.space import Space
from tests.backend_sim.timing.programs import (
    LOAD,
    VECTOR,
    binary,
    load,
    matmul,
    negate,
    paper_chip,
    repeat,
    store,
)

MIB = 2**20
CORE = Affine.of("r0")
TWO_CORES = {"cores": 2, "launch_cycles": 0}
DRAMS = [paper_chip(TWO_CORES), load_config("edge", TWO_CORES), load_config("tpuv3", TWO_CORES)]


def layers(*cycles, config=None, live_bytes=0):
    """A binary whose layers take so many cycles each, one after another."""
    code = [
        step
        for number, each in enumerate(cycles)
        for step in (Layer(number), negate(64 * (each - 24)), Barrier())
    ]
    program = binary(code, config or paper_chip(), len(cycles), dram_bytes=0)
    kept = Allocation(
        name="kept",
        space=Space.SCRATCHPADS,
        address=0,
        size_bytes=live_bytes,
        first_layer=0,
        last_layer=1,
    )
    return replace(program, manifest=program.manifest.model_copy(update={"allocations": (kept,)}))


def latencies(job):
    return np.subtract(job.served.end_cycles, job.served.arrival_cycles).tolist()


def serve(program, *arrivals, **more):
    return simulate([Job(Launch(program), requests=Requests(arrivals, **more))], paper_chip()).jobs[
        0
    ]


def stream(config, core, size_bytes=8 * MIB, kind=load, **more):
    one_core = load_config(config, {"cores": 1})
    return Job(Launch(binary([kind(size_bytes)], one_core, dram_bytes=size_bytes)), [core], **more)


def test_requests_that_come_faster_than_their_service_queue_up():
    job = serve(layers(10_000_000), *range(0, 50_000_000, 5_000_000))
    assert latencies(job) == [ms * 1_000_000 for ms in range(10, 60, 5)]
    assert set(job.served.service_cycles) == {10_000_000}


def test_idle_time_between_requests_is_not_the_jobs():
    job = serve(layers(100, 200), 50, 1000)
    assert (job.total.start_cycle, job.total.cycles, job.total.end_cycle) == (50, 600, 1300)
    assert [layer.cycles for layer in job.layers] == [200, 400]


def test_in_a_closed_loop_nothing_queues():
    assert latencies(serve(layers(100), 0, 0, 0)) == [100, 200, 300]
    assert latencies(serve(layers(100), 0, 0, 0, is_closed=True)) == [100, 100, 100]


@pytest.mark.parametrize("load_factor", [0.3, 0.7])
def test_poisson_arrivals_wait_as_in_an_m_d_1_queue(load_factor):
    service, gaps = 1000, np.random.default_rng(0).exponential(1000 / load_factor, 10_000)
    waits = np.array(latencies(serve(layers(service), *gaps.cumsum().astype(int)))) - service
    block_means = waits.reshape(20, -1).mean(axis=1)
    standard_error = block_means.std(ddof=1) / np.sqrt(len(block_means))
    expected = load_factor * service / (2 * (1 - load_factor))
    assert abs(waits.mean() - expected) < 3 * standard_error < 0.2 * expected


def test_a_batch_goes_when_it_is_full_or_has_waited_long_enough():
    batches = [BatchedLaunch(2, Launch(layers(150))), BatchedLaunch(4, Launch(layers(200)))]
    job = serve(layers(100), 0, 1, 2, 3, 4, 5, 6, 1000, batches=batches, max_wait_cycles=50)
    assert list(job.served.end_cycles) == [203] * 4 + [403] * 3 + [1150]
    assert job.total.cycles == 500


def test_a_short_job_repeats_until_the_long_one_ends():
    again = Requests((0, 0), repeat_cycles=0)
    jobs = [
        Job(Launch(layers(100)), [0], requests=again),
        Job(Launch(layers(750)), [1], requests=again),
    ]
    short, long = simulate(jobs, paper_chip({"cores": 2})).jobs
    assert (short.rounds, short.total.end_cycle, latencies(short)) == (7, 1400, [100, 200] * 7)
    assert (long.rounds, long.total.end_cycle) == (1, 1500)


@pytest.mark.parametrize(
    ("slicing", "ends"),
    [
        (TimeSlicing("first_come"), [300, 900]),
        (TimeSlicing("round_robin"), [700, 900]),
        (TimeSlicing("round_robin", 150), [500, 900]),
        (TimeSlicing("priority"), [900, 700]),
    ],
)
def test_jobs_take_turns_at_layer_boundaries(slicing, ends):
    jobs = [
        Job(Launch(layers(100, 100, 100)), name="a"),
        Job(Launch(layers(200, 200, 200)), name="b", start_cycle=10, priority=1),
    ]
    timing = simulate(jobs, paper_chip(), slicing)
    assert [job.total.end_cycle for job in timing.jobs] == ends
    assert [job.served.service_cycles[0] for job in timing.jobs] == [300, 600]


def test_a_switch_saves_and_restores_what_is_live_and_launches_again():
    config = paper_chip({"launch_cycles": 30})
    jobs = [
        Job(Launch(layers(100, 100, 100, live_bytes=3200)), name="a"),
        Job(Launch(layers(50, 50)), name="b"),
    ]
    first, second = simulate(jobs, config, TimeSlicing("round_robin")).jobs
    assert (first.total.read_bytes, first.total.write_bytes) == (3200, 3200)
    assert (first.switches, first.switch_cycles) == (2, 2 * 30 + 2 * (100 + 100))
    assert (second.switches, second.switch_cycles) == (1, 30)
    assert first.total.end_cycle == first.total.cycles + second.total.cycles


def test_a_wide_job_waits_for_all_its_cores_and_is_not_overtaken():
    config = paper_chip({"cores": 2})
    jobs = [
        Job(Launch(layers(100)), [0]),
        Job(Launch(layers(100, config=config)), start_cycle=1),
        Job(Launch(layers(100)), [1], start_cycle=2),
    ]
    timing = simulate(jobs, config, TimeSlicing("first_come"))
    assert [job.total.end_cycle for job in timing.jobs] == [100, 200, 300]


def test_a_job_that_could_starve_another_for_ever_is_refused():
    jobs = [
        Job(Launch(layers(50)), requests=Requests(repeat_cycles=0), priority=1),
        Job(Launch(layers(50))),
    ]
    with pytest.raises(Error, match="neither may repeat"):
        simulate(jobs, paper_chip(), TimeSlicing("priority"))


STEPS = st.one_of(
    st.builds(lambda n: load(CORE * n, shape=(2000,)), st.integers(0, 900)),
    st.builds(store, st.integers(0, 900)),
    st.builds(negate, st.integers(0, 9000)),
    st.builds(Layer, st.integers(0, 3)),
    st.sampled_from([Barrier(), Wait(VECTOR, LOAD), matmul(9, 9, 9)]),
)
JOBS = st.tuples(
    st.lists(STEPS, max_size=12),
    st.sampled_from([[0], [1], [0, 1], [1, 2], [2, 1, 0]]),
    st.lists(st.integers(0, 2000), min_size=1, max_size=3).map(sorted),
    st.sampled_from([None, 1, 5]),
)


@settings(max_examples=40)
@given(st.lists(JOBS, min_size=2, max_size=3), st.sampled_from(["round_robin", "priority"]))
def test_time_slicing_loses_no_work_and_no_time_in_any_order(drawn, policy):
    config = load_config("edge", {"cores": 3, "queue_depth": 2})
    jobs = [
        Job(
            Launch(
                binary(repeat(2, *code), config.model_copy(update={"cores": len(cores)}), 4, 2**20)
            ),
            cores,
            name=str(number),
            priority=number,
            requests=Requests(arrivals),
            dram_weight=weight,
        )
        for number, (code, cores, arrivals, weight) in enumerate(drawn)
    ]
    timing = simulate(jobs, config, TimeSlicing(policy))
    assert simulate(jobs[::-1], config, TimeSlicing(policy)).jobs == timing.jobs[::-1]
    for job, shared in zip(jobs, timing.jobs, strict=True):
        alone = simulate([job], config).jobs[0].total
        for field in ("requested_bytes", "vector_operations", "macs"):
            assert getattr(shared.total, field) == getattr(alone, field)
        assert shared.total.cycles == sum(shared.served.service_cycles)
        for unit in shared.total.units.values():
            spent = unit.busy + unit.idle + sum(unit.stalled.values())
            assert spent == shared.total.cycles * len(job.cores)
    for core in range(config.cores):
        assert sum(job.total.cycles for job in timing.jobs if core in job.cores) <= timing.cycles


@pytest.mark.parametrize("config", DRAMS)
def test_on_private_channels_a_job_takes_exactly_its_time_alone_there(config):
    half = config.dram.channels // 2
    first = stream(config, 0, channels=range(half))
    second = stream(config, 1, kind=store, channels=range(half, 2 * half))
    together = simulate([first, second], config).jobs
    assert together == tuple(simulate([job], config).jobs[0] for job in (first, second))
    whole = simulate([stream(config, 0)], config)
    assert together[0].total.cycles == pytest.approx(2 * whole.cycles, rel=0.05)


@pytest.mark.parametrize("config", DRAMS)
@pytest.mark.parametrize("weight", [0.5, 3, 10])
def test_weights_divide_a_congested_dram_and_waste_none_of_it(config, weight):
    """With bytes in the ratio of their weights, the two should end together."""
    jobs = [stream(config, 0, int(weight * 8 * MIB), dram_weight=weight), stream(config, 1)]
    weighted = simulate(jobs, config)
    free = simulate([replace(job, dram_weight=None) for job in jobs], config)
    first, second = (job.total.cycles for job in weighted.jobs)
    assert first == pytest.approx(second, rel=0.1)
    assert weighted.cycles == pytest.approx(free.cycles, rel=0.03)


@pytest.mark.parametrize("config", DRAMS)
def test_a_cap_holds_and_leaves_the_rest_to_others(config):
    cap = config.dram.peak_bytes_per_second / 10
    jobs = [stream(config, 0, dram_cap_bytes_per_second=cap, dram_weight=9), stream(config, 1)]
    capped, other = (job.total.cycles for job in simulate(jobs, config).jobs)
    assert 0.98 * cap < 8 * MIB / capped * config.clock_hz <= cap
    assert other < 1.2 * simulate(jobs[1:], config).cycles


def test_far_channels_are_slower_than_near_ones():
    chiplets = {"network.chiplets": 2, "network.chiplet_latency_cycles": 40}
    config = paper_chip(TWO_CORES | chiplets)
    near, far = (simulate([stream(config, 0, 64, channels=[n])], config).cycles for n in (1, 2))
    assert far - near == 80


def test_the_jobs_bytes_sum_to_the_trace_and_their_addresses_are_apart():
    config, rows = load_config("edge", {"cores": 3}), []
    jobs = [stream(config, n, (n + 1) * MIB, name=str(n)) for n in range(3)]
    timing = simulate(jobs, config, dram_trace=rows.append)
    _, _, addresses, sizes = np.concatenate(rows).T
    assert sum(job.total.read_bytes for job in timing.jobs) == sizes.sum() == 6 * MIB
    assert len(set(addresses)) == len(addresses)
    for order in permutations(range(3)):
        listed = simulate([jobs[n] for n in order], config).jobs
        assert listed == tuple(timing.jobs[n] for n in order)


def test_memory_grows_with_requests_only_by_their_records():
    def peak_bytes(requests):
        job = Job(Launch(layers(50, 50)), requests=Requests(np.zeros(requests, int)))
        tracemalloc.start()
        simulate([job], paper_chip())
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    peak_bytes(10)
    assert peak_bytes(2100) - peak_bytes(100) < 2000 * 64
