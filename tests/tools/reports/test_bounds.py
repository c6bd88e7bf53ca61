"""A layer's bound ignores the compiler's choices, and the report warns of one far above it."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npucc
from tests.support import captured, chip

WARNING = "may be the compiler's and not the chip's"


def report(model, *shapes, config=None, **options):
    inputs = [each if torch.is_tensor(each) else torch.empty(each) for each in shapes]
    program = captured(model, *inputs, weights=False, **options).compile(config or chip("edge"))
    return npucc.simulate(program).to_dict()


def slow_warnings(report):
    return [each for each in report["warnings"] if WARNING in each]


def test_vector_work_counts():
    found = report(lambda x: x.sin().cos().tanh().exp(), (512, 512))
    assert found["lower_bound_cycles"] == 512 * 512 * 4 * 4 // 64
    assert not slow_warnings(found)


def test_a_one_hot_gather_is_held_against_the_rows_that_it_picks():
    table, ids = nn.Embedding(20_000, 64), torch.zeros(64, dtype=torch.int64)
    by_dma, by_product = (report(table, ids, gather_scatter=(way,)) for way in ("dma", "one-hot"))
    assert by_product["lower_bound_cycles"] < 1.1 * by_dma["lower_bound_cycles"]
    assert slow_warnings(by_product)


def test_strided_copies_do_not_raise_the_bound():
    def interleave(x):
        return torch.stack([x, -x], -1).relu()

    quick, slow = (report(interleave, (1024, 512), disable=off) for off in ((), ("interleave",)))
    assert slow["lower_bound_cycles"] < 1.4 * quick["lower_bound_cycles"]
    assert slow_warnings(slow) and not slow_warnings(quick)


def test_spilled_scores_do_not_raise_the_bound():
    shapes, config = [(1, 2, 2048, 16)] * 3, chip("edge", {"vector.lanes": 512})
    quick, slow = (
        report(F.scaled_dot_product_attention, *shapes, config=config, disable=off)
        for off in ((), ("fuse",))
    )
    assert slow["dram"]["write_bytes"] > 100 * quick["dram"]["write_bytes"]
    assert slow["lower_bound_cycles"] < 1.6 * quick["lower_bound_cycles"]
    assert slow_warnings(slow) and not slow_warnings(quick)


class Shuffle(nn.Module):
    def forward(self, x):
        return torch.stack(x.chunk(2, -1), -1).flatten(-2)


def test_the_repeats_of_a_small_layer_matter_together():
    model = nn.Sequential(*(Shuffle() for _ in range(16)))
    found = report(model, (1024, 1024), disable=("interleave",))
    assert max(layer["cycles"] for layer in found["layers"]) < 0.05 * found["cycles"]
    (warning,) = slow_warnings(found)
    assert "and 31 more like it" in warning


@pytest.mark.parametrize(
    "arguments",
    [
        ("gemm:8x16x8", "-c", "tpuv6e"),
        ("gemm:2048x2048x2048", "-c", "tpuv6e", "--set", "array.efficiency=0.3"),
        ("gemm:8x2048x2048", "-c", "edge", "--set", "array.overlap_loads=false"),
        ("resnet18", "-c", "tpuv3"),
        ("tests.tools.training.models:example", "--train", "--chips", "8", "-c", "tpuv3"),
    ],
)
def test_time_that_is_the_chips_gets_no_warning(cli, arguments):
    outcome = cli("run", *arguments, "--no-weights", "--json", "-")
    assert not slow_warnings(json.loads(outcome.out))


def test_the_terminal_and_the_page_warn_too(cli, tmp_path):
    (tmp_path / "small.yaml").write_text("layers: [{name: matmul, tiles: {m: 8, n: 8}}]")
    arguments = ("gemm:256x256x256", "-c", "edge", "--no-weights", "--mapping", "small.yaml")
    outcome = cli("run", *arguments, "--html", "page.html")
    assert WARNING in " ".join((outcome.out + outcome.err).split())
    assert "This time may be the compiler" in (tmp_path / "page.html").read_text(encoding="utf-8")
