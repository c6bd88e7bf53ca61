"""Refusals, and operators that users add."""

from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import npucc
from tests.support import Function, randn, run_checked


@torch.library.custom_op("npucc_tests::halves", mutates_args=())
def halves(x: Tensor, scale: float = 2.0) -> tuple[Tensor, Tensor]:
    return x[:2] * scale, x[2:] + torch.tensor([1.0, 2.0, 3.0])


@torch.library.custom_op("npucc_tests::clear", mutates_args=("x",))
def clear(x: Tensor) -> None:
    x.zero_()


halves.register_fake(lambda x, scale=2.0: (x[:2].clone(), x[2:].clone()))


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


class Unrunnable(nn.Module):
    def __init__(self):
        super().__init__()
        self.spectrum = Spectrum()

    def forward(self, x):
        y = torch.linalg.qr(x)[0] + 1
        clear(y)
        return self.spectrum(y), x + torch.rand(4, 4)


def test_everything_unsupported_is_refused_at_once_with_its_place():
    with pytest.raises(npucc.Error) as error:
        npucc.compile(Unrunnable(), (randn(4, 4),))
    line = Spectrum.forward.__code__.co_firstlineno + 1
    assert f"in module 'spectrum' at test_custom.py:{line}" in str(error.value)
    for name in ("linalg_qr", "linalg_eigh", "npucc_tests.clear", "rand"):
        assert name in str(error.value)


def test_a_registered_operator_runs_as_its_function():
    @npucc.register_op(halves)
    def _(x, scale=2.0):
        return x[:2].clone().mul_(scale), x[2:] + torch.tensor([1.0, 2.0, 3.0])

    run_checked(lambda x: (halves(x), halves(x, 3.0)), randn(5, 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, x[2:]), r"gives \(float32\[5, 3\], .* but it gives \(float32\[2, 3\]"),
        (lambda x: (x[:2], torch.linalg.qr(x[2:])[0]), "by way of aten.linalg_qr"),
        (lambda x: halves(x), "by way of npucc_tests.halves.default again"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_faulty_function_is_refused(function, message):
    npucc.register_op(torch.ops.npucc_tests.halves)(function)
    with pytest.raises(npucc.Error, match=message):
        npucc.compile(Function(halves), (randn(5, 3),))


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (clear, "in place"),
        (torch.relu, "custom_op"),
        (torch.ops.aten.add, "overloads"),
        (torch.ops.aten.add.Tensor, "already runs"),
    ],
)
def test_what_cannot_be_registered(operator, message):
    with pytest.raises(npucc.Error, match=message):
        npucc.register_op(operator)


def test_the_example(cli):
    example = Path(__file__).parents[3] / "examples" / "custom_op.py"
    assert cli("run", f"{example}:model", "-c", "edge").status == 0
