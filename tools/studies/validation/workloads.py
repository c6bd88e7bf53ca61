"""The workloads that were measured on TPUs, built from their names, with shapes but no values."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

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
    "layernorm": lambda rows, width: _model(nn.LayerNorm(width), (rows, width)),
    "softmax": lambda rows, width: _model(nn.Softmax(dim=-1), (rows, width)),
    "attention": _attention,
    "attn_enc": _attention,
    "ffn_gated": _gated_feed_forward,
    "ffn_erf": _erf_feed_forward,
}
_BERT_BLOCKS = {"bert_base": (768, 12), "bert_large": (1024, 16), "bert_xlarge": (2048, 32)}


def captured(name: str, dtype: str) -> Workload:
    """`name` is a kind with its sizes, such as gemm_1x384x384, a BERT block or a built-in model."""
    kind, _, sizes = name.rpartition("_")
    if name in _BERT_BLOCKS:
        with torch.device("meta"):
            model = _bert_block(*_BERT_BLOCKS[name])
    elif kind in _KINDS:
        with torch.device("meta"):
            model = _KINDS[kind](*map(int, sizes.split("x")))
    else:
        model = load_model(name, batch=1, weights=False, dtype=dtype)
    return capture(model, name, Options(dtype=dtype, weights=False, mimic="xla", cache=False))
