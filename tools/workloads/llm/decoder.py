"""The Llama family's decoder, with Mixtral's experts. Parameters are named as in transformers."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from npucc.tools.workloads.llm.cache import CacheAccess, NoCache
from npucc.tools.workloads.llm.experts import RoutedExperts
from npucc.tools.workloads.llm.plan import Plan, Split

Rotation = tuple[Tensor, Tensor]

_SPLITS = {
    "embed_tokens": Split.EMBEDDING,
    "*.[kv]_proj": Split.KV_HEADS,
    **dict.fromkeys(("*.q_proj", "*.mlp.gate_proj", "*.mlp.up_proj"), Split.OUTPUTS),
    **dict.fromkeys(("*.o_proj", "*.mlp.down_proj"), Split.INPUTS),
    "lm_head": Split.VOCABULARY,
}


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int  # of the feed-forward network, or of each expert
    heads: int
    kv_heads: int
    vocabulary: int
    rope_base: float
    experts: int = 0
    experts_per_token: int = 0
    head_width: int = 0  # if the heads together are not as wide as the model

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def plan(self) -> Plan:
        return Plan(_SPLITS, self.heads, self.kv_heads)


def _norm(shape: Shape) -> nn.Module:
    return nn.RMSNorm(shape.width, eps=1e-5)


def _rotated(x: Tensor, rotation: Rotation) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * rotation[0] + torch.cat((-second, first), -1) * rotation[1]


class _Attention(nn.Module):
    def __init__(self, shape: Shape, number: int) -> None:
        super().__init__()
        self.number, self.head_size = number, shape.head_size
        self.q_proj = nn.Linear(shape.width, shape.heads * shape.head_size, bias=False)
        self.k_proj = nn.Linear(shape.width, shape.kv_heads * shape.head_size, bias=False)
        self.v_proj = nn.Linear(shape.width, shape.kv_heads * shape.head_size, bias=False)
        self.o_proj = nn.Linear(shape.heads * shape.head_size, shape.width, bias=False)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor, cache: CacheAccess) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        heads = _rotated(query, rotation), _rotated(key, rotation), value
        return self.o_proj(cache.attend(self.number, heads, mask).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down_proj = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class _Router(nn.Module):
    """The layer that chooses experts."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.count = shape.experts_per_token
        self.weight = nn.Parameter(torch.zeros(shape.experts, shape.width))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shares, chosen = functional.linear(x, self.weight).float().softmax(-1).topk(self.count)
        return chosen, shares / shares.sum(-1, keepdim=True)


class _Mixture(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate = _Router(shape)
        self.experts = RoutedExperts(
            nn.Parameter(torch.zeros(shape.experts, 2 * shape.hidden, shape.width)),
            nn.Parameter(torch.zeros(shape.experts, shape.width, shape.hidden)),
            nn.SiLU(),
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        return self.experts(tokens, *self.gate(tokens)).reshape(x.shape)


class Layer(nn.Module):
    def __init__(self, shape: Shape, number: int) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = _norm(shape), _Attention(shape, number)
        self.post_attention_layernorm = _norm(shape)
        self.mlp = _Mixture(shape) if shape.experts else FeedForward(shape)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor, cache: CacheAccess) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape, number) for number in range(shape.layers))
        self.norm = _norm(shape)
        self.lm_head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: Tensor, cache: CacheAccess | None = None) -> Tensor:
        x, device = self.embed_tokens(tokens), tokens.device
        cache = cache or NoCache(nn.ModuleDict(), tokens.shape[1], None)
        if torch.is_autocast_enabled("cpu"):  # the stream between layers is narrow too
            x = x.to(torch.get_autocast_dtype("cpu"))
        positions, mask = cache.positions(tokens)[:, None, :, None], cache.mask(tokens)
        half = self.shape.head_size // 2
        exponents = torch.arange(2 * half, device=device) % half / half
        angles = positions / self.shape.rope_base**exponents
        rotation = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, rotation, mask, cache)
        return self.lm_head(self.norm(cache.picked(x)))
