"""Cores that share tiles, hold tensors between them, and are of unlike kinds."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import npucc
from npucc.backend_sim.execution.executor import execute
from npucc.backend_sim.hazards.checker import check_hazards
from npucc.backend_sim.launch import Launch
from npucc.configs.load import load_config
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.space import Space
from tests.support import captured, checked_report, randn, tiny_chip

MESH = {
    "extends": "edge",
    "cores": 64,
    "vector": {"lanes": 32},
    "scratchpad": {"size": "1536KiB"},
    "network": {"topology": "mesh", "latency_cycles": 5, "link_bytes_per_cycle": 32},
    "dram": {"channels": 24, "capacity": "12GiB"},
}
LITTLE = {"name": "little", "cores": 1, "clock": "800MHz", "array": {"rows": 16, "cols": 16}}
BIG_AND_LITTLE = {"cores": 2, "kinds": [LITTLE | {"scratchpad": {"size": "256KiB"}}]}


def timed(model, config, overrides=None, **options):
    return npucc.run(model, config, overrides, weights=False, dtype="bf16", **options).to_dict()


def two_products(x, a, b):
    return F.relu(x @ a).softmax(-1).T @ b


def small_source():
    return captured(two_products, randn(48, 60), randn(60, 48), randn(48, 36))


@pytest.mark.parametrize(("multicast", "most_reads"), [(True, 1.5), (False, 2)])
def test_a_large_product_fills_a_mesh_and_reads_little(multicast, most_reads):
    report = timed("gemm:4096x4096x4096", MESH, {"network.multicast": multicast})
    assert report["mac_utilization"] > 0.75
    assert report["dram"]["read_bytes"] <= most_reads * 2 * 2 * 4096**2
    grid = report["grid"]
    assert (grid["rows"], grid["columns"], len(grid["cores"])) == (8, 8, 64)
    mean = sum(core["matrix"] for core in grid["cores"]) / 64
    assert mean == pytest.approx(report["busy"]["matrix"], abs=0.01)
    busiest = max(link["busy"] for link in grid["links"])
    assert 0 < busiest <= report["busy"]["network"] + 0.001


@pytest.mark.parametrize("topology", ["mesh", "torus"])
def test_shared_tiles_and_distributed_tensors_give_right_values(topology):
    chip, source = tiny_chip(cores=6, network__topology=topology), small_source()
    binary = source.compile(chip).binary
    assert any(isinstance(each, isa.Load) and each.sharers for each in binary.code)
    assert Space.DISTRIBUTED in {each.space for each in binary.manifest.allocations}
    checked_report(source, chip)


def test_a_core_that_misses_a_shared_load_is_named():
    source = small_source()
    binary = source.compile(tiny_chip(cores=6)).binary
    pc, load = next(
        (pc, x) for pc, x in enumerate(binary.code) if isinstance(x, isa.Load) and x.sharers
    )
    elsewhere = replace(load.tensor, address=load.tensor.address - Affine.of("r0") * 4)
    code = (*binary.code[:pc], replace(load, tensor=elsewhere), *binary.code[pc + 1 :])
    launch = Launch(replace(binary, code=code))
    assert "core 0 waits at the shared LOAD" in str(check_hazards(launch).hazards)
    with pytest.raises(Error, match="core 0 waits at the shared LOAD"):
        execute(launch, source.example_inputs)


def test_a_little_core_adds_most_of_its_share():
    alone, both = (timed("gemm:2048x2048x2048", "edge", x) for x in ({}, BIG_AND_LITTLE))
    share = 0.8 * 16**2 / 32**2
    assert 0.8 * share < alone["cycles"] / both["cycles"] - 1 <= share + 0.01
    assert "little: tiles" in both["layers"][0]["schedule"]
    assert both["lower_bound_cycles"] <= both["cycles"] and 0.9 < both["mac_utilization"] <= 1
    assert alone["area"]["total_mm2"] < both["area"]["total_mm2"]


def test_cores_without_an_array_take_only_vector_work():
    kind = {"name": "wide", "cores": 2, "array": {"count": 0}, "vector": {"lanes": 64}}
    chip = tiny_chip(cores=3, kinds=[kind], vector__lanes=1)
    report = checked_report(small_source(), chip)
    wide = [core for core in report["grid"]["cores"] if core["kind"] == "wide"]
    assert len(wide) == 2 and not any(core["matrix"] for core in wide)
    report = checked_report(captured(lambda x: x.softmax(-1), randn(64, 100)), chip)
    assert all(core["vector"] for core in report["grid"]["cores"][1:])


def test_a_kinds_scratchpad_bounds_its_tiles():
    cramped = {"cores": 2, "kinds": [LITTLE | {"scratchpad": {"size": "8KiB"}}]}
    roomy, small = (timed("gemm:1024x1024x1024", "edge", x) for x in (BIG_AND_LITTLE, cramped))
    assert roomy["layers"][0]["schedule"] != small["layers"][0]["schedule"]


def test_a_binary_is_refused_on_other_kinds(cli):
    Path("two.yaml").write_text(json.dumps({"extends": "edge"} | BIG_AND_LITTLE))
    assert cli("compile", "gemm:256x256x256", "-c", "two.yaml", "-o", "g.npu").status == 0
    assert cli("sim", "g.npu").status == 0
    result = cli("sim", "g.npu", "-c", "edge", "--set", "cores=2")
    assert result.status == 2 and "kinds is none" in result.err


def test_tenants_are_placed_on_kinds():
    tenants = [{"name": x, "model": "gemm:512x512x512", "kind": x} for x in ("main", "little")]
    scenario = {"config": {"extends": "edge"} | BIG_AND_LITTLE, "tenants": tenants}
    big, little = npucc.colocate(scenario).to_dict()["tenants"]
    assert (big["cores"], little["cores"]) == ([0], [1])
    assert little["alone"]["cycles"] / big["alone"]["cycles"] == pytest.approx(5, rel=0.1)
    assert 0.9 < little["alone"]["mac_utilization"] <= 1
    with pytest.raises(Error, match="give one of main, little"):
        npucc.colocate(scenario | {"tenants": [tenants[0] | {"kind": "tiny"}]})


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ([LITTLE | {"cores": 2}], "leave no main one"),
        ([LITTLE | {"name": "main"}], "a name of its own"),
        ([LITTLE | {"scratchpad": {"size": "1GiB"}}], "larger scratchpad"),
        ([LITTLE | {"dma": {}}], "unknown key"),
    ],
)
def test_bad_kinds_are_refused(kinds, message):
    with pytest.raises(Error, match=message):
        load_config("edge", {"cores": 2, "kinds": kinds})


def test_a_switch_holds_the_dataflow():
    def cycles(dataflow, **options):
        overrides = {"array.dataflow": dataflow, "dram.channels": 64}
        return timed("gemm:40x512x512", "edge", overrides, **options)["units"]["matrix"]["busy"]

    assert cycles("ws") == cycles("is")
    assert cycles("ws", disable=["swap-operands"]) != cycles("is", disable=["swap-operands"])


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (torch.nn.Linear(24, 10) for _ in range(3))

    def forward(self, x):
        return self.first(x).tanh(), self.second(x), self.third(x).relu()


def test_short_independent_kernels_run_side_by_side():
    source, chip = captured(Branches(), randn(6, 24)), load_config(MESH, {"cores": 12})
    beside, in_turn = (
        checked_report(source.tuned(disable=x), chip) for x in ((), ["side-by-side"])
    )
    assert [layer["name"] for layer in beside["layers"]] == ["first + second + third"]
    assert beside["macs"] == in_turn["macs"] and beside["cycles"] < 0.7 * in_turn["cycles"]


@pytest.mark.parametrize("overrides", [{"cores": 1}, {"cores": 6}, {"shared_memory.size": "1MiB"}])
def test_resident_weights_are_not_read_from_dram(overrides, tmp_path):
    x = randn(6, 24)
    source = captured(Branches(), x, enable=["resident-weights"])
    chip = load_config(MESH, {"cores": 2} | overrides)
    report = checked_report(source, chip)
    assert report["dram"]["requested_bytes"] <= 3 * (chip.cores * x.nbytes + 4 * 6 * 10)
    usual = checked_report(source.tuned(enable=()), chip)
    assert usual["dram"]["requested_bytes"] - report["dram"]["requested_bytes"] >= 3 * 4 * 24 * 10
    source.compile(chip).save(tmp_path / "kept.npu")
    program = npucc.load(tmp_path / "kept.npu")
    torch.testing.assert_close(program.run(x), program.run(x), rtol=0, atol=0)
