"""Traces follow the Trace Event Format, and recounting one gives the report's counters."""

import json
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import npucc
from npucc.backend_sim.timing import build
from npucc.tools.run.tracing.series import Bins
from tests.support import captured, chips, tiny_chip

FIELDS = {
    "M": {"name", "pid", "tid", "args"},
    "X": {"name", "cat", "pid", "tid", "ts", "dur", "args"},
    "C": {"name", "pid", "ts", "args"},
}


@pytest.fixture(scope="module")
def source():
    layers = [torch.nn.Linear(24, 20), torch.nn.Softmax(-1), torch.nn.Linear(20, 9)]
    return captured(torch.nn.Sequential(*layers), torch.ones(13, 24), weights=False)


@pytest.fixture
def saved(source, cli):
    source.compile(tiny_chip()).save("m.npu")
    return "m.npu"


def read(path):
    """The slices by (process, track) and the counters by (process, name), once they are valid."""
    trace = json.loads(Path(path).read_text())
    names, tracks, counters = {}, defaultdict(list), defaultdict(list)
    for event in trace["traceEvents"]:
        assert set(event) == {"ph", *FIELDS[event["ph"]]}
        assert isinstance(event["pid"], int) and event.get("ts", 0) >= 0 <= event.get("dur", 0)
        if event["ph"] == "X":
            key = names["process", event["pid"]], names["thread", event["pid"], event["tid"]]
            tracks[key].append(event)
        elif event["ph"] == "C":
            assert event["args"]["value"] >= 0
            counters[names["process", event["pid"]], event["name"]].append(event)
        elif event["name"] == "process_name":
            names["process", event["pid"]] = event["args"]["name"]
        elif event["name"] == "thread_name":
            names["thread", event["pid"], event["tid"]] = event["args"]["name"]
    for events in (*tracks.values(), *counters.values()):
        for one, other in pairwise(events):
            assert round((one["ts"] + one.get("dur", 0)) * 1000) <= round(other["ts"] * 1000)
    return tracks, counters


def integral_bytes(samples):
    return sum(a["args"]["value"] * (b["ts"] - a["ts"]) * 1000 for a, b in pairwise(samples))


def recount(tracks, start, end):
    """Cycles by (unit, activity) in a window."""
    cycles = Counter()
    for (_, track), events in tracks.items():
        for event in events if track != "layers" else ():
            first, length = event["args"]["cycle"], event["args"]["cycles"]
            activity = event["name"].removeprefix("stall: ") if event["cat"] == "stall" else "busy"
            cycles[track.split()[-1], activity] += max(
                min(first + length, end) - max(first, start), 0
            )
    return +cycles


def counted(figures):
    units = figures["units"].items()
    return +Counter(
        {
            (n, a): c
            for n, unit in units
            for a, c in ({"busy": unit["busy"]} | unit["stalled"]).items()
        }
    )


