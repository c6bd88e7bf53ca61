"""Small models that between them use every kind of transfer and every queue."""

from functools import cache

import torch
import torch.nn.functional as F

from tests.support import captured, randn


def _convolutions(x, a, b):
    y = F.relu(F.conv2d(x, a, padding=1))
    return F.max_pool2d(F.conv2d(y, b, padding=1) + y, 3, 2, 1).flip(3)


def _attention(x, w):
    q = F.layer_norm(x, x.shape[-1:]) @ w
    return (q @ x.T).softmax(-1) @ x + q


def _messages(x, w, sources, targets):
    h = (x @ w).tanh()
    return torch.cat([h.index_add(0, targets, h.index_select(0, sources)), x], 1)


@cache
def small_model(name):
    edges = torch.tensor([0, 3, 3, 8, 1, 0, 5, 7, 2, 2, 6])
    models = {
        "convolutions": (_convolutions, randn(1, 3, 9, 8), randn(5, 3, 3, 3), randn(5, 5, 3, 3)),
        "attention": (_attention, randn(19, 22), randn(22, 22)),
        "messages": (_messages, randn(9, 40), randn(40, 37), edges, edges.flip(0)),
    }
    return captured(*models[name])


NAMES = ("convolutions", "attention", "messages")
