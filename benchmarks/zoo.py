"""Time over the report's lower bound, for real architectures at their real widths, in bf16.

python benchmarks/zoo.py [NAME...]
"""

import sys
from statistics import geometric_mean

import torch
import torch.nn.functional as F
import transformers
from torch import empty, nn

import npucc
from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.named import capture_named
from npucc.tools.workloads.request import Model

CHIPS = ("tpuv6e", "tpuv3", "edge")
BATCH = 8


class DiffusionBlock(nn.Module):
    """A block of DiT-XL (Peebles and Xie, 2023), which a conditioning vector modulates."""

    def __init__(self, width=1152, heads=16):
        super().__init__()
        self.heads, self.modulate = heads, nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, condition):
        shift, scale, gate, shift2, scale2, gate2 = self.modulate(F.silu(condition)).chunk(6, -1)
        mixed = self.qkv(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        heads = mixed.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + gate * self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        hidden = self.up(F.layer_norm(x, x.shape[-1:]) * (1 + scale2) + shift2)
        return x + gate2 * self.down(F.gelu(hidden, approximate="tanh"))


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(DiffusionBlock() for _ in range(28))

    def forward(self, x, condition):
        for block in self.blocks:
            x = block(x, condition)
        return x


class UNet(nn.Module):
    """Ronneberger et al. (2015), with padding and batch norms."""

    def __init__(self, widths=(64, 128, 256, 512, 1024)):
        super().__init__()

        def twice(inputs, outputs):
            first, second = (nn.Conv2d(n, outputs, 3, padding=1) for n in (inputs, outputs))
            return nn.Sequential(
                *(x for conv in (first, second) for x in (conv, nn.BatchNorm2d(outputs), nn.ReLU()))
            )

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(twice(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, grow(x)], 1))
        return self.head(x)


class Dlrm(nn.Module):
    """Naumov et al. (2019), at the widths of MLPerf, with smaller tables."""

    def __init__(self, tables=26):
        super().__init__()

        def layers(*widths):
            pairs = map(nn.Linear, widths, widths[1:])
            return nn.Sequential(*(x for linear in pairs for x in (linear, nn.ReLU())))

        self.bags = nn.ModuleList(nn.EmbeddingBag(500_000, 128, mode="sum") for _ in range(tables))
        self.bottom = layers(13, 512, 256, 128)
        self.top = layers(128 + (tables + 1) ** 2, 1024, 1024, 512, 256, 1)

    def forward(self, dense, ids):
        x = self.bottom(dense)
        features = torch.stack([x, *(bag(ids[n]) for n, bag in enumerate(self.bags))], 1)
        return self.top(torch.cat([x, (features @ features.mT).flatten(1)], 1))


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
        self.model = transformers.GPT2LMHeadModel(config)

    def forward(self, tokens, labels):
        return F.cross_entropy(self.model(tokens).logits.flatten(0, 1), labels.flatten())


def integers(*shape):
    return empty(shape, dtype=torch.int64)


def images(side=224, batch=BATCH):
    return empty(batch, 3, side, side)


def hub(name, *inputs, **settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).eval(), *inputs


def whisper_encoder():
    sizes = {"d_model": 768, "encoder_layers": 12, "encoder_ffn_dim": 3072}
    model, *_ = hub("WhisperModel", encoder_attention_heads=12, **sizes)
    return model.encoder, empty(1, 80, 3000)


B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
# Each gives a module and its inputs, or is a built-in model with its options.
MODELS = {
    "ResNet-50": ("resnet50", {"batch": BATCH}),
    "BERT-base": ("bert-base", {"seq": 512}),
    "ViT-B": ("vit-base", {"batch": BATCH}),
    "ResNeXt-50": ("resnext50_32x4d", {"batch": BATCH}),
    "Llama 3 8B, prefill": ("llama3-8b", {"seq": 2048, "phase": "prefill"}),
    "DiT-XL": lambda: (Diffusion(), empty(2, 1024, 1152), empty(2, 1, 1152)),
    "U-Net": lambda: (UNet().eval(), images(256, 2)),
    "DLRM": lambda: (Dlrm(), empty(2048, 13), integers(26, 2048, 20)),
    "EfficientNet-B0": lambda: hub("EfficientNetModel", images(), **B0),
    "ConvNeXt-T": lambda: hub("ConvNextModel", images()),
    "Swin-T": lambda: hub("SwinModel", images()),
    "Whisper-small encoder": whisper_encoder,
    "YOLOS-B detector": lambda: hub("YolosForObjectDetection", empty(1, 3, 512, 864)),
    "GPT-2, training": lambda: (NextToken(), integers(4, 1024), integers(4, 1024)),
    "ViT-B, training": ("vit-base", {"batch": BATCH, "train": True}),
}


def captured(name):
    options = {"weights": False, "dtype": "bf16", "train": name.endswith("training")}
    if isinstance(entry := MODELS[name], tuple):
        return capture_named(entry[0], Options(**options | entry[1]))
    with torch.device("meta"):
        module, *inputs = entry()
    return capture(Model(module, tuple(inputs)), name, Options(**options))


def reports(name):
    workload = captured(name)
    chips = (load_config(chip, {"dram.capacity": "64GiB"}) for chip in CHIPS)
    return [npucc.simulate(workload.compile(chip)).to_dict() for chip in chips]


def main(names):
    print(f"| Cycles ÷ bound | {' | '.join(f'`{chip}`' for chip in CHIPS)} |")
    print(f"|---|{'--:|' * len(CHIPS)}")
    found = []
    for name in names:
        found += (row := [x["cycles"] / x["lower_bound_cycles"] for x in reports(name)])
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in row)} |", flush=True)
    print(f"\nGeometric mean {geometric_mean(found):.2f}, worst {max(found):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
