"""Hunts for cliffs: random ordinary layers on random chips, each held against its lower bound.

    python benchmarks/cliffs.py [COUNT [FIRST_SEED]]    how many lie how far, and the worst, shrunk
    python benchmarks/cliffs.py show SEED               the kernels of one case

The bound is the report's, with the launch added. A case whose bound is so short that latencies
would decide its time is drawn again, as is one that is too long to simulate quickly.
"""

import random
import sys
from dataclasses import dataclass, replace
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from torch import empty, nn

import npucc
from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.request import Model

LEAST_CYCLES = 30_000
ELEMENTS = 2**20, 2**25  # of a case's inputs and weights together
CLIFF = 2
WIDTHS = (64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1000, 1024, 1280, 2048, 3072, 4096)
SIZES = {
    "b": (1, 2, 4, 8, 16, 32),
    "tokens": (49, 77, 128, 197, 256, 500, 512, 1024, 1500, 2048, 4096),
    "width": WIDTHS,
    "hidden": WIDTHS,
    "c": (16, 24, 32, 48, 64, 96, 128, 160, 256, 320, 512),
    "out": (16, 24, 32, 48, 64, 96, 128, 160, 256, 320, 512),
    "side": (14, 20, 28, 32, 56, 64, 80, 112, 128),
    "taps": (1, 3, 3, 5, 7),
    "stride": (1, 1, 2),
    "heads": (4, 8, 12, 16, 32),
    "size": (32, 40, 64, 80, 128),
}


