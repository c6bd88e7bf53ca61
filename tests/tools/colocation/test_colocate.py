import csv
import json
import runpy
from dataclasses import fields, replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import npucc
from npucc.backend_sim.timing import layout
from npucc.tools.run.options import Options
from npucc.tools.run.program import Program
from npucc.tools.studies.colocation import running
from npucc.tools.studies.colocation.arrivals import read_times
from npucc.tools.studies.colocation.scenario import load_scenario
from npucc.tools.studies.colocation.schema import Tenant
from tests.backend_sim.timing.programs import binary, load, negate, paper_chip
from tests.support import chip

EXAMPLES = Path(__file__).parents[3] / "examples" / "colocation"
TWO_CORES = {"extends": "edge", "cores": 2}
MODELS = """
import torch
from torch import nn

def mlp(batch=2):
    layers = [each for _ in range(4) for each in (nn.Linear(96, 96), nn.Tanh())]
    return nn.Sequential(*layers), (torch.randn(batch, 96),)

def lookup(batch=2):
    return nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 8)), (torch.randint(500, (batch, 9)),)
"""


@pytest.fixture
def models(tmp_path):
    (tmp_path / "nets.py").write_text(MODELS)
    return str(tmp_path / "nets.py")


def stream(name, **more):
    program = Program(binary([load(2**22)], chip(), dram_bytes=2**22))
    return {"name": name, "model": program} | more


def run(*tenants, **scenario):
    return npucc.colocate({"config": TWO_CORES, "tenants": tenants} | scenario).to_dict()


def test_one_tenant_takes_exactly_the_cycles_of_sim(cli, models):
    cli("compile", f"{models}:lookup", "-c", "edge", "-o", "a.npu")
    cycles = json.loads(cli("sim", "a.npu", "--json", "-").out)["cycles"]
    for model in ("a.npu", f"{models}:lookup"):
        (tenant,) = run({"name": "a", "model": model}, config="edge")["tenants"]
        assert (tenant["alone"]["cycles"], tenant["shared"]["cycles"]) == (cycles, cycles)


def test_two_streams_halve_each_other_unless_their_channels_are_private():
    report = run(stream("a"), stream("b"))
    assert [t["slowdown"] for t in report["tenants"]] == pytest.approx([2, 2], rel=0.05)
    assert report["chip"]["dram_bytes"] == 2 * 2**22
    assert report["chip"]["system_throughput"] == pytest.approx(1, rel=0.05)
    assert run(stream("b"), stream("a"))["tenants"] == report["tenants"][::-1]
    private = run(stream("a", channels="0-1"), stream("b"))["tenants"]
    assert [(t["slowdown"], t["channels"]) for t in private] == [(1, [0, 1]), (1, [2, 3])]


def test_weights_caps_and_another_baseline_take_effect():
    heavy, light = run(stream("a", dram_weight=4), stream("b"))["tenants"]
    assert heavy["slowdown"] < 1.4 < 1.9 < light["slowdown"]
    capped, _ = run(stream("a", dram_cap="5GB/s"), stream("b"))["tenants"]
    assert 4.9 < capped["shared"]["dram_gb_per_s"] <= 5
    half = run(stream("a"), stream("b"), alone={"extends": "edge", "dram.channels": 2})
    assert [t["slowdown"] for t in half["tenants"]] == pytest.approx([1, 1], rel=0.05)


def test_latencies_of_a_queue_that_builds_up():
    program = Program(binary([negate(64 * (10**7 - 4))], paper_chip()))
    tenant = {"name": "a", "model": program, "requests": 10, "deadline": "40ms"}
    report = run(tenant | {"arrivals": {"every": "5ms"}}, config=paper_chip().to_dict())
    shared = report["tenants"][0]["shared"]
    wanted = {"mean": 0.0325, "p50": 0.030, "p95": 0.055, "p99": 0.055, "max": 0.055}
    assert shared["latency_seconds"] == pytest.approx(wanted)
    assert shared["queueing_seconds"]["mean"] == pytest.approx(0.0225)
    assert (shared["deadline_misses"], shared["requests_per_s"]) == (3, pytest.approx(100))


