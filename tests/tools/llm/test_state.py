"""Each layer keeps the state that it needs, and experts cost what is routed to them."""

import json

import pytest
import torch

import npucc
from npucc.tools.run.options import Options
from npucc.tools.workloads.named import capture_named
from tests.support import checked_report, chip
from tests.tools.llm.families import saved, transformers

census = pytest.importorskip("tests.tools.census")
LONG = pytest.mark.long
TOKENS = torch.randint(3, 99, (2, 22), generator=torch.Generator().manual_seed(0))


def small(family, folder):
    model = census.build(family)
    model.save_pretrained(folder)
    return model, f"hf:{folder}"


def assert_logits(got, model, tokens, **sources):
    with torch.no_grad():
        want = model(**{"decoder_" * bool(sources) + "input_ids": tokens}, **sources).logits[:, -1]
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "family",
    [
        "gemma3_text",
        "mamba",
        *(pytest.param(x, marks=LONG) for x in ("llama4_text", "deepseek_v3")),
    ],
)
def test_a_prompt_in_two_parts_and_then_tokens_beyond_the_window(family, tmp_path):
    model, spec = small(family, tmp_path)
    sizes = {"batch": 2, "context": 24}
    program, length = npucc.compile_llm(spec, "edge", phase="prefill", seq=9, **sizes), 9
    assert_logits(program.run(TOKENS[:, :9]), model, TOKENS[:, :9])
    steps = [("prefill", {"seq": 3, "cached": 5}, 3, 2), ("decode", {}, 1, 3)]
    for phase, own, count, rounds in steps[family == "mamba" :]:
        state, program = (
            program.read_state(),
            npucc.compile_llm(spec, "edge", phase=phase, **own, **sizes),
        )
        program.write_state(state)
        for _ in range(rounds):
            logits = program.run(TOKENS[:, length : length + count], torch.tensor(length))
            length += count
            assert_logits(logits, model, TOKENS[:, :length])
    slots = {x.shape[2] for name, x in program.read_state().items() if name.endswith("keys")}
    assert slots == {"mamba": set(), "deepseek_v3": {24}}.get(family, {8, 24})


@pytest.mark.long
def test_sequences_stand_at_different_positions_and_read_only_their_own_keys(tmp_path):
    model, spec = saved("mistral", tmp_path, sliding_window=12)
    decode = npucc.compile_llm(spec, "edge", phase="decode", positions=(3, 17), context=24)
    states = []
    for row, length in enumerate((3, 17)):
        prefill = npucc.compile_llm(spec, "edge", phase="prefill", seq=length, context=24)
        prefill.run(TOKENS[row : row + 1, :length])
        states.append(prefill.read_state())
    decode.write_state({name: torch.cat([each[name] for each in states]) for name in states[0]})
    logits = decode.run(TOKENS[[0, 1], [3, 17]].unsqueeze(1), torch.tensor([3, 17]))
    assert_logits(logits[:1], model, TOKENS[:1, :4])
    assert_logits(logits[1:], model, TOKENS[1:, :18])
    fuller = npucc.compile_llm(
        spec, "edge", phase="decode", positions=(11, 17), context=24, weights=False
    )
    more_macs = npucc.simulate(fuller).to_dict()["macs"] - npucc.simulate(decode).to_dict()["macs"]
    assert more_macs == 2 * 2 * 8 * 64  # layers, products, keys and width


def test_an_encoder_runs_once_and_its_keys_are_kept(tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=101, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    prefill, decode = (
        npucc.compile_llm(f"hf:{tmp_path}", "edge", phase=phase, seq=7, context=6, batch=2)
        for phase in ("prefill", "decode")
    )
    source = {"input_ids": TOKENS[:, 10:17]}
    assert_logits(prefill.run(TOKENS[:, :1], **source), model, TOKENS[:, :1], **source)
    decode.write_state(prefill.read_state())
    for length in (1, 2):
        logits = decode.run(TOKENS[:, length : length + 1], torch.tensor(length))
        assert_logits(logits, model, TOKENS[:, : length + 1], **source)


@pytest.mark.long
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "google-t5/t5-small"])
def test_pretrained_encoder_decoders_give_greedy_tokens(name):
    if "whisper" in name:
        model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
        tone = torch.sin(torch.arange(48_000) * 0.17).numpy()
        extractor = transformers.WhisperFeatureExtractor()
        source, sizes = (
            {"input_features": extractor(tone, 16_000, return_tensors="pt").input_features},
            {},
        )
    else:
        model = transformers.T5ForConditionalGeneration.from_pretrained(name)
        text = "translate English to German: The house is wonderful, and the garden is large."
        ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
        source, sizes = {"input_ids": ids}, {"seq": ids.shape[1]}
    prefill, decode = (
        npucc.compile_llm(f"hf:{name}", phase=phase, context=16, **sizes)
        for phase in ("prefill", "decode")
    )
    ours = wanted = torch.tensor([[model.config.decoder_start_token_id]])
    logits = prefill.run(ours, **source)
    decode.write_state(prefill.read_state())
    for position in range(1, 12):
        ours = torch.cat((ours, logits.argmax(-1, keepdim=True)), 1)
        with torch.no_grad():
            wanted = torch.cat(
                (wanted, model(decoder_input_ids=wanted, **source).logits[:, -1:].argmax(-1)), 1
            )
        logits = decode.run(ours[:, -1:], torch.tensor(position))
    assert ours.tolist() == wanted.tolist()


def test_latent_attention_does_not_expand_its_cache(tmp_path):
    _, spec = small("deepseek_v3", tmp_path)
    workload = capture_named(spec, Options(phase="decode", context=512, dtype="bf16"))
    absorbed, expanded = (
        checked_report(workload.tuned(disable=off), chip())["macs"] for off in ((), ("reorder",))
    )
    assert 4 * absorbed < expanded


def test_experts_execute_just_the_routed_macs_in_training_too(tmp_path):
    _, spec = saved("mixtral", tmp_path, num_hidden_layers=1)
    for passes, train in ((1, False), (3, True)):
        report = checked_report(capture_named(spec, Options(seq=19, train=train)), chip())
        macs = sum(each["macs"] for each in report["layers"] if "experts" in each["name"])
        assert (report["bounds"], macs) == ("real", passes * 19 * 2 * 3 * 64 * 96)


@pytest.mark.long
def test_skewed_routing_reads_fewer_experts(cli, tmp_path):
    _, spec = saved("mixtral", tmp_path / "model", num_hidden_layers=1, num_local_experts=32)
    step = ("run", spec, "--phase", "decode", "--batch", 16, "--context", 2, "--json", "-")
    even, skewed = (json.loads(cli(*step, "--no-weights", "--routing-skew", x).out) for x in (0, 4))
    assert (even["bounds"], even["macs"]) == ("seeded", skewed["macs"])
    assert 2 * skewed["dram"]["requested_bytes"] < even["dram"]["requested_bytes"]
    assert "Add --no-weights" in cli(*step, "--routing-skew", 1).err
