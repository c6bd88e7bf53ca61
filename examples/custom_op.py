"""A model with an operator of its own: `npucc run examples/custom_op.py:model`.

PyTorch runs the operator's numpy code, which is what the values are checked against. The NPU runs
the function that is registered for it.
"""

import numpy as np
import torch
from torch import Tensor, nn

import npucc


@torch.library.custom_op("example::snake", mutates_args=())
def snake(x: Tensor, frequency: float) -> Tensor:
    """The periodic activation of neural vocoders."""
    values = x.numpy(force=True)
    return torch.from_numpy(values + np.sin(frequency * values) ** 2 / frequency)


@snake.register_fake
def snake_shape(x, frequency):
    return torch.empty_like(x)


@npucc.register_op(snake)
def snake_on_npu(x, frequency):
    return x + torch.sin(frequency * x) ** 2 / frequency


class Upsampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.stretch = nn.ConvTranspose1d(64, 32, kernel_size=4, stride=2, padding=1)
        self.smooth = nn.Conv1d(32, 32, kernel_size=7, padding=3)

    def forward(self, x):
        return snake(self.smooth(self.stretch(x)), 2.0)


def model(batch=1):
    return Upsampler().eval(), (torch.randn(batch, 64, 1000),)
