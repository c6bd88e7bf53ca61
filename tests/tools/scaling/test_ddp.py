"""`npucc ddp`, on a user's own model."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from npucc.backend_sim.launch import Launch
from npucc.backend_sim.timing.cluster import simulate_chips
from npucc.backend_sim.timing.engine import Job
from npucc.configs.load import load_config
from npucc.tools.reports.cluster import link_joules
from npucc.tools.run.options import Options
from npucc.tools.run.system import System
from npucc.tools.studies.scaling import study
from npucc.tools.studies.scaling.iterations import decimals_for
from npucc.tools.studies.scaling.variation import Iteration, Variation, slowest_of
from npucc.tools.workloads.layout import with_layout

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))

    def forward(self, x):
        return self.layers(x).square().mean()

def build(batch):
    return Net(), (torch.randn(batch, 32, 512),)
"""
DGX = ("--topology", "dgx-1v")
GRADIENT_BYTES = 4 * 4 * 513 * 512


def system_of(**parallelism):
    return System.of(load_config("tpuv3-core"), Options(**parallelism))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "net.py"
    path.write_text(SOURCE)
    return f"{path}:build"


def test_the_table_and_its_file_are_the_benchmarks(cli, model):
    result = cli("ddp", model, "--bucket-size", 1, "--json", "r.json", "--html", "r.html")
    assert result.status == 0 and "Jitter and stragglers are off" in result.out
    assert "GPU3   NV2    NV1" in result.out and "with batch size 32" in result.out
    report = json.loads(Path("r.json").read_text())
    assert report["bucket_size"] == 1 and type(report["bucket_size"]) is int
    (benchmark,) = report["benchmark_results"]
    rows = benchmark["result"]
    assert [row["ranks"] for row in rows] == [[*range(n)] for n in (1, 1, 2, 4, 8, 16)]
    printed = re.findall(r"GPUs -- +(.+):  p50: +([\d.]+)s +(\d+)/s", result.out)
    labels = ["no ddp", "1M/1G", "1M/2G", "1M/4G", "1M/8G", "2M/8G"]
    for row, wanted, (label, seconds, rate) in zip(rows, labels, printed, strict=True):
        median, ranks = np.median(row["measurements"]), len(row["ranks"])
        assert row["measurements"] == pytest.approx([row["simulated_seconds"]] * 10 * ranks)
        assert (label, int(rate)) == (wanted, int(32 / median))
        assert float(seconds) == pytest.approx(median, rel=0.01)
        assert row["efficiency"] == rows[0]["measurements"][0] / median
        assert row["samples_per_second"] == 32 * ranks / median
        assert row["exposed_seconds"] <= row["communication_seconds"]
    assert sum(benchmark["bucket_bytes"]) == GRADIENT_BYTES and len(benchmark["bucket_bytes"]) == 4
    assert rows[2]["limiting_link"].endswith("chip 0 -> chip 1")
    assert rows[2]["link_bytes"] == 2 * GRADIENT_BYTES
    assert 0 < rows[2]["exposed_seconds"] < rows[2]["communication_seconds"] * 3 / 4
    assert "waiting for the links" in Path("r.html").read_text(encoding="utf-8")
    assert cli("diff", "r.json", "r.json", "--threshold", 0).status == 0
    same = ("--train", "--no-weights", "--batch", 32, "--weight-decay", 1e-4, "--json", "-")
    more = ("--topology", "dgx-1v", "--chips", 4, "--bucket-size", 1)
    assert (
        json.loads(cli("run", model, *same, *more).out)["seconds"] == rows[3]["simulated_seconds"]
    )


def test_lost_efficiency_is_split_by_cause_and_a_fitted_constant_is_named(cli, model):
    result = cli("ddp", model, "--batch", 1, "--json", "r.json", "--html", "r.html")
    report, page = json.loads(Path("r.json").read_text()), Path("r.html").read_text("utf-8")
    _, *rows = report["benchmark_results"][0]["result"]
    for row in rows:
        assert row["efficiency"] + sum(row["lost_efficiency"].values()) == pytest.approx(1)
        held = row["lost_efficiency"]["issue_time"] * row["simulated_seconds"]
        assert held == pytest.approx((8 + 1) * 28e-6, rel=1e-3)  # the gradients and their bucket
    assert rows[0]["lost_efficiency"]["links"] == 0 < rows[1]["lost_efficiency"]["links"]
    note = "DDP benchmark on V100s: topology.issue_time = 28us."
    assert note in result.out and note in page and "Points lost" in result.out
    (warning,) = report["warnings"]
    assert "is topology.issue_time, 28us" in warning and warning in result.err
    followed = cli("ddp", model, "--batch", 1, "--chips", 1, *warning.split()[-5:-3], *DGX)
    assert followed.status == 0 and "itted" not in followed.out + followed.err


