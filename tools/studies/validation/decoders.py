"""The decoder layers, whole models and attention kernels that were measured on TPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from npucc.tools.studies.validation.language_models import Gpt
from npucc.tools.studies.validation.shapes import LAYERS, MODELS, WITH_HEAD_NORMS, WITH_OUTPUT_NORMS
from npucc.tools.workloads.llm.cache import NoCache
from npucc.tools.workloads.llm.decoder import Decoder, FeedForward, Layer, Shape
from npucc.tools.workloads.llm.paged import PagedStep
from npucc.tools.workloads.paging import Paging
from npucc.tools.workloads.request import Model

_CHUNK_TOKENS = 64  # of the delta rule, as in transformers


class _Eager(NoCache):
    """Attention as two products and a softmax, with each key head repeated."""

    def attend(self, layer: int, heads: Sequence[Tensor], mask: Tensor) -> Tensor:
        query, *shared = heads
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in shared)
        scores = (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(~mask, -1e4)
        return (scores.softmax(-1, torch.float32).to(query.dtype) @ value).transpose(1, 2)


class _EagerDecoder(Decoder):
    def forward(self, tokens: Tensor, cache: Any = None) -> Tensor:
        return super().forward(tokens, _Eager(nn.ModuleDict(), tokens.shape[1], None))


def whole_model(name: str, batch: int, tokens: int) -> Model:
    """Make a forward pass without a cache that gives the logits of every token."""
    sizes = MODELS[name]
    with torch.device("meta"):
        module: nn.Module = _EagerDecoder(Shape(rope_base=1e4, **sizes))
        if name == "gpt2":
            module = Gpt(
                sizes["width"], sizes["heads"], sizes["layers"], sizes["vocabulary"], False
            )
        return Model(module.eval(), (torch.empty(batch, tokens, dtype=torch.int64),))


@dataclass(frozen=True)
class _Given:
    """Attention to a cache that is only read, or without one, causal attention in a window."""

    held: Sequence[Tensor]
    window: int

    def attend(self, layer: int, heads: Sequence[Tensor], mask: None) -> Tensor:
        query, sight = heads[0], dict[str, Any](is_causal=not self.held)
        if not self.held and 0 < self.window < query.shape[2]:
            places = torch.arange(query.shape[2], device=query.device)
            is_near = (places <= places[:, None]) & (places > places[:, None] - self.window)
            sight = {"attn_mask": is_near}
        key, value = self.held or heads[1:]
        return functional.scaled_dot_product_attention(
            query, key, value, enable_gqa=True, **sight
        ).transpose(1, 2)


class _WithSharedExpert(nn.Module):
    def __init__(self, routed: nn.Module, shape: Shape) -> None:
        super().__init__()
        self.routed, self.shared = routed, FeedForward(shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.routed(x) + self.shared(x)


class _DeltaNet(nn.Module):
    """Gated linear attention (Yang et al., "Gated Delta Networks", ICLR 2025), at Qwen3.5's sizes.

    A prefill goes chunk by chunk, and inverts each chunk's triangular matrix row by row.
    """

    def __init__(self, width: int, key_heads: int = 16, heads: int = 32, size: int = 128) -> None:
        super().__init__()
        self.heads, self.size = heads, size
        self.parts = (key_heads * size, key_heads * size, heads * size)
        mixed = sum(self.parts)
        self.mix, self.gate = (nn.Linear(width, n, bias=False) for n in (mixed, heads * size))
        self.rates, self.norm = nn.Linear(width, 2 * heads, bias=False), nn.RMSNorm(size)
        self.conv = nn.Conv1d(mixed, mixed, 4, padding=3, groups=mixed, bias=False)
        self.out = nn.Linear(heads * size, width, bias=False)

    def forward(self, x: Tensor, rotation: Any, mask: None, cache: _Given) -> Tensor:
        tokens = x.shape[1]
        mixed = functional.silu(self.conv(self.mix(x).mT)[0, :, :tokens]).T.float()
        parts = [
            p.unflatten(1, (-1, self.size)).transpose(0, 1) for p in mixed.split(self.parts, 1)
        ]
        query, key = (
            functional.normalize(each, dim=-1).repeat_interleave(self.heads // len(each), 0)
            for each in parts[:2]
        )
        strength, decay = self.rates(x)[0].float().T.unsqueeze(-1).chunk(2)
        step = query, key, parts[2], strength.sigmoid(), -functional.softplus(decay)
        read = _next_token(cache.held[0], *step) if cache.held else _by_chunks(*step)
        gate = functional.silu(self.gate(x))
        return self.out(self.norm(read.to(x.dtype)).transpose(0, 1).flatten(1) * gate)


def _next_token(state: Tensor, *step: Tensor) -> Tensor:
    query, key, value, strength, decay = step
    state = state * decay.exp()
    change = strength * (value - (state * key.mT).sum(1, keepdim=True))
    return ((state + key.mT * change) * query.mT).sum(1, keepdim=True)


def _by_chunks(*step: Tensor) -> Tensor:
    tokens = step[0].shape[1]
    query, key, value, strength, decay = (
        functional.pad(x, (0, 0, 0, -tokens % _CHUNK_TOKENS)).unflatten(1, (-1, _CHUNK_TOKENS))
        for x in step
    )
    total = decay.cumsum(2)
    between = (total - total.mT).exp().tril()
    inverse = -(strength * key @ key.mT * between).tril(-1)
    for row in range(1, _CHUNK_TOKENS):
        known = inverse[..., row, :row]
        inverse[..., row, :row] = known + (known.unsqueeze(-1) * inverse[..., :row, :row]).sum(-2)
    inverse = inverse + torch.eye(_CHUNK_TOKENS, device=key.device)
    written, erased = inverse @ (strength * value), inverse @ (strength * key * total.exp())
    state, reads = key.new_zeros(len(key), key.shape[3], value.shape[3]), []
    for n in range(key.shape[1]):
        change, last = written[:, n] - erased[:, n] @ state, total[:, n, -1:]
        within = query[:, n] @ key[:, n].mT * between[:, n]
        reads.append(query[:, n] * total[:, n].exp() @ state + within @ change)
        state = state * last.exp() + (key[:, n] * (last - total[:, n]).exp()).mT @ change
    return torch.cat(reads, 1)[:, :tokens]


class _OneLayer(nn.Module):
    def __init__(self, shape: Shape, window: int, has_shared_expert: bool, is_linear: bool) -> None:
        super().__init__()
        self.layer, self.window = Layer(shape, 0), window
        if has_shared_expert:
            self.layer.add_module("mlp", _WithSharedExpert(self.layer.mlp, shape))
        if is_linear:
            self.layer.add_module("self_attn", _DeltaNet(shape.width))

    def normalize(self, part: str, width: int) -> None:
        """Follow a projection by a norm over each run of `width` results."""
        norm = nn.Unflatten(-1, (-1, width)), nn.RMSNorm(width), nn.Flatten(-2)
        self.layer.set_submodule(part, nn.Sequential(self.layer.get_submodule(part), *norm))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *held: Tensor) -> Tensor:
        return self.layer(x, (cos, sin), None, _Given(held, self.window))


def decoder_layer(name: str, is_decode: bool, tokens: int) -> Model:
    """Make a causal prefill of `tokens`, or one token that reads so many and writes none."""
    sizes = dict(LAYERS[name])
    window, shared, linear = (sizes.pop(x, 0) for x in ("window", "shared_experts", "linear"))
    shape, count = Shape(layers=1, vocabulary=0, rope_base=0, **sizes), 1 if is_decode else tokens
    held: list[tuple[int, ...]] = [(1, shape.kv_heads, tokens, shape.head_size)] * 2
    if linear:
        held = [(shape.heads, shape.head_size, shape.head_size)]
    shapes = [(1, count, shape.width), *[(count, shape.head_size)] * 2, *held * is_decode]
    with torch.device("meta"):
        module = _OneLayer(shape, window, bool(shared), bool(linear))
        for part in ("self_attn.q_proj", "self_attn.k_proj") * (name in WITH_HEAD_NORMS):
            module.normalize(part, shape.head_size)
        for part in ("self_attn.o_proj", "mlp.down_proj") * (name in WITH_OUTPUT_NORMS):
            module.normalize(part, shape.width)
        return Model(module.eval(), tuple(map(torch.empty, shapes)))


class _AttentionAlone(nn.Module):
    """A model whose only layer is attention. Its tokens choose their queries, keys and values."""

    def __init__(self, heads: int, kv_heads: int, head_size: int) -> None:
        super().__init__()
        self.counts = heads, kv_heads, kv_heads
        self.table = nn.Embedding(2, sum(self.counts) * head_size)

    def forward(self, tokens: Tensor, cache: Any) -> Tensor:
        heads = self.table(tokens).unflatten(-1, (sum(self.counts), -1)).transpose(1, 2)
        return cache.picked(cache.attend(0, heads.split(self.counts, 1), None).flatten(2))


def paged_attention_step(heads: int, kv_heads: int, head_size: int, paging: Paging) -> Model:
    with torch.device("meta"):
        module = _AttentionAlone(heads, kv_heads, head_size).to(torch.bfloat16)
    return PagedStep(module, paging, [0]).eval().as_model()
