"""examples/mpnn/run_training.py, as its users call it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mpnn.flags import main
from tests.conftest import Outcome
from tests.tools.graphs.data import arrays_of

EXAMPLE = Path(__file__).parents[3] / "examples" / "mpnn"
SMALL = "--n_latent=16 --n_hidden=16 --n_embedding_channels=8 --n_graph_layers=1 -c edge"
OWN = "--dataset=graphs.npz --n_nodes_per_pack=41 --n_edges_per_pack=64 --n_graphs_per_pack=7"
ONLY_TRAINING = "--do_validation=False --nodo_test"


@pytest.fixture
def script(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("graphs.npz", **arrays_of())
    return lambda line: Outcome(main(f"{SMALL} {line}".split()), *capsys.readouterr())


def logged(name, result):
    assert result.status == 0, result.err
    return [float(number) for number in re.findall(rf"{name}:? ([\d.]+)", result.out)]


@pytest.mark.parametrize(
    "model",
    ["graph_isomorphism"]
    + [pytest.param(m, marks=pytest.mark.long) for m in ("interaction_network", "graph_network")],
)
def test_a_network_learns_to_tell_a_star_from_a_path(model, script):
    """Both have the same nodes and edges, in the same numbers; only the wiring differs."""
    random = np.random.default_rng(0)
    nodes, is_star = random.integers(5, 9, 160), random.integers(2, size=160)
    leaves = [np.arange(1, count) for count in nodes]
    others = [(leaf - 1) * (1 - star) for leaf, star in zip(leaves, is_star, strict=True)]
    ends = np.concatenate([[[*a, *b], [*b, *a]] for a, b in zip(leaves, others, strict=True)], 1)
    np.savez(
        "graphs.npz",
        format_version=1,
        node_counts=nodes,
        edge_counts=2 * nodes - 2,
        senders=ends[0],
        receivers=ends[1],
        labels=is_star,
        split=2 * (np.arange(160) >= 120),
    )
    # With one layer, the interaction network stalls on this task, in PyTorch too.
    layers = 2 if model == "interaction_network" else 1
    flags = f"--model={model} --n_graph_layers={layers} --lr={0.01 / layers} --cosine_lr"
    result = script(f"{OWN} {flags} --epochs=14 --micro_batch_size=4")
    losses = logged("loss", result)
    assert losses[0] > 0.6 and losses[-1] < 0.2
    assert logged("accuracy", result) == logged("AUC", result) == [1]
    assert "--do_validation has no effect" in result.err and " 0 only timed" in result.out


@pytest.mark.long
def test_a_resumed_run_ends_as_one_that_was_not_stopped(script):
    run = f"{OWN} {ONLY_TRAINING} --replicas=2 --micro_batch_size=1 --nodes_dropout=0.2 --lr=0.01"
    run += " --loss_scaling=dynamic --checkpoint_every_n_epochs=3"
    whole = logged("loss", script(f"{run} --epochs=4 --checkpoint_path=whole"))
    first = logged("loss", script(f"{run} --epochs=2 --checkpoint_path=runs/parts"))
    again = f"{run} --epochs=4 --checkpoint_path=runs/parts"
    assert "already has checkpoints" in script(again).err
    assert "saved with n_hidden=16" in script(f"{again} --resume --n_hidden=8").err
    assert first + logged("loss", script(f"{again} --resume")) == whole
    assert sorted(p.name for p in Path("whole").iterdir()) == ["epoch_00003.npz", "epoch_00004.npz"]
    last = "epoch_00004.npz"
    assert Path("whole", last).read_bytes() == Path("runs/parts", last).read_bytes()

    np.savez("graphs.npz", **arrays_of(), split=[0, 0, 0, 0, 2, 2, 2, 2])
    tested = script(f"{OWN} --nodo_training --checkpoint_path=whole")
    untrained = script(f"{OWN} --epochs=1 --lr=0")
    assert logged("cross-entropy", tested) != logged("cross-entropy", untrained)


@pytest.mark.long
def test_throughput_is_that_of_all_replicas_over_simulated_time(script):
    flags = "--generated_data=True --generated_batches_per_epoch=1001 --n_nodes_per_pack=48"
    flags += " --n_edges_per_pack=100 --n_graphs_per_pack=2 --micro_batch_size=3 --replicas=2"
    flags += " --global_batch_size=12 --executed_steps_per_epoch=2 --epochs=1 --wandb=False"
    result = script(f"{flags} {ONLY_TRAINING} --gather_scatter=dense --one_hot_embedding --json -")
    seconds = float(re.search(r'^  "seconds": (.*),', result.out, re.MULTILINE)[1])
    assert "6,000 graphs" in result.err and "2 executed, 248 only timed" in result.err
    assert f"\nthroughput: {24 / seconds:.2f} samples/sec" in result.err
    assert "--wandb has no effect" in result.err and "nodes 100.0%" in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--dataset=FILE.npz"),
        ("--generated_data --use_edges=maybe", "not a valid boolean"),
        ("--generated_data --lr=nan", "not a finite number"),
        ("--generated_data --global_batch_size=12", "multiple of 8"),
        ("--generated_data --replicas=4 --generated_batches_per_epoch=3", "one step takes 4"),
        ("--generated_data --executed_steps_per_epoch=0", "not in the range"),
        ("--dataset=graphs.npz --n_nodes_per_pack=6", "Graph 3 has 6 nodes and 11 edges"),
        ("--dataset=absent.npz", "Cannot read absent.npz"),
        (f"{OWN} --resume", "Add --checkpoint_path"),
        (f"{OWN} --resume --checkpoint_path=none", "none has no checkpoint"),
        (f"{OWN} --checkpoint_path=graphs.npz", "Cannot make the folder"),
    ],
)
def test_bad_flags_are_refused(flags, message, script):
    result = script(flags)
    assert result.status == 2 and message in result.err


def test_the_script_and_its_suite(cli):
    command = [sys.executable, EXAMPLE / "run_training.py", "--epochs=0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "--epochs" in done.stderr
    assert cli("bench", EXAMPLE / "benchmarks.yml", "--list").out.count("run_training.py") == 12
