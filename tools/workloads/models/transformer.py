"""BERT-base (Devlin et al., 2018) and ViT-B/16 (Dosovitskiy et al., 2020)."""

import torch
from torch import nn
from torch.nn import functional

from npucc.tools.workloads.seeding import Blueprint, Input

_WIDTH = 768
_HEADS = 12
_LAYERS = 12
_BERT_VOCABULARY = 30522
_BERT_POSITIONS = 512
_IMAGE_SIZE = 224
_PATCH_SIZE = 16


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            projection(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.output(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(functional.gelu(self.up(x)))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, *, norm_first: bool, eps: float) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.attention = Attention(width, heads)
        self.attention_norm = nn.LayerNorm(width, eps)
        self.feed_forward = FeedForward(width)
        self.feed_forward_norm = nn.LayerNorm(width, eps)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.norm_first:
            x = x + self.attention(self.attention_norm(x))
            return x + self.feed_forward(self.feed_forward_norm(x))
        x = self.attention_norm(x + self.attention(x))
        return self.feed_forward_norm(x + self.feed_forward(x))


def _encoder(*, norm_first: bool, eps: float) -> nn.Sequential:
    return nn.Sequential(
        *(EncoderLayer(_WIDTH, _HEADS, norm_first=norm_first, eps=eps) for _ in range(_LAYERS))
    )


class BertEmbeddings(nn.Module):
    def __init__(self, positions: int) -> None:
        super().__init__()
        self.word = nn.Embedding(_BERT_VOCABULARY, _WIDTH)
        self.position = nn.Embedding(positions, _WIDTH)
        self.token_type = nn.Embedding(2, _WIDTH)
        self.norm = nn.LayerNorm(_WIDTH, eps=1e-12)

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(token_ids.shape[1], device=token_ids.device)
        types = torch.zeros_like(token_ids)
        return self.norm(self.word(token_ids) + self.token_type(types) + self.position(positions))


class Bert(nn.Module):
    """Returns the last hidden states and the pooled first token."""

    def __init__(self, positions: int) -> None:
        super().__init__()
        self.embeddings = BertEmbeddings(positions)
        self.layers = _encoder(norm_first=False, eps=1e-12)
        self.pooler = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, token_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.layers(self.embeddings(token_ids))
        return hidden, self.pooler(hidden[:, 0]).tanh()


class VisionTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tokens = (_IMAGE_SIZE // _PATCH_SIZE) ** 2 + 1
        self.patches = nn.Conv2d(3, _WIDTH, _PATCH_SIZE, stride=_PATCH_SIZE)
        self.class_token = nn.Parameter(torch.empty(1, 1, _WIDTH))
        self.positions = nn.Parameter(torch.empty(1, tokens, _WIDTH))
        self.layers = _encoder(norm_first=True, eps=1e-6)
        self.norm = nn.LayerNorm(_WIDTH, eps=1e-6)
        self.head = nn.Linear(_WIDTH, 1000)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(images.shape[0], -1, -1), patches], dim=1)
        return self.head(self.norm(self.layers(x + self.positions))[:, 0])


def _branch_gains(model: nn.Module) -> dict[nn.Module, float]:
    """Choose the gains of the residual branches.

    At full strength, random attention averages the tokens until they are all alike.
    """
    return {
        branch: 0.3
        for layer in model.modules()
        if isinstance(layer, EncoderLayer)
        for branch in (layer.attention.output, layer.feed_forward.down)
    }


def bert(batch: int, seq: int) -> Blueprint:
    model = Bert(positions=max(seq, _BERT_POSITIONS))
    tokens = Input((batch, seq), _BERT_VOCABULARY)
    labels = (tokens, Input((batch,), 2))
    return Blueprint(model, (tokens,), _branch_gains(model), labels, _pretraining_loss)


def _pretraining_loss(
    model: Bert, outputs: tuple[torch.Tensor, ...], words: torch.Tensor, is_next: torch.Tensor
) -> torch.Tensor:
    """Predict a word at every position through the embedding table, and one of two classes."""
    hidden, pooled = outputs
    logits = functional.linear(hidden.flatten(0, 1) * _WIDTH**-0.5, model.embeddings.word.weight)
    loss = functional.cross_entropy
    return loss(logits, words.flatten()) + loss(pooled[:, :2], is_next)


def vit(batch: int) -> Blueprint:
    model = VisionTransformer()
    images = Input((batch, 3, _IMAGE_SIZE, _IMAGE_SIZE))
    return Blueprint(model, (images,), _branch_gains(model), (Input((batch,), 1000),))
