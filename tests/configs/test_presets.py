import re
from pathlib import Path

import pytest

from npucc import Error
from npucc.configs.load import load_config, preset_names


@pytest.mark.parametrize(
    ("name", "tflops", "gb_per_s"),
    [
        ("tpuv2", 46, 716),
        ("tpuv3", 123, 963),
        ("tpuv4", 275, 1230),
        ("tpuv5e", 197, 819),
        ("tpuv6e", 918, 1638),
        ("tpuv5p", 459, 2765),
        ("tpu7x", 2307, 7380),
        ("trainium2", 632, 2900),
        ("wormhole", 131, 288),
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
    page = (Path(__file__).parents[2] / "docs/reference/energy.md").read_text(encoding="utf-8")
    measured = next(line for line in page.splitlines() if "least, mean, most" in line)
    config = load_config("tpuv4")
    assert config.cores * config.energy.static_per_core == pytest.approx(90, rel=0.2)
    assert measured.endswith("| 121, 170, 192 |")


def test_a_fitted_key_is_marked_until_it_is_set():
    def fitted(*source):
        marks = load_config(*source).fitted
        return marks and [key for key in marks.keys if not key.startswith("xla.")]

    assert fitted("tpuv6e", {"cores": 2}) == ["launch_cycles", "array.efficiency"]
    assert fitted(load_config("tpuv6e"), {"array.efficiency": 0.9}) == ["launch_cycles"]
    assert fitted({"extends": "tpuv6e", "launch_cycles": 5}) == ["array.efficiency"]
    assert fitted({"extends": "edge", "clock": "2GHz", "fitted.keys": "Clock"}) == ["clock"]
    assert fitted("tpuv5e") is fitted("edge") is None
    with pytest.raises(Error, match="names 'clokc', which is no key"):
        load_config("edge", {"fitted.keys": "clokc"})


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_marks_each_value_that_its_comments_call_fitted(name):
    text = (Path(__file__).parents[2] / f"configs/presets/{name}.yaml").read_text(encoding="utf-8")
    marks = load_config(name).fitted
    marked = {key.rpartition(".")[2] for key in marks.keys} if marks else set()
    assert set(re.findall(r"(\w+): \S+ +# fitted", text)) <= marked
