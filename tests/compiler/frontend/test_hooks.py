"""A model's hooks take effect in training, or are refused by name."""

import pytest
import torch
from torch import nn

import npucc
from tests.compiler.frontend.stateful import Holder, assert_trains_as_eager, cases, zeros
from tests.support import randn, run_checked


def test_a_gradient_hook_takes_effect():
    module = Holder(lambda self, x: (self.w * x).sum())
    module.w = nn.Parameter(torch.ones(2))
    module.w.register_hook(lambda gradient: gradient * torch.tensor([1.0, 0.0]))
    trainer = npucc.Trainer(module, (torch.ones(2),), "edge", lr=0.5, momentum=0)
    trainer.step(torch.ones(2))
    assert trainer.program.read_state()["w"].tolist() == [0.5, 1]


class Hooked(nn.Module):
    """It has a hook of every kind, some of which use or change its state."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.mask, self.seen = torch.tensor([1.0, 0.0, 2.0]), torch.zeros(3)
        self.first.weight.register_hook(lambda gradient: gradient * self.mask)
        self.first.bias.register_hook(self.running_total)
        self.second.weight.register_post_accumulate_grad_hook(self.clip)
        self.second.bias.register_post_accumulate_grad_hook(self.update_at_once)
        self.second.register_full_backward_hook(lambda _, given, __: (given[0] * 3,))
        self.second.register_full_backward_pre_hook(lambda _, given: (given[0] + 1,))
        self.first.register_forward_hook(lambda _, __, y: y + self.second.bias)

    def running_total(self, gradient):
        self.seen = self.seen + gradient
        return self.seen

    def clip(self, parameter):
        parameter.grad.clamp_(-0.2, 0.2)

    def update_at_once(self, parameter):
        parameter.data -= 0.3 * parameter.grad
        parameter.grad = None

    def forward(self, x):
        hidden = self.first(x).tanh()
        hidden.register_hook(lambda gradient: -gradient)
        return self.second(hidden).square().sum()


@pytest.mark.parametrize("accumulate", cases([1, 2], 1))
def test_hooks_of_every_kind_take_effect(accumulate):
    assert_trains_as_eager(Hooked(), Hooked(), accumulate=accumulate)


@pytest.mark.long
def test_the_check_runs_hooks_on_its_own_copy():
    module = Hooked()
    run_checked(module, randn(3), train=True)
    assert not module.seen.any() and module.second.bias.grad is None


def test_a_hook_that_is_added_in_every_step_is_refused():
    def step(self, x):
        self.w.register_hook(lambda gradient: gradient * 2)
        return (self.w * x).sum()

    with pytest.raises(npucc.Error, match=r"w\._backward_hooks"):
        npucc.Trainer(Holder(step), (zeros(),), "edge")
