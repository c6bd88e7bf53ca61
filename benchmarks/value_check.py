"""The value check's sharpness and cost: `python benchmarks/value_check.py faults|models`.

`faults` spoils one layer of a compiled program at a time, and exits with 1 if such a run passes.
`models` checks the built-in models, times that, and exits with 1 if one does not pass.
"""

import random
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import cache
from unittest import mock

import click
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from npucc.backend_sim import sequencer
from npucc.backend_sim.execution.core import Core
from npucc.configs.load import load_config
from npucc.errors import Error
from npucc.ir import isa
from npucc.ir.scalar import Step
from npucc.tools.checking import compare
from npucc.tools.checking.kernels import KernelJudge
from npucc.tools.checking.shadow import Float64Shadow
from npucc.tools.checking.value_check import ValueCheck
from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.catalogue import BUILT_INS
from npucc.tools.workloads.models.resolve import load_model
from npucc.tools.workloads.named import capture_named
from npucc.tools.workloads.request import Model, Objective

CHIP = "tpuv3"
SETTINGS = [(False, dtype) for dtype in ("fp32", "bf16", "fp16", "int8")]
SETTINGS += [(True, dtype) for dtype in ("fp32", "bf16", "fp16")]
FACTORS = {"zeroed": 0, "negated": -1, "scaled by 1.1": 1.1}
KINDS = (*FACTORS, "a tile dropped", "a bias dropped")
ROUNDING_STEPS = 4  # a change of more than so many is more than rounding


def resnet18():
    model = load_model("resnet18", batch=2)
    return replace(model, inputs=(model.inputs[0][..., :64, :64].contiguous(),))


def bert():
    """Give BERT-base with two of its layers and 1,000 of its words."""
    model = load_model("bert-base", batch=2, seq=16)
    words = model.module.embeddings.word
    words.weight = nn.Parameter(words.weight[:1000].detach().clone())
    model.module.layers = model.module.layers[:2]
    labels = tuple(each % 1000 for each in model.objective.labels)
    objective = replace(model.objective, labels=labels)
    return replace(model, inputs=(model.inputs[0] % 1000,), objective=objective)


class Experts(nn.Module):
    """A residual block in which each token goes through two of eight experts."""

    def __init__(self, width=64):
        super().__init__()
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, 8)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(8)
        )

    def forward(self, x):
        normed = self.norm(x)
        scores, chosen = self.router(normed).topk(2)
        weights = scores.softmax(-1)
        for number, expert in enumerate(self.experts):
            x = x + expert(normed) * (weights * (chosen == number)).sum(-1, keepdim=True)
        return x


def mixture():
    torch.manual_seed(0)
    module = nn.Sequential(Experts(), Experts(), nn.Linear(64, 10)).eval()
    objective = Objective(
        lambda _, y, labels: F.cross_entropy(y, labels), (torch.randint(10, (256,)),)
    )
    return Model(module, (torch.randn(256, 64),), objective=objective)


FAULTS_OF_EACH_KIND = {bert: 2, resnet18: 2, mixture: 6}  # for each setting


@cache  # the executor knows instructions by their identity
def without_bias(vector):
    """Give the instruction without its addition of a broadcast operand, if it has one."""
    steps = list(vector.body.steps)
    for position, step in enumerate(steps):
        for bias, rest in (step.arguments, step.arguments[::-1]) if step.operation == "add" else ():
            source = steps[bias]
            is_read = source.operation == "input" and step.dtype.is_float
            if is_read and 0 in (strides := vector.inputs[source.literal].strides) and any(strides):
                steps[position] = Step("cast", step.dtype, (rest,))
                return replace(vector, body=replace(vector.body, steps=tuple(steps)))
    return None


def applies(kind, instruction):
    if kind in FACTORS:
        return isinstance(instruction, isa.Store) and instruction.tile.dtype.label != "bool"
    if kind == "a tile dropped":
        return isinstance(instruction, isa.Matmul)
    return isinstance(instruction, isa.Vector) and without_bias(instruction) is not None


