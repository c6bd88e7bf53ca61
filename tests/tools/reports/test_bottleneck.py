"""A report names what bounds each layer, and the cores that it leaves unused."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from npucc.ir import isa
from npucc.ir.affine import Affine
from npucc.ir.space import Space
from npucc.tools.reports.run import figures
from tests.backend_sim.timing.programs import load, matmul, negate, paper_chip, repeat, total

MESH = """
extends: edge
cores: 64
array: {rows: 32, cols: 32}
vector: {lanes: 32}
scratchpad: {size: 1536KiB}
network: {topology: mesh, latency_cycles: 5, link_bytes_per_cycle: 32}
dram: {standard: lpddr5, channels: 24, capacity: 12GiB}
"""
SHARED = {"shared_memory.size": "1MiB", "shared_memory.bytes_per_cycle": 8}
FROM_SHARED = replace(load(8192), space=Space.SHARED)


def on_the_mesh(cli, *words):
    Path("mesh.yaml").write_text(MESH)
    result = cli("run", "resnet18", "--no-weights", "-c", "mesh.yaml", "--json", "r.json", *words)
    assert result.status == 0, result.err
    return json.loads(Path("r.json").read_text()), " ".join(result.out.split())


def test_a_full_network_is_named_with_its_busiest_link(cli):
    report, shown = on_the_mesh(cli, "--set", "network.link_bytes_per_cycle=2", "--html", "r.html")
    slowest = max(report["layers"], key=lambda layer: layer["cycles"])
    assert report["limit"]["resource"] == slowest["bound_by"] == "network"
    assert 0.5 < slowest["busy"]["network"] <= 1
    assert "the busiest link is busy" in shown and "busiest link" in Path("r.html").read_text()


def test_cores_without_work_are_named_in_place_of_the_wait_at_barriers(cli):
    report, shown = on_the_mesh(cli, "--dtype", "bf16", "--set", "cores=256", "-O1")
    most = max(x["cores"] for x in report["layers"] if "convolution" in x["operators"])
    assert f"No convolution uses more than {most} of the 256 cores" in shown
    assert "at barriers" not in shown


@pytest.mark.parametrize(
    ("command", "settings", "bound"),
    [
        (load(8192), {}, "dram"),
        (load(8192), {"network.link_bytes_per_cycle": 20}, "network"),
        (FROM_SHARED, SHARED, "shared_memory"),
        (load(8192), {"scratchpad.bytes_per_cycle": 8}, "scratchpad"),
        (negate(8192), {}, "vector"),
        (negate(8192), {"scratchpad.bytes_per_cycle": 8}, "scratchpad"),
        (matmul(512, 32, 32), {}, "matrix"),
        (matmul(512, 32, 32), {"scratchpad.bytes_per_cycle": 8}, "scratchpad"),
        (load(32), {"dma.issue_cycles": 50}, "dma"),
        (load(8192), {"dma.in_flight": "512B"}, "latency"),
    ],
)
def test_the_slowest_resource_is_named(command, settings, bound):
    chip = paper_chip(settings)
    assert figures(total(repeat(50, command), chip), chip)["bound_by"] == bound


def test_a_layer_on_one_of_four_cores_is_bound_by_that_core():
    chip = paper_chip({"cores": 4})
    counts = total([*repeat(Affine.of("r0") * -1 + 1, matmul(4096, 32, 32)), isa.Barrier()], chip)
    assert (counts.cores, figures(counts, chip)["bound_by"]) == (1, "matrix")
