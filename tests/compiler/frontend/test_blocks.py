"""Exporting equal blocks once gives the graph of a plain export, and unequal blocks stay apart."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from npucc.compiler.frontend import export as exporting
from npucc.compiler.frontend.blocks import recording
from npucc.compiler.frontend.blocks.finding import likely_blocks
from npucc.compiler.frontend.blocks.markers import CannotCopy
from npucc.compiler.frontend.blocks.shapes import quick_meta_calls
from npucc.compiler.frontend.builder import Builder
from npucc.compiler.frontend.importer import import_graph, import_program
from npucc.compiler.frontend.locations import ANNOTATION
from npucc.compiler.frontend.ops import lower
from npucc.compiler.frontend.repeats import RepeatingBuilder
from npucc.compiler.frontend.tensors import to_array
from npucc.compiler.frontend.tracing import trace
from npucc.errors import Error
from npucc.ir.evaluate import evaluate_graph, view_array
from npucc.ir.signature import signature_of
from npucc.tools.workloads.llm.decoder import Decoder, Shape
from npucc.tools.workloads.llm.parallel import ShardedStep
from npucc.tools.workloads.llm.step import LanguageStep
from npucc.tools.workloads.models.resolve import load_model
from tests.support import randn, run_checked
from tests.tools import families

WIDTH = 4


class Block(nn.Module):
    def __init__(self, then=lambda block, x: x):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("memory", torch.rand(3, WIDTH))
        self.scale, self.then = 0.5, then

    def forward(self, x):
        y = self.second(self.first(x).tanh()) * self.scale
        return self.then(self, x + y)


class Stack(nn.Module):
    def __init__(self, count, then=lambda block, x: x):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(then) for _ in range(count))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x


@pytest.fixture
def bodies(monkeypatch):
    """Counts the bodies that are traced."""
    traced, block_body = [], recording.block_body
    monkeypatch.setattr(recording, "block_body", lambda *a: traced.append(a) or block_body(*a))
    return traced


def once(module, *inputs, **named):
    with exporting.quietly():
        return exporting.export_blocks_once(module, (inputs, named), likely_blocks(module))


def plain(module, *inputs, **named):
    with exporting.quietly():
        return exporting.decompose(torch.export.export(module, inputs, named))


def assert_same_graph(exported, wanted, argument=None):
    graphs = [import_program(each, argument).graph for each in (exported, wanted)]
    ours, theirs = (signature_of(list(graph.ops())) for graph in graphs)
    assert ours.key == theirs.key
    for mine, other in zip(ours.values, theirs.values, strict=True):
        if "." in other.name and other in graphs[1].constants:  # a weight, named by its path
            assert mine == other
    for list_of in (
        lambda graph: [op.location for op in graph.ops()],
        lambda graph: [(port.name, port.is_state) for port in graph.inputs],
        lambda graph: [(port.name, port.updates) for port in graph.outputs],
    ):
        assert list_of(graphs[0]) == list_of(graphs[1])


def assert_right_values(exported, module, x):
    """Compares outputs and new state with those of PyTorch, through the IR and through FX."""
    eager, graph = copy.deepcopy(module), import_program(exported).graph
    with torch.no_grad():
        wanted = torch.utils._pytree.tree_leaves(eager(x.clone()))
    arrays, state = evaluate_graph(graph, [to_array(x)]), dict(eager.named_buffers())
    got = {port.updates or port.name: view_array(port.view, arrays) for port in graph.outputs}
    changed = {n: t for n, t in state.items() if not torch.equal(t, module.get_buffer(n))}
    for name, tensor in ({f"output{n}": t for n, t in enumerate(wanted)} | changed).items():
        np.testing.assert_allclose(got[name], to_array(tensor), rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        through_fx = copy.deepcopy(exporting.runnable(exported))(x.clone())
    torch.testing.assert_close(torch.utils._pytree.tree_leaves(through_fx), wanted)


def _patched(block):
    block.forward = lambda x: x - block.second(block.first(x).tanh()) * 0.5


def _swapped(block):
    block.forward = lambda x: x + block.second(block.second(x).tanh()) * 0.5


def _in_double(block):
    block.double().register_forward_pre_hook(lambda _, args: args[0].double())
    block.register_forward_hook(lambda _, __, y: y.float())


def _then(function):
    return lambda block: setattr(block, "then", function)


DIFFERENCES = (
    lambda block: setattr(block, "scale", 0.25),
    lambda block: setattr(block, "scale", np.float32(0.75)),
    lambda block: setattr(block, "scale", 1),
    lambda block: setattr(block, "scale", 1.0),
    lambda block: setattr(block, "scale", torch.tensor(0.3)),
    lambda block: setattr(block.second, "bias", None),
    lambda block: setattr(block.second, "weight", block.first.weight),
    lambda block: block.register_forward_hook(lambda _, __, y: -y),
    lambda block: block.register_forward_pre_hook(lambda _, args: args[0] * 2),
    lambda block: block.first.register_forward_hook(lambda _, __, y: y.relu()),
    _then(lambda block, x: x + (1 / (x * 0.0).abs().mul(-0.0)).clamp(-1, 1)),
    _then(lambda block, x: x + (1 / (x * 0.0).abs().mul(0.0)).clamp(-1, 1)),
    _then(lambda block, x: x + block.memory[0]),
    _then(lambda block, x: x + block.memory[1]),
    _then(lambda block, x: x[:, [1, 0, 3, 2]]),
    _then(lambda block, x: x[:, [3, 2, 1, 0]]),
    _then(lambda block, x: functional.gelu(x, approximate="tanh")),
    _then(lambda block, x: functional.gelu(x, approximate="none")),
    _patched,
    _swapped,
    _in_double,
)


def test_blocks_that_differ_in_any_way_are_kept_apart(bodies):
    model, x = Stack(len(DIFFERENCES) + 3), randn(2, WIDTH)
    for block, change in zip(model.blocks[2:], DIFFERENCES, strict=False):
        change(block)
    paths = {f"blocks.{number}" for number in range(len(model.blocks))}
    exported = exporting.export_blocks_once(model, ((x,), {}), paths)
    assert len(bodies) == len(DIFFERENCES)  # the plain one, and none for the tensor attribute
    assert_right_values(exported, model, x)


def _store_row(block, x):
    block.memory[1] = x[0]
    return x + block.memory.sum(0)


def _store_whole(block, x):
    block.memory[:] = torch.cat((x, x[:1]), 0).T.contiguous().T
    return x * 2


def _store_and_give_a_view(block, x):
    return block.memory.index_copy_(0, torch.arange(2), x)[1:]


def _host_constant(block, x):
    two = torch.tensor(2.0) + 1
    return (x * two).sin().cos().neg() / float(two)


def _without_gradients(block, x):
    with torch.no_grad():
        return x.sin().cos().neg().exp()


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


@pytest.mark.parametrize(
    ("then", "body_count"),
    [
        (_store_row, 1),
        pytest.param(_store_whole, 1, marks=pytest.mark.long),
        (_store_and_give_a_view, 0),
        (_host_constant, 1),
        pytest.param(lambda block, x: _Doubled.apply(x), 1, marks=pytest.mark.long),
        pytest.param(lambda block, x: x.T.contiguous().T, 2, marks=pytest.mark.long),
        pytest.param(lambda block, x: x.unsqueeze_(0)[0] + 1, 1, marks=pytest.mark.long),
        pytest.param(lambda block, x: x.repeat(2, 1)[2:], 2, marks=pytest.mark.long),
    ],
)
def test_state_views_and_constants_within_blocks(then, body_count, bodies):
    model, x = Stack(4, then), randn(2, WIDTH)
    exported = once(model, x)
    assert len(bodies) == body_count
    assert_right_values(exported, model, x)
    assert_same_graph(exported, plain(model, x))


def test_blocks_may_switch_gradients_off(bodies):
    model, x = Stack(3, _without_gradients), randn(2, WIDTH)
    assert_right_values(once(model, x), model, x)
    assert len(bodies) == 2  # before the switch, and after it


class InPlace(Block):
    def forward(self, x, other):
        x += self.second(self.first(x).tanh())
        return other * self.scale


class Aliasing(nn.Module):
    """The third block is given a view of what it changes, and the others a tensor of its own."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(InPlace() for _ in range(4))

    def forward(self, x):
        x, seen = self.stem(x), []
        row = x[0]
        for number, block in enumerate(self.blocks):
            seen.append(block(x, x.view(x.shape) if number == 2 else x + 1).add_(row))
        return x, *seen


