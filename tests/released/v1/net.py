import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(5, 6), nn.Linear(6, 4)

    def forward(self, ids):
        return self.linear(self.table(ids)).softmax(-1)[:, 0].mean()


def build(batch=3):
    torch.manual_seed(0)
    return Net(), (torch.arange(batch) % 5,)
