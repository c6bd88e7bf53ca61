"""The shapes of the language models that were measured in training, without weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from npucc.tools.workloads.catalogue import LANGUAGE_MODELS
from npucc.tools.workloads.llm.cache import NoCache
from npucc.tools.workloads.llm.decoder import Decoder, Shape


class _GptBlock(nn.Module):
    def __init__(self, width: int, heads: int, is_fused: bool) -> None:
        super().__init__()
        self.heads, self.is_fused = heads, is_fused
        self.dropout = nn.Identity() if is_fused else nn.Dropout(0.1)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv_proj, self.o_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up_proj, self.down_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv_proj(self.norm1(x).to(x.dtype)).unflatten(-1, (self.heads, 3, -1))
        query, key, value = heads.permute(3, 0, 2, 1, 4)
        if self.is_fused:
            attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            scores = query @ key.mT * query.shape[-1] ** -0.5
            is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
            attended = self.dropout(scores.masked_fill(is_later, -1e4).softmax(-1, x.dtype)) @ value
        x = x + self.dropout(self.o_proj(attended.transpose(1, 2).flatten(2)))
        hidden = functional.gelu(self.up_proj(self.norm2(x).to(x.dtype)))
        return x + self.dropout(self.down_proj(hidden))


class Gpt(nn.Module):
    """GPT-3's shape: with fused attention as in MaxText, or with dropout as in Megatron-LM."""

    def __init__(
        self, width: int, heads: int, layers: int, vocabulary: int, is_fused: bool
    ) -> None:
        super().__init__()
        self.embed_tokens, self.norm = nn.Embedding(vocabulary, width), nn.LayerNorm(width)
        self.layers = nn.Sequential(*(_GptBlock(width, heads, is_fused) for _ in range(layers)))
        self.lm_head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed_tokens(tokens).to(torch.get_autocast_dtype("cpu"))
        return self.lm_head(self.norm(self.layers(x)))


@dataclass(frozen=True)
class _Windows(NoCache):
    """Attention in a sliding window, but for every sixth layer."""

    def attend(self, layer: int, heads: Sequence[Tensor], mask: Tensor) -> Tensor:
        if layer % 6 == 5:
            return super().attend(layer, heads, mask)
        places = torch.arange(heads[0].shape[2], device=mask.device)
        is_near = (places <= places[:, None]) & (places > places[:, None] - 1024)
        query, key, value = (each.to(heads[2].dtype) for each in heads)
        return functional.scaled_dot_product_attention(
            query, key, value, is_near, enable_gqa=True
        ).transpose(1, 2)


class _Gemma3(Decoder):
    def forward(self, tokens: Tensor, cache: Any = None) -> Tensor:
        return super().forward(tokens, _Windows(nn.ModuleDict(), tokens.shape[1], None))


def _shape(
    layers: int, width: int, hidden: int, heads: int, kv_heads: int, vocabulary: int, **more: int
) -> Shape:
    return Shape(layers, width, hidden, heads, kv_heads, vocabulary, 1e4, **more)


# From the models' configs on the Hugging Face hub.
_OTHERS = {
    "llama2-7b": lambda: Decoder(_shape(32, 4096, 11008, 32, 32, 32000)),
    "llama2-70b": lambda: Decoder(_shape(80, 8192, 28672, 64, 8, 32000)),
    "mistral-7b": lambda: Decoder(_shape(32, 4096, 14336, 32, 8, 32000)),
    "gemma3-12b": lambda: _Gemma3(_shape(48, 3840, 15360, 16, 8, 262144, head_width=256)),
    "gpt3-175b": lambda: Gpt(12288, 96, 96, 50304, is_fused=True),
}


def shape_named(name: str) -> nn.Module | None:
    name = name.lower().replace("llama3.1", "llama3")
    with torch.device("meta"):
        if entry := LANGUAGE_MODELS.get(name):
            arguments: Any = entry.arguments
            return Decoder(Shape(**arguments))
        return _OTHERS[name]() if name in _OTHERS else None
