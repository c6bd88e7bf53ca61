"""Several simulated chips against PyTorch's own DistributedDataParallel."""

import json
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import npucc
from npucc.backend_sim.execution import cluster
from npucc.compiler.parallel.buckets import assign_buckets
from npucc.ir.dtypes import DType
from npucc.tools.run.options import Options
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.request import Model
from tests.tools.training.gloo_ddp import trained_by_ddp
from tests.tools.training.models import Classifier, mlp, small_resnet, small_transformer

MODEL = "tests.tools.training.models:example_by_seed"
TINY_BUCKET_MIB = 1000 / 2**20


def stacked(batches):
    return map(torch.stack, zip(*batches, strict=True))


class Shifted(nn.Module):
    """The gradient of `shift` is the very tensor that the backward pass goes on with."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(16, 20))

    def forward(self, x):
        return x + self.shift


@pytest.mark.parametrize(
    ("build", "cluster"),
    [
        (lambda: mlp(Shifted()), {"topology": "switch-8", "algorithm": "tree"}),
        (small_resnet, {}),
        pytest.param(small_transformer, {"topology": "dgx-1v"}, marks=pytest.mark.long),
    ],
)
def test_four_chips_end_as_pytorchs_ddp_does(build, cluster):
    module, draw = build()
    batches = [[draw() for _ in range(4)] for _ in range(5)]
    settings = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
    real = trained_by_ddp(
        module, batches, partial(torch.optim.SGD, **settings), bucket_cap_mb=TINY_BUCKET_MIB
    )
    settings |= {"chips": 4, "bucket_size": TINY_BUCKET_MIB}
    trainer = npucc.Trainer(module, draw(), "edge", **settings, **cluster)
    losses = [trainer.step(*stacked(step)) for step in batches]
    assert losses == pytest.approx(np.mean([own for _, own, _ in real], axis=0), rel=1e-5)
    first = trainer.program.read_state()
    for rank, (wanted, _, _) in enumerate(real):
        state = trainer.program.read_state(rank=rank)
        for name, tensor in (*wanted.named_parameters(), *wanted.named_buffers()):
            torch.testing.assert_close(state.get(name, tensor), tensor)
        assert all(torch.equal(state[name], first[name]) for name, _ in wanted.named_parameters())


def wide_mlp():
    layers = (nn.Linear(600, 600) for _ in range(3))
    return Classifier(*layers), lambda: (torch.randn(2, 600), torch.randint(5, (2,)))


@pytest.mark.parametrize(
    ("build", "bucket_mib"),
    [(small_resnet, TINY_BUCKET_MIB), (small_transformer, TINY_BUCKET_MIB), (wide_mlp, None)],
)
def test_buckets_are_those_that_pytorchs_ddp_settles_on(build, bucket_mib):
    module, draw = build()
    optimizer = partial(torch.optim.SGD, lr=0)
    ((_, _, wanted),) = trained_by_ddp(module, [[draw()]] * 2, optimizer, bucket_cap_mb=bucket_mib)
    options = Options(train=True, chips=2, bucket_size=bucket_mib)
    step = capture(Model(module, draw()), "model", options)
    names = {view.value.name: name for name, view in step.gradients.items()}
    assert [[names[value] for value in each.values] for each in step.graph.exchanges] == wanted
    assert len(wanted) > 1


@pytest.mark.parametrize("bucket_mib", [None, 0.5, 1, 25])
def test_the_fill_rule_is_pytorchs_for_any_sizes_and_types(bucket_mib):
    draw, types = random.Random(0), {DType.F32: torch.float32, DType.F16: torch.float16}
    sizes = [(draw.choice(list(types)), 2 ** draw.randrange(14, 24)) for _ in range(200)]
    tensors = [torch.empty(size, dtype=types[dtype], device="meta") for dtype, size in sizes]
    limits = [int(mib * 2**20) for mib in ([bucket_mib] if bucket_mib else [1, 25])]
    wanted, _ = dist._compute_bucket_assignment_by_size(tensors, limits)
    ours = [(n, dtype, size * dtype.size_bytes) for n, (dtype, size) in enumerate(sizes)]
    assert sorted(assign_buckets(ours, bucket_mib)) == wanted


def test_run_checks_every_chip_and_overlaps_the_backward_pass(cli, monkeypatch):
    arguments = ("run", MODEL, "--train", "--chips", 3, "--bucket-size", 0.0003, "--json", "-")
    report = json.loads(cli(*arguments).out)
    assert report["check"]["passed"]
    collectives = report["cluster"]["collectives"]
    assert [each["size_bytes"] for each in collectives] == [4 * 21 * 5, 4 * 13 * 20]
    backward = [layer for layer in report["layers"] if layer["phase"] == "backward"]
    assert collectives[0]["start_cycle"] < backward[-1]["start_cycle"] + backward[-1]["cycles"]
    assert report["cluster"]["link_bytes"] == 2 * 2 * 4 * (21 * 5 + 13 * 20)
    assert report["energy"]["link_joules"] == pytest.approx(5840 * 8 * 10e-12 / 3)
    monkeypatch.setattr(
        cluster, "_exchange", lambda chips, _: [c.queue.popleft() for c in chips.values()]
    )
    assert cli(*arguments).status == 1


@pytest.mark.long
def test_chips_take_a_file_in_turn_as_accumulation_does(cli):
    x = np.random.default_rng(0).normal(size=(96, 12)).astype(np.float32)
    np.savez("data.npz", x, x[:, :5].argmax(1))
    common = ("train", MODEL, "--steps", 3, "--lr", 0.1, "--data", "data.npz", "--json", "-")
    alone, together = (
        json.loads(cli(*common, *more).out)["training"]
        for more in (("--accumulate", 4), ("--accumulate", 2, "--chips", 2, "--save", "s.npz"))
    )
    assert together["samples_per_step"] == 64
    losses = [[step["loss"] for step in each["steps"]] for each in (alone, together)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert cli("train", MODEL, "--steps", 1, "--chips", 2, "--resume", "s.npz").status == 0


def test_each_chip_has_its_own_dropout_also_from_a_file(tmp_path):
    module, draw = mlp(nn.Dropout(0.5))
    batch = draw()
    npucc.Trainer(module, batch, chips=2).program.save(tmp_path / "step.npu")
    program = npucc.load(tmp_path / "step.npu")
    one, other = program.run(*stacked([batch, batch]))
    assert one != other
    with pytest.raises(npucc.Error, match="Stack a batch for each of the 2 chips"):
        program.run(*batch)
