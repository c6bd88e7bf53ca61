"""`--mimic xla` changes how long a model takes, and neither its values nor its MACs."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import npucc
from npucc.backend_sim.hazards.checker import require_no_hazards
from npucc.backend_sim.launch import Launch
from npucc.compiler.mimic.switches import Heuristic, enabled_switches
from npucc.compiler.optimizations import Optimization
from npucc.tools.run.compilation import mapping_saver
from tests.support import captured, checked_report, chip, randn, tiny_chip

SPILLING = {"xla.tensor_share": 0, "xla.tile_size": "4KiB"}
KEEPING = {"xla.tensor_share": 0.75, "xla.tile_size": "4KiB"}
CONVOLUTION = """
import torch
def build():
    return torch.nn.Conv2d(3, 8, 3, bias=False), (torch.randn(1, 3, 12, 12),)
"""
MAPPED = ("net.py:build", "--mapping")


def both(source, config):
    """The reports of the default code and of XLA's."""
    mimicked = source.tuned(mimic="xla")
    require_no_hazards(Launch(mimicked.compile(config).binary))
    best, xla = checked_report(source, config), checked_report(mimicked, config)
    assert xla["macs"] == best["macs"]
    assert xla["options"]["mimic"] == "xla"
    return best, xla


def crossings(report, tensor_bytes):
    return round(report["dram"]["requested_bytes"] / tensor_bytes)


def by_hand(query, key, value):
    return torch.softmax(query @ key.transpose(-1, -2) / 2, dim=-1) @ value


@pytest.mark.parametrize(("module", "passes"), [(nn.Softmax(-1), 5), (nn.LayerNorm(256), 7)])
def test_norms_and_softmax_cross_the_bus_several_times(module, passes):
    x = randn(96, 256)
    best, xla = both(captured(module, x), chip("edge", SPILLING))
    assert (crossings(best, x.nbytes), crossings(xla, x.nbytes)) == (2, passes)


@pytest.mark.parametrize("attention", [functional.scaled_dot_product_attention, by_hand])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scores_go_through_dram_only_when_they_do_not_fit(attention, dtype):
    inputs = [randn(2, 256, 4, seed=seed).to(dtype) * 3 for seed in range(3)]
    source, scores_bytes = captured(attention, *inputs), 2 * 256 * 256 * dtype.itemsize
    for passes in (3, 4):
        config = chip("edge", {"xla.tensor_share": 0.125, "xla.score_passes": passes})
        assert crossings(both(source, config)[1], scores_bytes) == passes
    assert crossings(both(source, chip("edge", {"xla.tensor_share": 0.75}))[1], scores_bytes) == 0


def test_each_tap_takes_a_fold_of_its_own():
    source = captured(nn.Conv2d(3, 32, 3, padding=1), randn(1, 3, 32, 32))
    best, xla = both(source, chip("edge"))
    assert best["cycles"] < 9 * 32 * 32 < xla["cycles"]


def test_weights_that_fit_are_loaded_before_their_product():
    source = captured(nn.Sequential(nn.Linear(256, 256)), randn(3, 256))
    for size, names in (("2MiB", ["0.preload", "0"]), ("256KiB", ["0"])):
        _, xla = both(source, chip("edge", KEEPING | {"scratchpad.size": size}))
        assert [layer["name"] for layer in xla["layers"]] == names


def test_a_vector_times_a_matrix_streams_the_matrix():
    _, xla = both(captured(nn.Linear(256, 256), randn(1, 256)), chip("edge", KEEPING))
    assert len(xla["layers"]) == 1


def test_smaller_tiles_load_operands_again():
    source = captured(torch.matmul, randn(128, 128), randn(128, 128, seed=1))
    best, xla = both(source, chip("edge", SPILLING))
    assert crossings(best, 128 * 128 * 4) == 3 < 8 < crossings(xla, 128 * 128 * 4)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(3, 6, 3, stride=2, padding=2, dilation=2),
            nn.GroupNorm(2, 6),
            nn.ConvTranspose2d(6, 8, 3, stride=2, groups=2),
            nn.MaxPool2d(2),
        )
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 160)

    def forward(self, images):
        x = self.norm(self.convolutions(images).flatten(2).transpose(1, 2))
        x = x + functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        scores = torch.softmax(x @ x.transpose(1, 2), dim=-1)
        return self.linear(scores @ x).log_softmax(-1), scores


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_mixed_model_on_odd_chips(dtype):
    # Skipped attention blocks are no MACs, and XLA skips none.
    source = captured(Mixed().eval(), randn(2, 3, 11, 9), dtype=dtype, disable=("skip-masked",))
    both(source, tiny_chip(xla__tensor_share=0.5))
    both(source, chip("edge", KEEPING | {"cores": 3}))


def test_a_saved_mapping_gives_the_same_time(tmp_path):
    source = captured(Mixed().eval(), randn(2, 3, 11, 9), mimic="xla")
    config, path = chip("edge", KEEPING), tmp_path / "mapping.yaml"
    saved = npucc.simulate(source.compile(config, mapping_saver(path))).to_dict()
    assert checked_report(source.tuned(mapping=str(path)), config)["cycles"] == saved["cycles"]


def test_per_tap_in_a_file_steps_through_the_taps(cli):
    Path("net.py").write_text(CONVOLUTION)

    def cycles(*arguments):
        result = cli("run", *arguments, "-c", "edge", "--json", "-")
        assert result.status == 0, result.err
        return json.loads(result.out)["cycles"]

    stepped = cycles("net.py:build", "--enable", "per-tap", "--save-mapping", "map.yaml")
    assert stepped > cycles("net.py:build")
    text = cli("ir", "net.py:build", "--enable", "per-tap", "-c", "edge").out
    for name, given, new, old, arguments in (
        ("map.yaml", Path("map.yaml").read_text(), "step: [r, s]", "per_tap: true", MAPPED),
        ("net.mlir", text, "stepped = [r, s]", "per_tap = true", ()),
    ):
        assert new in given
        Path(name).write_text(given.replace(new, old))
        assert cycles(*arguments, name) == stepped

    Path("map.yaml").write_text("layers: [{name: convolution, step: [h]}]")
    assert "no contraction sums over 'h'" in cli("run", *MAPPED, "map.yaml", "-c", "edge").err


def test_each_heuristic_is_a_switch():
    usual, xla = enabled_switches(), enabled_switches(mimic="xla")
    assert Heuristic.PER_TAP not in usual
    assert enabled_switches(enable=["per-tap"]) - usual == {Heuristic.PER_TAP}
    changed = enabled_switches(enable=["retain"], disable=["per-tap"], mimic="xla") ^ xla
    assert changed == {Optimization.RETAIN, Heuristic.PER_TAP}


def test_only_xla_can_be_mimicked():
    with pytest.raises(npucc.Error, match="no mimic 'tvm'"):
        npucc.compile(nn.ReLU(), (randn(4),), mimic="tvm")
