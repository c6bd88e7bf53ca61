"""The banked model against theory, against its own burst-by-burst mode, and against Ramulator."""

from statistics import fmean

import numpy as np
import pytest

from npucc.backend_sim.dram.address import locate
from npucc.backend_sim.dram.replay import replay
from npucc.backend_sim.dram.state import new_memory
from npucc.configs.dram import device_names, load_device
from npucc.configs.dram_standard import standard_names
from npucc.configs.load import load_config
from npucc.errors import Error
from npucc.tools.studies.validation.dram import cases
from npucc.tools.studies.validation.measurements import DATA

MIB = 2**20
DDR4 = load_device("ddr4_3200")
DDR4_ROW_STRIDE = 128 * 1024  # to the next row of the same bank


def chip_dram(preset="tpuv3-core", **keys):
    return load_config(preset, {f"dram.{key}": value for key, value in keys.items()}).dram


def share_of_peak(accesses, dram):
    result = replay(accesses, dram)
    return result.requested_bytes / result.seconds / dram.peak_bytes_per_second


def tiles(row_bytes, pitch_bytes, total_bytes=4 * MIB, rows=512):
    per_band = pitch_bytes // row_bytes
    return [
        (
            False,
            (tile // per_band * rows + row) * pitch_bytes + tile % per_band * row_bytes,
            row_bytes,
        )
        for tile in range(total_bytes // (rows * row_bytes))
        for row in range(rows)
    ]


def copy(block_bytes, total_bytes=4 * MIB):
    offsets = range(0, total_bytes, block_bytes)
    return [(bool(side), side * 77 * MIB + at, block_bytes) for at in offsets for side in (0, 1)]


def test_ramulator_cases():
    errors = [abs(case.simulate() / case.reference - 1) for case in cases(DATA)]
    assert len(errors) == 37
    assert fmean(errors) < 0.04
    assert max(errors) < 0.25


@pytest.mark.parametrize("name", device_names())
def test_one_read_takes_an_activate_and_a_column_access(name):
    dram = load_device(name)
    result = replay([(False, 0, 1)], dram)
    assert result.cycles == 1 + dram.timing.rcd_read + dram.timing.cl + dram.device.burst_cycles
    assert (result.read_bytes, result.activations, result.row_hits) == (dram.burst_bytes, 1, 0)


def test_rows_of_one_bank_follow_a_row_cycle_apart():
    one, hundred = (
        replay([(False, row * DDR4_ROW_STRIDE, 64) for row in range(n)], DDR4) for n in (1, 100)
    )
    assert hundred.cycles - one.cycles == 99 * (DDR4.timing.ras + DDR4.timing.rp)


def test_four_activates_fit_a_window():
    banks = [group * 64 + bank * 32 * 1024 for bank in range(4) for group in range(4)]
    one, thirteen = (replay([(False, at, 64) for at in banks[:n]], DDR4) for n in (1, 13))
    assert thirteen.cycles - one.cycles == 3 * DDR4.timing.faw


def test_one_bank_group_fills_half_the_bus():
    stock = load_device("ddr4_3200_stockmap")
    extra = [
        replay([(False, 0, 8192)], d).cycles - replay([(False, 0, 64)], d).cycles
        for d in (DDR4, stock)
    ]
    assert extra == [127 * 4, 127 * 8]


def test_a_write_after_a_read_waits_for_the_bus_to_turn():
    timing = DDR4.timing
    cycles = replay([(False, 0, 64), (True, 256, 64)], DDR4).cycles
    assert cycles == 1 + timing.rcd_read + timing.rtw + timing.cwl + 4


def test_the_queue_reorders_to_hit_open_rows():
    accesses = [(False, i % 2 * DDR4_ROW_STRIDE + i // 2 * 256, 64) for i in range(16)]
    assert replay(accesses, DDR4).activations == 2
    assert replay(accesses, DDR4.model_copy(update={"queue_bursts": 1})).activations == 16


@pytest.mark.parametrize("standard", standard_names())
@pytest.mark.parametrize("channels", [1, 3, 16])
def test_a_stream_loses_only_its_refreshes(standard, channels):
    dram = chip_dram(standard=standard, channels=channels, clock=None, interleave=512)
    bound = 1 - dram.timing.rfc / dram.timing.refi
    assert bound - 0.03 < share_of_peak([(False, 0, channels * 2 * MIB)], dram) < bound + 0.005


def test_the_clock_scales_the_bus_but_not_the_cells():
    slow, fast = chip_dram(clock="1GHz"), chip_dram(clock="2GHz")
    assert fast.peak_bytes_per_second == 2 * slow.peak_bytes_per_second == 1024e9
    assert fast.timing.ras == 2 * slow.timing.ras


@pytest.mark.parametrize("preset", ["tpuv3-core", "edge"])
@pytest.mark.parametrize("row_bytes", [256, 512, 2048])
@pytest.mark.parametrize("pitch_bytes", [2048, 8192, 32768, 131072])
def test_presets_keep_power_of_two_pitches_near_peak(preset, row_bytes, pitch_bytes):
    assert share_of_peak(tiles(row_bytes, pitch_bytes), chip_dram(preset)) > 0.9


@pytest.mark.parametrize("key", ["hash_channels", "hash_banks"])
def test_without_hashing_they_collapse(key):
    assert share_of_peak(tiles(256, 2**19), chip_dram(**{key: False})) < 0.5


@pytest.mark.parametrize("preset", ["tpuv3-core", "edge"])
@pytest.mark.parametrize("accesses", [[(True, 5, 4 * MIB)], tiles(512, 3072), copy(65536)])
def test_runs_agree_with_single_bursts(preset, accesses):
    fast, reference = (replay(accesses, chip_dram(preset, run_bursts=n)) for n in (32, 1))
    assert fast.cycles == pytest.approx(reference.cycles, rel=0.02)
    assert (fast.read_bytes, fast.write_bytes) == (reference.read_bytes, reference.write_bytes)


@pytest.mark.parametrize(
    "change",
    [
        {"address_map": "column-bank-bank_group-channel-row"},
        {"interleave": 64},
        {"queue_bursts": 16},
        {"run_bursts": 1},
        {"write_high": 0.3},
        {"write_low": 0.5},
        {"protect_row_hits": False},
        {"starvation_limit": "10ns"},
    ],
    ids=str,
)
def test_each_key_takes_effect(change):
    random = np.random.default_rng(0)
    accesses = [(random.random() < 0.4, 256 * random.integers(8192), 512) for _ in range(4000)]
    assert replay(accesses, chip_dram(**change)).cycles != replay(accesses, chip_dram()).cycles


@pytest.mark.parametrize("channels", [1, 3, 4, 6])
@pytest.mark.parametrize(
    "order", ["channel-bank_group-column-bank-row", "bank-column-channel-bank_group-row"]
)
def test_the_map_fills_every_row_exactly(channels, order):
    dram = chip_dram(channels=channels, address_map=order)
    device = new_memory(dram, requests=1, ideal_clock_hz=1).device[0]
    rows = channels * 16 * 4
    places = [locate(device, address) for address in range(0, rows * 2048, 1024)]
    distinct, counts = np.unique(places, axis=0, return_counts=True)
    assert (len(distinct), set(counts)) == (rows, {2})


def test_the_bus_carries_whole_bursts():
    result = replay([(False, 0, 131072), (True, 63, 2)], DDR4)
    assert (result.requested_bytes, result.read_bytes, result.write_bytes) == (131074, 131072, 128)
    assert result.row_hits + result.activations == 2050
    assert replay([], DDR4).cycles == 0


@pytest.mark.parametrize(
    "access", [(0, -1, 1), (0, 0, 0), (0, 2**33 - 1, 2), (0, 2**70, 1), (0, 0)]
)
def test_bad_accesses_are_refused(access):
    with pytest.raises(Error, match="ccess"):
        replay([(False, 0, 64), access], DDR4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"standard": "hbm9"}, "dram.standard.*hbm2"),
        ({"address_map": "row-bank"}, "dram.address_map.*each field once"),
        ({"interleave": 96}, "interleave.*power of two"),
        ({"interleave": "4KiB"}, "interleave.*one row"),
        ({"clock": "1MHz"}, "at least 62.5MHz"),
        ({"write_low": 0.9}, "less than write_high"),
        ({"model": "ideal", "queue_bursts": 8}, "queue_bursts.*no effect"),
    ],
)
def test_bad_settings_are_refused(keys, message):
    with pytest.raises(Error, match=message):
        chip_dram(**keys)


def test_an_unknown_device_gets_a_suggestion():
    with pytest.raises(Error, match="Did you mean 'ddr4_3200'"):
        load_device("ddr4-3200")
