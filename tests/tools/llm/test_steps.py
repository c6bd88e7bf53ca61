"""Prefill and decode of small language models: their values, and what they read."""

import json
import runpy
from itertools import product
from pathlib import Path

import pytest
import torch

import npucc
from npucc.tools.run.options import Options
from npucc.tools.workloads.llm.decoder import Decoder, Shape
from npucc.tools.workloads.llm.step import LanguageStep
from npucc.tools.workloads.named import capture_named
from tests.support import checked_report, chip
from tests.tools.llm.families import FAMILIES, saved, transformers


@pytest.mark.parametrize(
    ("family", "chips"),
    [
        pytest.param(*case, marks=[] if case == ("mistral", 4) else [pytest.mark.long])
        for case in product(FAMILIES, (None, 4))
    ],
)
def test_prefill_and_decode_match_the_whole_forward_pass(family, chips, tmp_path):
    model, spec = saved(family, tmp_path)
    config, tokens = (
        chip("edge", {"cores": 2, "scratchpad.size": "24KiB"}),
        torch.randint(101, (2, 12)),
    )
    prefill, decode = (
        npucc.compile_llm(spec, config, phase=phase, batch=2, seq=7, context=40, chips=chips)
        for phase in ("prefill", "decode")
    )
    logits = [prefill.run(tokens[:, :7])]
    decode.write_state(prefill.read_state())
    logits += [decode.run(tokens[:, n : n + 1], torch.tensor(n)) for n in range(7, 12)]
    want = model(tokens).logits[:, 6:]
    torch.testing.assert_close(torch.stack(logits, 1), want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_built_in_decoder_computes_what_transformers_does(family, tmp_path):
    model, _ = saved(family, tmp_path, rms_norm_eps=1e-5)
    base, experts = model.config.rope_parameters["rope_theta"], 4 * (family == "mixtral")
    decoder = Decoder(Shape(2, 64, 96, 4, 2, 101, base, experts, 2))
    decoder.load_state_dict({k.removeprefix("model."): v for k, v in model.state_dict().items()})
    step, tokens = LanguageStep(decoder, 200), torch.randint(101, (2, 151))
    with torch.no_grad():
        got = torch.stack([step(tokens[:, :150]), step(tokens[:, 150:], torch.tensor(150))], 1)
        torch.testing.assert_close(got, model(tokens).logits[:, -2:], atol=1e-3, rtol=1e-3)


def test_one_decode_binary_reads_the_live_cache_and_writes_one_token(tmp_path, cli):
    _, spec = saved("llama", tmp_path / "model", max_position_embeddings=4096)
    chosen = ("--phase", "decode", "--context", "4096", "--dtype", "fp16", "--no-weights")
    small = ("-c", "edge", "--set", "scratchpad.size=64KiB")
    assert cli("compile", spec, *chosen, *small, "-o", "step.npu").status == 0
    early, late = (
        json.loads(cli("sim", "step.npu", "--argument", str(position), "--json", "-").out)
        for position in (1023, 4095)
    )
    assert late["llm"]["cache_bytes_per_token"] == 256
    assert late["llm"]["tokens_per_second"] == 1 / late["llm"]["time_per_output_token_seconds"]
    saved_bytes = late["dram"]["read_bytes"] - early["dram"]["read_bytes"]
    assert saved_bytes == pytest.approx(3072 * 256, rel=0.1)
    assert early["dram"]["write_bytes"] == late["dram"]["write_bytes"] < 8192
    writers = [layer for layer in late["layers"] if "index_copy" in layer["operators"]]
    assert sum(layer["dram"]["write_bytes"] for layer in writers) == 256
    assert early["lower_bound_cycles"] <= early["cycles"]
    assert "must be from 0 to 4,095" in cli("sim", "step.npu", "--argument", "4096").err

    assert cli("dump", "step.npu", "-o", "step.s").status == 0
    assert cli("as", "step.s", "-o", "again.npu").status == 0
    assert npucc.simulate(npucc.load("again.npu")).cycles == late["cycles"]


@pytest.mark.long
def test_decode_reads_no_more_of_the_cache_than_its_window(tmp_path):
    _, spec = saved("mistral", tmp_path, num_hidden_layers=1, sliding_window=1024)
    config = chip("edge", {"scratchpad.size": "64KiB"})
    step = npucc.compile_llm(spec, config, phase="decode", context=8192, weights=False)
    first, full, last = (
        npucc.simulate(step.with_argument(position)).to_dict()["dram"]["read_bytes"]
        for position in (0, 1023, 8191)
    )
    assert 0.7 * 1024 * 256 < full - first <= last - first < 1.3 * 1024 * 256


@pytest.mark.long
@pytest.mark.parametrize("stage", ["graph", "tile"])
def test_the_launch_argument_survives_the_text_forms(stage, tmp_path, cli):
    _, spec = saved("llama", tmp_path / "model", num_hidden_layers=1)
    small = ("-c", "edge", "--set", "scratchpad.size=16KiB")
    chosen = ("--phase", "decode", "--context", "512", "--seq", "100", *small)
    assert cli("ir", spec, *chosen, "--stage", stage, "-o", "step.mlir").status == 0
    direct, by_text = (
        json.loads(cli("run", *arguments, "--check-hazards", "--json", "-").out)
        for arguments in ((spec, *chosen), ("step.mlir", *small))
    )
    assert direct["check"]["passed"]
    assert by_text["macs"] == direct["macs"]


@pytest.mark.parametrize(("window", "share"), [(None, 0.6), (64, 0.3)])
def test_the_masks_and_shared_heads_of_a_plain_forward_pass_are_recovered(window, share, tmp_path):
    _, spec = saved("mistral", tmp_path, num_hidden_layers=1, sliding_window=window)
    source = capture_named(spec, Options(seq=512))
    report = checked_report(source, chip("edge", {"scratchpad.size": "64KiB"}))
    layers = [x for x in report["layers"] if "scaled_dot_product_attention" in x["operators"]]
    assert 0 < sum(layer["macs"] for layer in layers) < share * 2 * 512 * 512 * 64
    products = [op for op in source.graph.ops() if op.is_contraction]
    keys = next(op for op in products if "attention" in op.location.operator).inputs[1]
    assert keys.value.size == 2 * 512 * 16


@pytest.mark.parametrize(
    ("weight_dtype", "element_bytes"),
    [
        ("int4", 0.5),
        pytest.param("int8", 1, marks=pytest.mark.long),
        pytest.param(None, 4, marks=pytest.mark.long),
    ],
)
def test_decode_reads_only_the_routed_experts_as_stored(weight_dtype, element_bytes, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_local_experts": 8}
    _, spec = saved("mixtral", tmp_path, num_hidden_layers=1, **sizes)
    source = capture_named(spec, Options(phase="decode", context=8, weight_dtype=weight_dtype))
    report = checked_report(source, chip("edge", {"scratchpad.size": "128KiB"}))
    used_bytes = (2 * 3 * 128 * 512 + 128 * (192 + 101)) * element_bytes
    assert used_bytes < report["dram"]["requested_bytes"] < 1.2 * used_bytes
    assert report["indices"] == "real"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet18 --phase decode", "takes no --phase"),
        ("gemm:8x8x8 --weight-dtype int4", "multiplies by no weights"),
        ("llama3-8b --seq 9 --context 8", "Raise --context"),
        ("llama3-8b --context 0", "--context must be"),
        ("hf:gpt2 --phase decode --context 2000", "has 1,024 positions"),
        ("hf:gpt2 --phase prefill --train", "cannot train"),
    ],
)
def test_refusals(arguments, message, cli):
    saved("gpt2", Path("gpt2"))
    result = cli("run", *arguments.split())
    assert (result.status, message in result.err) == (2, True), result.err


@pytest.mark.long
def test_pretrained_gpt2_generates_the_tokens_that_pytorch_does(monkeypatch, capsys):
    name, prompt = "openai-community/gpt2", "The best way to design a chip is"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be fetched")
    want = model.generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=16, do_sample=False
    )
    monkeypatch.setattr("sys.argv", ["generate.py", "--tokens", "16", prompt])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/generate.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith(tokenizer.decode(want[0]) + "\n\nOn tpuv6e")
