"""`npucc serve` on compiled steps."""

import json

import pytest

import npucc
from npucc.tools.studies.serving import blocks
from tests.tools.llm.families import saved

LONG = pytest.mark.long
# So small a cache and budget force chunks, preemptions and prefix hits.
CRAMPED = {"num_prompts": 6, "input_len": 9, "output_len": 6, "range_ratio": 0.5, "prefix_len": 8}
CRAMPED |= {"block_size": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 12}
SMALL = "-c edge --num-prompts 40 --input-len 40 --output-len 20 --max-model-len 128"
SMALL += " --max-num-batched-tokens 32 --max-num-seqs 4"


def assert_greedy(model, config, **options):
    report = npucc.serve(model, config, check_tokens=True, **CRAMPED | options).to_dict()
    assert (report["check"]["verdict"], report["check"]["near_ties"]) == ("passed", 0)
    assert report["check"]["tokens"] == report["total_output_tokens"] > 30
    assert report["preemptions"] and report["cache"]["prefix_hit_tokens"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {}),
        pytest.param("llama", {"chips": 2}, marks=LONG),
        pytest.param("llama", {"weight_dtype": "int8"}, marks=LONG),
        pytest.param("mixtral", {}, marks=LONG),
        pytest.param("gpt2", {}, marks=LONG),
    ],
)
def test_requests_that_are_served_together_get_transformers_tokens(family, options, tmp_path):
    assert_greedy(saved(family, tmp_path)[1], "edge", max_model_len=40, **options)


@LONG
def test_pretrained_gpt2_gets_them_too():
    assert_greedy("hf:openai-community/gpt2", "tpuv6e")


@LONG
def test_a_block_that_is_given_to_two_requests_fails_the_check(monkeypatch, tmp_path):
    monkeypatch.setattr(blocks.BlockPool, "name", lambda pool, block, name: None)
    take = blocks.BlockPool.take
    monkeypatch.setattr(blocks.BlockPool, "release", lambda pool, _: pool.__init__(pool.size + 1))
    monkeypatch.setattr(blocks.BlockPool, "take", lambda pool, n: [1] * len(take(pool, n)))
    options = CRAMPED | {"num_gpu_blocks_override": 99, "max_model_len": 40}
    assert not npucc.serve(saved("llama", tmp_path)[1], "edge", check_tokens=True, **options).passed


def test_the_highest_rate_with_its_page_diff_and_sweep(cli, tmp_path):
    serve = f"hf:{saved('llama', tmp_path / 'model', num_hidden_layers=1)[1][3:]} {SMALL}"
    limits = "--goodput ttft:0.05 tpot:1"
    outcome = cli(*f"serve {serve} {limits} --find-rate --json a.json --html a.html".split())
    assert outcome.status == 0, outcome.err
    report = json.loads((tmp_path / "a.json").read_text())
    rate, curve = report["max_request_rate"], report["load_curve"]
    above = min((p for p in curve if p["request_rate"] > rate), key=lambda p: p["request_rate"])
    assert (
        report["attainment"] >= 0.9 > above["attainment"] and above["request_rate"] <= 1.02 * rate
    )
    assert report["interpolation"]["mean_error"] < 0.05
    assert "against load" in (tmp_path / "a.html").read_text()

    serve += f" --request-rate {rate}"
    cli(*f"serve {serve} --step-overhead 1ms --json b.json".split())
    assert cli("diff", "a.json", "b.json", "--threshold", 5).status == 1
    sweep = cli(*f"sweep {serve} --vary step_overhead=0s,1ms -j 1 --json -".split())
    slower = json.loads((tmp_path / "b.json").read_text())
    rows = json.loads(sweep.out)["rows"]
    assert [row["mean_ttft_ms"] for row in rows] == [report["mean_ttft_ms"], slower["mean_ttft_ms"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet18", "cannot be served"),
        ("llama3-8b --find-rate", "Add --goodput"),
        ("llama3-8b --goodput itl:5", "at most once"),
        ("llama3-8b --request-rate 0", "must be a number"),
        ("llama3-8b --requests no.csv", "Cannot read no.csv"),
        ("llama3-8b --step-overhead soon", "expected a duration"),
        ("llama3-8b --prefill-config edge", "needs --prefill-replicas"),
        ("llama3-8b --scheduling-policy sjf", "no policy 'sjf'"),
    ],
)
def test_bad_options_are_refused(arguments, message, cli):
    outcome = cli("serve", *arguments.split())
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