def test_poisson_arrivals_have_their_rate_and_depend_on_the_name():
    program = Program(binary([negate(64)], chip()))
    tenants = [
        {"name": name, "model": program, "requests": 1000, "arrivals": {"poisson": "200/s"}}
        for name in "ab"
    ]
    first, second = (t["shared"]["requests_per_s"] for t in run(*tenants)["tenants"])
    assert first != second
    assert [first, second] == pytest.approx([200, 200], rel=0.1)


def test_with_repeat_the_longer_tenant_is_never_alone():
    tenants = stream("short"), stream("long", requests=4, arrivals="closed")
    assert run(*tenants)["tenants"][1]["slowdown"] < 1.3
    report = run(*tenants, repeat=True)
    short, long = report["tenants"]
    assert long["slowdown"] == pytest.approx(2, rel=0.05)
    assert short["shared"]["rounds"] >= 3
    assert report["chip"]["dram_bytes"] == pytest.approx(8 * 2**22, rel=0.05)


def test_values_are_right_together_and_wrong_if_addresses_overlap(models, monkeypatch):
    tenants = [{"name": f"t{n}", "model": f"{models}:mlp", "seed": n} for n in range(2)]
    report = run(*tenants, time_slicing="round_robin")
    assert all(t["check"]["passed"] and t["shared"]["switches"] for t in report["tenants"])
    monkeypatch.setattr(
        running, "place", lambda *given: [replace(p, base_address=0) for p in layout.place(*given)]
    )
    assert not all(tenant["check"]["passed"] for tenant in run(*tenants)["tenants"])


def test_batching_reads_the_weights_fewer_times(models):
    tenant = {"name": "a", "model": f"{models}:mlp", "requests": 6, "weights": False}
    single, batched = run(tenant, tenant | {"name": "b", "batching": {"max_size": 3}})["tenants"]
    assert batched["alone"]["macs"] == single["alone"]["macs"]
    assert batched["alone"]["dram_bytes"] < 0.5 * single["alone"]["dram_bytes"]


def test_reports_run_again_from_anywhere_and_names_stay_text(cli, models):
    Path("times.csv").write_text("id,time_us\n1,0\n2,2.5\n")
    tenants = [
        {"name": "=cmd()", "model": "nets.py:mlp", "arrivals": {"file": "times.csv"}},
        {"name": "<script>[red]", "model": "gemm:64x64x64"},
    ]
    Path("s.yaml").write_text(yaml.safe_dump({"config": TWO_CORES, "tenants": tenants}))
    Path("out").mkdir()
    outputs = "--json", "out/r.json", "--csv", "out/r.csv", "--plot", "r.svg"
    outcome = cli("colocate", "s.yaml", "--no-weights", *outputs)
    assert (outcome.status, "<script>[red]" in outcome.out) == (0, True)
    assert "<script>[red]" in "".join(ElementTree.parse("r.svg").getroot().itertext())
    assert next(csv.DictReader(Path("out/r.csv").read_text().splitlines()))["tenant"] == "'=cmd()"
    Path("times.csv").unlink()
    first = json.loads(Path("out/r.json").read_text()) | {"host": None}
    assert first["scenario"]["tenants"][0]["batch"] == 2
    for report in ("out/r.json", "out/r.csv"):
        assert json.loads(cli("colocate", report, "--json", "-").out) | {"host": None} == first


def test_alone_and_shared_use_one_binary_where_the_architecture_allows(cli):
    tenants = [{"name": name, "model": "gemm:1024x768x768", "weights": False} for name in "ab"]
    baseline = {"extends": "edge", "dram.channels": 1, "scratchpad.size": "256KiB"}
    chip = baseline | {"cores": 2, "dram.channels": 16}
    report = npucc.colocate({"config": chip, "alone": baseline, "tenants": tenants})
    data = report.to_dict()
    tenant = data["tenants"][0]
    assert tenant["same_binary"] and not data["warnings"]
    assert tenant["alone"]["dram_bytes_per_request"] == tenant["shared"]["dram_bytes_per_request"]
    assert data["alone_differs_in"] == {"cores": [1, 2], "dram.channels": [1, 16]}
    assert "dram.channels 1 (not 16)" in str(report)
    settings = ("-c", "edge", "--set=dram.channels=1", "--set=scratchpad.size=256KiB")
    single = cli("run", tenants[0]["model"], *settings, "--no-weights", "--json", "-")
    assert tenant["alone"]["cycles"] == json.loads(single.out)["cycles"]

    smaller = baseline | {"scratchpad.size": "32KiB"}
    data = npucc.colocate({"config": chip, "alone": smaller, "tenants": tenants}).to_dict()
    tenant = data["tenants"][0]
    assert not tenant["same_binary"]
    assert tenant["alone"]["dram_bytes_per_request"] > tenant["shared"]["dram_bytes_per_request"]
    assert "'a' runs a different binary alone" in data["warnings"][0]
    assert "scratchpad.size 32768" in data["warnings"][0] and "MB alone" in data["warnings"][0]