def test_a_change_in_place_reaches_every_view(bodies):
    model, x = Aliasing(), randn(2, WIDTH)
    assert_right_values(once(model, x), model, x)
    assert len(bodies) == 1


class Tapped(Stack):
    """Hooks keep a tensor from inside each block, and one of those is used."""

    def forward(self, x):
        kept = []
        hooks = [b.first.register_forward_hook(lambda *a: kept.append(a[2])) for b in self.blocks]
        x = super().forward(x)
        for hook in hooks:
            hook.remove()
        return x + kept[2]


def test_a_tensor_that_is_stored_and_not_returned_is_a_result_too(bodies):
    model, x = Tapped(4), randn(2, WIDTH)
    assert_right_values(once(model, x), model, x)
    assert len(bodies) == 1


def test_blocks_may_share_weights(bodies):
    model, x = Stack(4), randn(2, WIDTH)
    model.blocks[2].first, model.blocks[3] = model.blocks[1].first, model.blocks[1]
    exported = once(model, x)
    assert_right_values(exported, model, x)
    assert_same_graph(exported, plain(model, x))
    assert len(bodies) == 1


def _assign(block, x):
    block.memory = block.memory.roll(1, 0) + x.sum(0)
    return x + block.memory[0]


def test_state_that_blocks_assign_to_is_carried(bodies):
    model, x = Stack(3, _assign), randn(2, WIDTH)
    exported = exporting.export(model, (x,))
    assert bodies and any(ANNOTATION in n.meta.get("custom", {}) for n in exported.graph.nodes)
    assert_right_values(exported, model, x)


