import json

import pytest


def explained(cli, *arguments):
    result = cli(*arguments, "--what-if", "--json", "r.json")
    assert result.status == 0, result.err
    with open("r.json") as file:
        return json.load(file), result.out


@pytest.mark.parametrize("config", ["tpuv3-core", "edge"])
@pytest.mark.parametrize(
    ("model", "resource", "words"),
    [("gemm:2048x2048x2048", "matrix", "the arrays"), ("gemm:1x4096x4096", "dram", "DRAM")],
)
def test_the_named_limit_gains_most_from_doubling(cli, config, model, resource, words):
    report, shown = explained(cli, "run", model, "--no-weights", "-c", config)
    best, second = report["what_if"][:2]
    assert report["limit"]["resource"] == best["resource"] == resource
    assert best["speedup"] > max(1.15, second["speedup"] + 0.1)
    assert f"The limit is {words}" in shown
    assert best["recompiled"] == (resource == "matrix")


def test_a_gain_is_what_the_setting_gives(cli):
    report, _ = explained(cli, "run", "gemm:512x512x512", "--no-weights", "-c", "edge")
    (row,) = (row for row in report["what_if"] if row["resource"] == "matrix")
    again = cli("run", report["model"], "--no-weights", "-cedge", "--set=array.count=2", "--json=-")
    assert row["set"] == {"array.count": 2}
    assert json.loads(again.out)["cycles"] == row["cycles"]


def test_a_binary_says_what_it_cannot_try(cli):
    cli("compile", "gemm:512x512x512", "--no-weights", "-c", "edge", "-o", "g.npu")
    report, shown = explained(cli, "sim", "g.npu")
    assert report["what_if"][0]["description"] == "array rate"
    assert report["what_if"][-1]["resource"] == "scratchpad"
    assert "needs compiling again" in shown


def test_a_tiny_program_is_bound_by_latency(cli):
    assert "The limit is latency" in cli("run", "gemm:8x8x8", "--no-weights").out
