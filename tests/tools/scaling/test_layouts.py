"""Every layout of eight chips trains and infers as PyTorch does on one device."""

import copy

import pytest
import torch
from torch import nn

import npucc
from npucc.tools.run.layout_words import degrees_of
from tests.tools.llm.families import saved, transformers

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 4, "hidden_size": 32}
SIZES = {"vocab_size": 48, "intermediate_size": 32, "initializer_range": 0.2, **HEADS}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(24, 16)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(gate.tanh() * value)


class Own(nn.Module):
    """A user's model, with a fused projection, biases and a tied table."""

    def __init__(self, layers):
        super().__init__()
        self.table, self.blocks = (
            nn.Embedding(48, 16),
            nn.Sequential(*(Block() for _ in range(layers))),
        )

    def forward(self, tokens):
        return self.blocks(self.table(tokens) / 4) @ self.table.weight.t()


class Logits(nn.Module):
    def __init__(self, family, layers, **changes):
        super().__init__()
        config = transformers.AutoConfig.for_model(
            family, **SIZES, num_hidden_layers=layers, **changes
        )
        self.inner = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, tokens):
        return self.inner(tokens, use_cache=False).logits


MODELS = {
    "own": Own,
    "llama": lambda layers: Logits("llama", layers),
    "mixtral": lambda layers: Logits("mixtral", layers, num_local_experts=8),
}
LAYOUTS = {
    "dp": {"parallel": "dp=8"},
    "fsdp": {"parallel": "fsdp=8"},
    "tp": {"parallel": "tp=8"},
    "tp-sequence": {"parallel": "tp=8", "sequence_parallel": True},
    "pp": {"parallel": "pp=8", "micro_batches": 2},
    "dp-fsdp-tp": {"parallel": "dp=2,fsdp=2,tp=2", "recompute": "selective"},
    "dp-tp-pp": {"parallel": "dp=2,tp=2,pp=2", "micro_batches": 4, "clip_grad_norm": 0.1},
    "fsdp-interleaved": {"parallel": "fsdp=4,pp=2", "micro_batches": 2, "interleave": 2},
    "fsdp-tp-offload": {"parallel": "fsdp=4,tp=2", "recompute": "full", "offload": "inputs"},
    "ep": {"parallel": "ep=8"},
    "ep-dp-tp": {"parallel": "ep=2,dp=2,tp=2"},
    "ep-fsdp-pp": {"parallel": "ep=2,fsdp=2,pp=2", "micro_batches": 2, "recompute": "full"},
}
QUICK = {("llama", "dp-tp-pp"), *(("own", name) for name in LAYOUTS)}
CASES = [
    pytest.param(model, name, marks=[pytest.mark.long] * ((model, name) not in QUICK))
    for model in MODELS
    for name in LAYOUTS
    if model == "mixtral" or not name.startswith("ep")
]


def next_token(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def built(model, layout):
    degrees = degrees_of(layout["parallel"])
    torch.manual_seed(0)
    module = MODELS[model](max(degrees["pp"] * layout.get("interleave", 1), 2))
    return module, degrees["dp"] * degrees["fsdp"] * degrees["ep"]


@pytest.mark.parametrize(("model", "name"), CASES)
def test_three_steps_give_the_parameters_of_one_device(model, name):
    layout = LAYOUTS[name]
    module, ranks = built(model, layout)
    twin, example = copy.deepcopy(module), torch.randint(48, (2, 4, 8))
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9)
    trainer = npucc.Trainer(
        module,
        (example[0],),
        "edge",
        loss=next_token,
        example_labels=(example[1],),
        lr=0.1,
        **layout,
    )
    for _ in range(3):
        tokens, labels = torch.randint(48, (2, ranks, 4, 8))
        optimizer.zero_grad()
        (loss := next_token(twin(tokens.flatten(0, 1)), labels)).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), layout.get("clip_grad_norm", 1e9))
        optimizer.step()
        assert trainer.step(tokens.squeeze(0), labels.squeeze(0)) == pytest.approx(
            loss.item(), 1e-4
        )
    trainer.read_back()
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "parallel",
    ["tp=4", "fsdp=2,tp=2", "pp=2,dp=2", pytest.param("ep=4,tp=2", marks=pytest.mark.long)],
)
def test_a_forward_pass_gives_the_results_of_one_device(parallel):
    layout = {"parallel": parallel, "micro_batches": 2 if "pp" in parallel else None}
    module, ranks = built("mixtral" if "ep" in parallel else "own", layout)
    tokens = torch.randint(48, (ranks, 4, 8))
    program = npucc.compile(module.eval(), (tokens[0],), "edge", **layout)
    want = module(tokens.flatten(0, 1)).unflatten(0, (ranks, 4)).squeeze(0)
    torch.testing.assert_close(program.run(tokens.squeeze(0)), want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {"parallel": "fsdp=2,tp=2,pp=2", "micro_batches": 2, "train": True, "dtype": "bf16"},
        ),
        (
            "gpt2",
            {
                "parallel": "dp=2,tp=2",
                "micro_batches": 2,
                "train": True,
                "optimizer": "adamw",
                "recompute": "full",
                "offload": "inputs",
                "sequence_parallel": True,
            },
        ),
        ("mixtral", {"parallel": "ep=2,tp=2,pp=2", "phase": "decode"}),
        pytest.param("mixtral", {"parallel": "ep=2", "train": True}, marks=pytest.mark.long),
        ("llama", {"parallel": "dp=2,tp=2", "micro_batches": 2, "weight_dtype": None}),
    ],
)
def test_the_value_check_follows_a_layout(family, options, tmp_path):
    report = npucc.run(saved(family, tmp_path)[1], "edge", batch=2, seq=8, **options).to_dict()
    assert report["check"]["verdict"] == "passed", report["check"]
    assert sum(layer["cycles"] for layer in report["layers"]) == report["cycles"]
