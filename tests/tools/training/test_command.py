"""`npucc train`, and `--train` on the other commands."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import npucc

MODEL = "tests.tools.training.models:example"


def losses(text):
    return [float(loss) for loss in re.findall(r"loss: ([\d.]+)", text)]


def test_a_resumed_run_continues_as_an_unbroken_one(cli):
    whole = cli("train", MODEL, "--steps", 4, "--lr", 0.1, "--json", "log.json")
    assert whole.status == 0
    log = json.loads(Path("log.json").read_text())
    steps = log["training"]["steps"]
    assert losses(whole.out) == [round(step["loss"], 6) for step in steps]
    assert steps[3]["loss"] < steps[0]["loss"]
    assert steps[3]["samples_per_second"] == 16 / log["seconds"]
    assert re.search(r"Phases +forward .*, backward .*, update ", whole.out)
    cli("train", MODEL, "--steps", 2, "--lr", 0.1, "--save", "state.npz")
    resumed = cli("train", MODEL, "--steps", 2, "--lr", 0.1, "--resume", "state.npz")
    assert losses(resumed.out) == losses(whole.out)[2:]
    other = cli("train", MODEL, "--optimizer", "adam", "--resume", "state.npz")
    assert other.status == 2 and "is not this step's state" in other.err


def test_batches_come_from_a_file_and_the_rate_from_a_schedule(cli):
    x = np.random.default_rng(0).normal(size=(48, 12)).astype(np.float32)
    np.savez("data.npz", x, x[:, :5].argmax(1))
    options = ("--data", "data.npz", "--accumulate", 2, "--json", "-")
    frozen = json.loads(cli("train", MODEL, "--steps", 4, "--lr", 0, *options).out)["training"]
    first, second, _, fourth = (step["loss"] for step in frozen["steps"])
    assert first == fourth != second and frozen["samples_per_step"] == 32
    schedule = ("--steps", 4, "--lr", 1, "--warmup", 2, "--schedule", "linear", "--no-weights")
    steps = json.loads(cli("train", MODEL, *schedule, "--json", "-").out)["training"]["steps"]
    assert [(step["lr"], step["loss"]) for step in steps] == [(x, None) for x in (0.5, 1, 1, 0.5)]
    np.savez("data.npz", x, np.zeros(7, int))
    assert "the same number of examples" in cli("train", MODEL, *options).err


def test_a_run_that_diverges_fails_and_saves_nothing(cli):
    outcome = cli("train", MODEL, "--steps", 4, "--lr", 1e30, "--save", "state.npz", "--json", "x")
    assert outcome.status == 1 and not Path("state.npz").exists()


def test_phases_survive_the_text_form_and_the_binary(cli):
    assert cli("ir", MODEL, "--train", "--stage", "graph", "-o", "step.mlir").status == 0
    assert cli("compile", "step.mlir", "-o", "step.npu").status == 0
    layers = npucc.load("step.npu").binary.manifest.layers
    assert {layer.phase for layer in layers} == {"forward", "backward", "update"}
    assert cli("run", MODEL, "--train", "--optimizer", "adamw", "--dtype", "bf16").status == 0


def test_a_setting_without_train_is_refused(cli):
    outcome = cli("run", MODEL, "--lr", 0.1)
    assert outcome.status == 2 and "Add --train" in outcome.err


@pytest.mark.long
@pytest.mark.parametrize(
    "arguments",
    [("resnet18", "--batch", 2), ("bert-base", "--seq", 8), ("vit-base", "--no-weights")],
)
def test_built_in_models_bring_their_loss(cli, arguments):
    outcome = cli("run", *arguments, "--train")
    assert outcome.status == 0, outcome.out + outcome.err


def test_energy_is_divided_among_the_samples_of_all_passes(cli):
    options = ("--train", "--no-weights", "--accumulate", 3, "--json", "-")
    energy = json.loads(cli("run", MODEL, *options).out)["energy"]
    assert energy["joules_per_inference"] == pytest.approx(energy["total_joules"] / 3)
