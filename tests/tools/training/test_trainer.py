"""Steps on the simulated chip against eager PyTorch with its own optimizers."""

import copy

import pytest
import torch
from torch import nn

import npucc
from npucc.compiler.frontend.optimizers import GROWTH_INTERVAL_STEPS
from tests.support import TINY, captured, check_of, checked_report, chip, randn
from tests.tools.training.models import Classifier, mlp, small_resnet, small_transformer

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def loss_of(output):
    return output[0] if isinstance(output, tuple) else output


def state_of(module, optimizer):
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, parameter in module.named_parameters():
        for key, value in optimizer.state[parameter].items():
            if key == "step":
                state["optimizer.step"] = value.int()
            else:
                state[f"optimizer.{key}.{name}"] = value
    state.pop("mask", None)  # which nothing updates
    return state | {"optimizer.lr": torch.tensor(optimizer.param_groups[0]["lr"])}


# Adam divides a gradient by its size, so one that is zero but for rounding needs a larger eps.
@pytest.mark.parametrize(
    ("build", "name", "settings", "overrides"),
    [
        (mlp, "sgd", {"lr": 0.1, "momentum": 0.0}, TINY),
        (mlp, "adam", {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.95)}, TINY),
        (small_resnet, "sgd", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}, {"cores": 2}),
        (small_transformer, "adamw", {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}, {}),
    ],
)
def test_five_steps_match_pytorch(build, name, settings, overrides):
    module, draw = build()
    eager = copy.deepcopy(module)
    optimizer = OPTIMIZERS[name](eager.parameters(), **settings)
    trainer = npucc.Trainer(module, draw(), "edge", overrides, optimizer=name, **settings)
    for step in range(5):
        batch = draw()
        trainer.lr = optimizer.param_groups[0]["lr"] = settings["lr"] / (1 + step)
        optimizer.zero_grad()
        loss = loss_of(eager(*batch))
        loss.backward()
        optimizer.step()
        assert trainer.step(*batch) == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(trainer.program.read_state(), state_of(eager, optimizer))
    assert not torch.equal(next(module.parameters()), next(eager.parameters()))
    trainer.read_back()
    torch.testing.assert_close(module.state_dict(), eager.state_dict())


def test_accumulated_gradients_match_pytorch():
    module, draw = mlp(nn.BatchNorm1d(20))
    eager = copy.deepcopy(module)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1, momentum=0.9)
    trainer = npucc.Trainer(module, draw(), lr=0.1, accumulate=3)
    for _ in range(2):
        batches = [draw() for _ in range(3)]
        optimizer.zero_grad()
        loss = sum(eager(*batch) for batch in batches) / 3
        loss.backward()
        optimizer.step()
        stacked = map(torch.stack, zip(*batches, strict=True))
        assert trainer.step(*stacked) == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(trainer.program.read_state(), state_of(eager, optimizer))