class _Negating(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return -result if func is functional.linear else result


class UnderAMode(Stack):
    def forward(self, x):
        x = self.blocks[1](self.blocks[0](self.stem(x)))
        with _Negating():
            return self.blocks[2](x)


def test_a_mode_around_one_block_sees_its_calls():
    model, x = UnderAMode(3), randn(2, WIDTH)
    assert_right_values(once(model, x), model, x)


def _unseen(block, x):
    with torch._C.DisableTorchFunction():
        return x.neg()


def test_what_a_recording_cannot_show_is_exported_plainly():
    model, x = Stack(3, _unseen), randn(2, WIDTH)
    with pytest.raises((CannotCopy, RuntimeError)):
        once(model, x)
    assert_right_values(exporting.export(model, (x,)), model, x)
    assert not model._forward_pre_hooks


def test_a_failure_and_a_refusal_name_their_own_blocks():
    model, x = Stack(3), randn(2, WIDTH)
    model.blocks[2].then = lambda block, x: x if x.sum() > 0 else -x
    with pytest.raises(Error, match=r"cannot export the model at .*test_blocks.py:\d+"):
        exporting.export(model, (x,))
    with pytest.raises(Error, match=r"'blocks.0' at test_blocks.py.*'blocks.1'.*'blocks.2'"):
        import_program(once(Stack(3, lambda block, x: torch.linalg.qr(x)[1]), x))


def _decode_step(**experts):
    with torch.device("meta"):
        step = LanguageStep(Decoder(Shape(4, 32, 48, 4, 2, 50, 1e4, **experts)), 16).eval()
        tokens, position = torch.zeros(1, 1, dtype=torch.long), torch.tensor(7)
    step.in_pytorch(tokens)
    return step, tokens, position


@pytest.mark.parametrize(
    ("experts", "chips"),
    [({}, 1), pytest.param({"experts": 4, "experts_per_token": 2}, 2, marks=pytest.mark.long)],
)
def test_a_decode_step_gives_the_plain_graph(experts, chips, bodies):
    step, *inputs = _decode_step(**experts)
    step = ShardedStep(step, chips).of(0) if chips > 1 else step
    assert_same_graph(once(step, *inputs), plain(step, *inputs), argument=7)
    assert len(bodies) == (1 if chips == 1 else 2)  # a gathered embedding is laid out differently


def test_quick_meta_calls_give_the_shapes_that_pytorch_does():
    with torch.device("meta"):
        model, x = Stack(3, lambda block, x: x.repeat(2, 1).T[:, 1:].T), torch.empty(2, WIDTH)
    with quick_meta_calls():
        quick = model(x)
    wanted = model(x)
    assert (quick.shape, quick.stride(), quick.is_meta) == (wanted.shape, wanted.stride(), True)


def test_the_outermost_modules_that_look_alike_are_tried():
    model = nn.Sequential(Stack(2), Stack(3), nn.Linear(2, 2), nn.Linear(2, 2))
    assert Counter(path.rpartition(".")[0] for path in likely_blocks(model)) == {
        "0.blocks": 2,
        "1.blocks": 3,
    }


@pytest.mark.long
@pytest.mark.parametrize("name", ["bert-base", "vit-base", "resnet50"])
def test_built_in_models_give_the_plain_graph(name, bodies):
    model = load_model(name, weights=False)
    assert_same_graph(once(model.module, *model.inputs), plain(model.module, *model.inputs))
    assert 0 < len(bodies) < len(likely_blocks(model.module)) / 2


@pytest.mark.long
@pytest.mark.parametrize("name", ["CLIP", "Swin", "Llama", "Mistral", "Qwen3", "Mamba"])
def test_hub_families_give_the_plain_graph(name, tmp_path, bodies):
    pytest.importorskip("transformers")
    model = families.build(name, tmp_path)
    exported = (each(model.module, *model.inputs, **model.kwargs) for each in (once, plain))
    assert_same_graph(*exported)
    assert bodies


def _lowered_every_time(builder, operator, node, args, kwargs):
    examples = torch.fx.node.map_arg((node, node.args), lambda each: each.meta.get("val"))
    return lower(builder, operator, examples, args, kwargs)


def test_repeated_lowerings_give_the_very_ops_of_fresh_ones(monkeypatch):
    def twice(x, y, picked):
        for _ in range(2):
            x = (x * 1.0 + x) * (x + y) * (y + y).T.reshape(-1).reshape(y.shape) * 1
            x = x.softmax(-1)[torch.arange(WIDTH).flip(0)] + x[picked] + x.sort().values
        return x

    inputs = randn(WIDTH, WIDTH), randn(WIDTH, WIDTH, seed=1), torch.arange(WIDTH)
    module = trace(twice, inputs)
    repeated = import_graph(module).graph
    monkeypatch.setattr(RepeatingBuilder, "lower", _lowered_every_time)
    assert repeated == import_graph(module).graph


def test_the_repeating_builder_knows_of_all_that_a_builder_remembers():
    watched = {"constants", "exchanges", "_edits", "_reshaped", "_makers", "made_once"}
    watched |= {"draws", "while_loops"}
    assert vars(Builder()).keys() == watched | {
        "ops",
        "location",
        "name_stem",
        "_names",
        "_numbers",
    }


@pytest.mark.long
@pytest.mark.parametrize("dtype", [None, "bf16", "int8"])
def test_copied_blocks_run_on_the_chip_under_their_own_names(dtype, bodies):
    report = run_checked(Stack(3).eval(), randn(2, WIDTH), dtype=dtype)
    names = {layer["name"].partition("#")[0] for layer in report["layers"]}
    assert len(bodies) == 1
    assert names >= {f"blocks.{n}.{each}" for n in range(3) for each in ("first", "second")}
