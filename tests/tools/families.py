"""The model families that are tested, and the page that lists them.

`python -m tests.tools.families` writes the page.
"""

import math
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from npucc.compiler.frontend.export import quietly
from npucc.tools.workloads.models.resolve import load_model
from npucc.tools.workloads.request import Model

PAGE = Path(__file__).parents[2] / "docs" / "reference/tested-models.md"

PRETRAINED = (
    "google-bert/bert-base-uncased",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "openai/whisper-tiny",
)

_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_DECODER = _ENCODER | {"vocab_size": 90, "num_key_value_heads": 2, "head_dim": 8}
_TOKENS = {"vocab_size": 90, "bos_token_id": 0, "eos_token_id": 7, "pad_token_id": 1}

# A class of transformers, its config, and --seq.
SMALL = {
    "MobileNetV2": (
        "MobileNetV2ForImageClassification",
        {"image_size": 32, "depth_multiplier": 0.25, "num_labels": 70},
        None,
    ),
    "ConvNeXt": (
        "ConvNextForImageClassification",
        {
            "image_size": 32,
            "hidden_sizes": [8, 16, 24, 32],
            "depths": [1, 1, 2, 1],
            "num_labels": 70,
        },
        None,
    ),
    "Swin": (
        "SwinModel",
        {
            "image_size": 64,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
        },
        None,
    ),
    "CLIP": (
        "CLIPModel",
        {
            "text_config": _ENCODER | _TOKENS,
            "vision_config": _ENCODER | {"image_size": 16, "patch_size": 4},
            "projection_dim": 24,
        },
        12,
    ),
    "Llama": ("LlamaForCausalLM", _DECODER, 12),
    "Mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 5}, 12),
    "Qwen3": ("Qwen3ForCausalLM", _DECODER, 12),
    "Mamba": (
        "MambaForCausalLM",
        {"vocab_size": 90, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 2},
        6,
    ),
}


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 12)
        self.lstm = nn.LSTM(12, 16, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, 50)

    def example(self):
        return (torch.randint(50, (2, 5)),)

    def forward(self, ids):
        hidden, state = self.lstm(self.embedding(ids))
        return self.head(hidden), state


class Dlrm(nn.Module):
    """Naumov et al., 2019: summed embedding bags, and the dot products of all pairs of features."""

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, 8, mode="sum") for rows in (40, 70, 100))
        self.bottom = nn.Sequential(nn.Linear(13, 24), nn.ReLU(), nn.Linear(24, 8), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(8 + 6, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())

    def example(self):
        return torch.randn(5, 13), torch.randint(40, (3, 11)), torch.tensor([0, 3, 3, 4, 9])

    def forward(self, dense, ids, offsets):
        x = self.bottom(dense)
        features = torch.stack([x, *(bag(ids[n], offsets) for n, bag in enumerate(self.bags))], 1)
        rows, columns = torch.tril_indices(4, 4, -1)
        return self.top(torch.cat([x, (features @ features.mT)[:, rows, columns]], 1))


class UNet(nn.Module):
    """Ronneberger et al., 2015; one way up is a transposed convolution and one is bilinear."""

    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(
                *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
                *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU()),
            )

        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 16)])
        self.transposed = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.up = nn.ModuleList([block(16, 8), block(12, 4)])
        self.head = nn.Conv2d(4, 2, 1)

    def example(self):
        return (torch.randn(2, 3, 16, 16),)

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](functional.max_pool2d(fine, 2))
        coarse = self.down[2](functional.avg_pool2d(middle, 2))
        x = self.up[0](torch.cat([self.transposed(coarse), middle], 1))
        x = functional.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(self.up[1](torch.cat([x, fine], 1)))


OWN = {"LSTM": Lstm, "DLRM": Dlrm, "U-Net": UNet}
NAMES = (*PRETRAINED, *SMALL, *OWN)


def build(name, folder):
    if name in PRETRAINED:
        return load_model(f"hf:{name}")
    torch.manual_seed(0)
    if name in OWN:
        module = _scrambled(OWN[name]())
        return Model(module, module.example())
    import transformers

    class_name, settings, seq = SMALL[name]
    kind = getattr(transformers, class_name)
    _scrambled(kind(kind.config_class(**settings))).save_pretrained(folder)
    return load_model(f"hf:{folder}", batch=2, seq=seq)


def _scrambled(module):
    """Fresh models have zero biases and tiny weights, with which a wrong program could pass."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() > 1:
            tensor.normal_(std=1 / math.sqrt(tensor[0].numel()))
        elif tensor.is_floating_point():
            tensor += 0.3 * torch.rand_like(tensor) + 0.5 * name.endswith("layer_scale_parameter")
    return module.eval()


def operators(model):
    """The ATen operators that the model calls, before any is decomposed."""
    with quietly():
        exported = torch.export.export(model.module, model.inputs, dict(model.kwargs))
    graphs = (m.graph for m in exported.graph_module.modules() if hasattr(m, "graph"))
    targets = (node.target for graph in graphs for node in graph.nodes)
    names = {t.overloadpacket.__name__ for t in targets if isinstance(t, torch._ops.OpOverload)}
    return sorted(name for name in names if not name.startswith("_assert"))


def row(name, model):
    weights = "pretrained" if name in PRETRAINED else "small, random"
    source = "written for the test" if name in OWN else f"`{type(model.module).__name__}`"
    title = f"`hf:{name}`" if name in PRETRAINED else name
    return f"| {title} | {source} | {weights} | {', '.join(f'`{n}`' for n in operators(model))} |"


_HEAD = """# Tested models

The values of each model here match PyTorch's under the [value check](value-check.md): all in fp32,
and the small ones also in bf16 and int8. Most run in the long suite. Operators are named as the
model calls them; `npucc list ops` shows all that npucc takes.
`python -m tests.tools.families` writes this page, and a test keeps it current.

| Model | Class | Weights | Operators |
|---|---|---|---|
"""


def page(rows):
    return _HEAD + "".join(f"{row}\n" for row in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row(name, build(name, Path(scratch, name))) for name in NAMES]
    PAGE.write_text(page(rows), encoding="utf-8")
