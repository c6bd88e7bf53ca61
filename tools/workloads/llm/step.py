"""One step of a causal language model, as a module whose buffers are the cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from npucc.compiler.frontend.blocks.shapes import quick_meta_calls
from npucc.tools.workloads.llm.plan import Plan


class LayerCache(nn.Module):
    """The keys and values of one layer, each (batch, heads, context, head size)."""

    keys: Tensor
    values: Tensor

    def __init__(self, key: Tensor, value: Tensor, context: int) -> None:
        super().__init__()
        for name, like in (("keys", key), ("values", value)):
            self.register_buffer(name, like.new_zeros(*like.shape[:2], context, like.shape[3]))


@dataclass(frozen=True)
class CacheAccess:
    """What a model sees of the cache during one step."""

    layers: nn.ModuleDict
    context: int
    position: Tensor | None  # of the new token in a decode step; None in a prefill

    @property
    def start(self) -> Tensor | int:
        return 0 if self.position is None else self.position

    def key_count(self, new_tokens: int) -> int:
        return new_tokens if self.position is None else self.context

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store new keys and values, and give all that the step attends to."""
        if str(layer) not in self.layers:
            self.layers[str(layer)] = LayerCache(key, value, self.context)
        cache = self.layers[str(layer)]
        assert isinstance(cache, LayerCache)
        if self.position is None:
            cache.keys[:, :, : key.shape[2]] = key
            cache.values[:, :, : value.shape[2]] = value
            return key, value
        slot = self.position.reshape(1)
        return cache.keys.index_copy_(2, slot, key), cache.values.index_copy_(2, slot, value)


class LanguageStep(nn.Module):
    """A causal model as a step: `step(tokens)` prefills, and `step(tokens, position)` decodes.

    Both give the logits of the next token, (batch, vocabulary). Each layer's cache is made when the
    model first asks for it.
    """

    def __init__(self, model: nn.Module, context: int) -> None:
        super().__init__()
        self.model, self.cache, self.context = model, nn.ModuleDict(), context

    def forward(self, tokens: Tensor, position: Tensor | None = None) -> Tensor:
        return self.logits(tokens, CacheAccess(self.cache, self.context, position))

    def logits(self, tokens: Tensor, cache: CacheAccess) -> Tensor:
        return self.model(tokens, cache)

    def plan(self) -> Plan:
        """Say how the model is split over chips. If it cannot be, an `Error` says why."""
        model: Any = self.model
        return model.shape.plan

    def fill_cache(self, tokens: Tensor) -> None:
        """Prefill in PyTorch. Without values, this only gives the cache its shapes."""
        with quick_meta_calls() if tokens.is_meta else torch.no_grad():
            self(tokens)