@pytest.mark.parametrize(
    ("seconds", "printed"),
    [
        ([0.02051, 0.02091, 0.02094, 0.02094], "0.02051 0.02091 0.02094 0.02094"),
        ([0.162, 0.171, 0.1710000001], "0.162 0.171 0.171"),
        ([0.000123456], "0.000123"),
    ],
)
def test_digits_tell_rows_apart(seconds, printed):
    assert [f"{each:.{decimals_for(seconds)}f}" for each in seconds] == printed.split()


def test_chips_use_their_own_links_unless_a_topology_is_named(cli, model):
    def run(*more):
        step = (model, "--train", "--no-weights", "--batch", 1, "-c", "tpuv6e", "--chips", 4)
        return cli("run", *step, *more)

    own, slower, named = (
        json.loads(run(*more, "--json", "-").out)["cluster"]
        for more in ((), ("--set", "links.bandwidth=25GB/s"), ("--topology", "switch-8"))
    )
    assert [each["link_bytes_per_second"] for each in (own, slower, named)] == [100e9, 25e9, 150e9]
    assert [each["has_own_links"] for each in (own, slower, named)] == [True, True, False]
    ring_seconds = 2 * 3 * (1e-6 + GRADIENT_BYTES / 4 / (2 * 25e9))  # both ways round
    buckets = len(slower["collectives"])
    assert slower["communication_seconds"] == pytest.approx(
        ring_seconds + (buckets - 1) * 6e-6, rel=0.05
    )
    words = " ".join(run().out.split())
    assert "4 of mesh-2x2, on the chip's own links of 100 GB/s each way" in words
    assert "on a TPU v6e: launch_cycles = 1900, array.efficiency = 0.9." in words
    assert "The limit is the links between chips" in run("--set", "links.bandwidth=1GB/s").out
    assert "no effect" in run("--set", "links.latency=2us", *DGX).err
    assert "no effect on a chip alone" in cli("run", model, "--set", "links.latency=2us").err
    table = cli("ddp", model, "--batch", 1, "-c", "tpuv6e", "--chips", 2).out
    assert "The links of tpuv6e" in table and "Each link: 100 GB/s each way" in table


def test_a_binary_follows_the_chips_links_unless_it_stores_a_topology(cli, model):
    cli("compile", model, "--train", "--no-weights", "--batch", 1, "--chips", 2, "-o", "new.npu")
    old = Path(__file__).parents[2] / "released/v1/step.npu"
    faster = ("--set", "links.bandwidth=200GB/s", "--json", "-")
    cluster = json.loads(cli("sim", "new.npu", *faster).out)["cluster"]
    assert cluster["link_bytes_per_second"] == 200e9
    assert GRADIENT_BYTES / 200e9 < cluster["communication_seconds"] < GRADIENT_BYTES / 50e9
    assert "has no effect, since the chips are joined by a topology" in cli("sim", old, *faster).err


def test_a_pasted_matrix_takes_speeds_machines_and_jitter(cli, model):
    Path("topo.txt").write_text(
        "$ nvidia-smi topo -m\n\tGPU0\tGPU1\nGPU0\t X \tNV2\nGPU1\tNV2\t X \n"
    )
    options = ("--topology", "topo.txt", "--machines", 3, "--set", "topology.nics.bandwidth=1Gb/s")
    result = cli("ddp", model, *options, "--jitter", "5%", "--batch", 2, "--csv", "r.csv")
    assert "125 MB/s each way" in result.out and "Jitter of 5% (seed 0" in result.out
    assert re.search(r"3M/2G .* NIC 0 -> network, busy 9\d", result.out)
    (p50, p95), *_ = re.findall(r"p50: +([\d.]+)s.*p95: +([\d.]+)s", result.out)
    assert float(p50) < float(p95)
    assert len(Path("r.csv").read_text().splitlines()) == 1 + 5