def test_the_loss_scale_follows_pytorchs_scaler():
    module, draw = mlp()
    eager = copy.deepcopy(module)
    optimizer = torch.optim.Adam(eager.parameters(), lr=0.01, eps=1e-2)
    scaler = torch.amp.GradScaler("cpu")
    trainer = npucc.Trainer(module, draw(), dtype="fp16", optimizer="adam", lr=0.01, eps=1e-2)
    scales = []
    for size in (1, 3000, 1, 3000, 1):
        x, labels = draw()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = eager(x * size, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        trainer.step(x * size, labels)
        scales.append(trainer.program.read_state()["scaler.scale"].item())
        assert scales[-1] == scaler.get_scale()
    state, wanted = trainer.program.read_state(), state_of(eager, optimizer)
    assert state["optimizer.step"] == 3
    torch.testing.assert_close({name: state[name] for name in wanted}, wanted, atol=2e-4, rtol=0)
    almost = torch.tensor(GROWTH_INTERVAL_STEPS - 1, dtype=torch.int32)
    trainer.program.write_state({"scaler.growth_tracker": almost})
    trainer.step(*draw())
    assert trainer.program.read_state()["scaler.scale"] == 2 * scales[-1]
    assert list(npucc.simulate(trainer.program).to_dict()["accumulators"]) == ["fp16"]


def test_a_classifier_learns_two_rings():
    def rings(count):
        points = torch.randn(count, 2)
        return points, (points.norm(dim=1) > 1.18).long()

    torch.manual_seed(0)
    module = Classifier(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
    trainer = npucc.Trainer(module, rings(128), optimizer="adam", lr=0.03, dtype="bf16")
    for _ in range(60):
        trainer.step(*rings(128))
    trainer.read_back()
    points, labels = rings(2000)
    assert (module.eval().net(points).argmax(1) == labels).float().mean() > 0.95


class Dropped(nn.Module):
    """Keeps what two dropouts make of ones."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(200, 250))
        self.register_buffer("seen", torch.zeros(2, 200, 250))

    def forward(self):
        first, second = (nn.functional.dropout(self.weight, 0.3) for _ in range(2))
        self.seen = torch.stack([first, second]).detach()
        return first.sum()


def test_dropout_is_unbiased_and_independent_and_its_gradient_has_the_same_mask():
    program = npucc.Trainer(Dropped(), (), lr=0.0, momentum=0.5).program

    def step():
        program.run()
        return program.read_state()["seen"]

    first = step()
    torch.testing.assert_close(program.read_state()["optimizer.momentum_buffer.weight"], first[0])
    torch.testing.assert_close(first.unique(), torch.tensor([0, 1 / 0.7]))
    later = step()
    program.reset_state()
    assert torch.equal(step(), first)
    program.reset_state()
    program.write_state({"random.seed": torch.tensor(1)})
    masks = [*first, *later, *step(), first[0].roll(1, 0), first[0].roll(1, 1)]
    kept = torch.stack(masks).flatten(1).ne(0).double()
    deviation = kept.shape[1] ** -0.5
    assert (kept.mean(1) - 0.7).abs().max() < 4 * deviation * (0.3 * 0.7) ** 0.5
    assert (kept.corrcoef() - torch.eye(len(kept))).abs().max() < 4 * deviation


def test_the_value_check_covers_dropout_and_all_the_state():
    module, draw = mlp(nn.Dropout(0.5))
    source = captured(module, *draw(), train=True, seed=3)
    program = source.compile(chip())
    assert check_of(source, program).passed
    wrong = check_of(source, program, lambda all: [*all[:-2], all[-2] * 1.001, all[-1]])
    assert wrong.verdict == "failed"
    assert any(
        each.name.startswith("optimizer.momentum_buffer.net.0.") and not each.passed
        for each in wrong.outputs
    )


class Summed(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x):
        return self.net(x).square().sum()


def test_the_macs_of_a_linear_layer_with_both_gradients():
    # The norm before it has parameters, so the gradient of the layer's input is needed.
    source = captured(Summed(nn.LayerNorm(256), nn.Linear(256, 256)), randn(8, 256), train=True)
    report = checked_report(source, chip("tpuv3-core"))
    phases = report["training"]["phases"]
    assert report["macs"] == 1_572_864
    assert [phase["macs"] for phase in phases.values()] == [524_288, 1_048_576, 0]
    assert sum(phase["cycles"] for phase in phases.values()) == report["cycles"]
    multiplying = {(x["name"].partition("#")[0], x["phase"]) for x in report["layers"] if x["macs"]}
    assert multiplying == {("net.1", "forward"), ("net.1/backward", "backward")}
    state_bytes, weight_bytes = 2 * 4 * (256 * 256 + 3 * 256) + 4, 4 * 256 * 256
    assert report["training"]["state_bytes"] == state_bytes
    assert state_bytes < report["training"]["peak_bytes"] < state_bytes + 1.2 * weight_bytes
    assert report["training"]["peak_bytes"] <= report["memory"]["dram_bytes"]


class Odd(nn.Module):
    """Parameters that are frozen, unused, partly used, or have one gradient between them."""

    def __init__(self):
        super().__init__()
        for name in ("first", "second", "frozen", "unused", "part", "summed"):
            self.register_parameter(name, nn.Parameter(torch.randn(4, 6), name != "frozen"))

    def forward(self, x):
        mixed = ((self.first + self.second) * self.frozen + self.part[1]) * x
        return {"loss": mixed.sin().mean() + self.summed.sum()}


def test_each_gradient_is_a_value_of_its_own():
    source = captured(Odd(), randn(4, 6), train=True, weight_decay=0.1)
    assert sorted(source.gradients) == ["first", "part", "second", "summed"]
    values = {view.value for view in source.gradients.values()}
    assert len(values) == 4 and all(value.size == 24 for value in values)
    phases = [op.location.phase for op in source.graph.ops()]
    assert set(phases[phases.index("update") :]) == {"update"}
    checked_report(source, chip())


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (nn.Linear(4, 2), {}, r"return its loss as one floating number, not float32\[3, 2\]"),
        (nn.ReLU(), {}, "no parameter"),
        (Summed(nn.Linear(5, 2)), {}, "Tracing the training step failed"),
        (Summed(nn.Linear(4, 2)), {"learning_rate": 1}, "takes no 'learning_rate'"),
        (Summed(nn.Linear(4, 2)), {"optimizer": "adamm"}, "no optimizer 'adamm'"),
        (Summed(nn.Linear(4, 2)), {"optimizer": "adam", "momentum": 0.5}, "has no --momentum"),
        (Summed(nn.Linear(4, 2)), {"lr": float("nan")}, "--lr must be a finite number"),
        (Summed(nn.Linear(4, 2)), {"accumulate": 0}, "--accumulate must be"),
        (Summed(nn.Linear(4, 2)), {"loss_scale": "auto"}, "--loss-scale must be"),
        (Summed(nn.Linear(4, 2)), {"dtype": "int8"}, "cannot train in int8"),
    ],
)
def test_refusals(module, settings, message):
    with pytest.raises(npucc.Error, match=message):
        npucc.Trainer(module, (randn(3, 4),), **settings)


class Table(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table, self.linear = kind(5000, 16, sparse=True), nn.Linear(16, 4)

    def forward(self, ids):
        return self.linear(self.table(ids)).square().mean()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_plain_sgd_touches_only_the_rows_that_were_used(kind):
    module, ids = Table(kind), torch.arange(32).reshape(8, 4) ** 2 % 11
    report = checked_report(captured(module, ids, train=True, momentum=0.0), chip())
    assert report["dram"]["requested_bytes"] < module.table.weight.nbytes / 10
    eager = copy.deepcopy(module)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1)
    trainer = npucc.Trainer(module, (ids,), "edge", lr=0.1, momentum=0.0)
    for _ in range(3):
        optimizer.zero_grad()
        eager(ids).backward()
        optimizer.step()
        trainer.step(ids)
    trainer.read_back()
    torch.testing.assert_close(module.state_dict(), eager.state_dict())
