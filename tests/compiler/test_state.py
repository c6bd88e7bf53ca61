"""Updates of inputs, buffers and parameters: their values, and what they cost."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import npucc
from npucc.compiler.frontend.importer import Stored, import_graph
from npucc.compiler.frontend.tracing import trace
from npucc.compiler.pipeline import compile_graph
from npucc.tools.run.program import Program
from tests.support import (
    TINY,
    Function,
    captured,
    check_of,
    chip,
    chips,
    randn,
    run_checked,
    tiny_chip,
)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(40, 9))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        before = self.total * 2
        self.total.add_(x)
        self.calls = self.calls + 1
        return before


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)
    return a + 1


def transpose_in_place(a, b):
    return a.copy_(a.t() + b)


def shift(a, b):
    a[1:] = a[:-1] + b[1:]
    return b


def old_value_read_last(a, b):
    old = a.clone()
    a[3] = 7
    return (a @ b) @ old


def middle_value_returned(a, b):
    a[3] = b[0]
    middle = a.clone()
    a[4] = b[1]
    return middle, a


def same_new_content(a, b):
    total = a + b
    a.copy_(total)
    b.copy_(total)
    return total


def product_in_place(a, b):
    return a.copy_(a @ b).sum()


@pytest.mark.parametrize(
    "function",
    [
        swap,
        transpose_in_place,
        shift,
        old_value_read_last,
        middle_value_returned,
        same_new_content,
        product_in_place,
    ],
)
def test_updates_that_cannot_simply_overwrite(function):
    source = captured(function, randn(50, 50), randn(50, 50, seed=1))
    assert source.graph.updates
    program = source.compile(tiny_chip())
    assert check_of(source, program).passed
    assert check_of(source, program, lambda all: [*all[:-1], all[-1] + 1]).verdict == "failed"


def test_state_carries_over_and_can_be_read_written_reset_and_saved(tmp_path):
    module, x = Counter(), randn(40, 9)
    run_checked(module, x)
    program = npucc.compile(module, (x,), "edge", TINY)
    for _ in range(3):
        torch.testing.assert_close(program.run(x), module(x))
    torch.testing.assert_close(program.read_state(), dict(module.named_buffers()))
    program.write_state({"total": torch.zeros(40, 9)})
    assert not program.run(x).any()
    with pytest.raises(npucc.Error, match=r"no state 'totl'.*total"):
        program.write_state({"totl": x})
    program.save(tmp_path / "counter.npu")
    program.reset_state()
    for fresh in (program, npucc.load(tmp_path / "counter.npu")):
        assert fresh.run(x).eq(2).all()
        assert fresh.read_state()["calls"] == 1


def test_a_changed_input_is_written_back():
    x = torch.ones(4)
    program = npucc.compile(Function(lambda a, b: a.add_(b) * 2), (x, x))
    assert program.run(x, torch.full((4,), 2.0)).tolist() == [6] * 4
    assert x.tolist() == [3] * 4
    with pytest.raises(npucc.Error, match="must not share memory"):
        program.run(x, x)


def append(cache, position, key):
    cache.index_copy_(2, position, key)
    return key + 1


def append_to_a_layer(cache, position, key):
    cache[1][:, position] = key[0]
    return key + 1


def add_at(cache, position, key):
    cache[:, :, position] += key
    return key + 1


@pytest.mark.parametrize("function", [append, append_to_a_layer, add_at])
def test_appending_to_a_cache_costs_the_same_at_any_capacity(function):
    def requested_bytes(capacity, cores):
        inputs = (randn(2, 2, capacity, 16), torch.tensor([5]), randn(2, 2, 1, 16))
        report = run_checked(function, *inputs, config=tiny_chip(cores=cores))
        return report["dram"]["requested_bytes"]

    # Each core that takes a part reads the position, so only one core's bytes are fixed.
    assert requested_bytes(8, cores=1) == requested_bytes(512, cores=1)
    assert requested_bytes(256, cores=3) == requested_bytes(512, cores=3)


def test_an_optimizer_step_moves_each_tensor_once():
    def step(weight, momentum, gradient):
        weight.sub_(momentum.mul_(0.9).add_(gradient), alpha=0.1)

    report = run_checked(step, *(randn(64, 64, seed=n) for n in range(3)), config=chip())
    assert report["dram"]["requested_bytes"] == 5 * 64 * 64 * 4


def test_an_update_waits_for_readers_of_the_old_content_instead_of_copying():
    def step(weight, x):
        new = weight * 0.5
        y = x @ weight
        weight.copy_(new)
        return y

    assert len(run_checked(step, randn(64, 64), randn(8, 64), config=chip())["layers"]) == 2


def test_a_traced_function_with_stored_placeholders():
    def step(weight, scale, x):
        weight.add_(x * scale)
        return weight.sum()

    weight, scale, x = torch.zeros(30), torch.tensor(2.0), torch.ones(30)
    module = trace(step, [weight, scale, x])
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    stored = {names[0]: Stored("weight", weight), names[1]: Stored("scale", scale, is_state=True)}
    program = Program(compile_graph(import_graph(module, stored).graph, tiny_chip()))
    assert program.run(x) == 60
    program.write_state({"scale": torch.tensor(1.0)})
    assert program.run(x) == 90


STATEMENTS = [
    lambda a, b, c: a.add_(b),
    lambda a, b, c: a.copy_(b.t() * c),
    lambda a, b, c: a.copy_(b),
    lambda a, b, c: a[3].copy_(b[:, 5]),
    lambda a, b, c: a[2:9, 1:].index_add_(0, torch.tensor([1, 1, 4]), (b + c)[:3, 1:]),
    lambda a, b, c: a.sub_(b.mean(0)),
    lambda a, b, c: a.diagonal().fill_(2),
    lambda a, b, c: a.copy_((b @ c).tanh()),
    lambda a, b, c: a * b - c,
    lambda a, b, c: a.softmax(1),
]


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(STATEMENTS), st.permutations(range(3))), min_size=2, max_size=6
    ),
    chips,
)
def test_random_sequences_of_updates(statements, config):
    def program(*tensors):
        results = [run(*(tensors[n] for n in order)).clone() for run, order in statements]
        return results[::2]

    inputs, eager = ([randn(21, 21, seed=seed) for seed in range(3)] for _ in range(2))
    imported = import_graph(trace(program, inputs))
    got = Program(compile_graph(imported.graph, config)).run(*inputs)
    got = [got] if isinstance(got, torch.Tensor) else list(got)
    torch.testing.assert_close([got, inputs], [program(*eager), eager], atol=1e-4, rtol=1e-4)


def test_state_survives_the_text_forms(cli):
    Path("counter.py").write_text(
        "import torch\ndef model():\n    return torch.nn.BatchNorm1d(20), (torch.randn(6, 20),)\n"
    )
    assert cli("ir", "counter.py:model", "--stage", "graph", "-o", "model.mlir").status == 0
    assert cli("run", "model.mlir").status == 0
    assert cli("compile", "model.mlir", "-o", "model.npu").status == 0
    assert npucc.load("model.npu").read_state()["running_var"].eq(1).all()
    text = Path("model.mlir").read_text()
    Path("model.mlir").write_text(text.replace('updates = "running_var"', 'updates = "variance"'))
    assert "there is no input 'variance'" in cli("run", "model.mlir").err