def spoilt(kind, layer, dropped):
    """Make the cores spoil this layer's commands. Of its products, number `dropped` gives zeros."""
    honest, products = Core.run, iter(range(2**62))

    def run(core, instruction, command):
        if command[sequencer.LAYER] != layer or not applies(kind, instruction):
            return honest(core, instruction, command)
        if kind == "a bias dropped":
            return honest(core, without_bias(instruction), command)
        if kind == "a tile dropped" and next(products) != dropped:
            return honest(core, instruction, command)
        operand = instruction.tile if kind in FACTORS else instruction.lhs
        extents = command[sequencer.EXTENTS :][: len(operand.strides)]
        tile = core._tile(operand, command[sequencer.ADDRESSES + 1], extents)
        kept = tile.copy()
        with np.errstate(all="ignore"):
            tile[...] = (kept.astype(np.float64) * FACTORS.get(kind, 0)).astype(tile.dtype)
        honest(core, instruction, command)
        tile[...] = kept
        return None

    return mock.patch.object(Core, "run", run)


def executed(workload, program, check, layers=()):
    """Run on the example inputs. Give the outputs, and the tensors of each of these layers."""
    manifest, tensors = program.binary.manifest, {}
    places = {each.name: each for each in manifest.allocations}
    dtypes = {op.result.name: op.result.dtype for op in workload.graph.ops()}
    dtypes |= {port.view.value.name: port.view.dtype for port in workload.graph.inputs}

    def copied(name, memories):
        # The parts of a split sum have the type of the whole.
        place, dtype = places[name], dtypes[name.partition(".parts")[0]]
        memory, count = (
            memories.holding(place.space, place.address),
            place.size_bytes // dtype.size_bytes,
        )
        return memory.array(place.address, dtype.numpy, [count], [1]).copy()

    def observe(layer, memories):
        if layer in layers:
            names = [
                n
                for n in manifest.layers[layer].tensors.values()
                if n.partition(".parts")[0] in dtypes
            ]
            tensors[layer] = [copied(name, memories) for name in names]
        check.observe(layer, memories)

    program.reset_state()
    return program.execute(workload.example_inputs, observe).outputs, tensors


def is_beyond_rounding(wrong, right):
    """Say whether a tensor of the spoilt layer differs by more than its rounding."""
    for got, want in zip(wrong, right, strict=True):
        if not compare.is_floating(want):
            if not np.array_equal(got, want):
                return True
            continue
        step = compare.epsilon(want.dtype)
        got, want = got.astype(np.float64), want.astype(np.float64)
        size = np.nan_to_num(np.abs(want), posinf=0) + compare.typical_magnitude(want)
        if (compare.distances(got, want) > ROUNDING_STEPS * step * size).any():
            return True
    return False


def verdict_on(check, outputs, suspects):
    """Judge a run. To save time, the tensors of the spoilt layer are tried alone first."""
    recorder, findings = check.observe, KernelJudge.findings
    with mock.patch.object(recorder, "take_recordings", return_value=recorder.take_recordings()):
        with mock.patch.object(KernelJudge, "findings", lambda judge: findings(judge, suspects)):
            if check.judge(outputs).verdict == "failed":
                return "failed"
        return check.judge(outputs).verdict


