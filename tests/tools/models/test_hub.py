"""`hf:` models from folders that the tests write. Pretrained ones are in test_families.py."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from npucc import Error
from npucc.tools.workloads.models.resolve import load_model

TEXT = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}


@pytest.fixture
def folder(tmp_path):
    config = transformers.BertConfig(vocab_size=50, max_position_embeddings=32, **TEXT)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_a_folder_gives_the_saved_class_and_weights(folder):
    model = load_model(f"hf:{folder}", batch=2, seq=5, dtype="bf16")
    assert type(model.module) is transformers.BertForMaskedLM and not model.module.training
    assert model.kwargs["input_ids"].shape == (2, 5)
    name = "bert.encoder.layer.0.output.dense.weight"
    saved = load_file(folder / "model.safetensors")[name]
    assert torch.equal(model.module.get_parameter(name), saved.bfloat16())


def test_without_weights_the_config_is_enough(folder, cli):
    (folder / "model.safetensors").unlink()
    model = load_model(f"hf:{folder}", weights=False)
    assert model.options == {"batch": 1, "seq": 32}
    assert all(each.is_meta for each in (*model.module.parameters(), model.kwargs["input_ids"]))
    outcome = cli("run", f"hf:{folder}")
    assert outcome.status == 2 and "Use --no-weights" in outcome.err


@pytest.mark.parametrize("replacement", [None, torch.zeros(3)])
def test_weights_are_never_made_up(folder, replacement):
    name = "bert.encoder.layer.0.output.dense.bias"
    tensors = load_file(folder / "model.safetensors") | {name: replacement}
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(Error, match=f"does not fit BertForMaskedLM.*{name}"):
        load_model(f"hf:{folder}")


def test_a_models_own_code_is_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    edit_config(folder, architectures=["OwnModel"])
    assert type(load_model(f"hf:{folder}", weights=False).module) is transformers.BertModel
    edit_config(folder, model_type="own")
    with pytest.raises(Error, match="never runs code"):
        load_model(f"hf:{folder}")
    assert not (folder / "ran").exists()


def test_bad_requests_are_refused(folder, monkeypatch):
    with pytest.raises(Error, match="32 positions"):
        load_model(f"hf:{folder}", seq=33)
    with pytest.raises(Error, match="is not a folder"):
        load_model(f"hf:{folder}/none")
    with pytest.raises(Error, match="Name a model"):
        load_model("hf:")
    (folder / "config.json").write_text("{")
    with pytest.raises(Error, match="Cannot read the config"):
        load_model(f"hf:{folder}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Error, match=r"pip install transformers"):
        load_model(f"hf:{folder}")


VISION = TEXT | {"image_size": 8, "patch_size": 4}
INPUTS = {
    "ViTModel": (VISION, {"pixel_values": (3, 3, 8, 8)}),
    "T5Model": ({"num_layers": 1}, {"input_ids": (3, 9), "decoder_input_ids": (3, 9)}),
    "WhisperModel": ({}, {"input_features": (3, 80, 3000), "decoder_input_ids": (3, 9)}),
    "Wav2Vec2Model": ({"num_hidden_layers": 1}, {"input_values": (3, 9)}),
    "CLIPModel": (
        {"text_config": TEXT, "vision_config": VISION},
        {"input_ids": (3, 9), "pixel_values": (3, 3, 8, 8)},
    ),
    "LlavaModel": (
        {"text_config": TEXT, "vision_config": VISION, "image_seq_length": 4},
        {"input_ids": (3, 9), "pixel_values": (3, 3, 8, 8)},
    ),
}


@pytest.mark.parametrize("name", INPUTS)
def test_example_inputs_suit_the_model(tmp_path, name):
    settings, shapes = INPUTS[name]
    getattr(transformers, name).config_class(architectures=[name], **settings).save_pretrained(
        tmp_path
    )
    seq = None if name == "ViTModel" else 9
    kwargs = load_model(f"hf:{tmp_path}", batch=3, seq=seq, weights=False).kwargs
    assert {key: value.shape for key, value in kwargs.items() if key != "use_cache"} == shapes
    if seq is None:
        with pytest.raises(Error, match="takes no --seq"):
            load_model(f"hf:{tmp_path}", seq=9, weights=False)


def test_text_with_an_image_runs_without_the_models_assertion(tmp_path, cli):
    kind, settings = transformers.LlavaModel, INPUTS["LlavaModel"][0]
    config = kind.config_class(**settings, image_token_id=5, vision_feature_layer=-1)
    kind(config).save_pretrained(tmp_path / "llava")
    outcome = cli("run", f"hf:{tmp_path / 'llava'}", "--seq", 9)
    assert outcome.status == 0, outcome.err
    assert "does not check the assertion in modeling_llava.py" in outcome.err
