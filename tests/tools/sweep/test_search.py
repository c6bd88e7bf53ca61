"""`npucc search`, and the studies from Python."""

import json

import pytest

import npucc

MODELS = ["gemm:96x200x72", "gemm:8x512x512"]
VARY = {"array.rows=array.cols": [8, 16, 32, 64], "dram.channels": [1, 2, 4]}


@pytest.fixture(scope="module")
def every_row():
    return npucc.sweep(MODELS, VARY, "edge").to_rows()


def test_a_search_of_the_whole_grid_finds_the_weighted_best_within_the_limit(every_row):
    most = sorted({row["area_mm2"] for row in every_row})[7]
    times = {}
    for row in (each for each in every_row if each["area_mm2"] <= most):
        key, share = (
            (row["array.rows"], row["dram.channels"]),
            0.75 - 0.5 * MODELS.index(row["model"]),
        )
        times[key] = times.get(key, 0) + share * row["seconds"]
    report = npucc.search(
        MODELS, VARY, "edge", limit={"area": most}, weight={MODELS[0]: 3}
    ).to_dict()
    best = report["best"]
    assert (best["array.rows"], best["dram.channels"]) == min(times, key=times.get)
    assert best["objective"] == pytest.approx(min(times.values())) and best["on_pareto_front"]
    assert len(report["designs"]) == 8 and all(row in every_row for row in report["rows"])


def test_more_trials_go_on_from_the_saved_rows(cli, tmp_path):
    search = "search gemm:96x200x72 -c edge --vary array.rows=array.cols=8,16,32,64 -j 1"
    search += " --vary dram.channels=1,2,4 --minimize edp --json s.json --html s.html --trials"
    assert cli(*search.split(), 4).status == 0
    assert "Kept 4 earlier" in cli(*search.split(), 6).err
    assert json.loads((tmp_path / "s.json").read_text())["host"]["compilations"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--limit area=0.001", "No chip is within"),
        ("--limit heat=3", "takes no 'heat'"),
        ("--limit power=3kg", "not a unit of power"),
        ("--weight other=2", "takes no 'other'"),
        ("--maximize goodput", "needs --goodput"),
    ],
)
def test_a_bad_goal_is_refused(options, message, cli):
    outcome = cli("search", "gemm:8x8x8", "--vary", "array.rows=8,16", "-j", 1, *options.split())
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_python_runs_a_model_by_name_as_the_command_does(cli):
    ours = npucc.run("gemm:64x64x64", "edge", dtype="bf16").to_dict()
    theirs = json.loads(
        cli("run", "gemm:64x64x64", "-c", "edge", "--dtype", "bf16", "--json", "-").out
    )
    assert ours | {"host": None} == theirs | {"host": None} and ours["check"]["passed"]
