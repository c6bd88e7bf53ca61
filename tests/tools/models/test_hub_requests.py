"""`hf:` models in other types, in training and as steps; and advice that works when followed."""

import json

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.utils import _http

import npucc
from npucc import Error
from npucc.compiler.frontend.user_code import named_tensors
from npucc.tools.workloads.models.resolve import load_model
from npucc.tools.workloads.precision import FLOATS, with_dtype
from npucc.tools.workloads.request import Model

TEXT = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
WORDS = TEXT | {"vocab_size": 50}
DECODER = WORDS | {"num_key_value_heads": 2, "head_dim": 8}
VISION = TEXT | {"image_size": 8, "patch_size": 4}
EXPERTS = DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SETTINGS = {
    "LlamaForCausalLM": DECODER,
    "GemmaForCausalLM": DECODER,
    "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "d_ff": 24, "num_layers": 1},
    "ViTForImageClassification": VISION,
    "Qwen2MoeForCausalLM": EXPERTS | {"shared_expert_intermediate_size": 64},
    "Qwen3NextForCausalLM": EXPERTS
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 2, "shared_expert_intermediate_size": 8},
    "GptOssForCausalLM": DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "LlavaForConditionalGeneration": {"text_config": DECODER, "vision_config": VISION},
    "Gemma3ForConditionalGeneration": {"text_config": DECODER, "vision_config": VISION}
    | {"mm_tokens_per_image": 4},
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, **settings):
    kind = getattr(transformers, name)
    kind(kind.config_class(**SETTINGS.get(name, WORDS) | settings)).save_pretrained("model")
    return kind


def types(module):
    return {name: tensor.dtype for name, tensor in named_tensors(module).items()}


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["GemmaForCausalLM", "T5ForConditionalGeneration"])
def test_a_dtype_gives_the_types_of_from_pretrained(name, dtype):
    kind = saved(name)
    want = kind.from_pretrained("model", dtype=FLOATS[dtype])
    assert (torch.float32 in types(want).values()) == ("Gemma" in name or dtype == "fp16")
    models = [load_model("hf:model", dtype=dtype, weights=each) for each in (True, False)]
    models.append(Model(torch.nn.Sequential(kind.from_pretrained("model")), ()))
    *loaded, (wrapped,) = (with_dtype(model, dtype).module for model in models)
    assert [types(each) for each in (*loaded, wrapped)] == [types(want)] * 3
    torch.testing.assert_close(named_tensors(wrapped), named_tensors(want), atol=0, rtol=0)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_step_in_16_bits_keeps_its_rotary_frequencies_wide(phase):
    saved("LlamaForCausalLM")
    step = with_dtype(load_model("hf:model", dtype="bf16", phase=phase, seq=4), "bf16").module
    wide = {name.rpartition(".")[2] for name, kind in types(step).items() if kind.itemsize > 2}
    assert wide == {"inv_freq", "original_inv_freq"}


def test_a_compiled_module_turns_by_the_right_angle_at_a_late_position():
    class Cosines(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.llama = transformers.LlamaModel(transformers.LlamaConfig(**DECODER))

        def forward(self, x, positions):
            return self.llama.rotary_emb(x, positions)[0]

    module, inputs = Cosines(), (torch.ones(1), torch.tensor([[4000]]))
    got = npucc.compile(module, inputs, "edge", dtype="bf16").run(*inputs)
    torch.testing.assert_close(got.float(), module(*inputs), atol=2**-8, rtol=0)


def test_a_config_that_names_no_architecture_gets_the_head_that_is_needed():
    transformers.LlamaConfig(**DECODER).save_pretrained("model")
    with pytest.warns(match="holds only a config, so it is timed without values"):
        step = load_model("hf:model", phase="decode", seq=4).module
    trained = load_model("hf:model", train=True, weights=False).module
    assert type(step.model) is type(trained) is transformers.LlamaForCausalLM
    assert type(load_model("hf:model", weights=False).module) is transformers.LlamaModel


def test_a_causal_model_trains(cli):
    saved("LlamaForCausalLM")
    outcome = cli("run", "hf:model", "--train", "--seq", 4, "--json", "-")
    assert json.loads(outcome.out)["check"]["passed"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("T5ForConditionalGeneration", {"decoder_start_token_id": 0}),
        ("ViTForImageClassification", {}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}),
        *((f"BertFor{head}", {}) for head in ("MaskedLM", "PreTraining", "MultipleChoice")),
        *((f"BertFor{head}", {}) for head in ("TokenClassification", "QuestionAnswering")),
    ],
)
def test_each_head_gets_labels_and_whole_weights(name, settings):
    kind = saved(name, **settings)
    model = load_model("hf:model", train=True, batch=3, dtype="bf16")
    assert model.module.training and model.module(**model.kwargs).loss.isfinite()
    torch.testing.assert_close(
        model.module.state_dict(), kind.from_pretrained("model").state_dict()
    )


