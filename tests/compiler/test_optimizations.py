"""Each optimisation keeps the values right, and does what it is there for."""

import json

import pytest
import torch
import torch.nn.functional as F
import yaml
from hypothesis import given, settings
from torch import nn

import npucc
from npucc.compiler.optimizations import Optimization
from tests.support import captured, checked_report, chip, chips, randn, tiny_chip


class Mixed(nn.Module):
    """A little of everything that the optimisations look for."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.norm.running_mean.normal_()
        self.up, self.down = nn.Linear(8, 144), nn.Linear(144, 8)

    def forward(self, x):
        x = F.relu(self.norm(self.conv(x))).flatten(2).mT
        heads = x.unflatten(2, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        x = F.layer_norm(x + mixed.transpose(1, 2).flatten(2), [8])
        return self.down(F.gelu(self.up(x))).log_softmax(1)


@pytest.fixture(scope="module")
def mixed():
    return captured(Mixed().eval(), randn(1, 3, 9, 7))


@settings(max_examples=12)
@given(config=chips)
def test_every_level_is_right_on_random_machines(mixed, config):
    for level in range(3):
        report = checked_report(mixed.tuned(optimize=level), config)
        for layer in report["layers"]:
            assert layer["lower_bound_cycles"] <= layer["cycles"], layer


@pytest.mark.parametrize("optimization", Optimization)
def test_every_switch_can_go_off_alone(mixed, optimization):
    checked_report(mixed.tuned(disable=(optimization.label,)), tiny_chip(scratchpad__size="12KiB"))


def test_higher_levels_are_quicker(mixed):
    cycles = [checked_report(mixed.tuned(optimize=n), chip("edge"))["cycles"] for n in range(3)]
    assert cycles[0] > cycles[1] > cycles[2]


def on_and_off(label, model, *inputs, config):
    source = captured(model, *inputs)
    return checked_report(source, config), checked_report(source.tuned(disable=(label,)), config)


def traffic(report):
    return report["dram"]["requested_bytes"]


def test_folding_leaves_batch_norm_one_kernel():
    on, off = on_and_off("fold", nn.BatchNorm1d(40).eval(), randn(9, 40), config=chip("edge"))
    assert on["memory"]["weight_bytes"] < off["memory"]["weight_bytes"]
    assert len(on["layers"]) == 1


@pytest.mark.parametrize("function", [lambda x: x.softmax(1), lambda x: F.layer_norm(x, [300])])
def test_softmax_and_norms_take_one_pass(function):
    x = randn(200, 300)
    on, off = on_and_off("fuse", function, x, config=chip("edge", {"scratchpad.size": "64KiB"}))
    assert traffic(on) == 2 * x.nbytes < traffic(off)


def test_double_buffering_overlaps_transfers():
    config = chip("edge", {"scratchpad.size": "64KiB"})
    on, off = on_and_off(
        "double-buffer", torch.matmul, randn(256, 256), randn(256, 256), config=config
    )
    assert on["cycles"] < 0.8 * off["cycles"]


def test_retained_tiles_are_read_once():
    on, off = on_and_off(
        "retain", torch.matmul, randn(400, 400), randn(400, 400), config=chip("edge")
    )
    assert traffic(on) == 3 * 400 * 400 * 4 < traffic(off)


def test_packed_weights_waste_no_bursts():
    config = chip("edge", {"scratchpad.size": "16KiB"})
    on, off = on_and_off("pack", nn.Linear(333, 257), randn(64, 333), config=config)
    assert "packed" in on["layers"][0]["schedule"]
    assert on["dram"]["read_bytes"] < off["dram"]["read_bytes"]


def attention_inputs(length):
    return [randn(1, 2, length, 16, seed=seed) for seed in range(3)]


def test_online_softmax_keeps_scores_on_a_small_chip():
    config = chip("edge", {"scratchpad.size": "48KiB"})
    on, off = on_and_off(
        "online-softmax", F.scaled_dot_product_attention, *attention_inputs(700), config=config
    )
    assert len(on["layers"]) == 1 < len(off["layers"])
    assert on["dram"]["write_bytes"] == 2 * 700 * 16 * 4


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def windowed(query, key, value):
    rows, columns = torch.arange(700)[:, None], torch.arange(700)
    return F.scaled_dot_product_attention(
        query, key, value, (columns <= rows) & (columns > rows - 90)
    )


def sees_nothing_at_first(query, key, value):
    mask = torch.arange(700) < torch.arange(700)[:, None] - 300
    return F.scaled_dot_product_attention(query, key, value, mask)


@pytest.mark.parametrize(
    ("function", "share"), [(causal, 0.65), (windowed, 0.4), (sees_nothing_at_first, 0.4)]
)
def test_masked_tiles_are_skipped(function, share):
    config = chip("edge", {"scratchpad.size": "128KiB"})
    on, off = on_and_off("skip-masked", function, *attention_inputs(700), config=config)
    assert off["macs"] == 2 * 2 * 700 * 700 * 16
    assert on["macs"] < share * off["macs"]


def with_prologue(query, key, value):
    return F.scaled_dot_product_attention(query.tanh(), key, value)


@pytest.mark.parametrize(
    ("function", "heads", "length"),
    [(F.scaled_dot_product_attention, 24, 96), (causal, 2, 700), (with_prologue, 1, 900)],
)
def test_the_arrays_and_the_vector_unit_overlap_in_attention(function, heads, length):
    inputs = [randn(1, heads, length, 64, seed=seed) for seed in range(3)]
    config = chip("edge", {"scratchpad.size": "512KiB", "dram.channels": 16})
    on, off = on_and_off("overlap", function, *inputs, config=config)
    busier = max(on["units"][unit]["busy"] for unit in ("matrix", "vector"))
    assert on["cycles"] < 1.25 * busier
    assert on["cycles"] < off["cycles"]


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (F.scaled_dot_product_attention, attention_inputs(200)),
        (nn.Conv2d(16, 16, 5, padding=2, groups=16), [randn(1, 16, 20, 20)]),
    ],
)
def test_inner_values_are_laid_out_for_the_vector_unit(model, inputs):
    on, off = on_and_off("layout", model, *inputs, config=chip("edge"))
    # Without a good layout, a depthwise convolution goes to the arrays.
    on, off = (sum(r["units"][unit]["busy"] for unit in ("matrix", "vector")) for r in (on, off))
    assert on < 0.8 * off


@pytest.mark.parametrize("length", [8192, 8191])
def test_a_long_sum_is_shared_among_cores(length):
    config = chip("edge", {"cores": 4, "dram.channels": 64, "network.link_bytes_per_cycle": None})
    inputs = randn(32, length), randn(length, 32)
    on, off = on_and_off("split-reductions", lambda a, b: (a @ b).relu(), *inputs, config=config)
    assert on["macs"] == off["macs"]
    assert on["cycles"] < 0.6 * off["cycles"]


def test_a_long_sum_is_shared_where_cores_would_each_read_an_operand():
    inputs = (torch.empty(256, 65536, device="meta"), torch.empty(65536, 128, device="meta"))
    program = captured(torch.matmul, *inputs).compile(
        chip("edge", {"cores": 8, "dram.channels": 32})
    )
    report = npucc.simulate(program).to_dict()
    assert report["dram"]["read_bytes"] < 1.05 * sum(each.nbytes for each in inputs)
    assert "part_of_sum" in report["layers"][0]["schedule"]


def layers(width=256):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))


@pytest.mark.parametrize(
    "overrides", [{}, {"cores": 2}, {"scratchpad.size": "64KiB", "shared_memory.size": "1MiB"}]
)
def test_activations_stay_on_chip(overrides):
    x = randn(200, 256)
    on, off = on_and_off("residency", layers(), x, config=chip("edge", overrides))
    assert on["dram"]["write_bytes"] == x.nbytes == off["dram"]["write_bytes"] / 4
    assert on["cycles"] < off["cycles"]


def test_prefetching_hides_the_next_weights():
    on, off = on_and_off("prefetch", layers(), randn(1024, 256), config=chip("tpuv3-core"))
    assert traffic(on) == traffic(off)
    assert on["cycles"] < off["cycles"]


def test_depthwise_convolutions_go_to_the_vector_unit():
    layer = nn.Conv2d(64, 64, 3, padding=1, groups=64)
    report = checked_report(captured(layer, randn(1, 64, 28, 28)), chip("tpuv3-core"))
    assert (report["macs"], report["units"]["matrix"]["busy"]) == (64 * 9 * 28 * 28, 0)


def test_autotuning_is_never_slower():
    source = captured(torch.matmul, randn(300, 200), randn(200, 500))
    default, tuned = (
        checked_report(source.tuned(autotune=on), chip("edge")) for on in (False, True)
    )
    assert tuned["cycles"] <= default["cycles"]
    assert tuned["options"]["autotune"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize": 3}, "Use 0 to 2"),
        ({"disable": ["fuze"]}, "Did you mean 'fuse'"),
        ({"optimize": 0, "enable": ["skip-masked"]}, "without 'online-softmax'"),
        ({"enable": "pack", "disable": "pack"}, "both"),
    ],
)
def test_switches_that_make_no_sense_are_refused(options, message):
    with pytest.raises(npucc.Error, match=message):
        npucc.compile(nn.ReLU(), (torch.ones(2),), **options)


def test_a_saved_mapping_gives_the_same_program(mixed, tmp_path):
    from npucc.tools.run.compilation import mapping_saver

    for config in (tiny_chip(scratchpad__size="12KiB"), chip("edge")):
        first = mixed.compile(config, mapping_saver(tmp_path / "m.yaml"))
        again = mixed.tuned(mapping=str(tmp_path / "m.yaml")).compile(config)
        assert npucc.simulate(again).cycles == npucc.simulate(first).cycles


GEMM = (
    "run",
    "gemm:256x256x256",
    "-c",
    "edge",
    "--set",
    "cores=2",
    "--set",
    "scratchpad.size=256KiB",
)


def test_an_edited_mapping_takes_effect(cli, tmp_path):
    assert cli(*GEMM, "--save-mapping", "m.yaml").status == 0
    mapping = yaml.safe_load((tmp_path / "m.yaml").read_text())
    mapping["layers"] = [
        {
            "name": mapping["layers"][0]["name"],
            "tiles": {"n": 100, "m": 50, "k": 64},
            "cores": {"m": 2},
        }
    ]
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(mapping, sort_keys=False))
    report = json.loads(cli(*GEMM, "--mapping", "m.yaml", "--json", "-").out)
    assert report["check"]["passed"]
    assert report["layers"][0]["schedule"] == "tiles n:100 > m:50 on 2 cores > k:64, depth 2"


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("{name: matmul}", "need 786,432 bytes of scratchpad and 262,144 are available"),
        ("{name: matmull}", "Did you mean 'matmul'"),
        ("{name: matmul, tiles: {x: 4}}", "no loop 'x'"),
        ("{name: matmul, tiles: {m: 0}}", "has 1 to 256 iterations"),
        ("{name: matmul, tiles: {k: 8, m: 8}}", "'m' must be outside that of the reduction 'k'"),
        ("{name: matmul, tiles: {k: 8}, cores: {k: 2}}", "cannot share 'k'"),
        ("{name: matmul, tiles: {m: 8}, cores: {m: 3}}", "'edge' has 2"),
        ("{name: matmul, tiles: {m: 8, n: 8}, order: [m]}", "must be once in"),
        ("{name: matmul, tile: {m: 8}}", "Did you mean 'tiles'"),
        ("{name: matmul, loops: {m: 8}}", "save the mapping again"),
    ],
)
def test_a_bad_mapping_is_refused(cli, tmp_path, layer, message):
    (tmp_path / "m.yaml").write_text(f"layers: [{layer}]")
    outcome = cli(*GEMM, "--mapping", "m.yaml", "--no-weights")
    assert outcome.status == 2
    assert "m.yaml" in outcome.err
    assert message in outcome.err


class FeedForward(torch.nn.Module):
    def __init__(self, is_gated):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 96 * (1 + is_gated)), torch.nn.Linear(96, 8)

    def forward(self, x):
        hidden = self.up(x)
        if hidden.shape[-1] > self.down.in_features:
            gate, hidden = hidden.chunk(2, -1)
            return self.down(gate.sigmoid() * hidden)
        return self.down(hidden.relu())


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_feed_forward_block_keeps_its_hidden_tensor_on_chip(is_gated):
    source = captured(FeedForward(is_gated), x := randn(3, 400, 8))
    config = chip("edge", {"scratchpad.size": "64KiB", "dram.channels": 1})
    chained, apart = (checked_report(source.tuned(disable=d), config) for d in ((), ("chain",)))
    assert chained["dram"]["write_bytes"] <= 1.1 * x.nbytes < apart["dram"]["write_bytes"] / 8
    assert chained["cycles"] < apart["cycles"]


def test_a_depthwise_filter_is_not_transposed_at_every_pixel():
    images = randn(2, 12, 12, 64).permute(0, 3, 1, 2)
    source = captured(torch.nn.Conv2d(64, 64, 5, padding=2, groups=64), images)
    report = checked_report(source, chip())
    assert report["units"]["vector"]["busy"] < 1.1 * report["macs"] * 2 / 64
