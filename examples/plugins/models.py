"""Small models on which to try the plugins in this folder."""

import torch
from torch import nn


class Normalise(nn.Module):
    def forward(self, x):
        return x / x.abs().sum(-1, keepdim=True)


class Attend(nn.Module):
    def forward(self, query, key, value):
        return (query @ key.mT / 8).softmax(-1) @ value


def normalise():
    return Normalise(), (torch.randn(256, 1024),)


def attend():
    return Attend(), tuple(torch.randn(4, 256, 64) for _ in range(3))
