"""Random shapes on random small machines: values, rooflines, counts and repeatability."""

from math import prod

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from npucc.tools.studies.single_run import time_program
from tests.support import captured, chips, randn

sizes = st.sampled_from([1, 2, 3, 5, 7, 8, 13, 16, 23, 31])
small_sizes = st.sampled_from([1, 2, 3, 5])
several_chips = st.lists(chips, min_size=3, max_size=3)  # exporting costs more than compiling


def check_everything(function, inputs, configs, macs):
    source = captured(function, *inputs)
    arrays = source.metadata.example_inputs
    for config in configs:
        program = source.compile(config)
        execution = program.execute(arrays)
        report = time_program(program, config, arrays, source.value_check(program)).to_dict()
        assert report["check"]["passed"], report["check"]
        assert report["macs"] == execution.macs == macs
        assert report["dram"]["requested_bytes"] == execution.requested_bytes

        array = config.array
        assert report["cycles"] >= macs / (config.cores * array.rows * array.cols * array.count)
        bus_bytes = report["dram"]["read_bytes"] + report["dram"]["write_bytes"]
        assert bus_bytes >= sum(output.nbytes for output in execution.outputs)
        assert report["seconds"] >= bus_bytes / config.dram.peak_bytes_per_second
        assert sum(layer["cycles"] for layer in report["layers"]) == report["cycles"]
        for unit in report["units"].values():
            parts = [unit["busy"], unit["idle"], *unit["stalled"].values()]
            assert min(parts) >= 0
            assert sum(parts) == report["cycles"] * config.cores

        program = source.compile(config)
        again = time_program(program, config, arrays, source.value_check(program)).to_dict()
        assert again | {"host": None} == report | {"host": None}


@settings(max_examples=15)
@given(small_sizes, sizes, sizes, sizes, st.booleans(), st.booleans(), several_chips)
def test_gemm_with_an_epilogue(batch, m, k, n, transpose_lhs, transpose_rhs, configs):
    def function(lhs, rhs, bias):
        return torch.relu(
            (lhs.mT if transpose_lhs else lhs) @ (rhs.T if transpose_rhs else rhs) + bias
        )

    lhs = randn(batch, k, m) if transpose_lhs else randn(batch, m, k)
    rhs = randn(n, k, seed=1) if transpose_rhs else randn(k, n, seed=1)
    check_everything(function, (lhs, rhs, randn(n)), configs, batch * m * k * n)


@settings(max_examples=15)
@given(
    st.tuples(small_sizes, small_sizes, small_sizes, st.sampled_from([1, 1, 3])),
    st.tuples(st.integers(5, 17), st.integers(5, 17)),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.tuples(st.integers(1, 3), st.integers(0, 2), st.integers(1, 2)),
    several_chips,
)
def test_convolution(counts, image, taps, geometry, configs):
    batch, inputs, outputs, groups = counts
    layer = torch.nn.Conv2d(inputs * groups, outputs * groups, taps, *geometry, groups=groups)
    layer.weight.data, layer.bias.data = randn(*layer.weight.shape), randn(outputs * groups)
    x = randn(batch, inputs * groups, *image)
    check_everything(layer, (x,), configs, layer(x).numel() * inputs * prod(taps))


@settings(max_examples=10)
@given(small_sizes, sizes, sizes, small_sizes, st.booleans(), several_chips)
def test_attention(heads, queries, keys, width, has_mask, configs):
    def function(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask if has_mask else None)

    inputs = [randn(1, heads, n, width, seed=i) for i, n in enumerate((queries, keys, keys))]
    macs = 2 * heads * queries * keys * width
    check_everything(function, (*inputs, randn(queries, keys) > -0.5), configs, macs)


VECTOR_CHAINS = [
    lambda x, y: torch.softmax(x * y, 1) + x,
    lambda x, y: F.layer_norm(x.transpose(0, 2), x.shape[:1]).contiguous(),
    lambda x, y: (x - y).sum((0, 2)) / x.amax((0, 2)).exp(),
    lambda x, y: F.max_pool2d(F.gelu(x), 3, 2, 1) * 2,
    lambda x, y: F.avg_pool2d(x + y, 2, 1, 1, count_include_pad=False),
    lambda x, y: torch.cat([x.flip(1), y.expand_as(x)], 2).permute(2, 0, 1).reshape(-1),
    lambda x, y: F.pad(torch.sigmoid(x), (1, 2, 2, 0), value=3.0)[:, ::2],
]


@settings(max_examples=20)
@given(st.sampled_from(VECTOR_CHAINS), sizes, sizes, sizes, several_chips)
def test_vector_work(function, a, b, c, configs):
    check_everything(function, (randn(a, b, c), randn(c)), configs, macs=0)
