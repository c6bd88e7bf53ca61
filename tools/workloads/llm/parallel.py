"""Tensor parallelism: each chip's part of a step, as a module of its own.

The chips share out the attention heads, the feed-forward columns of every expert, the embedding's
columns and the vocabulary. Each block ends in an all-reduce, and both ends in an all-gather.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from npucc.compiler.frontend.ops.collectives import all_gather, all_reduce
from npucc.compiler.frontend.user_code import copy_with
from npucc.errors import Error
from npucc.tools.workloads.llm.plan import Plan, Split, split_weight
from npucc.tools.workloads.llm.step import LanguageStep


def chip_counts(step: LanguageStep) -> list[int]:
    """List the numbers of chips that a step can be split over."""
    try:
        return step.plan().chip_counts(step.model)
    except Error:
        return [1]


@dataclass(frozen=True)
class ShardedStep:
    """A step as it lies on several chips."""

    whole: LanguageStep
    chips: int

    @cached_property
    def plan(self) -> Plan:
        return self.whole.plan()

    @property
    def cache_parts(self) -> int:
        """The number of parts into which the heads of the cache are cut."""
        return min(self.chips, self.plan.kv_heads)

    def of(self, rank: int) -> LanguageStep:
        step = copy_with(self.whole, lambda tensor: tensor)
        for path, module in step.model.named_modules():
            if split := self.plan.split_of(path, module):
                self._split(module, split, rank)
            # What the attention modules of transformers know of their own sizes.
            attributes = vars(module)
            if "num_key_value_groups" in attributes:
                heads = self.plan.heads // self.chips
                attributes["num_key_value_groups"] = heads * self.cache_parts // self.plan.kv_heads
            if "split_size" in attributes:
                attributes["split_size"] //= self.chips
        for cache in step.cache.values():
            for name, tensor in list(cache.named_buffers()):
                part = rank * self.cache_parts // self.chips
                setattr(cache, name, _cut(tensor, 1, part, self.cache_parts))
        return step

    def _split(self, module: Any, split: Split, rank: int) -> None:
        chips = self.chips
        if split in (Split.INPUTS, Split.EXPERTS):
            module.register_forward_hook(lambda _, __, result: all_reduce(result, chips))
        if split in (Split.VOCABULARY, Split.EMBEDDING):
            size = split_weight(module, split).shape[split is Split.EMBEDDING]
            module.register_forward_hook(
                lambda _, __, result: (
                    all_gather(result, chips).movedim(0, -2).flatten(-2)[..., :size]
                )
            )
        match split:
            case Split.EXPERTS:
                _keep(module, "gate_up_proj", 1, rank, chips, sections=2)
                _keep(module, "down_proj", 2, rank, chips)
            case Split.INPUTS | Split.EMBEDDING:
                _keep(module, "weight", 1, rank, chips)
                if rank and getattr(module, "bias", None) is not None:  # it is added once
                    module.bias = nn.Parameter(torch.zeros_like(module.bias))
            case _:
                parts = self.cache_parts if split is Split.KV_HEADS else chips
                for name in ("weight", "bias"):
                    sections = 3 if split is Split.QKV else 1
                    _keep(module, name, 0, rank * parts // chips, parts, sections)


def _keep(
    module: nn.Module, name: str, axis: int, part: int, parts: int, sections: int = 1
) -> None:
    """Leave the module one part of a weight."""
    if (weight := getattr(module, name)) is not None:
        setattr(module, name, nn.Parameter(_cut(weight.detach(), axis, part, parts, sections)))


def _cut(tensor: Tensor, axis: int, part: int, parts: int, sections: int = 1) -> Tensor:
    """Take one of the equal parts of each section of an axis, with zeros beyond its end."""
    tensor = tensor.unflatten(axis, (sections, -1)).movedim(axis + 1, 0)
    size = -(-len(tensor) // parts)
    own = tensor[part * size :][:size]
    own = torch.cat((own, own.new_zeros(size - len(own), *own.shape[1:])))
    return own.movedim(0, axis + 1).flatten(axis, axis + 1).contiguous()
