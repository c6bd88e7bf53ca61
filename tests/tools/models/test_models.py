import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

from npucc import Error
from npucc.tools.workloads.models.resolve import load_model

# The parameter counts of the published architectures
PARAMETERS = {
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnext50_32x4d": 25_028_904,
    "resnext101_32x8d": 88_791_336,
    "bert-base": 109_482_240,
    "vit-base": 86_567_656,
}
LONG = [pytest.param(name, marks=pytest.mark.long) for name in PARAMETERS if name != "resnet18"]
USER_FILE = """\
import torch

def build(batch, seq=5):
    print("building")
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    net[1].weight = net[0].weight
    return net, (torch.randn(batch, seq, 4),)

def needs_values():
    return build(torch.tensor(2).item())

def broken():
    return torch.zeros(2) @ torch.zeros(3)

def module_only():
    return torch.nn.ReLU()
"""


@pytest.fixture
def user_folder(tmp_path, monkeypatch):
    (tmp_path / "my_net.py").write_text(USER_FILE)
    (tmp_path / "typo.py").write_text("\ndef f(:\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_net", None)


@torch.no_grad()
def run(model):
    return [output.numpy() for output in tree_leaves(model.module(*model.inputs))]


@pytest.mark.parametrize(("name", "count"), PARAMETERS.items())
def test_built_ins_have_their_published_size(name, count):
    model = load_model(name, batch=3, weights=False)
    assert sum(parameter.numel() for parameter in model.module.parameters()) == count
    assert all(tensor.is_meta for tensor in (*model.module.state_dict().values(), *model.inputs))
    assert (len(model.inputs[0]), model.module.training) == (3, False)


@pytest.mark.parametrize("name", ["resnet18", *LONG])
def test_outputs_are_in_scale_and_a_dropped_bias_shows(name):
    model = load_model(name, seq=16 if name == "bert-base" else None)
    outputs = run(model)
    assert 0.3 < outputs[0].std() < 10
    tolerance = 2e-5 * abs(outputs[-1]).max()  # well above what rounding does in fp32
    # Softmax cancels a key bias exactly.
    biases = [
        (key, tensor)
        for key, tensor in model.module.state_dict().items()
        if key.endswith(("bias", "running_mean")) and not key.endswith("key.bias")
    ]
    for key, bias in biases[:: 3 if name == "resnet18" else 7]:
        kept = bias.clone()
        bias.zero_()
        assert abs(run(model)[-1] - outputs[-1]).max() > 2 * tolerance, key
        bias.copy_(kept)


@pytest.mark.parametrize("spec", ["gemm:2x3x4", "my_net.py:build", "my_net:build"])
def test_the_seed_decides_the_values_and_the_global_generator_is_untouched(spec, user_folder):
    state = torch.get_rng_state()
    first, again, other = (run(load_model(spec, seed=seed))[0] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()
    assert torch.equal(state, torch.get_rng_state())


def test_a_function_gets_its_options_and_keeps_its_mode(user_folder, capsys):
    model = load_model("my_net.py:build", batch=3, weights=False)
    assert (model.inputs[0].shape, model.options) == ((3, 5, 4), {"batch": 3, "seq": 5})
    assert model.module.training and model.module[0].weight.is_meta
    assert capsys.readouterr().out == ""


def test_a_function_that_needs_values_still_ends_up_without_weights(user_folder):
    with pytest.warns(UserWarning, match="needs real tensors"):
        model = load_model("my_net.py:needs_values", weights=False)
    assert model.inputs[0].is_meta and model.module[0].weight.is_meta
    assert model.module[0].weight is model.module[1].weight


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("resnet81", {}, "Did you mean 'resnet1"),
        ("resnet18", {"seq": 8}, "takes no --seq"),
        ("resnet18", {"batch": 0}, "--batch must be"),
        ("gemm:2x2x2", {"batch": 2}, "takes no --batch"),
        ("gemm:2x0x2", {}, "gemm:MxKxN"),
        ("gemm:9999999x9999999x1", {}, "--no-weights"),
        ("my_net.py", {}, "Name a function"),
        ("my_net.py:biuld", {}, "Did you mean 'build'"),
        ("my_net.py:broken", {}, "at my_net.py, line 13: RuntimeError"),
        ("my_net.py:broken", {"batch": 2}, "takes no --batch"),
        ("my_net.py:module_only", {}, "returned ReLU"),
        ("typo.py:f", {}, "typo.py, line 2: SyntaxError"),
        ("absent.py:f", {}, "Cannot read absent.py"),
        ("absent.net:f", {}, "no Python module 'absent.net'"),
    ],
)
def test_bad_models_are_refused(spec, options, message, user_folder):
    with pytest.raises(Error, match=message):
        load_model(spec, **options)
