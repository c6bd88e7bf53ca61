"""Fast-forwarded timing against `--exact`: its error, and its CPU time.

    python benchmarks/fast_forward.py [accuracy] [speed] [eager]

The targets are an error of 1% on average and 3% at worst, with equal MACs and requested bytes, a
fifth of the exact time for a long prefill and a training step, and a tenth of eager PyTorch's.
"""

import sys
from functools import cache, partial
from statistics import mean
from time import process_time

import torch

import npucc
from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.workloads.catalogue import BUILT_INS, GEMM
from npucc.tools.workloads.models.resolve import load_model
from npucc.tools.workloads.named import capture_named

CHIPS = ("tpuv3-core", "tpuv3", "edge")
WORKLOADS = [
    *((name, {}) for name in BUILT_INS if name != GEMM.name),
    ("gemm:4096x4096x4000", {}),
    ("resnet18", {"train": True, "batch": 8}),
    ("resnet50", {"train": True}),
    ("graph_network", {"train": True, "batch": 64}),
]
LARGE = [
    ("llama3-8b", {"phase": "prefill", "seq": 2048, "dtype": "bf16"}, "tpuv6e"),
    ("resnet50", {"train": True, "batch": 32}, "tpuv3-core"),
    ("resnet50", {"train": True}, "tpuv3-core"),
]


@cache
def captured(name, options):
    return capture_named(name, Options(weights=False, **dict(options)))


def compiled(name, options, chip, overrides=None):
    return captured(name, tuple(options.items())).compile(load_config(chip, overrides))


def title(name, options):
    return " ".join([name, *(f"{key}={value}" for key, value in options.items())])


def compare(program):
    """Return the error of the whole run, and of its layers weighted by their time."""
    fast, exact = (npucc.simulate(program, exact=way).to_dict() for way in (False, True))
    pairs = list(zip(fast["layers"], exact["layers"], strict=True))
    for ours, theirs in pairs:
        assert ours["macs"] == theirs["macs"]
        assert ours["dram"]["requested_bytes"] == theirs["dram"]["requested_bytes"]
    assert sum(layer["cycles"] for layer in fast["layers"]) == fast["cycles"]
    by_layer = sum(abs(ours["cycles"] - theirs["cycles"]) for ours, theirs in pairs)
    return fast["cycles"] / exact["cycles"] - 1, by_layer / exact["cycles"]


def served(chip, models):
    """Return the error of the cycles in which time-sliced tenants serve 20 requests each."""
    tenants = [{"name": name, "model": compiled(name, {}, chip), "requests": 20} for name in models]
    scenario = {"config": chip, "time_slicing": "round_robin", "tenants": tenants}
    fast, exact = (npucc.colocate(scenario, weights=False, exact=way) for way in (False, True))
    return fast.cycles / exact.cycles - 1


def accuracy():
    print(f"{'Error of the run (and of its layers)':42}", *(f"{chip:>18}" for chip in CHIPS))
    errors, layer_errors = [], []
    for name, options in WORKLOADS:
        row = [compare(compiled(name, options, chip)) for chip in CHIPS]
        print(f"{title(name, options):42}", *(f"{a:+10.2%} ({b:5.1%})" for a, b in row), flush=True)
        errors += [abs(error) for error, _ in row]
        layer_errors += [error for _, error in row]
    for models in (["resnet18"], ["resnet18", "graph_network"]):
        row = [served(chip, models) for chip in CHIPS]
        print(f"{'colocate ' + ' '.join(models):42}", *(f"{x:+10.2%}{'':8}" for x in row))
        errors += map(abs, row)
    print(f"Runs: {mean(errors):.2%} on average, {max(errors):.2%} at worst")
    print(f"Layers: {mean(layer_errors):.2%} on average, {max(layer_errors):.2%} at worst")


def least_cpu_seconds(rounds, *works):
    """Take the works in turn, and return the least CPU time of each."""

    def seconds(work):
        start = process_time()
        work()
        return process_time() - start

    return map(min, zip(*([*map(seconds, works)] for _ in range(rounds)), strict=True))


def speed():
    print(f"{'CPU time of npucc.simulate':60}{'default':>9}{'exact':>9}{'ratio':>7}{'error':>8}")
    for name, options, chip in LARGE:
        program = compiled(name, options, chip)
        error, _ = compare(program)
        ways = (partial(npucc.simulate, program, exact=way) for way in (False, True))
        fast, exact = least_cpu_seconds(2, *ways)
        label = f"{title(name, options)} on {chip}"
        print(f"{label:60}{fast:8.2f}s{exact:8.2f}s{fast / exact:7.2f}{error:+8.2%}", flush=True)


@torch.no_grad()
def eager():
    print(f"{'CPU time on one thread':24}{'npucc.simulate':>16}{'PyTorch':>12}{'ratio':>7}")
    torch.set_num_threads(1)
    for name in ("resnet50", "bert-base"):
        model, program = load_model(name), compiled(name, {}, "tpuv3-core")
        works = partial(npucc.simulate, program), partial(model.module, *model.inputs)
        ours, theirs = least_cpu_seconds(10, *works)
        print(f"{name:24}{ours * 1e3:13.1f} ms{theirs * 1e3:9.1f} ms{ours / theirs:7.3f}")


PARTS = {"accuracy": accuracy, "speed": speed, "eager": eager}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
