"""The tutorial's model: `npucc run examples/small_cnn.py:model`."""

import torch
from torch import nn


class SmallCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 32, kernel_size=3, padding=1)
        self.fc = nn.Linear(32, 10)

    def forward(self, image):
        features = torch.relu(self.conv(image))
        return self.fc(features.mean(dim=(2, 3)))


def model():
    return SmallCnn().eval(), (torch.randn(1, 8, 32, 32),)
