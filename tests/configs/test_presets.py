from pathlib import Path

import pytest

from npucc.configs.load import load_config


@pytest.mark.parametrize(
    ("name", "tflops", "gb_per_s"),
    [
        ("tpuv2", 46, 716),
        ("tpuv3", 123, 963),
        ("tpuv4", 275, 1230),
        ("tpuv5e", 197, 819),
        ("tpuv6e", 918, 1638),
    ],
)
def test_peak_rates_are_those_of_the_sources(name, tflops, gb_per_s):
    config = load_config(name)
    array = config.array
    macs = config.cores * array.count * array.rows * array.cols * array.rates["bf16"]
    assert 2 * macs * config.clock_hz / 1e12 == pytest.approx(tflops, rel=0.005)
    assert config.dram.peak_bytes_per_second / 1e9 == pytest.approx(gb_per_s, rel=0.005)


@pytest.mark.parametrize(
    ("name", "gib"), [("tpuv2", 16), ("tpuv3", 32), ("tpuv4", 32), ("tpuv5e", 16), ("tpuv6e", 32)]
)
def test_capacities_are_binary_gigabytes(name, gib):
    assert load_config(name).dram.capacity_bytes == gib * 2**30


def test_the_manual_does_not_take_tpu_v4s_idle_power_for_its_least():
    page = (Path(__file__).parents[2] / "docs/energy.md").read_text(encoding="utf-8")
    measured = next(line for line in page.splitlines() if "least, mean, most" in line)
    config = load_config("tpuv4")
    assert config.cores * config.energy.static_per_core == 90
    assert measured.endswith("| 121, 170, 192 |")
