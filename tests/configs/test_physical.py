"""Area and energy follow the design, unless the config fixes them."""

import json
from pathlib import Path

import pytest

import npucc
from npucc.configs.load import dump_config, load_config, preset_names
from npucc.configs.physical import area_by_part_mm2, why_unbuildable

GEMM = ("gemm:256x256x256", "-c", "edge", "--no-weights", "--json", "-")
BASE = {"cores": 16, "shared_memory.size": "4MiB"}


def mm2(config):
    return sum(area_by_part_mm2(config, config.area).values())


@pytest.mark.parametrize(
    "change",
    [
        {"array.rates.int8": 2},
        {"array.rates.fp32": 16},
        {"scratchpad.size": "4MiB"},
        {"scratchpad.bytes_per_cycle": 1024},
        {"shared_memory.bytes_per_cycle": 4096},
        {"dram.clock": "1600MHz"},
        {"dram.standard": "ddr4"},
        {"technology.node_nm": 12},
    ],
    ids=str,
)
def test_more_hardware_takes_more_area_and_idle_power(change):
    before, after = load_config("edge", BASE), load_config("edge", BASE | change)
    assert mm2(after) > mm2(before)
    assert after.energy.static_per_core > before.energy.static_per_core


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"clock": "1.1GHz"}, "vector_op"),
        ({"technology.volts": 0.7}, "vector_op"),
        ({"technology.node_nm": 12}, "vector_op"),
        ({"technology.static_per_mm2": "1W"}, "static_per_core"),
        ({"scratchpad.size": "4MiB"}, "scratchpad_byte"),
        ({"shared_memory.size": "8MiB"}, "shared_byte"),
        ({"network.topology": "mesh"}, "network_byte"),
        ({"dram.standard": "ddr4"}, "dram_bit"),
        ({"dram.standard": "ddr4"}, "dram_activation"),
    ],
    ids=str,
)
def test_an_event_costs_more_on_a_costlier_design(change, key):
    before, after = load_config("edge", BASE), load_config("edge", BASE | change)
    assert getattr(after.energy, key) > getattr(before.energy, key)


def test_energy_goes_with_the_square_of_the_voltage_that_the_clock_needs():
    mac = load_config("tpuv4", {"clock": "2GHz"}).energy.mac
    assert mac.bf16 == pytest.approx(0.59e-12 * (0.73 / 0.54) ** 2, rel=1e-3, abs=0)


def test_a_given_constant_wins_and_its_neighbours_still_follow():
    given = load_config("edge", {"energy.mac.int8": "3pJ", "area.pe_mm2": 1})
    quicker = load_config(given, {"clock": "2GHz", "array.rates.fp32": 4})
    assert (quicker.energy.mac.int8, quicker.area.pe_mm2) == (3e-12, 1)
    assert quicker.energy.mac.bf16 > 1.5 * given.energy.mac.bf16


def test_a_printed_config_fixes_them_and_says_so(tmp_path):
    (tmp_path / "chip.yaml").write_text(text := dump_config(load_config("edge")))
    assert "Delete one to have it follow the design.\nenergy:" in text
    with pytest.raises(npucc.Error, match=r"'technology\.node_nm' has no effect"):
        load_config(tmp_path / "chip.yaml", {"technology.node_nm": 3})
    freed = {"technology.node_nm": 3, "energy": "null", "area": "null"}
    assert load_config(tmp_path / "chip.yaml", freed) == load_config("edge", freed)


def test_a_binary_timed_at_another_clock_pays_for_it(cli):
    assert cli("compile", *GEMM[:4], "-o", "gemm.npu").status == 0
    slow, fast = (
        json.loads(cli("sim", "gemm.npu", "--set", f"clock={clock}", "--json", "-").out)["energy"]
        for clock in ("1GHz", "4GHz")
    )
    assert fast["mac_joules"] / slow["mac_joules"] == pytest.approx((1.13 / 0.53) ** 2, rel=1e-2)
    assert fast["total_joules"] > slow["total_joules"]


@pytest.mark.parametrize(
    ("change", "watts", "reason"),
    [
        ({"cores": 512}, 0, "exceeds the largest"),
        ({"clock": "4GHz"}, 0, "its clock needs 1.13 V"),
        ({"technology.volts": 0.45}, 0, "at most 0.45 V"),
        ({}, 20, "liquid cooling"),
    ],
)
def test_what_cannot_be_built_is_named(change, watts, reason):
    assert reason in why_unbuildable(load_config("edge", change), watts)


def test_presets_and_chiplets_can_be_built():
    assert not any(why_unbuildable(load_config(name), 1) for name in preset_names())
    assert not why_unbuildable(load_config("edge", {"cores": 512, "network.chiplets": 4}), 1)


def test_runs_and_sweeps_warn_of_it(cli):
    (warning,) = json.loads(cli("run", *GEMM, "--set", "clock=4GHz").out)["warnings"]
    assert warning.startswith("This chip could hardly be built: its clock needs")
    cli("sweep", *GEMM[:3], "--vary", "clock=1GHz,4GHz", "--json", "sweep.json")
    (warning,) = json.loads(Path("sweep.json").read_text())["warnings"]
    assert warning.startswith("1 of the rows") and "clock 4GHz" in warning
