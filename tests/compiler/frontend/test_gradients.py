"""Each backward operator, inside a training step that is checked against PyTorch."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import npucc
from tests.support import Function, captured, checked_report, chip, randn, tiny_chip


class OfParameters(nn.Module):
    def __init__(self, function, shapes):
        super().__init__()
        self.function = function
        self.tensors = nn.ParameterList(randn(*shape, seed=n) for n, shape in enumerate(shapes))

    def forward(self):
        return self.function(*self.tensors).sin().sum()


def report_of(function, shapes, config, **options):
    return checked_report(captured(OfParameters(function, shapes), train=True, **options), config)


IDS, OFFSETS = torch.tensor([1, 4, 4, 0, 2, 1]), torch.tensor([0, 2, 2, 5])
MASK = torch.tensor([[0, 0, 0, 0, 0, 0], [1, 0, 1, 0, 1, 1]] * 3, dtype=torch.bool)[:5]
IMAGE = (2, 4, 9, 7)
attend = F.scaled_dot_product_attention
CASES = {
    "conv": (partial(F.conv2d, stride=(2, 3), padding=1, groups=2), IMAGE, (6, 2, 3, 2), (6,)),
    "dilated": (partial(F.conv1d, stride=2, dilation=2, groups=3), (2, 3, 12), (3, 1, 3)),
    "transposed": (
        partial(F.conv_transpose2d, stride=2, padding=1, output_padding=1, groups=2),
        *(IMAGE, (4, 3, 3, 3), (6,)),
    ),
    "max": (lambda x: F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True), IMAGE),
    "max apart": (lambda x: F.max_pool3d(x, 2), (1, 2, 4, 5, 6)),
    "average": (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), IMAGE),
    "adaptive": (
        lambda x: F.adaptive_avg_pool2d(x, (4, 3)) + F.adaptive_max_pool2d(x, (4, 3)),
        IMAGE,
    ),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGE),
    "bicubic": (lambda x: F.interpolate(x, (4, 16), mode="bicubic", align_corners=True), IMAGE),
    "nearest": (lambda x: F.interpolate(x, (4, 17)), IMAGE),
    "replicate": (lambda x: F.pad(x, (1, 2, 0, 3), "replicate"), IMAGE),
    "frozen norm": (
        lambda x, w, b: F.batch_norm(x, torch.full((4,), 0.5), torch.full((4,), 2.0), w, b),
        *(IMAGE, (4,), (4,)),
    ),
    "other norms": (lambda x, w: F.group_norm(F.instance_norm(x, weight=w), 2, w), IMAGE, (4,)),
    "embedding": (partial(F.embedding, IDS, padding_idx=2), (5, 3)),
    "bags": (lambda table: F.embedding_bag(IDS, table, OFFSETS, padding_idx=2), (5, 3)),
    "summed bags": (lambda table: F.embedding_bag(IDS, table, OFFSETS, mode="sum"), (5, 3)),
    "causal": (partial(attend, is_causal=True, enable_gqa=True), (2, 4, 5, 8), *[(2, 2, 5, 8)] * 2),
    "masked": (partial(attend, attn_mask=MASK, scale=0.2), (1, 2, 5, 4), *[(1, 2, 6, 4)] * 2),
    "attention dropout": (partial(attend, dropout_p=0.3), *[(1, 2, 5, 4)] * 3),
    "noise": (lambda x: x * torch.randn_like(x) + torch.rand(3), (5, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_pytorch(name):
    function, *shapes = CASES[name]
    report_of(function, shapes, tiny_chip())


def test_a_strided_convolutions_gradients_multiply_no_inserted_zero():
    shapes = [(2, 3, 16, 16), (5, 3, 3, 3)]
    report = report_of(partial(F.conv2d, stride=2, padding=1), shapes, chip())
    assert report["macs"] == 3 * (2 * 8 * 8) * (5 * 3 * 3 * 3)


def test_resizing_has_no_scatter_in_its_gradient():
    function, *shapes = CASES["bilinear"]
    assert report_of(function, shapes, chip())["indices"] is None


def test_backward_through_torch_compile():
    torch.manual_seed(0)
    layers = (nn.Conv2d(3, 4, 3, 2, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    model, x = nn.Sequential(*layers, Function(torch.sin)), randn(2, 3, 9, 9)
    wanted = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    torch.compiler.reset()
    with npucc.record():
        torch.compile(model, backend="npucc")(x).sum().backward()
    torch.testing.assert_close(tuple(each.grad for each in model.parameters()), wanted)
