"""Operators at sizes and in types that OpInfo's float32 samples do not reach, and their costs."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npucc
from tests.support import TINY, Function, captured, randn, run_checked


def awkward(*shape):
    """Many ties, with NaN and both infinities among them."""
    x = (randn(*shape) * 4).round()
    x.view(-1)[1::17], x.view(-1)[5::23], x.view(-1)[7::29] = nan, inf, -inf
    return x


def integers(*shape, seed=0):
    return (randn(*shape, seed=seed) * 9).long()


def scans(x, ids):
    return (
        x.cumsum(1),
        (1 + x / 50).cumprod(0),
        x.logcumsumexp(1),
        ids.cumsum(0),
        (ids > 0).cumsum(0),
    )


def sorts(x, ids):
    long = (x.sort(stable=True, descending=down) for down in (False, True))
    return (
        *long,
        x.sort(dim=0, stable=True),
        ids.sort(stable=True),
        x.argmax(1),
        x.min(0),
        x.cummax(1),
    )


def best(x, y):
    return x.topk(3), x.topk(30, largest=False), *(y.topk(5, largest=up)[0] for up in (False, True))


def resized(x):
    return (
        F.interpolate(x, scale_factor=2.0),
        F.interpolate(x, (13, 20), mode="nearest-exact"),
        F.interpolate(x, scale_factor=2.0, mode="bilinear"),
        F.interpolate(x, (17, 29), mode="bicubic", align_corners=True),
        F.interpolate(x, (4, 5), mode="bicubic", antialias=True),
        F.adaptive_avg_pool2d(x, (7, 4)),
        F.adaptive_max_pool2d(x, (4, 5), return_indices=True),
    )


def padded(x):
    modes = ("constant", "reflect", "replicate", "circular")
    return *(F.pad(x, (3, 1, 2, 0), mode) for mode in modes), x.roll((2, -3), (2, 3))


def integer_math(a, b):
    b = torch.where(b == 0, 5, b)
    rounded = (torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc"))
    powers = (a % 3 - 1) ** (b % 5 - 2)
    return *rounded, a % b, a.fmod(b), a << 3, a >> (b & 3), a.sign(), powers, ~(a > b) ^ a.bool()


def indexed(x, rows, columns):
    put = x.index_put((rows, columns), x[rows, columns] * 2, accumulate=True)
    masked = x.clone()
    masked[x > 0] = 3
    masked[:, x[0, :, 0] > 0] = x[:, :1]
    filled = masked.index_fill(1, columns, 7.0)
    return (
        x[rows],
        x[:, columns],
        x[rows, :, columns],
        x.flip(0)[rows[:, None], columns],
        put,
        filled,
    )


def edges(x, source, target):
    messages, spread = x[source], target[:, None].expand(-1, x.shape[1])
    kinds = ("amax", "mean", "prod")
    reduced = (x.scatter_reduce(0, spread, messages, kind, include_self=False) for kind in kinds)
    return *reduced, F.one_hot(target, 15), torch.zeros_like(x).index_add_(0, target, messages)


def bags(table, ids, offsets):
    return [F.embedding_bag(ids, table, offsets, mode=mode) for mode in ("sum", "mean", "max")]


def searched(boundaries, x):
    return torch.bucketize(x, boundaries), torch.searchsorted(boundaries, x, right=True), x.histc(9)


def aliases(x, empty, scalar):
    y = x + scalar
    return x, x, x.t(), y, y, y[1], torch.ones(3), empty * 2, empty.sum(), scalar, None, 5


def halves(x):
    pooled = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return (
        x.cumsum(3),
        x.sort(stable=True),
        x.var(2),
        F.group_norm(x, 2),
        pooled,
        F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    )


CASES = {
    scans: (randn(19, 150), integers(300)),
    sorts: (awkward(3, 133), integers(40)),
    best: (randn(3, 50), awkward(2, 90)),
    resized: (randn(1, 3, 11, 10),),
    padded: (randn(2, 3, 9, 10),),
    integer_math: (integers(60), integers(60, seed=1)),
    indexed: (randn(9, 8, 7), torch.tensor([-1, 0, 4, -9, 4]), torch.tensor([2, -3, 6, 0, 6])),
    edges: (randn(20, 6), integers(70) % 20, integers(70, seed=1) % 15),
    bags: (randn(30, 6), integers(40) % 30, torch.tensor([0, 7, 7, 33, 40])),
    searched: (torch.arange(-50.0, 50.0) / 4, (randn(70) * 20).round() / 2),
    aliases: (randn(4, 5), torch.ones(0, 3), torch.tensor(2.0)),
    halves: (randn(1, 4, 6, 20).bfloat16(),),
}


@pytest.mark.parametrize("function", CASES)
def test_values_match_pytorch(function):
    run_checked(function, *CASES[function])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.LSTM(6, 7, bidirectional=True), (3, 2, 6)),
        (nn.GRU(6, 7, num_layers=2, batch_first=True), (2, 3, 6)),
        (nn.BatchNorm2d(5), (3, 5, 6, 7)),
        (nn.InstanceNorm1d(5, affine=True, track_running_stats=True), (3, 5, 30)),
        (nn.RMSNorm(33), (9, 33)),
        (
            nn.ConvTranspose3d(4, 6, (3, 2, 1), 2, (1, 0, 0), (1, 0, 1), 2, dilation=(2, 1, 1)),
            (1, 4, 3, 4, 5),
        ),
    ],
    ids=lambda each: type(each).__name__,
)
def test_layers_in_training_mode_match_pytorch(layer, shape):
    run_checked(layer, randn(*shape))


@pytest.mark.parametrize(("taps", "padding"), [(2, 0), (4, 1)])
def test_a_transposed_convolution_multiplies_no_inserted_zero(taps, padding):
    report = run_checked(nn.ConvTranspose2d(6, 5, taps, 2, padding), randn(1, 6, 8, 8))
    assert report["macs"] == 8 * 8 * 6 * 5 * taps * taps


def test_a_scan_costs_in_proportion_to_its_length():
    def cycles(length):
        module = Function(lambda x: x.cumsum(1))
        return npucc.simulate(npucc.compile(module, (torch.ones(8, length),), "edge")).to_dict()[
            "cycles"
        ]

    assert 4 < cycles(32768) / cycles(4096) < 10


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: torch.zeros(20, 64).index_add(0, ids, x),
        lambda x, ids: torch.zeros(20, 64).index_add_(0, ids, x),
    ],
)
def test_index_add_moves_whole_rows_by_one_index_each(function):
    ops = captured(function, randn(50, 64), integers(50) % 20).graph.ops()
    (lookup,) = [op.output.lookup for op in ops if op.output.lookup]
    assert lookup.indices.value.size == 50


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[i * 0, i],  # past a row's end lies the next row
        lambda x, i: x.index_put((i * 0, i), torch.tensor(1.0)),
        lambda x, i: x.index_copy(0, i, x[:1]),
        lambda x, i: F.one_hot(i, 4),
    ],
)
def test_an_index_out_of_range_is_an_error(function):
    x = randn(4, 4)
    program = npucc.compile(Function(function), (x, torch.tensor([0])), "edge", TINY)
    for index in (4, -5):
        with pytest.raises(npucc.Error, match=r"index .*is outside"):
            program.run(x, torch.tensor([index]))


def run(function, *inputs, **options):
    return npucc.compile(Function(function), inputs, "edge", **options).run(*inputs)


def summed_into_a_row(table, rows, ones):
    spread = rows[:, None].expand_as(ones)
    return (
        table.index_add(0, rows, ones),
        table.scatter_add(0, spread, ones),
        table.scatter_reduce(0, spread, ones, "sum"),
        table.index_put((rows,), ones, accumulate=True),
        table.index_reduce(0, rows, ones * 100, "mean", include_self=False) * 40,
        ones.cumsum(0)[-1:],
    )


@pytest.mark.parametrize(
    ("dtype", "way"), [(torch.bfloat16, "dma"), (torch.half, "dma"), (torch.bfloat16, "one-hot")]
)
def test_sums_of_16_bit_values_are_kept_wide(dtype, way):
    table, ones = torch.zeros(20, 2, dtype=dtype), torch.ones(4000, 2, dtype=dtype)
    rows = torch.zeros(4000, dtype=torch.long)
    for result in run(summed_into_a_row, table, rows, ones, gather_scatter=way):
        assert result[0].tolist() == [4000, 4000] and not result[1:].any()


@pytest.mark.long
def test_negative_padding_crops_in_every_mode():
    def padded(x):
        modes = ("constant", "reflect", "replicate", "circular")
        widths = ((2, -1, 0, 0), (-1, 2, 1, -2), (-2, -1, -1, 3), (3, -2, -3, 0))
        return [F.pad(x, each, mode) for mode in modes for each in widths]

    x = torch.arange(20.0).view(1, 4, 5)
    torch.testing.assert_close(run(padded, x, optimize=0), padded(x), atol=0, rtol=0)


def test_circular_padding_wraps_what_is_left_after_cropping():
    row = run(lambda x: F.pad(x, (2, -1), "circular"), torch.arange(5.0)[None])
    assert row.tolist() == [[2, 3, 0, 1, 2, 3]]


def test_the_gamma_functions_at_poles_and_infinities():
    def gammas(x):
        return x.lgamma(), x.digamma()

    x = torch.tensor([-inf, inf, nan, 0.0, -0.0, -1.0, -2.5])
    torch.testing.assert_close(run(gammas, x), gammas(x), equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [lambda x: (x + 1).as_strided((2, 2), (1, 2)), lambda x: x.reshape(-1).mul_(2).sum()],
)
def test_a_layout_that_matters_must_be_the_examples(function, tmp_path):
    npucc.compile(Function(function), (randn(3, 4),), "edge").save(tmp_path / "model.npu")
    program = npucc.load(tmp_path / "model.npu")
    torch.testing.assert_close(program.run(randn(3, 4, seed=1)), function(randn(3, 4, seed=1)))
    with pytest.raises(npucc.Error, match=r"how args\[0\] lies in memory, through as_strided"):
        program.run(randn(4, 3).t())


def dft(x):
    angles = torch.arange(8)[:, None] * torch.arange(5) * (torch.pi / 4)
    return torch.hypot(x @ angles.cos(), x @ angles.sin())


@pytest.mark.parametrize(
    ("refused", "advice", "followed"),
    [
        (
            lambda x: x.sin() if x.sum() > 0 else x.cos(),
            "Write a branch with torch.cond",
            lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        ),
        (
            lambda x: torch.complex(x, x + 1).sin().real,
            "real and imaginary parts",
            lambda x: x.sin() * (x + 1).cosh(),
        ),
    ],
)
def test_the_advice_of_a_refusal_works(refused, advice, followed):
    x = randn(8)
    with pytest.raises(npucc.Error, match=advice) as refusal:
        run(refused, x)
    assert "register_op" not in str(refusal.value)
    torch.testing.assert_close(run(followed, x), refused(x))
