"""How close compiled code comes to a bound that is worked out from shapes and the chip alone.

A layer is one contraction with its pointwise consumers. Its bound is the larger of its array time
(best orientation, padded only to the array's shape) and the time at peak bandwidth to move its
weights, the model's inputs and outputs, and activations larger than the scratchpad.

    python benchmarks/roofline.py [bounds] [scaling] [autotune] [worth]
"""

import random
import sys
from collections import defaultdict
from functools import cache
from math import prod
from statistics import fmean, geometric_mean

import torch
import torch.nn.functional as F
from torch import nn

import npucc
from npucc.compiler.optimizations import Optimization, chosen
from npucc.compiler.scheduling import bounds
from npucc.compiler.scheduling.stage import Stage
from npucc.configs.load import load_config
from npucc.ir.cycles import array_rate
from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.named import capture_named
from npucc.tools.workloads.request import Model

CHIPS = ("tpuv3-core", "tpuv3", "edge")
MODELS = {"resnet50": {"batch": 8}, "bert-base": {"seq": 512}, "vit-base": {"batch": 8}}


class Attention(nn.Module):
    def __init__(self, is_causal=False):
        super().__init__()
        self.is_causal = is_causal

    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)


@cache
def named(name):
    return capture_named(name, Options(weights=False, **MODELS.get(name, {})))


def shaped(name, build, *shapes, dtype=None):
    with torch.device("meta"):
        model = Model(build(), tuple(map(torch.empty, shapes)))
    return capture(model, name, Options(weights=False, dtype=dtype))


@cache
def random_gemms():
    draw = random.Random(5).randint
    return [named("gemm:" + "x".join(str(draw(200, 5000)) for _ in "MKN")) for _ in range(30)]


@cache
def random_convolutions():
    """Sizes as in image networks: fewer pixels go with more channels."""
    rng, sources = random.Random(5), []
    for _ in range(30):
        size, channels = rng.choice(
            [(112, 64), (56, 64), (56, 128), (28, 256), (14, 512), (7, 1024)]
        )
        inputs, outputs = (int(channels * rng.choice([0.5, 0.75, 1, 1.5, 2])) for _ in "io")
        batch, taps, stride = (
            rng.choice([4, 8, 16, 32]),
            rng.choice([1, 3, 3, 5]),
            rng.choice([1, 1, 2]),
        )
        arguments = (inputs, outputs, taps, stride, taps // 2)
        name = f"conv {batch}x{inputs}x{size}x{size} to {outputs}, {taps}x{taps}/{stride}"
        sources.append(shaped(name, lambda a=arguments: nn.Conv2d(*a), (batch, inputs, size, size)))
    return sources


@cache
def attention(is_causal=False):
    return shaped("attention", lambda: Attention(is_causal), *[(1, 12, 4096, 64)] * 3)


def matrix_vector_chain():
    def build():
        return nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(8)))

    return shaped("8 of 1x4096x4096, bf16", build, (1, 4096), dtype="bf16")


def layers_of(graph):
    """The ops of each layer, in the graph as it was exported."""
    layers, layer_of = [], {}
    for op in graph.ops():
        feeding = [layer_of[value] for value in op.reads() if value in layer_of]
        if op.is_contraction:
            layer_of[op.result] = len(layers)
            layers.append([op])
        elif feeding and not op.combiner and op.result.size == layers[max(feeding)][0].result.size:
            layer_of[op.result] = max(feeding)
            layers[max(feeding)].append(op)
    return layers


def bound_cycles(graph, config):
    own = {*graph.constants, *(port.view.value for port in (*graph.inputs, *graph.outputs))}
    readers = defaultdict(set)
    for op in graph.ops():
        for value in op.reads():
            readers[value].add(op.result)

    def layer_bound(ops):
        made = {op.result for op in ops}
        stages = [Stage.of(op, op.result in own or not readers[op.result] <= made) for op in ops]
        rate = array_rate(config, ops[0].inputs[0].value.dtype)
        steps = bounds.array_steps(stages[0], config) / (rate * config.cores * config.array.count)
        moved = sum(
            size_bytes
            for value, size_bytes in bounds.touched_by_value(stages).items()
            if value in own or value.size_bytes > config.scratchpad.size_bytes
        )
        return max(steps, moved * config.clock_hz / config.dram.peak_bytes_per_second)

    return sum(map(layer_bound, layers_of(graph)))


