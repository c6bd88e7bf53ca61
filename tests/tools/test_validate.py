import json
from xml.etree import ElementTree

import pytest

from npucc.tools.reports.validated import EVIDENCE
from npucc.tools.studies.validation import suites, v100
from npucc.tools.studies.validation.comparison import Case, Claim, Mean, Suite


def test_a_few_rows_are_close_and_judge_no_target(cli, tmp_path):
    rows = ["gemm_512x512x512", "gemm_128x2048x2560", "FFN_erf_512*", "softmax_512x512"]
    options = [each for row in rows for each in ("--rows", row)]
    names = "tpuv3", "tpuv6e-gemm", "tpuv6e-layers"
    result = cli("validate", *names, *options, "--json", "-", "--plot", tmp_path / "errors.svg")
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
        (Mean("all", target=0.12, regression_bound=0.14), 1),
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


def test_a_missed_target_is_shown_within_its_regression_bound(cli, monkeypatch):
    cases, mean = [Case("row", 100, lambda: 115)], Mean("all", target=0.1, regression_bound=0.2)
    monkeypatch.setattr(suites, "SUITES", (Suite("own", "", "s", "", lambda _: cases, (mean,)),))
    result = cli("validate")
    assert result.status == 0 and "MISSED; within the regression bound, 20%" in result.out


# Rows that no suite has, each with a time that it cannot beat, from its chip's peak rates.
OWN_ROWS = {
    "tpu7x": "op,scope,size,time_us\ngemm,core,3000,46.8\n"
    "copy,core,3000000,1.6\nall_gather,2x2x1,500000,15",
    "wormhole": "m,k,n,fidelity,input_and_output_in,time_ns\n1024,4096,2048,LoFi,dram,110000",
    "gemmini": "op,rows,in_size,kernel,stride,padding,in_channels,out_channels,cycles\n"
    "conv,,10,3,1,1,64,96,21600\ngemm,256,,,,,512,256,131072",
    "tpuv6e-paged": "batch,heads,kv_heads,head_dim,queries,keys,device_ns\n2,16,4,128,1,4096,10240",
    "tpuv6e-decoder": "model,phase,tokens,device_us\ngemma3_1b,prefill,640,37\n"
    "qwen35_9b,decode,99,266",
    "tpu-models": "chip,model,batch,tokens,device_ms\ntpuv5e,gpt2,2,96,0.3",
}


@pytest.mark.parametrize("suite", OWN_ROWS)
def test_a_users_rows_are_simulated_and_not_far_above_their_bounds(cli, tmp_path, suite):
    (tmp_path / "own.csv").write_text(OWN_ROWS[suite])
    result = cli("validate", suite, "--data", "own.csv", "--json", "-")
    (part,) = json.loads(result.out)["suites"]
    assert result.status == 0 and len(part["rows"]) == OWN_ROWS[suite].count("\n")
    assert all(0 <= row["error"] < 2.5 and not row["fitted"] for row in part["rows"]), part["rows"]


def test_an_unknown_model_in_a_users_rows_is_refused_with_its_line(cli, tmp_path):
    (tmp_path / "own.csv").write_text("model,phase,tokens,device_us\nllama9,decode,128,1")
    result = cli("validate", "tpuv6e-decoder", "--data", "own.csv")
    assert result.status == 2 and "own.csv" in result.err and "llama3_8b" in result.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-c tpuv6e --dtype bf16 --mimic xla", "these options have a mean error of"),
        ("-c tpuv6e --dtype bf16", "not validated. Inference with --dtype bf16 --mimic xla"),
        ("-c tpuv6e --dtype bf16 --mimic xla --set cores=2", "compared with no measurement"),
    ],
)
def test_a_run_says_how_far_it_is_validated(cli, arguments, words):
    result = cli("run", "gemm:64x64x64", "--no-weights", *arguments.split())
    assert words in " ".join(result.out.split())


@pytest.mark.long
@pytest.mark.parametrize("name", [suite.name for suite in suites.SUITES])
def test_each_suite_passes_with_the_errors_that_reports_state(name):
    report = suites.validate([name]).to_dict()
    means = {mean["label"]: mean for mean in report["suites"][0]["means"]}
    assert report["passed"], means
    for each in (each for each in EVIDENCE if each.suite == name):
        assert 100 * means[each.mean]["mean_error"] == pytest.approx(each.percent, abs=1)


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
