"""Language models split over chips, and those that do not fit."""

import json
import re
import zipfile
from pathlib import Path

import pytest
import torch

import npucc
from npucc.backend_sim.execution import cluster
from npucc.tools.workloads.models.resolve import load_model
from tests.tools.llm.families import SMALL, saved, transformers


def test_run_checks_the_whole_model_and_shows_the_communication(cli, monkeypatch):
    _, spec = saved("llama", Path("model"), num_hidden_layers=1)
    chosen = ("run", spec, "--phase", "decode", "--context", 16, "--chips", 2, "-c", "edge")
    assert cli(*chosen, "--check-hazards", "--json", "r.json", "--html", "r.html").status == 0
    report = json.loads(Path("r.json").read_text())
    assert report["check"]["passed"]
    assert [(each["pattern"], each["size_bytes"]) for each in report["cluster"]["collectives"]] == [
        ("all_gather", 4 * 64),
        ("all_reduce", 4 * 64),
        ("all_reduce", 4 * 64),
        ("all_gather", 4 * 102),
    ]
    llm = report["llm"]
    assert llm["time_per_output_token_seconds"] > report["cluster"]["exposed_seconds"] > 0
    assert llm["cache_bytes_per_token"] == 2 * 2 * 16 * 4
    assert llm["joules_per_token"] == pytest.approx(2 * report["energy"]["joules_per_token"])
    assert "Per output token" in Path("r.html").read_text(encoding="utf-8")
    monkeypatch.setattr(
        cluster, "_exchange", lambda chips, _: [c.queue.popleft() for c in chips.values()]
    )
    assert cli(*chosen).status == 1


@pytest.mark.long
@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", "--weight-dtype int4"),
        ("gpt2", "--weight-dtype int8 --topology switch-8 --algorithm tree"),
        ("qwen3", "--dtype bf16"),
    ],
)
def test_low_precision_on_four_chips(family, options, phase, cli):
    _, spec = saved(family, Path("model"), num_hidden_layers=1, tie_word_embeddings=True)
    chosen = ("--phase", phase, "--seq", 9, "--context", 16, "--batch", 3, "--chips", 4)
    result = cli("run", spec, *chosen, *options.split(), "--check-hazards", "--json", "-")
    assert json.loads(result.out)["check"]["passed"]


@pytest.mark.long
def test_a_saved_binary_holds_every_part_and_takes_the_cache_of_one_chip(cli):
    model, spec = saved("mixtral", Path("model"), num_hidden_layers=1)
    tokens, sizes = torch.randint(101, (1, 6)), {"seq": 5, "context": 8}
    prefill = npucc.compile_llm(spec, "edge", phase="prefill", **sizes)
    prefill.run(tokens[:, :5])
    npucc.compile_llm(spec, "edge", phase="decode", chips=4, **sizes).save("step.npu")
    decode = npucc.load("step.npu")
    decode.write_state(prefill.read_state())
    torch.testing.assert_close(decode.read_state(), prefill.read_state(), atol=0, rtol=0)
    got = decode.run(tokens[:, 5:], torch.tensor(5))
    torch.testing.assert_close(got, model(tokens).logits[:, -1], atol=1e-4, rtol=1e-4)
    with pytest.raises(npucc.Error, match=r"of shape \[1, 2, 8, 16\]"):
        decode.write_state({"cache.0.keys": torch.zeros(1, 1, 8, 16)})

    chosen = ("--phase", "decode", "--seq", 5, "--context", 8, "--chips", 4, "-c", "edge")
    ran = json.loads(cli("run", spec, *chosen, "--json", "-").out)
    assert cli("dump", "step.npu", "-o", "step.s").status == 0
    assert cli("as", "step.s", "--weights", "step.npu", "-o", "again.npu").status == 0
    timed = json.loads(cli("sim", "again.npu", "--json", "-").out)
    assert (timed["cycles"], timed["indices"]) == (ran["cycles"], "real")

    with zipfile.ZipFile("step.npu") as whole, zipfile.ZipFile("cut.npu", "w") as cut:
        for name in set(whole.namelist()) - {"rank2/constants.bin"}:
            cut.writestr(name, whole.read(name))
    assert "has no rank2/constants.bin" in cli("sim", "cut.npu").err


@pytest.mark.parametrize(
    "name", [pytest.param("llama3-70b", marks=pytest.mark.long), "mixtral-8x7b"]
)
def test_each_of_eight_chips_holds_an_eighth(name):
    model = load_model(name, phase="decode", context=64, dtype="bf16", chips=8)
    whole, part = (
        sum(tensor.numel() for tensor in step.state_dict().values())
        for step in (model.module, model.parts.of(7))
    )
    assert part == pytest.approx(whole / 8, rel=1e-3)


def test_a_model_too_large_is_refused_with_its_bytes_and_ways_out(cli):
    chosen = ("--phase", "decode", "--context", 4096, "--dtype", "bf16", "-c", "tpuv6e")
    result = cli("run", "mixtral-8x7b", *chosen)
    needed = re.search(r"needs ([\d,]+) bytes", result.err)[1]
    assert int(needed.replace(",", "")) == 2 * 46_702_792_704 + 4096 * 32 * 2 * 1024 * 2
    assert result.status == 2 and "--chips 4; or --weight-dtype int4; or a larger" in result.err


@pytest.mark.parametrize(
    ("kind", "chips", "message"),
    [
        ("llama", 3, "Use --chips with one of 1, 2, 4."),
        ("phi3", 2, "as 'colwise_gather_output'"),
        ("opt", 2, "no tensor-parallel plan"),
        ("mamba", 2, "no tensor-parallel plan"),
    ],
)
def test_what_cannot_be_split_is_refused(kind, chips, message, cli):
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, **SMALL)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    result = cli("run", "hf:model", "--chips", chips)
    assert (result.status, message in " ".join(result.err.split())) == (2, True), result.err
