"""What a language model keeps between steps, and how one step reads and changes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from npucc.compiler.frontend.ops.caches import live_through


class LayerCache(nn.Module):
    """The state of one layer. Its `keys` and `values` are (batch, heads, slots, head size)."""

    def held(self, name: str, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Give a buffer, which is made when it is first asked for."""
        if name not in self._buffers:
            self.register_buffer(name, like.new_zeros(shape or like.shape))
        return getattr(self, name)


@dataclass(frozen=True)
class CacheAccess:
    """What a model sees of the cache during one step.

    A layer with a window keeps a ring of that many slots, with position p in slot p % window.
    """

    layers: nn.ModuleDict
    context: int
    # Of the first new token: None in a prefill from nothing, else one, or one for each sequence.
    position: Tensor | None
    example_positions: tuple[int, ...] = ()  # if there is one for each sequence

    @property
    def is_ragged(self) -> bool:
        return self.position is not None and self.position.dim() > 0

    def positions(self, tokens: Tensor) -> Tensor:
        """Give the position of each new token, as (1 or batch, tokens)."""
        counted = torch.arange(tokens.shape[1], device=tokens.device).unsqueeze(0)
        if self.position is None:
            return counted
        return counted + (self.position.unsqueeze(1) if self.is_ragged else self.position)

    def mask(self, tokens: Tensor) -> Tensor:
        keys = torch.arange(self.key_count(tokens.shape[1]), device=tokens.device)
        return keys <= self.positions(tokens)[:, None, :, None]

    def picked(self, x: Tensor) -> Tensor:
        """Keep the tokens whose logits are wanted."""
        return x[:, -1]

    def attend(self, layer: int, heads: Sequence[Tensor], mask: Tensor) -> Tensor:
        """Store keys and values, and attend. `heads` are those and the query before them."""
        held = self.update(layer, heads[1], heads[2])
        return scaled_dot_product_attention(heads[0], *held, mask, enable_gqa=True).transpose(1, 2)

    def slots(self, window: int | None = None) -> int:
        return min(window or self.context, self.context)

    def key_count(self, new_tokens: int, window: int | None = None) -> int:
        """Count the keys that `update` gives."""
        if self.position is None:
            return new_tokens
        is_unrolled = self.slots(window) < self.context and new_tokens > 1
        return self.slots(window) + new_tokens * is_unrolled

    def first_key(self, new_tokens: int, window: int | None) -> Tensor | int:
        """Give the position of the first of those keys, where they are in order."""
        if self.position is None or self.key_count(new_tokens, window) == self.slots(window):
            return 0
        return (self.position - self.slots(window)).clamp(min=0)

    def layer(self, number: int) -> LayerCache:
        if str(number) not in self.layers:
            self.layers[str(number)] = LayerCache()
        cache = self.layers[str(number)]
        assert isinstance(cache, LayerCache)
        return cache

    def update(
        self, layer: int, key: Tensor, value: Tensor, window: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Store new keys and values, and give all that the step attends to."""
        cache, slots = self.layer(layer), self.slots(window)
        keys, values = (
            self._with_new(
                cache.held(name, new, (*new.shape[:2], slots, new.shape[3])), new, window
            )
            for name, new in (("keys", key), ("values", value))
        )
        position, is_ring = self.position, slots < self.context
        if position is None or key.shape[2] > 1 or not (is_ring or self.is_ragged):
            return keys, values
        last = position.clamp(max=slots - 1) if is_ring and self.is_ragged else position
        example = [min(each, slots - 1) for each in self.example_positions]
        return live_through(keys, last, example), live_through(values, last, example)

    def _with_new(self, held: Tensor, new: Tensor, window: int | None) -> Tensor:
        position, count, slots = self.position, new.shape[2], held.shape[2]
        is_ring = slots < self.context
        if position is None:
            kept = new[:, :, -slots:]
            held[:, :, :count] = kept.roll(count % slots, 2) if count > slots else kept
            return new
        places = position.reshape(-1)
        if count > 1:
            places = places + torch.arange(count, device=new.device)
            if not is_ring:
                return held.index_copy_(2, places, new)
            wanted = self.first_key(count, window) + torch.arange(slots + count, device=new.device)
            recent = (wanted - position).clamp(max=count - 1)
            sources = torch.where(recent < 0, wanted % slots, recent + slots)
            in_order = torch.cat((held, new), 2).index_select(2, sources)
            held.index_copy_(2, places[-slots:] % slots, new[:, :, -slots:])
            return in_order
        places = places % slots if is_ring else places
        if self.is_ragged:
            return held.scatter_(2, places[:, None, None, None].expand_as(new), new)
        return held.index_copy_(2, places, new)


class NoCache(CacheAccess):
    """What a model sees in training: it keeps nothing, and gives the logits of every token."""

    def picked(self, x: Tensor) -> Tensor:
        return x

    def attend(self, layer: int, heads: Sequence[Tensor], mask: Tensor) -> Tensor:
        query, key, value = (each.to(heads[2].dtype) for each in heads)
        return scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        ).transpose(1, 2)
