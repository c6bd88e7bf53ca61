"""Small language models with random weights, saved as transformers saves them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
}
FAMILIES = {
    "llama": SMALL,
    "mistral": SMALL | {"sliding_window": 5},
    "qwen3": SMALL,
    "mixtral": SMALL | {"num_local_experts": 4},
    "gpt2": {"vocab_size": 101, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
}


def saved(family, folder, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    return model, f"hf:{folder}"
