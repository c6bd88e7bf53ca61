import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npucc.configs.units import BANDWIDTH, DURATION, FREQUENCY, SIZE


@pytest.mark.parametrize(
    ("dimension", "text", "value", "written"),
    [
        (FREQUENCY, "940MHz", 940e6, "940MHz"),
        (FREQUENCY, "1.05 ghz", 1.05e9, "1.05GHz"),
        (FREQUENCY, "1e9", 1e9, "1GHz"),
        (SIZE, "16 MiB", 2**24, "16MiB"),
        (SIZE, "0.5kB", 500, "500B"),
        (SIZE, 32e9, 32 * 10**9, "32GB"),
        (BANDWIDTH, "100Gb/s", 12.5e9, "12.5GB/s"),
        (BANDWIDTH, "12.5GB/s", 12.5e9, "12.5GB/s"),
        (DURATION, "5ms", 0.005, "5ms"),
        (DURATION, 0, 0, "0s"),
    ],
)
def test_quantities_are_read_and_written(dimension, text, value, written):
    assert dimension.parse(text) == value
    assert dimension.format(value) == written


@pytest.mark.parametrize(
    ("dimension", "text", "cause"),
    [
        (SIZE, "16mb", "ambiguous"),
        (BANDWIDTH, "100gb/s", "ambiguous"),
        (FREQUENCY, "1,5GHz", "comma"),
        (SIZE, "16MHz", "not a unit of size"),
        (SIZE, "0.3KiB", "whole number"),
        (SIZE, True, "expected a size"),
        (FREQUENCY, float("nan"), "expected a frequency"),
        (FREQUENCY, "1e999", "too large"),
    ],
)
def test_bad_quantities_are_refused_with_the_cause(dimension, text, cause):
    with pytest.raises(ValueError, match=cause):
        dimension.parse(text)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**60), st.floats(1e-15, 1e18))
def test_writing_is_exact(size, number):
    assert SIZE.parse(SIZE.format(size)) == size
    for dimension in (FREQUENCY, BANDWIDTH, DURATION):
        assert dimension.parse(dimension.format(number)) == number