@settings(max_examples=12)
@given(config=chips)
def test_counters_equal_a_recount(source, tmp_path_factory, config):
    path, program = tmp_path_factory.mktemp("trace") / "t.json", source.compile(config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_TRACE_ROWS", 97)  # so that the log is emptied many times
        report = npucc.simulate(program, trace=path, timeline=True).to_dict()
    assert report["layers"] == npucc.simulate(program).to_dict()["layers"]
    tracks, counters = read(path)
    layers = [layer for layer in report["layers"] if layer["cycles"]]
    assert [(e["name"], *e["args"].values()) for e in tracks["test", "layers"]] == [
        (layer["name"], layer["start_cycle"], layer["cycles"]) for layer in layers
    ]
    for figures in (report, *layers):
        start = figures.get("start_cycle", 0)
        assert recount(tracks, start, start + figures["cycles"]) == counted(figures)
        for unit in figures["units"].values():
            parts = [unit["busy"], unit["idle"], *unit["stalled"].values()]
            assert min(parts) >= 0 and sum(parts) == figures["cycles"] * config.cores
    macs = Counter()
    for event in (event for events in tracks.values() for event in events):
        macs[event["name"]] += event["args"].get("macs", 0)
    assert +macs == {layer["name"]: layer["macs"] for layer in report["layers"] if layer["macs"]}
    for name, size_bytes in (
        ("DRAM read GB/s", report["dram"]["read_bytes"]),
        ("DRAM write GB/s", report["dram"]["write_bytes"]),
        ("Scratchpad GB/s", report["events"]["scratchpad_bytes"]),
    ):
        assert integral_bytes(counters["chip edge", name]) == pytest.approx(size_bytes, rel=0.005)
    (job,), widths = report["timeline"]["jobs"], np.diff(report["timeline"]["edge_cycles"])
    for name, unit in report["units"].items():
        share = job["busy"][name] @ widths / report["cycles"]
        assert share == pytest.approx(unit["busy"] / report["cycles"] / config.cores, abs=0.001)


def test_a_window_holds_just_that_part(cli, saved):
    cli("sim", saved, "--trace", "all.json")
    assert cli("sim", saved, "--trace", "part.json", "--trace-window", "500:1.5us").status == 0
    part = recount(read("part.json")[0], 0, 10**9)
    assert part and part == recount(read("all.json")[0], 500, 1500)


def test_a_layer_filter(cli, saved):
    cli("sim", saved, "--trace", "t.json", "--trace-layers", "2")
    events = [event for events in read("t.json")[0].values() for event in events]
    assert {event["args"].get("layer", event["name"]) for event in events} == {"2"}


def test_a_full_trace_ends_early_and_says_so(cli, saved):
    cli("sim", saved, "--trace", "all.json")
    result = cli("sim", saved, "--trace", "t.json", "--trace-limit", "50")
    tracks, _ = read("t.json")
    cut = json.loads(Path("t.json").read_text())["otherData"]["cut_at_cycle"]
    assert 25 < sum(map(len, tracks.values())) <= 50
    assert f"ends at cycle {cut:,}" in result.err
    assert recount(tracks, 0, 10**9) == recount(read("all.json")[0], 0, cut)


@pytest.mark.parametrize("slicing", [{}, {"time_slicing": "round_robin", "quantum": "300ns"}])
def test_each_tenant_has_its_tracks(source, tmp_path, slicing):
    program = source.compile(tiny_chip(cores=1))
    tenants = [
        {"name": name, "model": program, "cores": [0 if slicing else core], "requests": 2}
        for name, core in (("z", 1), ("a", 0))
    ]
    scenario = {"config": tiny_chip(cores=2).to_dict(), "tenants": tenants} | slicing
    report = npucc.colocate(scenario, trace=tmp_path / "t.json").to_dict()
    tracks, counters = read(tmp_path / "t.json")
    for tenant in report["tenants"]:
        name, shared = tenant["name"], tenant["shared"]
        commands = tracks[name, f"core {tenant['cores'][0]} matrix"]
        assert sum(event["args"].get("macs", 0) for event in commands) == shared["macs"]
        moved = sum(integral_bytes(counters[name, f"DRAM {d} GB/s"]) for d in ("read", "write"))
        assert moved == pytest.approx(shared["dram_bytes"], rel=0.005)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--trace t.json --trace-window 5us", "one colon"),
        ("--trace t.json --trace-window 9:3", "holds no cycle"),
        ("--trace t.json --trace-window 1.5:", "no whole number"),
        ("--trace t.json --trace-layers nothing", "matches no layer"),
        ("--trace-window 1:2", "Give --trace"),
        ("--trace t.json --json t.json", "same place"),
    ],
)
def test_bad_options(cli, saved, arguments, words):
    result = cli("sim", saved, *arguments.split())
    assert result.status == 2 and words in result.err and not Path("t.json").exists()


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 50)), min_size=1, max_size=8))
def test_bins_equal_a_count_cycle_by_cycle(spans):
    bins, by_cycle = Bins(1, 8), np.zeros(max(start + length for start, length in spans))
    for start, length in spans:
        bins.add(*(np.array([each]) for each in (0, start, start + length, 7)))
        by_cycle[start : start + length] += 7 / length
    edges, (rates,) = bins.rates(len(by_cycle))
    assert rates == pytest.approx([by_cycle[a:b].mean() for a, b in pairwise(edges)], abs=1e-9)


@pytest.mark.parametrize("options", [("--no-weights",), ()], ids=["equal chips", "own gathers"])
def test_each_chip_has_its_tracks(cli, options):
    model = "tests.tools.training.models:example_by_seed"
    step = ("run", model, "--train", "--chips", 3, "--bucket-size", 0.0003, *options)
    plain = json.loads(cli(*step, "--json", "-").out)
    report = json.loads(cli(*step, "--trace", "t.json", "--html", "r.html", "--json", "-").out)
    assert report["cycles"] == plain["cycles"] and report["timeline"]["jobs"][0]["layers"]
    assert report["cluster"]["used_symmetry"] == bool(options)
    tracks, counters = read("t.json")
    chips = sorted({chip for chip, _ in tracks})
    assert [chip[:6] for chip in chips] == ["chip 0", "chip 1", "chip 2"]
    starts = [each["start_cycle"] for each in report["cluster"]["collectives"]]
    for chip in chips:
        assert [event["args"]["cycle"] for event in tracks[chip, "links"]] == starts
        assert [x["name"] for x in tracks[chip, "layers"]] == [x["name"] for x in report["layers"]]
        assert ((chip, "core 0 matrix") in tracks) == (chip == "chip 0" or not options)
    written = integral_bytes(counters["chip 0", "DRAM write GB/s"])
    assert written == pytest.approx(report["dram"]["write_bytes"], rel=0.02)
