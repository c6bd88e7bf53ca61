"""Small inputs that other simulators have got wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npucc
from npucc.ir import isa
from tests.support import Function, captured, checked_report, chip, randn, run_checked, tiny_chip


def outputs(function, *inputs, overrides=None):
    return npucc.compile(Function(function), inputs, "edge", overrides).run(*inputs)


@pytest.mark.parametrize("shape", [(64, 128), (3, 130)])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_negative_inputs(shape, axis):
    x = -100 - randn(*shape).abs() * 10
    result = outputs(lambda x: x.softmax(axis), x, overrides={"scratchpad.size": "4KiB"})
    torch.testing.assert_close(result, x.softmax(axis))
    torch.testing.assert_close(result.sum(axis), torch.ones(shape[1 - axis]))


def test_two_halves_of_one_tensor():
    assert outputs(lambda x: x[:38] + x[38:], torch.arange(76)).tolist() == list(range(38, 113, 2))


def test_bias_is_added_once_when_k_is_split(tmp_path):
    layer = torch.nn.Linear(256, 256)
    layer.weight.data.fill_(1), layer.bias.data.fill_(1)
    (mapping := tmp_path / "mapping.yaml").write_text("layers: [{name: '0', tiles: {k: 64}}]")
    module = torch.nn.Sequential(layer)
    program = npucc.compile(module, (torch.ones(256, 256),), "edge", mapping=mapping)
    (matmul,) = (each for each in program.binary.code if isinstance(each, isa.Matmul))
    assert matmul.extents[matmul.roles.index(isa.Role.K)].constant == 256 / 4
    assert (program.run(torch.ones(256, 256)) == 257).all()


def test_bf16_sums_in_fp32():
    ones = torch.ones(2, 1000, dtype=torch.bfloat16)
    result = outputs(torch.matmul, ones, ones.T.contiguous(), overrides={"scratchpad.size": "1KiB"})
    assert result.dtype is torch.bfloat16
    assert (result == 1000).all()


def test_a_long_sum_down_a_column_keeps_its_precision():
    x = torch.full((20_000, 4), 0.1)
    torch.testing.assert_close(outputs(lambda x: x.sum(0), x), x.sum(0), atol=0, rtol=5e-7)


def test_integers_compare_to_bools():
    result = outputs(lambda ids: ids[:, None] == torch.arange(3), torch.tensor([2, 0]))
    assert result.dtype is torch.bool
    assert result.tolist() == [[False, False, True], [True, False, False]]


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda base, edges, ids: base.scatter_add(0, ids[:, None].expand(3, 2), edges),
        lambda base, edges, ids: base.index_add(0, ids, edges),
    ],
)
def test_three_edges_into_one_node(function, cores):
    edges = torch.tensor([[1.0, 10], [2, 20], [4, 40]])
    ids = torch.zeros(3, dtype=torch.int64)
    result = outputs(function, torch.zeros(2, 2), edges, ids, overrides={"cores": cores})
    assert result.tolist() == [[7, 70], [0, 0]]


def test_shrinking_the_scratchpad_ends_in_a_named_error():
    source = captured(lambda a, b: (a @ b).softmax(-1), randn(2, 9, 6), randn(2, 6, 20))
    size_bytes = 16384
    with pytest.raises(npucc.Error, match=r"matmul.*need 192 bytes and 128 are available"):
        while True:
            report = checked_report(source, tiny_chip(scratchpad__size=size_bytes))
            assert report["memory"]["scratchpad_bytes"] <= size_bytes
            size_bytes //= 2


@pytest.mark.parametrize("size", [8, 512])
def test_any_core_count_gives_the_same_values_and_macs(size):
    # Small integers sum exactly in any order.
    a, b = (randn(size, size, seed=seed).round() for seed in (0, 1))
    source = captured(torch.matmul, a, b)
    for cores in (1, 3, 16, 32):
        program = source.compile(chip("tpuv3-core", {"cores": cores}))
        assert torch.equal(program.run(a, b), a @ b)
        assert npucc.simulate(program).to_dict()["macs"] == size**3


def test_padded_taps_count_as_macs():
    assert run_checked(torch.nn.Conv2d(3, 8, 3, padding=1), randn(1, 3, 8, 8))["macs"] == 13_824


def test_busy_time_and_utilization_differ_in_resnets_first_convolution():
    layer = torch.nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    report = run_checked(layer, randn(1, 3, 224, 224), config=chip("tpuv3-core"))
    assert report["macs"] == 118_013_952
    assert report["mac_utilization"] == 118_013_952 / (2 * 128 * 128 * report["cycles"])
    assert report["busy"]["matrix"] > 1.5 * report["mac_utilization"]


@pytest.mark.parametrize("config", ["tpuv3-core", "edge"])
def test_linear_reads_its_weights_once(config):
    report = run_checked(torch.nn.Linear(256, 256), randn(8, 256), config=chip(config))
    assert report["macs"] == 524_288
    assert report["dram"]["read_bytes"] == 4 * (256 * 256 + 256 + 8 * 256)


def test_one_row_leaves_the_array_nearly_idle():
    report = run_checked(torch.matmul, randn(1, 768), randn(768, 256), config=chip("tpuv3-core"))
    assert 0 < report["mac_utilization"] < 0.01


@pytest.mark.parametrize("function", [F.relu, lambda x: F.max_pool2d(x, 2)])
def test_nothing_is_free(function):
    report = run_checked(function, randn(1, 4, 8, 8), config=chip("tpuv3-core"))
    assert report["units"]["vector"]["busy"] > 0


@pytest.mark.parametrize("config", ["tpuv3-core", "edge"])
def test_operands_that_fit_are_read_once(config):
    a, b = ((randn(256, 256, seed=seed) * 30).to(torch.int8) for seed in (0, 1))
    source = captured(torch._int_mm, a, b)
    ample, cramped = (
        checked_report(source, chip(config, {"scratchpad.size": size}))["dram"]["read_bytes"]
        for size in ("1MiB", "16KiB")
    )
    assert ample == 131_072 < cramped


@pytest.mark.parametrize("config", ["tpuv3-core", "edge"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_padding_and_overlaps_are_not_read(config, layout):
    layer = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False)
    x = randn(1, 64, 56, 56).contiguous(memory_format=layout)
    dram = run_checked(layer, x, config=chip(config, {"scratchpad.size": "16MiB"}))["dram"]
    assert dram["requested_bytes"] == 4 * (200_704 + layer.weight.numel() + 200_704)


def test_a_huge_gemm_stays_small_without_weights(cli, tmp_path):
    options = ("--no-weights", "--set", "array.count=1")
    assert cli("compile", "gemm:16384x16384x16384", "-o", "big.npu", *options).status == 0
    assert (tmp_path / "big.npu").stat().st_size < 100_000
    report = npucc.simulate(npucc.load("big.npu")).to_dict()
    assert report["macs"] == 2**42
    assert report["cycles"] >= 268_435_456


def test_a_large_gemm_keeps_the_arrays_busy():
    inputs = (torch.empty(2048, 2048, device="meta"), torch.empty(2048, 2048, device="meta"))
    report = npucc.simulate(npucc.compile(Function(torch.matmul), inputs)).to_dict()
    assert report["mac_utilization"] >= 0.8


def test_a_model_larger_than_dram_is_refused():
    with pytest.raises(npucc.Error, match=r"needs 1,\d\d\d,\d\d\d bytes of DRAM.* has 524,288"):
        npucc.compile(
            torch.nn.Linear(512, 512), (randn(1, 512),), "edge", {"dram.capacity": "512KiB"}
        )


def test_an_index_out_of_range_is_an_error():
    program = npucc.compile(torch.nn.Embedding(10, 4), (torch.tensor([1, 2]),), "edge")
    for index in (10, -1):
        with pytest.raises(npucc.Error, match=rf"index {index} is outside 0\.\.9"):
            program.run(torch.tensor([1, index]))


def test_gathers_are_timed_from_the_real_indices():
    table = torch.nn.Embedding(20_000, 16)
    spread = torch.from_numpy(np.random.default_rng(0).integers(0, 20_000, 2048))
    same, scattered = (
        npucc.simulate(npucc.compile(table, (ids,), "edge")).to_dict()
        for ids in (torch.arange(2048), spread)
    )
    assert same["indices"] == "real"
    assert same["cycles"] < scattered["cycles"]
