import json
from xml.etree import ElementTree

import pytest

from npucc.tools.studies.validation import suites, v100
from npucc.tools.studies.validation.comparison import Case, Claim, Mean, Suite


def test_a_few_rows_are_close_and_judge_no_target(cli, tmp_path):
    rows = ["gemm_512x512x512", "gemm_128x2048x2560", "FFN_erf_512*", "softmax_512x512"]
    options = [each for row in rows for each in ("--rows", row)]
    result = cli("validate", *options, "--json", "-", "--plot", tmp_path / "errors.svg")
    report = json.loads(result.out)
    assert result.status == 0
    assert [each["name"] for each in report["suites"]] == ["tpuv3", "tpuv6e-gemm", "tpuv6e-layers"]
    errors = [row["error"] for suite in report["suites"] for row in suite["rows"]]
    assert len(errors) == len(rows)
    assert max(map(abs, errors)) < 0.2
    assert {mean["passed"] for suite in report["suites"] for mean in suite["means"]} == {None}
    titles = [each.text for each in ElementTree.parse(tmp_path / "errors.svg").iter() if each.text]
    assert f"gemm_512x512x512: {errors[0]:+.1%}" in titles


@pytest.mark.parametrize(
    ("mean", "status"),
    [
        (Mean("all", target=0.16), 0),
        (Mean("all", target=0.14), 1),
        (Mean("all", target=0.16, worst_target=0.19), 1),
    ],
)
def test_a_missed_target_fails(cli, monkeypatch, mean, status):
    cases = [Case("slow", 100, lambda: 110), Case("fast", 100, lambda: 80)]
    monkeypatch.setattr(
        suites, "SUITES", (Suite("made-up", "Made up", "s", "", lambda _: cases, (mean,)),)
    )
    result = cli("validate", "made-up")
    assert result.status == status
    assert all(figure in result.out for figure in ("+10.0%", "-20.0%", "15.0%"))
    assert ("MISSED" in result.out) == bool(status)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["tpuv4"], "There is no suite 'tpuv4'"), (["tpuv3", "--rows", "ffn*"], "No row matches")],
)
def test_unknown_names_are_refused(cli, arguments, message):
    result = cli("validate", *arguments)
    assert result.status == 2
    assert message in result.err


@pytest.mark.long
def test_every_target_is_met():
    report = suites.validate().to_dict()
    counts = {suite["name"]: [m["rows"] for m in suite["means"]] for suite in report["suites"]}
    assert counts["tpuv3"] == [13, 16, 22]
    assert report["passed"], [suite["means"] for suite in report["suites"]]


@pytest.mark.parametrize(("variant", "status"), [(101, 0), (100, 1)])
def test_a_variant_that_is_not_slower_fails(cli, monkeypatch, variant, status):
    cases, claims = [Case("row", 100, lambda: 100)], [Claim("Slower", "row", lambda: variant)]
    monkeypatch.setattr(
        suites, "SUITES", (Suite("made-up", "", "s", "", lambda _: cases, (), claims.copy),)
    )
    assert cli("validate").status == status


def test_no_resnext_row_with_ddp_is_fitted():
    held_out = [case.name for case in v100.cases(v100.DATA / v100.FILE) if not case.is_fitted]
    assert len(held_out) == 10 and all(name.startswith("resnext") for name in held_out)