class Call(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


class Loss(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *inputs):
        return self.layer(*inputs).square().mean()


def on_tokens(make):
    return lambda b, tokens, width, hidden, **_: (make(width, hidden), empty(b, tokens, width))


def on_images(make):
    def case(b, c, out, side, taps, stride, **_):
        images = empty(b, side, side, c).permute(0, 3, 1, 2)  # as a convolution leaves them
        return make(c, out, taps, stride), images

    return case


def attention(shared=1, **options):
    def case(b, heads, tokens, size, **_):
        def attend(*operands):
            return F.scaled_dot_product_attention(*operands, enable_gqa=shared > 1, **options)

        keys = (empty(b, heads // shared, tokens, size) for _ in "kv")
        return Call(attend), empty(b, heads, tokens, size), *keys

    return case


def gated(up, down, x):
    gate, value = up(x).chunk(2, -1)
    return down(F.silu(gate) * value)


def shuffled(conv, x):
    return conv(x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2))


def conv(c, out, taps=1, stride=1, **options):
    return nn.Conv2d(c, out, taps, stride, taps // 2 * options.get("dilation", 1), **options)


chain = nn.Sequential
LAYERS = {
    "linear": on_tokens(lambda w, h: chain(nn.Linear(w, h), nn.GELU())),
    "norm and linear": on_tokens(lambda w, h: chain(nn.LayerNorm(w), nn.Linear(w, h))),
    "feed-forward": on_tokens(lambda w, h: chain(nn.Linear(w, h), nn.ReLU(), nn.Linear(h, w))),
    "gated": on_tokens(lambda w, h: Call(gated, nn.Linear(w, 2 * h), nn.Linear(h, w))),
    "residual and norm": on_tokens(
        lambda w, _: Call(lambda a, n, x: n(x + a(x)), nn.Linear(w, w), nn.RMSNorm(w))
    ),
    "classifier": on_tokens(lambda w, h: chain(nn.Linear(w, h), nn.LogSoftmax(-1))),
    "layer norm": on_tokens(lambda w, _: nn.LayerNorm(w)),
    "softmax down": on_tokens(lambda *_: nn.Softmax(1)),
    "mean of tokens": on_tokens(lambda *_: Call(lambda x: x.mean(1))),
    "transpose": on_tokens(lambda *_: Call(lambda x: x.mT.contiguous())),
    "gram matrix": on_tokens(lambda *_: Call(lambda x: x.mT @ x)),
    "conv1d": on_tokens(lambda w, h: Call(lambda c, x: c(x.mT), nn.Conv1d(w, h, 3, padding=1))),
    "convolution": on_images(lambda *s: chain(conv(*s), nn.BatchNorm2d(s[1]), nn.ReLU())),
    "dilated": on_images(lambda c, out, *_: conv(c, out, 3, dilation=2)),
    "grouped": on_images(lambda *s: conv(*s, groups=4)),
    "depthwise": on_images(lambda c, _, k, s: chain(conv(c, c, max(k, 3), s, groups=c), nn.SiLU())),
    "separable": on_images(lambda c, out, _, s: chain(conv(c, c, 3, s, groups=c), conv(c, out))),
    "transposed": on_images(lambda c, out, *_: nn.ConvTranspose2d(c, out, 4, 2, 1)),
    "group norm": on_images(
        lambda c, out, *_: chain(nn.GroupNorm(8, c), nn.SiLU(), conv(c, out, 3))
    ),
    "pooling": on_images(lambda c, out, *_: chain(conv(c, out, 3), nn.MaxPool2d(3, 2, 1))),
    "average pooling": on_images(lambda *_: nn.AvgPool2d(2)),
    "upsampling": on_images(lambda c, out, *_: chain(nn.Upsample(scale_factor=2), conv(c, out, 3))),
    "pixel shuffle": on_images(lambda c, out, *_: chain(conv(c, 4 * out, 3), nn.PixelShuffle(2))),
    "channel shuffle": on_images(lambda c, out, *_: Call(shuffled, conv(c, out))),
    "skip connection": on_images(
        lambda c, out, *_: Call(
            lambda a, b, x: b(torch.cat([x, a(x)], 1)), conv(c, out, 3), conv(c + out, out)
        )
    ),
    "squeeze and excite": on_images(
        lambda c, *_: Call(lambda a, x: x * a(x.mean((2, 3), keepdim=True)).sigmoid(), conv(c, c))
    ),
    "attention": attention(),
    "causal attention": attention(is_causal=True),
    "grouped attention": attention(shared=4, is_causal=True),
    "embedding": lambda b, tokens, width, **_: (
        chain(nn.Embedding(8000, width), nn.LayerNorm(width)),
        empty(b, tokens, dtype=torch.int64),
    ),
}


@dataclass(frozen=True)
class Case:
    layer: str
    sizes: dict
    dtype: str
    train: bool
    preset: str
    overrides: dict

    def model(self):
        with torch.device("meta"):
            module, *inputs = LAYERS[self.layer](**self.sizes)
        return Model(Loss(module) if self.train else module.eval(), tuple(inputs))

    def report(self):
        options = Options(weights=False, dtype=self.dtype, train=self.train, cache=False)
        chip = load_config(self.preset, self.overrides)
        return npucc.simulate(capture(self.model(), self.layer, options).compile(chip)).to_dict()

    def ratio(self):
        """Give the time over the bound, or 0 if the case is too short to judge."""
        report = self.report()
        bound = report["lower_bound_cycles"] + report["config"]["launch_cycles"]
        return report["cycles"] / bound if bound >= LEAST_CYCLES else 0

    def __str__(self):
        shapes = " ".join(str(list(each.shape)) for each in self.model().inputs[:1])
        layer = " ".join(str(self.model().module).split())[:150]
        chip = f"{self.preset} {self.overrides}"
        return f"{self.layer}{', training' * self.train}, {self.dtype} {shapes} on {chip}: {layer}"


def drawn(rng, layer):
    preset = rng.choice(["tpuv3-core", "tpuv3", "tpuv5e", "tpuv6e", "edge", "edge"])
    chip, overrides = load_config(preset), {}
    for key, value in (
        ("scratchpad.size", chip.scratchpad.size_bytes),
        ("dram.channels", chip.dram.channels),
        ("vector.lanes", chip.vector.lanes),
    ):
        if (factor := rng.choice([0.5, 1, 1, 2])) != 1:
            overrides[key] = int(value * factor)
    sizes = {name: rng.choice(values) for name, values in SIZES.items()}
    case = Case(layer, sizes, rng.choice(["bf16", "bf16", "fp32"]), False, preset, overrides)
    model = case.model()
    weights = sum(each.numel() for each in model.module.parameters())
    if not ELEMENTS[0] <= weights + model.inputs[0].numel() <= ELEMENTS[1]:
        return None
    return replace(case, train=bool(weights) and rng.random() < 0.2)


def case_of(seed):
    rng = random.Random(seed)
    layer = rng.choice(sorted(LAYERS))
    while not ((case := drawn(rng, layer)) and (ratio := case.ratio())):
        pass
    return ratio, case


def shrunk(case):
    """Take away the chip's changes and lower each size, for as long as it stays a cliff."""
    trials = [replace(case, overrides={})] * bool(case.overrides)
    for name, size in case.sizes.items():
        smaller = [each for each in SIZES[name] if each <= size / 2]
        trials += [replace(case, sizes=case.sizes | {name: each}) for each in smaller[-1:]]
    found = next((x for x in trials if str(x) != str(case) and x.ratio() > CLIFF), None)
    return shrunk(found) if found else case


def hunt(count=1000, first_seed=0):
    found = []
    for seed in range(first_seed, first_seed + count):
        found.append((*case_of(seed), seed))
        if found[-1][0] > CLIFF:
            print(f"Seed {seed}: {found[-1][0]:.2f} for {found[-1][1]}", flush=True)
    ratios = [ratio for ratio, *_ in found]
    within = (f"{sum(r <= n for r in ratios) / count:.1%} within {n}" for n in (1.5, 2, 4))
    print(f"Geometric mean {geometric_mean(ratios):.2f}; {', '.join(within)}")
    ratio, worst, seed = max(found, key=lambda each: each[0])
    print(f"The worst is seed {seed}, at {ratio:.2f}. Shrunk: {shrunk(worst)}")


def show(seed):
    ratio, case = case_of(seed)
    print(f"{ratio:.2f} for {case}")
    for layer in case.report()["layers"]:
        read, written = (layer["dram"][f"{x}_bytes"] / 1e6 for x in ("read", "write"))
        print(
            f"  {layer['name']}: {layer['cycles']:,} cycles for {layer['lower_bound_cycles']:,}, "
            f"bound by {layer['bound_by']}, {read:.1f} + {written:.1f} MB; "
            f"{', '.join(layer['operators'])}; {layer['schedule']}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["show"]:
        for each in sys.argv[2:]:
            show(int(each))
    else:
        hunt(*map(int, sys.argv[1:]))
