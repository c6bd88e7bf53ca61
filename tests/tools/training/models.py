"""Small models that return their loss, and batches for them."""

import torch
from torch import nn
from torch.nn import functional

from npucc.tools.workloads.models.resnet import Block


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x, labels):
        return functional.cross_entropy(self.net(x), labels)


def mlp(*middle):
    torch.manual_seed(0)
    model = Classifier(nn.Linear(12, 20), nn.ReLU(), *middle, nn.Linear(20, 5))
    return model, lambda: (torch.randn(16, 12), torch.randint(5, (16,)))


def small_resnet():
    torch.manual_seed(0)
    convs = [nn.Conv2d(6, 8, 3, 2, 1, bias=False), nn.Conv2d(8, 8, 3, 1, 1, groups=2, bias=False)]
    stem = (nn.Conv2d(3, 6, 5, 2, 2, bias=False), nn.BatchNorm2d(6), nn.ReLU())
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    model = Classifier(*stem, nn.MaxPool2d(3, 2, 1), Block(convs, 2), *head)
    return model, lambda: (torch.randn(4, 3, 22, 22), torch.randint(5, (4,)))


class LanguageModel(nn.Module):
    """With causal attention and tied embeddings."""

    def __init__(self, dropout):
        super().__init__()
        self.words = nn.Embedding(23, 16)
        self.positions = nn.Parameter(torch.randn(7, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout, "gelu", batch_first=True)
        self.head = nn.Linear(16, 23)
        self.head.weight = self.words.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(7))

    def forward(self, ids, labels):
        hidden = self.layer(self.words(ids) + self.positions, self.mask, is_causal=True)
        logits = self.head(hidden)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def small_transformer(dropout=0.0):
    torch.manual_seed(0)
    return LanguageModel(dropout), lambda: tuple(torch.randint(23, (2, 3, 7)))


def example():
    model, draw = mlp()
    return model, draw()


def example_by_seed():
    batch = torch.randn(16, 12), torch.randint(5, (16,))
    return mlp()[0], batch
