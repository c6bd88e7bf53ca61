"""Modules with state, and how the tests hold them against eager PyTorch."""

import pytest
import torch
from torch import nn

import npucc
from npucc.compiler.frontend.user_code import named_tensors
from tests.support import randn

RUNS = 3


class Holder(nn.Module):
    """`step(self, x)` on some attributes. Names that start with `b` are buffers."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step, self.w = step, nn.Parameter(randn(3, seed=5))
        for name, value in attributes.items():
            if name.startswith("b"):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def zeros():
    return torch.zeros(3)


def assert_trains_as_eager(module, eager, **settings):
    """With `accumulate`, every pass has the same batch."""
    passes = settings.get("accumulate", 1)
    trainer = npucc.Trainer(module, (zeros(),), "edge", lr=0.1, momentum=0.5, **settings)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1, momentum=0.5)
    for run in range(RUNS):
        x, total = randn(3, seed=run), 0
        optimizer.zero_grad()
        for _ in range(passes):
            loss = eager(x.clone()) / passes
            loss.backward()
            total += loss.item()
        optimizer.step()
        got = trainer.step(x.expand(passes, 3) if passes > 1 else x)
        assert got == pytest.approx(total, abs=1e-5)
    trainer.read_back()
    after = named_tensors(eager)
    torch.testing.assert_close(tensors := named_tensors(module), {n: after[n] for n in tensors})


def cases(names, *quick):
    """All but the `quick` ones are in the long suite."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.long) for name in names]
