import json

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from npucc import Error
from npucc.tools.checking.compare import compare_arrays
from npucc.tools.checking.outputs import check_outputs


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def check(function, args, *outputs, **kwargs):
    return check_outputs(Call(function), args, outputs, kwargs)


def test_another_summation_order_passes_and_a_skipped_term_fails():
    a, b = random(16, 2048), random(2048, 16, seed=1)
    sums = np.cumsum(a.numpy()[:, :, None] * b.numpy(), axis=1)
    good = check(torch.matmul, (a, b), sums[:, -1])
    assert good.passed and 0 < good.max_abs_error < good.tolerance == 8 * good.reference_error
    assert not check(torch.matmul, (a, b), sums[:, -2]).passed


@pytest.mark.parametrize("seed", range(10))
def test_one_element_that_cancels_raises_no_false_alarm(seed):
    x = random(512, seed=seed).abs()
    y = x.flip(0).roll(seed)
    tiled = [np.cumsum(v.numpy().reshape(32, 16).sum(1))[-1] for v in (x, y)]
    got = np.asarray(tiled[0] - tiled[1])
    assert check(lambda x, y: x.sum() - y.sum(), (x, y), got).passed
    assert not check(lambda x, y: x.sum() - y.sum(), (x, y), got + np.float32(0.01)).passed


def test_perturbing_keeps_ties_and_whole_numbers():
    def function(x, counts):
        return (x == x.max()).float().sum() + counts.long().sum()

    assert not check(function, (random(9), torch.ones(9)), np.float32(10.001)).passed


def test_the_worst_element_of_nested_outputs_is_named():
    x = random(8, 16)
    wrong = (x * 2).numpy()
    wrong[3, 5] = np.nan
    result = check(lambda x, k: {"a": x, "b": [None, x * k]}, (x,), x.numpy(), wrong, k=2)
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (data["passed"], data["name"], data["index"]) == (False, "output['b'][1]", [3, 5])
    assert (data["got"], data["want"], data["max_abs_error"]) == ("nan", 2 * x[3, 5].item(), None)


@pytest.mark.parametrize(
    ("want", "got", "passed"),
    [
        ([np.nan, -np.inf, 1.0], np.float32([np.nan, -np.inf, 1]), True),
        ([np.nan, 1.0], np.float32([0, 1]), False),
        ([np.inf, 1.0], np.float32([-np.inf, 1]), False),
        ([-1e9, 1.0], np.float32([-1e9 + 64, 1]), True),
        ([-1e9, 1.0], np.float32([-1e9, 1.01]), False),
        ([1.0], np.float32([[1]]), False),
        ([1.0], np.float64([1]), False),
        ([2**60], np.int64([2**60 + 1]), False),
        ([True, False], np.bool_([1, 0]), True),
        ([True, False], np.bool_([1, 1]), False),
        ([], np.float32([]), True),
    ],
)
def test_special_values_shapes_and_dtypes(want, got, passed):
    want = torch.tensor(want)
    assert check(torch.clone, (want,), got).passed is passed
    assert compare_arrays({"y": got}, {"y": want.numpy()}).passed is passed


def test_a_missing_output_fails():
    assert not check(torch.clone, (random(2),)).passed
    assert not compare_arrays({}, {"y": np.zeros(1)}).passed


def test_bf16():
    a = random(32, 32).bfloat16()
    got = (a.float() @ a.float()).numpy()
    result = check(torch.matmul, (a, a), got.astype(ml_dtypes.bfloat16))
    assert result.passed and json.dumps(result.to_dict())
    assert not check(torch.matmul, (a, a), (got + 1).astype(ml_dtypes.bfloat16)).passed


def test_casts_in_the_model_do_not_spoil_the_float64_run():
    def function(x):
        return (x.float() + torch.full((100,), 1000.0)) - 1000

    x = random(100)
    assert 1e-5 < check(function, (x,), function(x).numpy()).reference_error < 1e-4


def test_layers_that_compare_dtypes_run_in_float64_too():
    lstm, x = nn.LSTM(4, 4), random(3, 1, 4)
    output, state = lstm(x)
    result = check_outputs(lstm, (x,), [tensor.detach().numpy() for tensor in (output, *state)])
    assert result.passed and 0 < result.reference_error < 1e-6


def test_a_model_without_a_float64_form_gets_the_stated_default():
    x = random(3)
    result = check(lambda x: x + x.view(torch.int32) * 0, (x,), x.numpy())
    assert result.passed and "float64" in result.worst.basis and result.reference_error is None


def test_the_module_and_its_inputs_never_change():
    module = nn.Sequential(
        nn.ReLU(inplace=True), nn.Embedding(4, 3, max_norm=0.1), nn.BatchNorm1d(3)
    )
    ids = torch.tensor([-1, 2, 3])
    before = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    result = check_outputs(module, (ids,), [np.zeros((3, 3), np.float32)])
    assert not result.passed and result.reference_error < 1e-4
    assert ids.tolist() == [-1, 2, 3]
    assert all(torch.equal(before[key], tensor) for key, tensor in module.state_dict().items())


def test_dropout_is_refused():
    with pytest.raises(Error, match=r"\.eval\(\)"):
        check_outputs(nn.Dropout(), (random(9),), [np.zeros(9, np.float32)])
