from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import npucc
from npucc.compiler.frontend.ops import int8
from npucc.tools.run.options import Options
from npucc.tools.studies.single_run import time_program
from npucc.tools.workloads.named import capture_named
from npucc.tools.workloads.precision import with_dtype
from npucc.tools.workloads.request import Model
from tests.support import (
    Function,
    captured,
    check_of,
    checked_report,
    chip,
    randn,
    run_checked,
    tiny_chip,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def timed(spec, config, **options):
    program = capture_named(spec, Options(weights=False, **options)).compile(config)
    return time_program(program, config).to_dict()


def rounded(x, scale):
    return (x / scale).round().clamp(-127, 127) * scale


def per_tensor(x, example=None):
    return rounded(x, (x if example is None else example).abs().max() / 127)


def per_channel(weight):
    return rounded(weight, weight.abs().amax(list(range(1, weight.dim())), True) / 127)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 16), nn.Linear(16, 40, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_floats_round_and_sum_in_fp32(dtype):
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.GELU(), nn.Linear(6, 5)).eval()
    report = run_checked(model, randn(2, 3, 8, 8), dtype=dtype)
    assert report["accumulators"] == {dtype: "fp32"}
    assert all(parameter.dtype is torch.float32 for parameter in model.parameters())


def test_a_long_bf16_sum_does_not_stall():
    inputs = (torch.ones(2, 1000), torch.ones(1000, 2))
    program = npucc.compile(Function(torch.matmul), inputs, tiny_chip().to_dict(), dtype="bf16")
    assert torch.equal(program.run(*inputs), torch.full((2, 2), 1000, dtype=torch.bfloat16))


def test_casting_keeps_weights_tied_and_copies_nothing_needlessly():
    model = Model(Tied(), (torch.tensor([[1, 5, 7]]),))
    cast = with_dtype(model, "bf16")
    assert cast.module.head.weight is cast.module.table.weight
    assert cast.module.head.weight.dtype is torch.bfloat16
    assert cast.inputs[0].dtype is torch.int64
    assert with_dtype(model, "fp32").module is model.module
    assert len(captured(model.module, *model.inputs, dtype="bf16").graph.constants) == 1


def test_int8_is_symmetric_with_weights_per_channel_and_scales_from_the_example():
    first, second = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(6, 5)
    with torch.no_grad():
        first.weight *= torch.tensor([1, 10, 0.1, 1]).view(4, 1, 1, 1)
    example, larger = randn(2, 3, 6, 6), 2 * randn(2, 3, 6, 6, seed=1)
    model = nn.Sequential(first, nn.ReLU(), second)
    program = npucc.compile(model, (example,), tiny_chip().to_dict(), dtype="int8")
    for x in (example, larger):
        hidden = functional.conv2d(
            per_tensor(x, example), per_channel(first.weight), first.bias, 1, 1
        )
        hidden = per_tensor(hidden.relu(), first(example).relu())
        want = functional.linear(hidden, per_channel(second.weight), second.bias)
        torch.testing.assert_close(program.run(x), want, atol=1e-4, rtol=1e-4)
        assert (want - model(x)).abs().max() > 1e-3


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.vector = nn.Parameter(randn(7, 7)), nn.Parameter(randn(7))

    def forward(self, x):
        return (
            self.weight @ x,
            x @ self.vector,
            torch.addmm(self.vector, x[0], self.weight, beta=0.5, alpha=2),
            torch.einsum("bij,bkj->bik", x, x),
            (self.weight @ self.weight) @ x,
        )


def attention(**options):
    return Function(lambda *tensors: functional.scaled_dot_product_attention(*tensors, **options))


HEADS = (randn(2, 4, 5, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8, seed=1))
INT8_MODELS = {
    "products": lambda: (Products(), randn(2, 7, 7)),
    "grouped": lambda: (nn.Conv2d(4, 6, 3, 2, 1, groups=2), randn(2, 4, 7, 7)),
    "depthwise": lambda: (nn.Conv1d(4, 4, 3, dilation=2, groups=4, bias=False), randn(2, 4, 9)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), randn(2, 4, 4, 4)),
    "tied": lambda: (Tied(), torch.tensor([[1, 5, 7]])),
    "causal": lambda: (attention(is_causal=True, enable_gqa=True), *HEADS),
    "masked": lambda: (attention(), HEADS[1], *HEADS[1:], torch.ones(5, 5).tril(-1).bool()),
}


@pytest.mark.parametrize("name", INT8_MODELS)
def test_every_contraction_runs_in_int8_close_to_fp32(name):
    model, *inputs = INT8_MODELS[name]()
    source = captured(model, *inputs, dtype="int8")
    assert checked_report(source, tiny_chip())["accumulators"] == {"int8": "int32"}
    got, want = source.compile(chip()).run(*inputs), model(*inputs)
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (got, want)), strict=True):
        assert 0 < (ours - theirs).abs().max() < 0.05 * theirs.abs().max()


