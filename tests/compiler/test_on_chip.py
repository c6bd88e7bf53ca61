"""Layers that could spill a temporary to DRAM keep it on chip, and their values stay right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Function, captured, checked_report, chip, randn, tiny_chip

SMALL = chip("edge", {"scratchpad.size": "64KiB"})


@pytest.fixture(params=["small", pytest.param("also odd", marks=pytest.mark.long)])
def run(request):
    """A function that checks a model's values, and returns its report on a small chip."""

    def checked(model, *inputs, **options):
        source = captured(model, *inputs, **options)
        if request.param == "also odd":
            checked_report(source, tiny_chip(scratchpad__size="16KiB"))
        return checked_report(source, SMALL)

    return checked


def moved_bytes(report):
    return report["dram"]["read_bytes"] + report["dram"]["write_bytes"]


def rotate_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return x * cos + torch.stack([-odd, even], -1).flatten(-2) * sin


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def multiply_as_complex(x, cos, sin):
    (real, imaginary), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos[..., :32], sin[..., :32]
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


@pytest.mark.parametrize("rotate", [rotate_pairs, rotate_halves, multiply_as_complex])
def test_a_rotary_embedding_reads_and_writes_once(run, rotate):
    x, cos, sin = randn(30, 8, 64), randn(30, 1, 64), randn(30, 1, 64, seed=1)
    report = run(rotate, x, cos, sin)
    assert len(report["layers"]) == 1
    assert moved_bytes(report) < 1.1 * (2 * x.nbytes + cos.nbytes + sin.nbytes)


@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_pieces_are_interleaved_on_chip(run, count):
    pieces = [randn(20, 64, seed=n).to(torch.float16 if n % 2 else None) for n in range(count)]
    report = run(lambda *pieces: torch.stack(pieces, -1), *pieces)
    assert report["dram"]["write_bytes"] == count * 20 * 64 * 4


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("codes", torch.randint(256, (96, 64), generator=generator).byte())

    def forward(self, x):
        weight = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1)
        return F.linear(x, weight.to(x.dtype) - 8)


def test_packed_weights_are_unpacked_on_chip(run):
    report = run(Packed(), randn(1, 128))
    assert report["memory"]["weight_bytes"] < 1.1 * 96 * 64
    assert report["dram"]["write_bytes"] == 96 * 4


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_bag_of_embeddings_writes_only_its_sums(run, mode, is_ragged):
    ids = torch.randint(5000, (12, 20), generator=torch.Generator().manual_seed(0))
    inputs = (ids.flatten(), torch.arange(12) ** 2) if is_ragged else (ids,)
    report = run(nn.EmbeddingBag(5000, 64, mode=mode), *inputs, gather_scatter=("dma",))
    assert report["dram"]["write_bytes"] < 2 * 12 * 64 * 4
    assert is_ragged or len(report["layers"]) == 1


def test_a_concatenation_stays_on_chip(run):
    def join(x):
        return torch.cat([x[:, :90].exp(), x.sin()], 1).softmax(1)

    assert run(join, randn(16, 166))["dram"]["write_bytes"] == 16 * 256 * 4


def test_a_mask_of_rows_scatters_whole_rows(run):
    x, source = randn(2, 40, 128), randn(40, 128)
    mask = (torch.arange(80) % 3 == 0).view(2, 40, 1)
    report = run(lambda x, mask, source: x.masked_scatter(mask, source), x, mask, source)
    assert moved_bytes(report) < 3.2 * x.nbytes


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_top_k_are_those_of_a_stable_sort(largest, axis):
    x = (randn(3, 9001) * 2).round()
    x[1], x[2, ::700] = torch.nan, torch.nan
    x[1, [8000, 40, 9000]] = torch.tensor([torch.inf, -torch.inf, 1.0])
    x = x.movedim(1, axis).contiguous()
    source = captured(lambda x: x.topk(6, axis, largest), x)
    values, places = source.compile(SMALL).run(x)
    want = x.sort(dim=axis, descending=largest, stable=True)
    assert torch.equal(places, want.indices.narrow(axis, 0, 6))
    torch.testing.assert_close(values, want.values.narrow(axis, 0, 6), equal_nan=True)


def test_the_top_k_of_a_long_row_are_found_in_one_pass(run):
    x = randn(2, 32768)
    assert run(lambda x: x.topk(20), x)["dram"]["read_bytes"] < 1.3 * x.nbytes


class Loss(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = Function(function)
        self.tensors = nn.ParameterList(randn(*shape, seed=n) for n, shape in enumerate(shapes))

    def forward(self, *inputs):
        return self.function(*self.tensors, *inputs)


@pytest.mark.parametrize(("is_causal", "key_heads"), [(False, 2), (True, 2), (True, 1)])
def test_attention_trains_without_storing_its_scores(run, is_causal, key_heads):
    def loss(*operands):
        attend = F.scaled_dot_product_attention
        return attend(*operands, is_causal=is_causal, enable_gqa=True).square().sum()

    model = Loss(loss, (1, 2, 300, 8), *[(1, key_heads, 300, 8)] * 2)
    report, scores = run(model, train=True), 2 * 300 * 300
    assert report["memory"]["dram_bytes"] < scores * 4 / 2
    # The second making of the scores counts no MACs, and masked tiles none either.
    assert report["macs"] < 0.8 * 7 * scores * 8 if is_causal else report["macs"] == 7 * scores * 8


@pytest.mark.parametrize("weighted", [False, True])
def test_a_cross_entropy_stores_only_its_logits(run, weighted):
    def loss(weight, x, labels):
        weights = torch.linspace(0.5, 1, 700) if weighted else None
        return F.cross_entropy(x @ weight, labels, weights, ignore_index=7)

    report = run(Loss(loss, (4, 700)), randn(120, 4), torch.arange(120) * 7 % 700, train=True)
    assert report["dram"]["write_bytes"] < 1.2 * 120 * 700 * 4
