"""The workloads that were measured, built from their names, with shapes but no values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from npucc.compiler.frontend.ops.int8 import int8_convolution, int8_matmul
from npucc.tools.run.options import Options
from npucc.tools.run.workload import Workload
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.models.gemm import Gemm
from npucc.tools.workloads.models.resolve import load_model
from npucc.tools.workloads.models.transformer import EncoderLayer
from npucc.tools.workloads.request import Model

_BERT_TOKENS = 512


class _Attention(nn.Module):
    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return functional.scaled_dot_product_attention(query, key, value)


class _Gate(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up


class _Copy(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.clone()


class _Int8Product(nn.Module):
    """A product or convolution whose sums leave as int8 too."""

    def __init__(self, weight: torch.Tensor, stride: int = 1, pad: int = 0) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.to(torch.int8))
        self.window = [stride] * 2, [pad] * 2, [1, 1], False, [0, 0], 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.dim() == 2:
            return int8_matmul(x, self.weight).to(torch.int8)
        sums = int8_convolution(x.permute(0, 3, 1, 2), self.weight, *self.window)
        return sums.permute(0, 2, 3, 1).to(torch.int8).contiguous()


def _int8_gemm(m: int, k: int, n: int) -> Model:
    return Model(_Int8Product(torch.empty(k, n)), (torch.empty(m, k, dtype=torch.int8),))


def _int8_convolution(
    batch: int, height: int, width: int, inputs: int, outputs: int, taps: int, *window: int
) -> Model:
    weight = torch.empty(taps, taps, inputs, outputs).permute(3, 2, 0, 1)
    images = torch.empty(batch, height, width, inputs, dtype=torch.int8)
    return Model(_Int8Product(weight, *window), (images,))


def _model(module: nn.Module, *shapes: tuple[int, ...]) -> Model:
    return Model(module.eval(), tuple(torch.empty(shape) for shape in shapes))


def _convolution(
    batch: int, height: int, width: int, inputs: int, outputs: int, taps: int, stride: int, pad: int
) -> Model:
    images = torch.empty(batch, height, width, inputs).permute(0, 3, 1, 2)
    return Model(nn.Conv2d(inputs, outputs, taps, stride, pad, bias=False), (images,))


def _bert_block(width: int, heads: int) -> Model:
    block = EncoderLayer(width, heads, norm_first=False, eps=1e-12)
    layers = nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
    block.add_module("feed_forward", nn.Sequential(*layers))
    return _model(block, (1, _BERT_TOKENS, width))


def _gated_feed_forward(tokens: int, hidden: int, inner: int) -> Model:
    up, down = nn.Linear(hidden, 2 * inner, bias=False), nn.Linear(inner, hidden, bias=False)
    return _model(nn.Sequential(up, _Gate(), down), (tokens, hidden))


def _erf_feed_forward(tokens: int, hidden: int, inner: int) -> Model:
    layers = nn.Linear(hidden, inner), nn.GELU(), nn.Linear(inner, hidden)
    return _model(nn.Sequential(*layers), (tokens, hidden))


def _attention(*shape: int) -> Model:
    return _model(_Attention(), shape, shape, shape)


_KINDS: dict[str, Callable[..., Model]] = {
    "gemm": lambda m, k, n: _model(Gemm(), (m, k), (k, n)),
    "conv": _convolution,
    "int8_gemm": _int8_gemm,
    "int8_conv": _int8_convolution,
    "copy": lambda elements: _model(_Copy(), (elements,)),
    "layernorm": lambda rows, width: _model(nn.LayerNorm(width), (rows, width)),
    "softmax": lambda rows, width: _model(nn.Softmax(dim=-1), (rows, width)),
    "attention": _attention,
    "attn_enc": _attention,
    "ffn_gated": _gated_feed_forward,
    "ffn_erf": _erf_feed_forward,
}
_BERT_BLOCKS = {"bert_base": (768, 12), "bert_large": (1024, 16), "bert_xlarge": (2048, 32)}


def captured(name: str, **options: Any) -> Workload:
    """`name` is a kind with its sizes, such as gemm_1x384x384, a BERT block or a built-in model."""
    kind, _, sizes = name.rpartition("_")
    if name in _BERT_BLOCKS:
        with torch.device("meta"):
            model = _bert_block(*_BERT_BLOCKS[name])
    elif kind in _KINDS:
        with torch.device("meta"):
            model = _KINDS[kind](*map(int, sizes.split("x")))
    else:
        model = load_model(name, batch=1, weights=False, dtype=options.get("dtype"))
    return capture(model, name, Options(weights=False, cache=False, **options))