def test_a_tenant_takes_every_option():
    assert {field.name for field in fields(Options)} <= set(Tenant.model_fields)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("name: a", r"tenants\[1\].name: 'a' is the name of tenants\[0\] too"),
        ("name: b, cores: [0]", r"tenants\[1\].cores: core 0 of 'b' belongs to 'a'"),
        ("name: b, cores: [2]", "has no core 2"),
        ("name: b, cores: [1, 1]", "listed twice"),
        ("name: b, cores: 1", r"such as \[1\]"),
        ("name: b, channels: [32]", "has no channel 32"),
        ("name: b, channels: [0]", "channel 0 of 'b' belongs to 'a'"),
        ("name: b, priority: 1", "time_slicing: priority"),
        ("name: b, bach: 1", "Did you mean 'batch'"),
        ("name: b, requests: 0", "at least 1"),
        ("name: b, arrivals: soon", "expected at_once, closed"),
        ("name: b, arrivals: {every: 1ms, poisson: 5/s}", "only one of"),
        ("name: b, arrivals: {file: absent.csv}", "Cannot read"),
        ("name: b, arrivals: {at: [1ms]}, requests: 2", "only 1 arrival"),
        ("name: b, shared_memory: 1MiB", "of shared memory"),
    ],
)
def test_bad_scenarios_are_refused_with_their_place(keys, message, tmp_path):
    (path := tmp_path / "s.yaml").write_text(
        "config: tpuv3\ntenants:\n  - {name: a, model: m, cores: [0], channels: [0]}\n"
        f"  - {{model: m, {keys}}}\n"
    )
    with pytest.raises(npucc.Error, match=rf"s.yaml, line [34]: .*{message}"):
        npucc.colocate(path)


def test_what_does_not_fit_is_refused():
    with pytest.raises(npucc.Error, match=r"job 'a' and job 'b' would take 8,388,608 bytes"):
        run(stream("a"), stream("b"), config=TWO_CORES | {"dram.capacity": "6MiB"})
    with pytest.raises(npucc.Error, match=r"tenants\[0\]: a binary .* takes no 'batch'"):
        run(stream("a", batch=2))
    with pytest.raises(npucc.Error, match="too few for each tenant"):
        run(stream("a"), stream("b"), config="edge")


@pytest.mark.parametrize(
    "text",
    [
        "0\n0.0015\n2\n",
        "0ms\r\n1.5 ms\r\n\r\n2s",
        "Arrivals of Monday\ntime (ms)\n0\n1.5\n2000\n",
        "request;arrival_us\n1;0\n2;1500\n3;2e6\n",
    ],
)
def test_arrival_files_as_people_save_them(text, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    assert read_times(tmp_path / "t.csv") == (0, 0.0015, 2)


@pytest.mark.parametrize(
    "text",
    [
        "0\nsoon\n",
        "1\n0.5\n",
        "time\n-1\n",
        "time\n0,5\n",
        "time\nnan\n",
        "\nid\n1\n",
        "id,time\nTotal,5\n",
        "time\nsoon\n1\n",
        "\ntime_cycles\n1\n",
        "\n1,2\n",
    ],
)
def test_bad_arrival_rows_are_named(text, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(npucc.Error, match=r"t.csv, line 2: "):
        read_times(tmp_path / "t.csv")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_load(path):
    assert len(load_scenario(path).file.tenants) == 2


@pytest.mark.long
def test_the_study_prints_every_reading(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["study.py"])
    runpy.run_path(str(EXAMPLES / "study.py"), run_name="__main__")
    assert capsys.readouterr().out.count("→") == 2 * 17
    assert (tmp_path / "colocation-study.svg").exists()
