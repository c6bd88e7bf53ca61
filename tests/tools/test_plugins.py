"""The example plugins, and what happens when a plugin is missing or wrong."""

import ast
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import npucc
from tests.support import Function, randn

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"
PASS, SOFTMAX, GEMV, EDF = PLUGINS = [
    EXAMPLES / f"{name}.py"
    for name in ("reciprocal_pass", "softmax_unit", "gemv_in_dram", "earliest_deadline")
]
ATTEND, NORMALISE = (f"{EXAMPLES / 'models.py'}:{name}" for name in ("attend", "normalise"))
SOFTMAX_LAYER = Function(lambda x: x.softmax(0))


@pytest.mark.parametrize("path", PLUGINS, ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_only_public_names(path):
    assert len(path.read_text().splitlines()) < 80
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {each for each in imported if each.startswith("npucc")} <= {"npucc.graph"}
    used = (n for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "npucc")
    assert {node.attr for node in used} <= set(npucc.__all__)


def test_the_pass_saves_vector_time():
    plain, own = (npucc.run(NORMALISE, "edge", plugin=each).to_dict() for each in ((), PASS))
    assert own["check"]["passed"] and own["options"]["plugin"][0].startswith("reciprocal_pass.py@")
    assert own["units"]["vector"]["busy"] < 0.8 * plain["units"]["vector"]["busy"]


def test_the_softmax_unit_has_a_queue_and_shows_everywhere(tmp_path):
    trace = tmp_path / "trace.json"
    run = npucc.run(ATTEND, "edge", plugin=SOFTMAX, check_hazards=True, trace=trace, timeline=True)
    report, points = run.to_dict(), 4 * 256 * 256
    assert report["check"]["passed"] and report["units"]["custom"]["busy"] == points // 64
    assert report["energy"]["units_joules"] == pytest.approx(points * 2e-12)
    assert report["area"]["units_mm2"] == 0.15
    assert "core 0 custom" in trace.read_text() and "waits for custom" in run.to_html()
    assert "custom" not in json.dumps(npucc.run(ATTEND, "edge", timeline=True).to_dict()["units"])


def test_the_unit_beside_dram_gives_right_values_and_reads_no_weight_over_the_bus():
    layer, x = nn.Linear(300, 200), randn(2, 300)
    program = npucc.compile(layer, (x,), "tpuv3", plugin=GEMV)
    torch.testing.assert_close(program.run(x), layer(x))
    assert npucc.simulate(program).to_dict()["dram"]["read_bytes"] < layer.weight.nbytes / 20
    with pytest.warns(UserWarning, match="takes over nothing"):
        npucc.compile(layer, (randn(64, 300),), plugin=GEMV)


@pytest.mark.long
def test_the_unit_beside_dram_makes_a_decode_three_times_as_quick():
    options = {"phase": "decode", "dtype": "bf16", "seq": 1024, "weights": False}
    plain, own = (npucc.run("llama3-8b", "tpuv6e", plugin=p, **options) for p in ((), GEMV))
    assert plain.seconds >= 3 * own.seconds


def test_earliest_deadline_first_misses_fewer_than_round_robin():
    scenario = yaml.safe_load((EXAMPLES / "deadlines.yaml").read_text())

    def late(policy):
        report = npucc.colocate(scenario | {"time_slicing": policy}, plugin=EDF).to_dict()
        assert all(tenant["check"]["passed"] for tenant in report["tenants"])
        return sum(tenant["shared"]["deadline_misses"] for tenant in report["tenants"])

    assert late("edf") == 0 < late("round_robin")
    with pytest.raises(npucc.Error, match="no policy 'edf'"):
        npucc.colocate(scenario)


@pytest.mark.long
def test_a_policy_orders_the_queue_of_a_replica(tmp_path):
    from tests.tools.llm.families import saved

    last_first = npucc.Policy("lifo", lambda waiting: -int(waiting.name))
    load = {"num_prompts": 4, "input_len": 8, "output_len": 2, "max_num_seqs": 1}
    report = npucc.serve(
        *(saved("llama", tmp_path)[1], "edge"),
        **load,
        plugin=last_first,
        scheduling_policy="lifo",
        max_model_len=32,
        save_detailed=True,
    )
    assert np.argsort(report.to_dict()["ttfts"]).tolist() == [3, 2, 1, 0]


def test_a_binary_is_timed_without_its_plugin_and_executed_only_with_it(tmp_path):
    x, path = randn(40, 24), tmp_path / "unit.npu"
    program = npucc.compile(SOFTMAX_LAYER, (x,), "edge", plugin=SOFTMAX)
    program.save(path)
    assert npucc.simulate(npucc.load(path)).cycles == npucc.simulate(program).cycles
    with pytest.raises(npucc.Error, match="only a plugin knows what the unit 'softmax' computes"):
        npucc.load(path).run(x)
    torch.testing.assert_close(npucc.load(path, plugin=SOFTMAX).run(x), x.softmax(0))


def test_a_wrong_unit_fails_the_check_by_name():
    unit = npucc.Unit(name="lazy", operators="softmax", function=lambda x, axis: x, rate=1)
    check = npucc.run(ATTEND, "edge", plugin=unit).to_dict()["check"]
    assert check["passed"] is False and check["fault"]["stage"] == "the unit 'lazy'"


def test_workers_get_a_plugin_and_rows_follow_its_text(tmp_path):
    path, vary = tmp_path / "unit.py", {"cores": [1, 2]}

    def rows(text, **options):
        path.write_text(text)
        return npucc.sweep(ATTEND, vary, "edge", plugin=path, json=tmp_path / "s.json", **options)

    quick = rows(SOFTMAX.read_text(), jobs=2).to_rows()
    slow = rows(SOFTMAX.read_text().replace("rate=64", "rate=1")).to_rows()
    assert all(a["cycles"] < b["cycles"] / 2 for a, b in zip(quick, slow, strict=True))


def test_an_installed_plugin_is_used_only_when_it_is_named(tmp_path, monkeypatch):
    (tmp_path / "our_unit.py").write_text(SOFTMAX.read_text())
    (record := tmp_path / "ours-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: ours\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[npucc.plugins]\nours = our_unit\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "our_unit", raising=False)
    programs = (npucc.compile(SOFTMAX_LAYER, (randn(8, 8),), plugin=p) for p in ((), "ours"))
    assert [list(each.binary.units) for each in programs] == [[], ["softmax"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = (", "bad.py:2: SyntaxError"),
        ("x = 1", "defines no npucc.Pass"),
        ("u = npucc.Unit(name='u', operators='x', function=len, rate=0)", "bad.py:2: The unit 'u'"),
        ("def run(graph, chip):\n    return 1 / 0\np = npucc.Pass('p', run)", "bad.py:3: ZeroDiv"),
        ("p = npucc.Pass('p', lambda graph, chip: None)", "bad.py:2 gives NoneType"),
        ("p = npucc.Pass('p', lambda g, c: g, before='fuze')", "Did you mean 'fuse'"),
        (
            "from dataclasses import replace\n"
            "p = npucc.Pass('p', lambda graph, chip: replace(graph, kernels=graph.kernels[1:]))",
            "bad.py:3 makes an ill-formed graph",
        ),
    ],
)
def test_an_error_names_the_file_and_line(text, message, tmp_path):
    (tmp_path / "bad.py").write_text(f"import npucc\n{text}")
    with pytest.raises(npucc.Error, match=message):
        npucc.compile(SOFTMAX_LAYER, (randn(8, 8),), plugin=tmp_path / "bad.py")


@pytest.mark.long
def test_the_tutorial_draws_its_figure(tmp_path, monkeypatch):
    script = EXAMPLES.parent / "array_or_bandwidth.py"
    monkeypatch.chdir(tmp_path)
    assert len(runpy.run_path(script)["rows"]) == 18
    assert (tmp_path / "array_or_bandwidth.pdf").read_bytes().startswith(b"%PDF")
    assert len(script.read_text().splitlines()) < 40