def deep(width=64, depth=12):
    layers = ((nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(depth))
    return nn.Sequential(*(each for layer in layers for each in layer))


def test_flipped_roundings_pass_but_a_small_dropped_bias_fails():
    model, config = deep(), chip()
    model[15].bias.data *= 0.05  # less than one int8 step of the next layer
    source = captured(model, randn(2048, 64), dtype="int8")
    check = check_of(source, source.compile(config))
    assert check.passed and check.worst.tolerance < 1e-3
    assert 10 < check.accuracy["snr_db"] < 40

    (bias,) = (value for value in source.graph.constants if value.name.endswith("15.bias"))
    constants = {**source.graph.constants, bias: lambda: np.zeros(64, np.float32)}
    without = replace(source, graph=replace(source.graph, constants=constants))
    check = check_of(source, without.compile(config))
    assert check.verdict == "failed" and check.fault.layer in ("15", "16")


def test_int8_with_a_buffer_that_changes():
    class Running(nn.Linear):
        def forward(self, x):
            self.total += super().forward(x)
            return self.total @ self.weight

    model = Running(4, 3)
    model.total = nn.Buffer(torch.ones(2, 3))
    assert run_checked(model, randn(2, 4), dtype="int8")["accumulators"] == {"int8": "int32"}
    assert torch.equal(model.total, torch.ones(2, 3))


def test_int8_weights_and_fused_activations_take_a_byte_each():
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
    report = run_checked(model, randn(256, 512), dtype="int8", config=chip())
    assert report["memory"]["weight_bytes"] < 1.1 * 2 * 512 * 512
    first = next(layer for layer in report["layers"] if layer["macs"])
    assert first["dram"]["write_bytes"] <= 256 * 512


def test_int8_without_weights_is_timed_alike():
    model, x = deep(depth=2), randn(16, 64)
    real = npucc.simulate(npucc.compile(model, (x,), "edge", dtype="int8"))
    bare = npucc.compile(model.to("meta"), (x.to("meta"),), "edge", dtype="int8")
    assert npucc.simulate(bare).cycles == real.cycles


def test_int8_refuses_what_it_cannot_scale():
    with pytest.raises(npucc.Error, match=r"finite values.*inf"):
        npucc.compile(nn.Linear(2, 2), (torch.tensor([[1.0, torch.inf]]),), dtype="int8")


def test_zeros_quantise_to_zeros():
    layer = nn.Linear(4, 3)
    layer.weight.data[1] = 0
    program = npucc.compile(layer, (torch.zeros(2, 4),), "edge", dtype="int8")
    assert torch.equal(program.run(torch.zeros(2, 4)), layer.bias.expand(2, 3))


def test_gemm_has_int8_inputs_and_exact_int32_sums():
    source = capture_named("gemm:9x3000x7", Options(dtype="int8"))
    a, b = source.metadata.example_inputs
    (sums,) = source.compile(tiny_chip()).execute([a, b]).outputs
    assert (a.dtype, b.dtype, sums.dtype) == (np.int8, np.int8, np.int32)
    assert np.array_equal(sums, a.astype(np.int64) @ b.astype(np.int64))
    wrong = check_of(source, source.compile(chip()), lambda _: [sums + (sums == sums.max())])
    assert wrong.verdict == "failed"


def test_an_int8_gemm_that_fits_reads_each_byte_once():
    ample, cramped = (
        timed("gemm:256x256x256", chip(overrides={"scratchpad.size": size}), dtype="int8")["dram"]
        for size in ("1MiB", "16KiB")
    )
    assert ample["read_bytes"] == 131_072 < cramped["read_bytes"]


def test_an_int8_convolution_does_not_read_its_padding():
    def convolve(x, weight):
        window = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
        return int8.int8_convolution(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), *window)

    x, weight = (torch.ones(shape, dtype=torch.int8) for shape in ((1, 56, 56, 64), (64, 3, 3, 64)))
    config = chip(overrides={"scratchpad.size": "16MiB"})
    report = run_checked(convolve, x, weight, config=config)
    assert report["dram"]["read_bytes"] - weight.numel() == 200_704


def test_halving_the_element_size_halves_a_large_gemms_minimum_traffic():
    config = chip("tpuv3-core", {"scratchpad.size": "256MiB"})
    fp32, bf16, int8 = (
        timed("gemm:2048x2048x2048", config, dtype=dtype)["dram"]
        for dtype in ("fp32", "bf16", "int8")
    )
    assert fp32["read_bytes"] == 2 * bf16["read_bytes"] == 4 * int8["read_bytes"] == 2 * 4 * 2048**2
    assert fp32["write_bytes"] == 2 * bf16["write_bytes"] == 4 * 2048**2


def test_the_array_rate_follows_the_dtype():
    config = chip(overrides={"array.rates.int8": 4, "dram.model": "ideal"})
    slow, fast = (timed("gemm:1024x1024x1024", config, dtype=d) for d in ("bf16", "int8"))
    assert 3.5 < slow["cycles"] / fast["cycles"] < 4.1


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_a_dtype_that_the_chip_lacks_is_refused_by_name(cli, dtype):
    outcome = cli("run", "gemm:16x16x16", "--dtype", dtype, "--set", f"array.rates.{dtype}=null")
    assert outcome.status == 2
    assert f"cannot multiply {dtype}" in outcome.err