def report(source, chip="tpuv3-core", overrides=None, **options):
    return npucc.simulate(source.tuned(**options).compile(load_config(chip, overrides))).to_dict()


def cycles(*arguments, **options):
    return report(*arguments, **options)["cycles"]


def ratio(source, chip="tpuv3-core"):
    bound, taken = bound_cycles(source.graph, load_config(chip)), cycles(source, chip)
    name = source.name
    print(f"  {name:44} {chip:11} bound {bound:13,.0f}   cycles/bound {taken / bound:.3f}")
    return taken / bound


def summarise(title, ratios, target):
    print(
        f"{title}: geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}",
        f"({target})\n",
    )


def against_bounds():
    large = [named(f"gemm:{n}x{n}x{n}") for n in (2048, 3000, 4096, 8192)]
    summarise("Large GEMMs", list(map(ratio, large)), "target 1.10")
    gemms, convolutions = list(map(ratio, random_gemms())), list(map(ratio, random_convolutions()))
    summarise("Random GEMMs", gemms, "target 1.25, none over 2")
    summarise("Random convolutions", convolutions, "target 1.25, none over 2")
    models = [ratio(named(name), chip) for name in MODELS for chip in CHIPS]
    summarise("Models", models, "target 1.4, none over 1.8")
    summarise("Matrix-vector chain", [ratio(matrix_vector_chain())], "target 1.20")
    dram = report(attention())["dram"]
    times = (dram["read_bytes"] + dram["write_bytes"]) / (4 * prod((12, 4096, 64)) * 4)
    print(f"Attention at length 4,096: {times:.2f} times Q, K, V and the output (target 3)\n")


def scaling():
    for n in (2048, 4096, 8192):
        gemm = named(f"gemm:{n}x{n}x{n}")
        speedup = cycles(gemm) / cycles(gemm, "tpuv3")
        print(f"{n}^3 GEMM on two cores and twice the channels: {speedup:.2f} times (target 1.8)")
    sources = [*map(named, MODELS), *random_gemms()[:8], *random_convolutions()[:8]]
    for key in ("scratchpad.size", "dram.channels"):
        costs = []
        for chip in ("tpuv3-core", "edge"):
            config = load_config(chip)
            value = config.dram.channels if key == "dram.channels" else config.scratchpad.size_bytes
            costs += [cycles(s, chip, {key: 2 * value}) / cycles(s, chip) for s in sources]
        print(f"Doubling {key}, worst of {len(costs)}: {max(costs) - 1:+.1%} (target +2%)")


def autotune():
    sources = [
        *random_gemms()[:10],
        *random_convolutions()[:10],
        named("resnet50"),
        named("bert-base"),
    ]
    gaps = [cycles(source) / cycles(source, autotune=True) - 1 for source in sources]
    print(f"Default over autotuned: mean {fmean(gaps):+.1%}, worst {max(gaps):+.1%} (target +5%)")


def worth():
    cases = {
        "ResNet-50, tpuv3-core": (named("resnet50"), "tpuv3-core"),
        "ResNet-50, edge": (named("resnet50"), "edge"),
        "BERT-base, tpuv3": (named("bert-base"), "tpuv3"),
        "Causal attention, edge": (attention(is_causal=True), "edge"),
        "Long sum, 8 cores": (
            named("gemm:256x65536x128"),
            "edge",
            {"cores": 8, "dram.channels": 32},
        ),
    }
    best = {name: cycles(*case) for name, case in cases.items()}
    rows = {f"`-O{level}`": {"optimize": level} for level in (0, 1)}
    labels = [each.label for each in Optimization if each in chosen()]
    rows |= {f"`--disable {label}`": {"disable": (label,)} for label in labels}
    print(f"| Cycles over `-O2` | {' | '.join(cases)} |\n|---|{'--:|' * len(cases)}")
    for title, options in rows.items():
        cells = (f"{cycles(*case, **options) / best[name]:.2f}" for name, case in cases.items())
        print(f"| {title} | {' | '.join(cells)} |")


PARTS = {"bounds": against_bounds, "scaling": scaling, "autotune": autotune, "worth": worth}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
