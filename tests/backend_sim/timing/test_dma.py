"""What transfers cost and count. See `programs.PAPER` for the chip."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npucc.configs.dram_standard import standard_names
from npucc.configs.load import load_config
from npucc.errors import Error
from npucc.ir.affine import Affine
from npucc.ir.isa import Barrier, Layer, Queue, Store, Wait
from npucc.ir.scalar import Combiner
from tests.backend_sim.timing.programs import (
    LOAD,
    VECTOR,
    dense,
    gather,
    load,
    matmul,
    negate,
    paper_chip,
    repeat,
    store,
    time_job,
    total,
)


def test_a_megabyte_at_ten_bytes_a_cycle():
    assert total([load(10**6)], paper_chip({"dram.bandwidth": "10GB/s"})).cycles == 100_000 + 100


@pytest.mark.parametrize("config", [paper_chip(), load_config("edge"), load_config()])
def test_aligned_bytes_count_exactly(config):
    counts = total([load(512, 256), store(4096)], config)
    assert (counts.read_bytes, counts.requested_read_bytes) == (131072, 131072)
    assert (counts.write_bytes, counts.requested_write_bytes) == (4096, 4096)


def test_transfers_overlap_their_latency():
    assert total(repeat(8, load(320))).cycles == 8 * 10 + 100


def test_each_transfer_pays_to_be_issued():
    assert total(repeat(8, load(32)), paper_chip({"dma.issue_cycles": 50})).cycles == 400 + 101


def test_bytes_in_flight_bound_the_rate():
    assert total([load(3200)], paper_chip({"dma.in_flight": 32})).cycles == 100 * 101
    assert total([load(3200)], paper_chip({"dma.in_flight": 128})).cycles == 25 * 101 + 3


def test_the_scratchpad_bounds_the_rate():
    assert total([load(65536)], paper_chip({"scratchpad.bytes_per_cycle": 8})).cycles == 8192


def test_the_controller_latency_is_added():
    near, far = (load_config("edge", {"dram.controller_latency": t}) for t in ("0ns", "300ns"))
    assert total([load(32)], far).cycles - total([load(32)], near).cycles == 300


def test_padding_is_filled_and_not_read():
    halo = load(58, 58, 64, shape=(56, 56, 64), starts=(-1, -1, 0))
    counts = total([halo])
    assert (counts.read_bytes, counts.scratchpad_bytes) == (200_704, 58 * 58 * 64)
    outside = total([load(800, starts=(-800,))], paper_chip({"scratchpad.bytes_per_cycle": 8}))
    assert (outside.cycles, outside.read_bytes) == (100, 0)


def test_contiguous_axes_merge_and_short_runs_cost_whole_bursts():
    assert total([load(8, 32, 3)]).read_bytes == 768
    assert total([load(256, 3, shape=(256, 32))]).read_bytes == 256 * 32
    assert total([load(16, 16, tile_strides=(1, 16))]).read_bytes == 256 * 32


def test_a_combining_store_reads_and_then_writes():
    counts = total([store(3200, combiner=Combiner.ADD)])
    assert (counts.cycles, counts.read_bytes, counts.write_bytes) == (400, 3200, 3200)


def test_gathers_go_where_their_indices_say():
    config, code = load_config("edge"), [gather(64, 64, 2**20)]
    same = time_job(code, config, indices=[np.zeros(64, np.int64)])
    guessed = time_job(code, config)
    assert (same.total.activations, same.guessed_indices) == (1, False)
    assert guessed.total.activations > 60
    assert guessed.guessed_indices


def test_indices_are_taken_in_program_order():
    """The scatter starts first, but its index is the second. Only row 1 straddles two bursts."""
    code = [
        negate(64000),
        Wait(LOAD, VECTOR),
        gather(1, 20, 9),
        gather(4, 0, 9),
        gather(1, 20, 9, Store),
    ]
    counts = total(code, indices=[np.array([0, 1])])
    assert (counts.read_bytes, counts.write_bytes) == (32, 64)
    with pytest.raises(Error, match=r"index stream of core 0 .* instruction 4"):
        total(code, indices=[np.array([0])])


AXES = st.tuples(st.integers(1, 6), st.integers(1, 40), st.integers(-3, 6), st.integers(1, 3))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(AXES, min_size=1, max_size=4), st.integers(0, 40))
def test_any_box_moves_the_bytes_of_a_recount(axes, address):
    box, shape, starts, steps = zip(*axes, strict=True)
    inside = [
        [at for at in range(start, start + extent * step, step) if 0 <= at < limit]
        for extent, limit, start, step in axes
    ]
    addresses = [address + np.dot(point, dense(shape)) for point in product(*inside)]
    counts = total([load(*box, shape=shape, starts=starts, steps=steps, address=address)])
    assert counts.requested_read_bytes == len(addresses)
    assert len({at // 32 for at in addresses}) <= counts.read_bytes // 32 <= len(addresses)


SIZES = st.integers(0, 70)
INSTRUCTIONS = st.one_of(
    st.builds(
        lambda a, b: load(a, b, shape=(50, 300), address=Affine.of("r0") * 999), SIZES, SIZES
    ),
    st.builds(store, SIZES, SIZES, combiner=st.sampled_from([None, Combiner.ADD])),
    st.builds(gather, SIZES, SIZES, st.just(1000)),
    st.builds(matmul, SIZES, SIZES, SIZES),
    st.builds(negate, SIZES),
    st.builds(Wait, st.sampled_from(Queue), st.integers(0, 3), st.integers(0, 2)),
    st.builds(Layer, st.integers(0, 2)),
    st.just(Barrier()),
)
BANKED = st.fixed_dictionaries(
    {
        "dram.standard": st.sampled_from(standard_names()),
        "dram.clock": st.sampled_from(["250MHz", "940MHz", "9GHz"]),
        "dram.channels": st.integers(1, 5),
        "dram.queue_bursts": st.integers(1, 40),
        "dram.run_bursts": st.integers(1, 40),
        "dram.protect_row_hits": st.booleans(),
        "dram.starvation_limit": st.sampled_from(["0ns", "1us"]),
    }
)
CHIPS = st.fixed_dictionaries(
    {
        "cores": st.integers(1, 3),
        "queue_depth": st.integers(1, 5),
        "barrier_cycles": st.integers(0, 9),
        "dma.issue_cycles": st.integers(0, 9),
        "dma.in_flight": st.integers(64, 5000),
        "network.topology": st.sampled_from(["crossbar", "mesh"]),
        "network.chiplets": st.integers(1, 3),
        "network.link_bytes_per_cycle": st.integers(1, 300),
        "scratchpad.bytes_per_cycle": st.integers(1, 300),
    }
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(INSTRUCTIONS, max_size=20), CHIPS, BANKED | st.just({"dram.model": "ideal"}))
def test_the_accounts_balance_on_any_chip(body, chip, dram):
    config = load_config("edge", chip | dram)
    job = time_job(repeat(3, *body), config, layers=3)
    assert job == time_job(repeat(3, *body), config, layers=3)
    whole = job.total
    assert sum(layer.cycles for layer in job.layers) == whole.end_cycle - whole.start_cycle
    for counts in (whole, *job.layers):
        assert counts.read_bytes >= counts.requested_read_bytes
        for unit in counts.units.values():
            parts = [unit.busy, unit.idle, *unit.stalled.values()]
            assert min(parts) >= 0
            assert sum(parts) == counts.cycles * config.cores
    bus_seconds = (whole.read_bytes + whole.write_bytes) / config.dram.peak_bytes_per_second
    assert whole.cycles >= bus_seconds * config.clock_hz
    assert whole.cycles * config.cores * 32 * 32 >= whole.macs