@pytest.mark.parametrize(
    ("cluster", "labels"),
    [
        ({"chips": 1}, "1M/1G"),
        ({"chips": 6}, "1M/1G 1M/2G 1M/4G 1M/6G"),
        ({"topology": "dgx-1v", "chips": 4}, "1M/1G 1M/2G 1M/4G"),
        (
            {"topology": {"kind": "ring", "chips": 2, "machines": 20}},
            "1M/1G 1M/2G 2M/2G 3M/2G 4M/2G 5M/2G 6M/2G 7M/2G 8M/2G 16M/2G 20M/2G",
        ),
    ],
)
def test_the_rows_follow_the_topology(cluster, labels):
    cluster = system_of(**cluster)
    assert [study.group_label(n, cluster) for n in study.group_sizes(cluster)] == labels.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--topology", "dgx-1v", "--chips", 12), "no whole number of machines"),
        (("--straggler-slowdown", 2), "needs --stragglers"),
        (("--jitter", "lots"), "no percentage"),
        (("--topology", "dgx1v"), "dgx-1v"),
        (("--machines", 500), "at most 1,024"),
        (("resnet5",), "Unknown model"),
        (("step.mlir",), "Give the PyTorch model"),
    ],
)
def test_bad_input_is_refused(cli, arguments, message):
    result = cli("ddp", *arguments)
    assert result.status == 2 and message in result.err


def test_jitter_and_stragglers_are_seeded_and_grow_with_the_ranks():
    step, jitter = Iteration(passes=1, exposed=0.5, update=0), Variation(jitter=0.1)
    one, again, other = (jitter.measurements(step, 1, 4000, seed) for seed in (1, 1, 2))
    assert one == again != other
    assert np.median(one) == pytest.approx(1.5 + 0.1 * 0.6745, abs=0.005)
    eight = np.reshape(jitter.measurements(step, 8, 4000, 1), (8, -1))
    assert (eight == eight[0]).all() and (eight[0] >= one).all() and eight.mean() > np.mean(one)
    straggling = Variation(stragglers=0.05, straggler_slowdown=3).measurements(step, 8, 4000, 0)
    assert set(straggling) == {1.5, 3.5}
    assert np.mean(np.equal(straggling, 3.5)) == pytest.approx(1 - 0.95**8, abs=0.03)


@pytest.mark.parametrize("chips", [1, 2, 16, 256])
def test_the_spread_gives_the_expected_slowest_chip(chips):
    drawn = np.random.default_rng(0).standard_normal((10_000, chips)).max(axis=1).mean()
    assert slowest_of(chips) == pytest.approx(drawn, abs=0.04)
    (seconds,) = set(Variation(spread=0.1).measurements(Iteration(2, 1, 1), chips, 3, 0))
    assert seconds == pytest.approx(4 + 0.3 * slowest_of(chips))


@pytest.fixture(scope="module")
def step_binary(model):
    step = with_layout(study.benchmark_step(model, Options()).tuned(chips=2, bucket_size=1))
    return study.compiler(load_config("tpuv3-core"))(step)


@pytest.mark.parametrize(
    ("topology", "algorithm", "tolerance"),
    [
        ("ring-8", "ring", 0.02),
        ("dgx-1v", "ring", 0.02),
        ("dgx-1v", "hierarchical", 0.02),
        ("switch-8", "tree", 0.05),
    ],
)
def test_one_chip_stands_for_all_in_a_training_step(step_binary, topology, algorithm, tolerance):
    cluster = system_of(topology=topology)
    jobs = [Job(Launch(step_binary))] * cluster.chips
    short, full = (
        simulate_chips(jobs, step_binary.config, cluster.topology, algorithm, symmetry)
        for symmetry in (True, False)
    )
    assert short.used_symmetry and not full.used_symmetry
    assert short.cycles == pytest.approx(full.cycles, rel=tolerance)
    assert short.limiting_link == full.limiting_link


def test_issue_time_makes_small_buckets_cost_more_and_links_cost_energy(model):
    config, step = load_config("tpuv3-core"), study.benchmark_step(model, Options(batch=1))
    links = {"kind": "ring", "chips": 2, "link": {"bandwidth": "1TB/s", "latency": "0s"}}
    cluster = system_of(topology=links | {"issue_time": "20us", "bit_energy": "1pJ"})
    compiled = study.compiler(config)
    small, large = (
        study.time_step(compiled(with_layout(step.tuned(chips=2, bucket_size=mib))), cluster)
        for mib in (1, 25)
    )
    assert sum(small.iteration) - sum(large.iteration) == pytest.approx(3 * 20e-6, rel=0.35)
    assert link_joules(large.result.links, cluster) == pytest.approx(2 * GRADIENT_BYTES * 8e-12)
