"""Hugging Face causal models as the step that serves many sequences at once."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, cache_utils

from npucc.compiler.frontend.ops.grouped import traceable_grouped_mm
from npucc.tools.workloads.llm.hub import plan_of
from npucc.tools.workloads.llm.hub_cache import own_layers
from npucc.tools.workloads.llm.paged import PagedStep
from npucc.tools.workloads.llm.plan import Plan

_IMPLEMENTATION = "npucc_paged"
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def why_not_paged(model: Any, context: int) -> str | None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        return "has an encoder"
    if any(type(layer) not in _PLAIN_LAYERS for layer in own_layers(model.config)):
        return "has layers whose state is not keys and values"
    if getattr(config, "kv_lora_rank", None):
        return "has latent attention"
    if (getattr(config, "attention_chunk_size", None) or context) < context:
        return "attends in chunks that are shorter than --max-model-len"
    taken = inspect.signature(model.forward).parameters
    if not (model._supports_attention_backend and "position_ids" in taken):
        return "does not attend through transformers' AttentionInterface"
    return None


def windows_of(model: Any) -> list[int]:
    return [getattr(layer, "sliding_window", 0) for layer in own_layers(model.config)]


class PagedHubStep(PagedStep):
    def logits(self, tokens: Tensor, cache: Any, **_: Tensor) -> Tensor:
        model: Any = self.model
        layers = count()

        def attend(_: Any, query: Any, key: Any, value: Any, mask: Any, **given: Any) -> Any:
            if mask is not None or given.get("position_bias") is not None:
                raise NotImplementedError("its attention has a mask or bias of its own")
            settings = (given.get(name) for name in ("scaling", "softcap", "s_aux"))
            return cache.attend(next(layers), (query, key, value), None, *settings), None

        call = {"input_ids": tokens, "position_ids": cache.positions(tokens), "use_cache": False}
        with _attending(model.config, attend):
            if "logits_to_keep" in inspect.signature(model.forward).parameters:
                logits = model(**call, logits_to_keep=cache.picks).logits[0]
            else:
                logits = cache.picked(model(**call).logits)
        if next(layers) != len(self.windows):
            raise NotImplementedError("not every layer of it attends once")
        return logits

    def own_logits(self, tokens: Tensor) -> Tensor:
        """Give transformers' logits after each token of one sequence."""
        with torch.no_grad(), traceable_grouped_mm():
            return self.model(input_ids=tokens.unsqueeze(0), use_cache=False).logits[0]

    def plan(self) -> Plan:
        return plan_of(self.model)


@contextmanager
def _attending(config: Any, function: Any) -> Iterator[None]:
    AttentionInterface.register(_IMPLEMENTATION, function)
    usual, config._attn_implementation = config._attn_implementation, _IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = usual
        del AttentionInterface._global_mapping[_IMPLEMENTATION]
