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
