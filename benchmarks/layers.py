"""Time over the lower bound, for ordinary layers that a compiler can easily make very slow.

The bound is the report's, which does not depend on the schedule. Everything is in bf16.

    python benchmarks/layers.py [CHIP...]
"""

import sys
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from cliffs import Call
from torch import empty, nn

import npucc
from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.request import Model

CHIPS = ("tpuv6e", "tpuv3", "edge")


def rotate_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class FourBitLinear(nn.Module):
    def __init__(self, inputs, outputs, group=64):
        super().__init__()
        self.register_buffer("codes", empty(outputs, inputs // 2, dtype=torch.uint8))
        self.register_buffer("scales", empty(outputs, inputs // group, 1))

    def forward(self, x):
        fields = torch.stack([self.codes >> 4, self.codes & 15], -1)
        groups = fields.view(*self.scales.shape[:2], -1).to(x.dtype) - 8
        return F.linear(x, (groups * self.scales).flatten(1))


class ImageTokens(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))

    def forward(self, text, is_image, patches):
        return self.project(text.masked_scatter(is_image.unsqueeze(-1), patches))


class AttentionLoss(nn.Module):
    def __init__(self, heads, size):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(heads * size, heads * size) for _ in "qkv")
        self.heads = heads

    def forward(self, x):
        split = (
            each(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.projections
        )
        return F.scaled_dot_product_attention(*split, is_causal=True).abs().mean()


class VocabularyLoss(nn.Linear):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x), labels)


def integers(*shape):
    return empty(shape, dtype=torch.int64)


def attention(*shape, **options):
    attend = Call(lambda *operands: F.scaled_dot_product_attention(*operands, **options))
    return attend, *(empty(shape) for _ in "qkv")


# Each gives a module and its inputs.
LAYERS = {
    "Rotary embedding of pairs": lambda: (
        Call(rotate_pairs),
        empty(4096, 32, 128),
        *(empty(4096, 1, 64) for _ in "cs"),
    ),
    "Rotary embedding of halves": lambda: (
        Call(rotate_halves),
        empty(32, 4096, 128),
        *(empty(4096, 128) for _ in "cs"),
    ),
    "Linear with packed 4-bit weights": lambda: (FourBitLinear(5120, 5120), empty(4, 5120)),
    "Embedding bags of one length": lambda: (nn.EmbeddingBag(500_000, 256), integers(4096, 20)),
    "Ragged embedding bags": lambda: (
        nn.EmbeddingBag(500_000, 256, mode="sum"),
        integers(81_920),
        integers(1024),
    ),
    "Attention, heads of 128": lambda: attention(1, 16, 6144, 128),
    "Attention, heads of 48": lambda: attention(4, 8, 3072, 48),
    "Causal attention": lambda: attention(1, 16, 6144, 128, is_causal=True),
    "Causal attention, training": lambda: (AttentionLoss(12, 128), empty(1, 6144, 1536)),
    "Cross-entropy, training": lambda: (
        VocabularyLoss(1024, 32_000),
        empty(4096, 1024),
        integers(4096),
    ),
    "Image tokens into a projection": lambda: (
        ImageTokens(3072),
        empty(2, 1024, 3072),
        empty(2, 1024, dtype=torch.bool),
        empty(1152, 3072),
    ),
    "Depthwise convolution": lambda: (
        nn.Conv2d(144, 144, 5, padding=2, groups=144),
        empty(16, 144, 56, 56),
    ),
    "Top 40 of a vocabulary": lambda: (Call(lambda x: x.topk(40)), empty(16, 151_936)),
}


def ratios(name, chips):
    with torch.device("meta"):
        module, *inputs = LAYERS[name]()
    options = Options(weights=False, dtype="bf16", train=name.endswith("training"))
    workload = capture(Model(module, tuple(inputs)), name, options)
    reports = (npucc.simulate(workload.compile(load_config(chip))).to_dict() for chip in chips)
    return [report["cycles"] / report["lower_bound_cycles"] for report in reports]


def main(chips):
    print(f"| Cycles ÷ bound | {' | '.join(f'`{chip}`' for chip in chips)} |")
    print(f"|---|{'--:|' * len(chips)}")
    found = []
    for name in LAYERS:
        found += (row := ratios(name, chips))
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in row)} |", flush=True)
    print(f"\nGeometric mean {geometric_mean(found):.2f}, worst {max(found):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or CHIPS)