def planted(build, train, dtype, each_kind, seed):
    """Yield each fault's kind, layer, whether it is more than rounding, and the check's verdict."""
    # At this scale no gradient overflows, so that every fault has an effect.
    scale = {"loss_scale": 64.0} if train and dtype == "fp16" else {}
    workload = capture(build(), build.__name__, Options(train=train, dtype=dtype, **scale))
    program, commands, honest = workload.compile(load_config(CHIP)), Counter(), Core.run

    def counting(core, instruction, command):
        commands.update((k, command[sequencer.LAYER]) for k in KINDS if applies(k, instruction))
        honest(core, instruction, command)

    check = workload.value_check(program)
    with mock.patch.object(Core, "run", counting):
        outputs, right = executed(
            workload, program, check, range(len(program.binary.manifest.layers))
        )
    yield "none", "", False, check.judge(outputs).verdict
    # The graph has now passed against PyTorch, and no fault changes it.
    check = ValueCheck([workload.graph], None, program.binary, workload.example_inputs)
    draw, manifest = random.Random(seed), program.binary.manifest
    for kind in KINDS:
        layers = [layer for each, layer in commands if each == kind]
        for layer in draw.sample(layers, min(each_kind, len(layers))):
            name = manifest.layers[layer].name
            try:
                with spoilt(kind, layer, draw.randrange(commands[kind, layer])):
                    outputs, wrong = executed(workload, program, check, [layer])
            except Error:
                check.observe.take_recordings()
                yield kind, name, True, "stopped"  # at an index that is out of range
                continue
            written = {a.name for a in manifest.allocations if a.first_layer == layer}
            written |= {
                port.view.value.name
                for port in workload.graph.outputs
                if port.updates and port.updates in manifest.layers[layer].tensors.values()
            }
            verdict = verdict_on(check, outputs, written)
            yield kind, name, is_beyond_rounding(wrong[layer], right[layer]), verdict


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option("--seed", default=0)
@click.argument("names", nargs=-1)
def faults(seed, names):
    tally, is_sound = Counter(), True
    for build, each_kind in FAULTS_OF_EACH_KIND.items():
        for train, dtype in SETTINGS if not names or build.__name__ in names else ():
            title, own = f"{build.__name__} {dtype}{' training' * train}", Counter()
            for kind, layer, matters, verdict in planted(build, train, dtype, each_kind, seed):
                if kind == "none":
                    is_sound &= verdict == "passed"
                else:
                    own[verdict if matters else "within rounding"] += 1
                if verdict != ("failed" if matters else "passed") and (matters or kind == "none"):
                    print(f"  {title}, {kind} in '{layer}': {verdict}")
            print(f"{title}: {dict(own)}", flush=True)
            tally += own
    print(f"{tally.total()} faults: {dict(tally)}")
    sys.exit(not is_sound or tally["passed"] > 0)


def cpu_seconds(function):
    start = time.process_time()
    result = function()
    return result, time.process_time() - start


@main.command()
@click.option("--dtype", "dtypes", multiple=True, help="[default: all]")
@click.option("--train/--no-train", default=None, help="[default: both]")
@click.argument("names", nargs=-1)
def models(dtypes, train, names):
    print(f"{'':40}{'verdict':>13}{'check':>9}{'execution':>11}{'PyTorch in float64':>20}")
    verdicts = set()
    for name in names or [each.replace("MxKxN", "256x512x128") for each in BUILT_INS]:
        for trains, dtype in SETTINGS:
            is_wanted = train in (None, trains) and dtype in (dtypes or [dtype])
            if not is_wanted or (trains and name.startswith("gemm")):
                continue
            workload = capture_named(name, Options(train=trains, dtype=dtype))
            program = workload.compile(load_config(CHIP))
            check = workload.value_check(program)
            (outputs, _), executing = cpu_seconds(lambda: executed(workload, program, check))  # noqa: B023
            result, checking = cpu_seconds(lambda: check.judge(outputs))  # noqa: B023
            _, eager = cpu_seconds(lambda: workload.reference.run(Float64Shadow()))  # noqa: B023
            title = f"{name} {dtype}{' training' * trains}"
            print(
                f"{title:40}{result.verdict:>13}{checking:8.2f}s{executing:10.2f}s{eager:19.2f}s",
                flush=True,
            )
            verdicts.add(result.verdict)
    sys.exit(verdicts != {"passed"})


if __name__ == "__main__":
    main()