def test_a_model_without_a_head_cannot_train():
    saved("BertModel")
    with pytest.raises(Error, match="is a BertModel, which has no loss"):
        load_model("hf:model", train=True)


@pytest.mark.parametrize("name", [name for name in SETTINGS if "vision_config" in SETTINGS[name]])
def test_a_step_says_that_it_leaves_images_out(name):
    saved(name)
    with pytest.warns(match="only the text of hf:model: model.vision_tower is left out"):
        step = load_model("hf:model", phase="prefill", seq=4).module
    assert not any("vision_tower" in name for name in named_tensors(step))


@pytest.mark.filterwarnings("error:Each chip")
def test_a_shared_expert_is_split():
    saved("Qwen2MoeForCausalLM")
    shared = load_model("hf:model", chips=2, seq=4).parts.of(1).model.model.layers[0].mlp
    assert [tuple(each.shape) for each in shared.shared_expert.parameters()] == [
        (32, 16),
        (32, 16),
        (16, 32),
    ]


def test_large_weights_that_stay_whole_are_named():
    saved("GPT2LMHeadModel")
    with pytest.warns(match=r"Each chip holds 65.5 kB .* whole.*: transformer.wpe"):
        load_model("hf:model", chips=2, seq=4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen2MoeForCausalLM", "--chips 2"),
        ("Qwen2MoeForCausalLM", "--chips 2 --phase decode --weight-dtype int4"),
        ("Qwen2MoeForCausalLM", "--train"),
        ("GptOssForCausalLM", ""),
    ],
)
def test_mixtures_of_experts_match_pytorch(cli, name, options):
    saved(name)
    outcome = cli("run", "hf:model", "--seq", 4, *options.split(), "--json", "-")
    assert json.loads(outcome.out)["check"]["passed"]


@pytest.mark.long
def test_the_advice_for_a_users_own_mixture_of_experts_works():
    module = saved("Qwen2MoeForCausalLM").from_pretrained("model")
    call = {"input_ids": torch.tensor([[3, 1, 4]]), "use_cache": False}
    with pytest.raises(Error, match=r'set_experts_implementation\("batched_mm"\)'):
        npucc.compile(module, (), "edge", example_kwargs=call)
    module.set_experts_implementation("batched_mm")
    got = npucc.compile(module, (), "edge", example_kwargs=call).run(**call)
    torch.testing.assert_close(got.logits, module(**call).logits)


@pytest.mark.long
def test_the_advice_for_layers_without_a_cache_works(cli):
    saved("Qwen3NextForCausalLM")
    refusal = cli("run", "hf:model", "--seq", 4, "--phase", "decode").err
    assert "Leave out --phase" in refusal
    assert json.loads(cli("run", "hf:model", "--seq", 4, "--json", "-").out)["check"]["passed"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands a function in for the hub, behind the real client. No socket is opened."""
    httpx = _http.httpx2 if hasattr(_http, "httpx2") else _http.httpx

    def serve(status, code=""):
        def respond(request):
            if status is None:
                raise httpx.ConnectError("no route")
            return httpx.Response(status, headers={"X-Error-Code": code})

        transport = httpx.MockTransport(respond)
        huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    yield serve
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "it is gated. Ask for access .* log in with `hf auth login`"),
        (401, "RepoNotFound", "no such model.* private or gated, log in"),
        (503, "", "the hub cannot be reached"),
        (None, "", "the hub cannot be reached"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(hub, status, code, message):
    hub(status, code)
    with pytest.raises(Error, match=message):
        load_model("hf:someone/something")


def test_offline_mode_is_named(hub, monkeypatch):
    hub(None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Error, match=r"cannot be reached in offline mode.*Unset HF_HUB_OFFLINE"):
        load_model("hf:someone/something")


def test_no_kernel_comes_from_the_hub(monkeypatch):
    kind, asked = saved("LlamaForCausalLM"), []
    monkeypatch.setattr(kind, "set_use_kernels", lambda _, wanted, *more: asked.append(wanted))
    load_model("hf:model")
    assert asked == [False]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("model.onnx", r"ONNX is not read.*FILE.py:FUNCTION.*hf:ID.*\.pt2"),
        ("Net.TFLITE", "TensorFlow Lite is not read"),
        ("weights.pth", "checkpoints of weights.* are not read"),
        ("model.npu", "npucc sim model.npu"),
        ("model", "Give it as hf:model"),
        ("model/config.json", "Give it as hf:model"),
        ("https://huggingface.co/Qwen/Qwen2.5-0.5B", "give hf:Qwen/Qwen2.5-0.5B"),
        ("notes/net.txt", "Unknown model 'notes/net.txt'. Give a name"),
    ],
)
def test_what_is_not_read_is_named_with_what_is(spec, message):
    transformers.BertConfig().save_pretrained("model")
    with pytest.raises(Error, match=message):
        load_model(spec)
